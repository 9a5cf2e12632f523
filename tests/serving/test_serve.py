"""The endpoint, over real HTTP."""

import csv
import encodings
import http.client
import io
import json
import pickle
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.models.manifest import Manifest
from bertsmith.serving.options import ServerOptions
from bertsmith.serving.records import RequestError
from bertsmith.serving.requests import RequestParser
from bertsmith.serving.responses import ResponseWriter
from support.data import LABELS, read_csv, read_json, val_scores, write_rich
from support.running import PATIENCE, run
from support.serving import serving
from support.tiny import save_model

HEADER = ["text", *(f"{name}_{place}" for place in "123" for name in ("label", "confidence"))]
LINES, CSV = "application/jsonlines", "text/csv"


@pytest.fixture(scope="module")
def endpoint(trained):
    with serving(env={"SAGEMAKER_BASE_DIR": trained}, workers=2, max_payload_mb=1) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def batch(trained):
    with serving(trained / "model", env={"SAGEMAKER_BATCH": "true", "OUTPUT_LABELS_COUNT": 1}) as endpoint:
        yield endpoint


def test_health_and_parameters_on_loopback(endpoint):
    assert endpoint.host == "127.0.0.1"
    assert [endpoint.request(method, "/ping").status for method in ("GET", "POST")] == [200, 200]
    expected = {"MaxConcurrentTransforms": 1, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 1}
    assert endpoint.request("GET", "/execution-parameters").json() == expected


def test_served_scores_are_the_validation_scores_even_in_capitals_and_concurrently(endpoint, trained):
    texts = [row["text"].upper() for row in read_csv(trained / "results/val_predictions.csv")]
    with ThreadPoolExecutor(16) as pool:
        singly = list(pool.map(lambda text: endpoint.post({"inputs": [text]}).json()[0], texts))
    for predictions in (singly, endpoint.post({"inputs": texts}).json()):
        assert [each["scores"] for each in predictions] == [pytest.approx(row, abs=1e-4) for row in val_scores(trained)]
    assert set(singly[0]) == {"labels", "scores", "abstained", "truncated"}
    assert psutil.Process(endpoint.process.pid).children() == []


def test_fast_berts_three_formats(endpoint):
    pairs = endpoint.post({"text": 'my "parcel",\nagain', "bing_key": None}).json()
    assert sorted(label for label, _ in pairs) == LABELS and pairs == sorted(pairs, key=lambda pair: -pair[1])
    header, row = endpoint.post('n,text\r\n1,"my ""parcel"",\nagain"\r\n', CSV, accept="application/json").rows()
    assert (header, row[0], row[1::2]) == (HEADER, 'my "parcel",\nagain', [label for label, _ in pairs])
    assert list(map(float, row[2::2])) == pytest.approx([score for _, score in pairs])
    rows = endpoint.post("=a, b\n\u2028c\xe9".encode("utf-16"), "text/plain; charset=utf-16").rows()
    assert [row[0] for row in rows] == ["text", "=a, b", "\u2028c\xe9"]
    endpoint.post("<a/>", "application/xml").refused(415, "application/json")


def test_what_the_sdks_serializers_send(endpoint):
    from sagemaker import base_serializers as sdk

    texts = ["my parcel, again", '"why" invoice']
    expected = [each["labels"] for each in endpoint.post({"inputs": texts}).json()]

    def post(serializer, data, accept="*/*"):
        return endpoint.post(serializer.serialize(data), serializer.CONTENT_TYPE, accept=accept)

    for predictions in (
        post(sdk.IdentitySerializer(), json.dumps({"inputs": texts})).json(),
        post(sdk.JSONSerializer(), texts).json(),
        post(sdk.JSONSerializer(), {"inputs": texts}, LINES).lines(),
        post(sdk.JSONLinesSerializer(), [texts[0], {"text": texts[1]}]).lines(),
        post(sdk.CSVSerializer(), texts, "application/json").json(),
        post(sdk.NumpySerializer(), texts, "application/x-npy").json(),
    ):
        assert [each["labels"] for each in predictions] == expected
    for rows in (
        post(sdk.CSVSerializer(), texts).rows(),
        post(sdk.CSVSerializer(), [[text] for text in texts]).rows(),
        post(sdk.IdentitySerializer(), "\n".join(texts)).rows()[1:],
        post(sdk.JSONSerializer(), texts, CSV).rows()[1:],
    ):
        assert [row[:2] for row in rows] == [[text, *labels] for text, labels in zip(texts, expected, strict=True)]


def test_a_long_text_is_cut_as_in_training_and_the_caller_is_told(endpoint):
    long, cut = endpoint.post({"inputs": ["parcel " * 2000, "parcel " * 14]}).json()
    assert (long["truncated"], cut["truncated"]) == (True, False) and long["scores"] == pytest.approx(cut["scores"])
    assert "truncated=1" in endpoint.post({"text": "parcel " * 2000}).headers["X-Amzn-SageMaker-Custom-Attributes"]


@pytest.mark.parametrize(
    ("body", "kind", "phrase"),
    [
        ('{"inputs": ["a"', "application/json", "Not valid JSON"),
        ("[" * 100_000, "application/json", "Not valid JSON"),
        ("", "application/json", "empty"),
        ({"inputs": ["a", None]}, "application/json", "must be a text"),
        ({"txt": "a"}, "application/json", "'txt'"),
        ({"text": ["a"]}, "application/json", 'must be a text. Send {"inputs"'),
        ({"inputs": ["a"], "parameters": {"topk": 2}}, "application/json", "Did you mean 'top_k'"),
        ({"inputs": ["a"], "parameters": {"top_k": 0}}, "application/json", "whole number"),
        ({"inputs": ["a"], "parameters": {"max_new_tokens": 5}}, "application/json", "no parameter"),
        ({"inputs": [{"text": "a", "text_pair": "b"}]}, "application/json", "not trained on pairs"),
        ({"inputs": ["a"], "text_pair": "b"}, "application/json", "not trained on pairs"),
        ({"inputs": ["a"], "parameters": '{"top_k": 1}'}, "application/json", "must be an object"),
        ({"inputs": ["a"], "parameters": {"function_to_apply": "none"}}, "application/json", "no parameter"),
        ("a", "text/plain; charset*0=a; charset*=b", "Send UTF-8"),
        (b'{"text": "\xe9"}', "application/json", "UTF-8"),
        ("a", "text/plain; charset=rot13", "rot13"),
        ("not json", LINES, "Not valid JSON"),
        ("id,text\n1,a\n2,b,c\n", CSV, "Row 3: There should be 2 fields"),
        ("id,body\n1,a\n", CSV, "no column 'text'"),
        (",Message Body\n0,a\n", CSV, "no column 'text'"),
        ("id;text\n1;a\n", CSV, "needs commas"),
        (pickle.dumps(["a"]), "application/x-npy", "NumPy"),
    ],
    ids=range(22),
)
def test_a_malformed_body_gets_a_clear_400(endpoint, body, kind, phrase):
    endpoint.post(body, kind).refused(400, phrase)


def test_odd_but_sound_requests_are_answered(endpoint):
    assert endpoint.post({"inputs": []}).json() == []
    half_an_emoji, empty = endpoint.post({"inputs": ["parcel \ud83d", " "]}).json()
    assert half_an_emoji["labels"] and (empty["labels"], empty["abstained"]) == ([], True)
    np.save(objects := io.BytesIO(), np.array([{"text": "a"}]))
    endpoint.post(objects.getvalue(), "application/x-npy").refused(400, "JSONSerializer")


def test_top_k_and_ids(endpoint):
    (whole,) = endpoint.post({"inputs": "my parcel"}).json()
    best = sorted(whole["scores"], key=whole["scores"].get, reverse=True)[:2]
    two = {"parameters": {"top_k": 2, "truncation": True}}
    for request in ({"inputs": ["my parcel"]} | two, {"instances": ["my parcel"], "configuration": {"k": 2}}):
        assert list(endpoint.post(request).json()[0]["scores"]) == best
        assert endpoint.post(request, accept=CSV).rows()[1][1::2] == best
    assert [label for label, _ in endpoint.post({"text": "my parcel"} | two).json()] == best
    request = {"id": "all", "inputs": ["a", {"id": 0, "text": "b"}], "note": "passes"}
    assert [each["id"] for each in endpoint.post(request).json()] == ["all", 0]
    assert [each["id"] for each in endpoint.post(request, accept=LINES).lines()] == ["all", 0]
    assert [each.get("id") for each in endpoint.post('{"id": "=1", "text": "a"}\n"b"', LINES).lines()] == ["=1", None]


def test_extra_fields_that_ask_for_nothing_else_pass(endpoint):
    usual = {"max_length": 512, "truncation": True, "function_to_apply": "softmax", "other": None}
    plain = endpoint.post({"inputs": ["a"]}).json()
    assert endpoint.post({"inputs": ["a"], "parameters": usual}).json() == plain
    assert endpoint.post({"instances": ["a"], "configuration": {"k": -1}}).json() == plain
    assert endpoint.post('{"text": "a", "parameters": {"size": "XL"}}', LINES).lines() == plain
    endpoint.post({"text": "a", "id": "x" * 2000}).ok()
    endpoint.post({"inputs": [{"text": 10**400}]}).ok()


def test_hugging_faces_shape_is_that_of_the_pipeline(tmp_path):
    from transformers import pipeline

    def rounded(answer):
        return json.loads(json.dumps(answer), parse_float=lambda number: round(float(number), 3))

    classify = pipeline("text-classification", str(model := save_model(tmp_path / "model", labels=LABELS)))
    with serving(model, response_format="huggingface") as endpoint:
        for inputs, parameters in product(
            ["my parcel", ["my parcel", "why"], {"text": "why"}], [{}, {"top_k": 1}, {"top_k": 2}, {"top_k": None}]
        ):
            answer = endpoint.post({"inputs": inputs, "parameters": parameters}).json()
            assert rounded(answer) == rounded(classify(inputs, **parameters))


def test_hugging_faces_other_requests(tmp_path):
    """transformers 5 has no return_all_scores. Its containers' transformers 4 gave the labels in their own order."""
    from transformers import pipeline

    classify = pipeline("text-classification", str(model := save_model(tmp_path / "model", labels=LABELS)))

    def near(entries):
        return [entry | {"score": pytest.approx(entry["score"], abs=1e-4)} for entry in entries]

    texts = ["my parcel", "why, again"]
    ranked, best = classify(texts, top_k=None), near(classify(texts))
    in_order = [near(sorted(each, key=lambda entry: LABELS.index(entry["label"]))) for each in ranked]
    assert in_order != list(map(near, ranked))
    every, table = {"parameters": {"return_all_scores": True}}, 'inputs\nmy parcel\n"why, again"\n'
    with serving(model, response_format="huggingface") as endpoint:
        assert endpoint.post({"inputs": texts[0]} | every).json() == in_order[:1]
        assert endpoint.post({"inputs": texts} | every).json() == in_order
        assert endpoint.post({"text": texts[0]} | every).json() == in_order[0]
        assert endpoint.post({"inputs": texts[0], "parameters": {"return_all_scores": False}}).json() == best[:1]
        both = {"inputs": texts[0], "parameters": {"return_all_scores": True, "top_k": 2}}
        assert endpoint.post(both).json() == near(ranked[0][:2])
        assert endpoint.post({"text": texts[0]}).json() == near([classify({"text": texts[0]})])[0]
        assert endpoint.post(table, CSV).json() == best
        for reply in (endpoint.post(table, CSV, accept=CSV), endpoint.post({"inputs": texts}, accept=CSV)):
            header, *rows = reply.rows()
            assert header == ["label", "score"]
            assert [{"label": label, "score": float(score)} for label, score in rows] == best
        assert endpoint.post("text\nwhy\n", CSV).rows()[0] == HEADER
    with serving(model, response_format="huggingface", batch=True) as endpoint:
        rows = endpoint.post("id,inputs\n1,my parcel\n", CSV).rows() + endpoint.post('2,"why, again"\n', CSV).rows()
        assert [row[0] for row in rows] == ["label", *(entry["label"] for entry in best)]


def test_a_header_named_inputs_is_no_text(endpoint):
    assert [row[0] for row in endpoint.post("inputs\nmy parcel\n", CSV).rows()] == ["text", "my parcel"]


def test_no_format_names_a_label_where_the_model_abstains(trained, endpoint, tmp_path):
    answers = {text: endpoint.post([text]).json()[0] for text in ("my parcel", "why")}
    confidence = {text: max(answer["scores"].values()) for text, answer in answers.items()}
    unsure, sure = sorted(confidence, key=confidence.get)
    (label,) = answers[sure]["labels"]
    assert len(endpoint.post({"text": ""}).json()) == 3  # fast-bert's clients take the first pair unchecked

    model = shutil.copytree(trained / "model", tmp_path / "model")
    manifest = read_json(model / "bertsmith.json")
    manifest["decisions"]["abstention"] = {"target_precision": 0.9, "cutoff": sum(confidence.values()) / 2}
    (model / "bertsmith.json").write_text(json.dumps(manifest))
    with serving(model) as own, serving(model, response_format="huggingface") as theirs:
        for reply in (
            own.post(f"text\n{unsure}\n{sure}\n", CSV),
            own.post(f"{unsure}\n{sure}\n", "text/plain"),
            own.post([unsure, sure], accept=CSV),
        ):
            _, declined, answered = reply.rows()
            assert declined == [unsure, *[""] * 6] and answered[:2] == [sure, label]
        assert own.post({"text": unsure}).json() == [] and own.post({"text": sure}).json()[0][0] == label
        assert own.post([unsure]).json()[0]["scores"] == pytest.approx(answers[unsure]["scores"])

        request = {"inputs": [unsure, sure]}
        assert [each["label"] for each in theirs.post(request).json()] == [None, label]
        assert [len(each) for each in theirs.post(request | {"parameters": {"top_k": 2}}).json()] == [0, 2]
        assert [row[0] for row in theirs.post(request, accept=CSV).rows()] == ["label", "", label]


def test_a_transform_stops_at_a_header_that_lacks_the_text(trained):
    table = "key,body\nT1,late\n"
    with serving(trained / "model", batch=True) as endpoint:
        for _ in range(2):  # SageMaker tries again
            endpoint.post(table, CSV).refused(400, "BERTSMITH_CSV_COLUMNS")
        endpoint.post("my parcel\n", CSV).ok()
        assert len(endpoint.post("Hello,world\nlate,again\n", CSV).rows()) == 2
        endpoint.post("id,body\n1,late\n", CSV).refused(400, "no column 'text'")
    with serving(trained / "model", batch=True, env={"BERTSMITH_CSV_COLUMNS": '["key", "text"]'}) as endpoint:
        assert [row[0] for row in endpoint.post(table, CSV).rows()] == ["body", "late"]


def test_the_names_of_charsets_are_not_remembered():
    parser = RequestParser(Manifest(labels=("a",), max_seq_length=8), ServerOptions())
    for charset in ("ISO-8859-1", '"windows-1252"', "latin---1"):
        (record,) = parser.read(b"caf\xe9", f"text/plain; Charset={charset}", "").records
        assert record.examples[0].text == "caf\xe9"
    remembered = len(encodings._cache)
    for stated in ("charset=unknown", "charset*=other''a"):
        with pytest.raises(RequestError, match="Send UTF-8"):
            parser.read(b"a", f"text/plain; {stated}", "")
    assert len(encodings._cache) == remembered


def test_an_object_with_the_models_columns_gets_a_prediction(tmp_path, out, bert):
    run("train", write_rich(tmp_path / "a.csv", 30), out=out, model_name=bert, numeric_cols="amount", epochs=0).ok()
    with serving(out / "model") as endpoint:
        assert endpoint.post({"text": "my parcel", "amount": 4}).json()["labels"]
        assert len(endpoint.post({"text": "my parcel"}).json()[0]) == 2
        endpoint.post({"inputs": ["my parcel"], "amount": 4}).refused(400, "Put it in each input")
        endpoint.post({"text": "my parcel", "amount": 10**400}).refused(400, "must be a number")


def test_the_limits_can_suit_an_asynchronous_or_a_serverless_endpoint(trained):
    with serving(
        trained / "model", env={"SAGEMAKER_MAX_PAYLOAD_IN_MB": 12, "BERTSMITH_MAX_RESPONSE_MB": 0.01}
    ) as hosted:
        assert len(hosted.post({"inputs": ["my parcel " * 700_000]}).json()) == 1
        hosted.post("[" + "1," * 1_010_000 + "1]").refused(413, "may hold 1,000,000 rows")
        hosted.post({"inputs": ["my parcel"] * 80}).refused(413, "top_k")
        assert len(hosted.post({"inputs": ["my parcel"] * 80, "parameters": {"top_k": 1}}).json()) == 80


def test_payloads_are_bounded_however_they_come(endpoint):
    endpoint.post("a" * (2**20 + 1), "text/plain").refused(413, "1 MB")
    endpoint.post(iter([b"a" * 2**19] * 3), "text/plain").refused(413, "1 MB")
    endpoint.post("a\n" * 510_000, "text/plain").refused(413, "rows")
    endpoint.post("[" + "1," * 510_000 + "1]").refused(413, "rows")  # before any row is read


def test_a_batch_transform_gets_a_line_for_each_line(batch):
    chunks = [b'id,text\n1,my parcel\n2,"never closed\n', b'3,"why, invoice"\n4,a,b\n\n6,\xe9\n7,text\n8,help']
    first, second = (batch.post(chunk, CSV).rows() for chunk in chunks)
    assert [row[0] for row in first] == ["text", "my parcel", '2,"never closed'] and len(first[0]) == 3
    assert [row[0] for row in second] == ["why, invoice", "4,a,b", "", "6,\ufffd", "text", "help"]
    assert [row[1] in LABELS for row in first[1:] + second] == [True, False, True, False, False, False, True, True]
    assert [row[0] for row in batch.post("a\nb\n", "text/plain").rows()] == ["a", "b"]
    assert ["error" in each for each in batch.post('"a"\n{"oops\n\n{"text": "b"}', LINES).lines()] == [0, 1, 1, 0]
    assert [len(each) for each in batch.post('{"text": "a"}\n{"text": "b"}\n').lines()] == [3, 3]


def test_a_bad_byte_in_a_ragged_row_spoils_only_that_row(batch):
    rows = batch.post(b"id,text\n1,a\n2,caf\xe9, please\n3,b\n", CSV).rows()
    assert [(row[0], row[1] in LABELS) for row in rows[1:]] == [
        ("a", True),
        ("2,caf\ufffd, please", False),
        ("b", True),
    ]


def slow_down():
    from bertsmith.serving import chunks

    chunks.CHUNK_SECONDS = 1e-3


@pytest.mark.slow
@pytest.mark.long
def test_a_transform_answers_whatever_it_invites(tmp_path):
    model = save_model(tmp_path / "model", labels=[f"label {number}" for number in range(1000)])
    with serving(model, batch=True) as endpoint:
        invited = endpoint.request("GET", "/execution-parameters").json()
        lines = (line := "my parcel is late and I want to know why it is\n") * (invited["MaxPayloadInMB"] * 2**20 // 47)
        assert len(line) == 47 and invited["BatchStrategy"] == "MULTI_RECORD"
        before = psutil.Process(endpoint.process.pid).memory_info().rss
        connection = endpoint.connect()
        connection.request("POST", "/invocations", lines, {"Content-Type": "text/plain", "Accept": LINES})
        response = connection.getresponse()
        assert psutil.Process(endpoint.process.pid).memory_info().rss - before < response.length / 4
        assert sum(1 for _ in response) == lines.count("\n") > 20_000
    with serving(model, batch=True, before=slow_down) as endpoint:
        assert endpoint.request("GET", "/execution-parameters").json()["BatchStrategy"] == "SINGLE_RECORD"


def test_odd_rows_never_change_which_column_a_transform_reads(batch):
    chunks = ["id,channel,text\nT-1,mail,a\n", "T-2,text,b c\nT-3,mail,d\n", "4,mail,e,f\n5,mail,g,h\n6,mail,i\n"]
    chunks += ['7,mail,"j\n8,mail,k\n9,mail,l"\n']
    rows = [row for chunk in chunks for row in batch.post(chunk, CSV).rows()]
    assert [row[0] for row in rows if row[1] in LABELS] == ["a", "b c", "d", "i", "k", 'l"'] and len(rows) == 10
    assert [row[0] for row in batch.post("text,0\nm,1\n", CSV).rows()] == ["text", "m"]


@given(
    st.lists(st.text('a,"\r{}[]: \xe9\0', max_size=8) | st.sampled_from(["text", "id,text", '{"text": "a"}'])),
    st.sampled_from([CSV, LINES, "text/plain"]),
    st.booleans(),
)
def test_no_chunk_changes_the_number_of_lines(lines, kind, is_batch):
    manifest = Manifest(labels=("a",), multi_label=False, max_seq_length=8)
    reader = RequestParser(manifest, options := ServerOptions(batch=is_batch))
    try:
        reply = ResponseWriter(
            reader.read("".join(f"{line}\n" for line in lines).encode(), kind, "*/*"), manifest, options
        )
    except RequestError as error:
        assert not is_batch or "BERTSMITH_CSV_COLUMNS" in str(error)
        return
    for index in range(len(reply.examples)):
        reply.add(index, {"labels": ["a"], "scores": {"a": 1.0}, "abstained": False, "truncated": False})
    reply.file.seek(0)
    body = reply.file.read().decode()
    assert body.count("\n") == len(lines) + (kind == "text/plain" and not is_batch)
    assert kind == LINES or all(len(row) == 3 for row in csv.reader(io.StringIO(body, newline="")))


def hold_the_model(folder):
    """Each batch notes its size, and then waits until the file `go` exists. `small` does not, and `boom` fails."""
    from bertsmith.serving.chunks import TRIAL_TEXT
    from bertsmith.tasks.supervised.pipeline import SupervisedPipeline

    answer = SupervisedPipeline.__call__

    def held(self, examples):
        if examples[0].text in (TRIAL_TEXT, "small"):
            return answer(self, examples)
        with Path(folder, "batches").open("a") as file:
            print(len(examples), file=file)
        while not Path(folder, "go").exists():
            time.sleep(0.01)
        assert all(example.text != "boom" for example in examples)
        return answer(self, examples)

    SupervisedPipeline.__call__ = held


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_busy_server_batches_pings_refuses_and_drains(trained, tmp_path):
    def send(text):
        connection = endpoint.connect()
        connection.request("POST", "/invocations", text, {"Content-Type": "text/plain"})
        return connection

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex((endpoint.host, endpoint.port)) != 0

    with serving(trained / "model", max_queue=6, before=partial(hold_the_model, tmp_path)) as endpoint:
        waiting = [send("first")]
        wait_until((tmp_path / "batches").exists)
        waiting += [send(text) for text in ("a", "b", "boom", "c")]
        leaving = send("many\n" * 500)
        wait_until(lambda: endpoint.post("", "text/plain").status == 503)
        assert endpoint.post({"text": "a"}).headers["Retry-After"] and endpoint.request("GET", "/ping").status == 200
        leaving.close()
        wait_until(lambda: endpoint.post("", "text/plain").status == 400)
        endpoint.process.send(signal.SIGTERM)
        wait_until(is_closed)
        (tmp_path / "go").touch()
        assert [connection.getresponse().status for connection in waiting] == [200, 200, 200, 500, 200]
        result = endpoint.process.result()
    assert result.status == 143 and "AssertionError" in result.stderr
    assert [size for size in (tmp_path / "batches").read_text().split() if size != "64"][:2] == ["1", "4"]


def test_a_small_request_waits_for_no_long_text_and_large_ones_take_turns(trained, tmp_path):
    with (
        serving(trained / "model", max_payload_mb=0.1, before=partial(hold_the_model, tmp_path)) as endpoint,
        ThreadPoolExecutor(15) as pool,
    ):
        large = [pool.submit(endpoint.post, {"inputs": ["parcel " * 14_000]}) for _ in range(15)]
        wait_until(lambda: "bertsmith_queue_requests 15" in endpoint.request("GET", "/metrics").text)
        assert endpoint.post({"inputs": ["small"]}).json()[0]["labels"] and not any(each.done() for each in large)
        (tmp_path / "go").touch()
        assert all(each.result().json()[0]["truncated"] for each in large)


def hold_with_little_room(folder):
    from bertsmith.serving import requests

    requests.MAX_ROWS = 100
    hold_the_model(folder)


def test_short_requests_with_many_rows_count_against_the_room(trained, tmp_path):
    with serving(trained / "model", before=partial(hold_with_little_room, tmp_path)) as endpoint:
        endpoint.post((json.dumps(["a"] * 60) + "\n") * 9, LINES).refused(413, "at least 120")
        waiting = [endpoint.connect() for _ in range(4)]
        for connection in waiting:
            connection.request("POST", "/invocations", "a\n" * 100, {"Content-Type": "text/plain"})
        wait_until(lambda: "bertsmith_queue_requests 4" in endpoint.request("GET", "/metrics").text)
        endpoint.post("a\n" * 100, "text/plain").refused(503, "full")
        endpoint.post(["small"]).ok()
        (tmp_path / "go").touch()
        assert [connection.getresponse().status for connection in waiting] == [200] * 4


def be_impatient():
    from bertsmith.serving import invocations, server

    invocations.CLIENT_SECONDS = server.KEEP_ALIVE_SECONDS = 0.5


@pytest.mark.slow
def test_clients_that_stall_are_dropped(trained):
    def queue():
        return float(re.search(r"\nbertsmith_queue_requests (.+)", endpoint.request("GET", "/metrics").text)[1])

    with serving(trained / "model", before=be_impatient) as endpoint:
        for sent in (b"", b"POST /invoc", b"GET /ping HTTP/1.1\r\nHost: a\r\n\r\nGET /pi"):
            with socket.create_connection((endpoint.host, endpoint.port), PATIENCE) as client:
                client.sendall(sent)
                with suppress(ConnectionResetError):
                    assert client.makefile("rb").read().count(b"200 OK") == sent.count(b"/ping")
        unread = endpoint.connect()
        unread.request("POST", "/invocations", json.dumps({"id": "x" * 1000, "inputs": ["a"] * 20_000}))
        wait_until(lambda: 'bertsmith_requests_total{status="200"} 1' in endpoint.request("GET", "/metrics").text)
        wait_until(lambda: queue() == 0)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            unread.getresponse().read()


def test_a_fault_at_the_start_is_one_clear_line(trained, endpoint, tmp_path):
    run("serve", trained / "model", port=endpoint.port).refused("Cannot listen", "--port")
    run("serve", trained / "model", env={"SAGEMAKER_BIND_TO_PORT": "eighty"}).refused("SAGEMAKER_BIND_TO_PORT")
    run("serve", tmp_path, port=0).refused("Holds no model")
