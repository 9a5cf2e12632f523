"""Inputs to a model with other columns: misspelt names, and what of them reaches a log."""

import json
import signal
import tracemalloc

import pandas as pd
import pytest

from bertsmith import Predictor, UserError
from bertsmith.data.columns import NumericColumn
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.serving.files import check_file
from bertsmith.serving.inputs import read_input
from support.data import LABELS, messages, write_csv, write_jsonl
from support.running import predict, run
from support.serving import serving

LINES, CSV, MARKER = "application/jsonlines", "text/csv", "zqxmarker"
RIGHT, MISSPELT, LEFT_OUT = (
    {"text": "why", "team": "a"} | each for each in ({"Rating": 2}, {"Ratng": 2}, {"note": "b"})
)


@pytest.fixture(scope="module")
def model(tmp_path_factory, bert):
    folder = tmp_path_factory.mktemp("columns")
    rows = [(text, LABELS.index(label), "ab"[at % 2], label) for at, (text, (label,)) in enumerate(messages(45))]
    path = write_csv(folder / "rows.csv", [("text", "Rating", "team", "label"), *rows])
    columns = {"numeric_cols": "Rating", "categorical_cols": "team"}
    run("train", path, out=folder / "out", model_name=bert, epochs=0, folds=0, **columns).ok()
    return folder / "out/model"


def test_the_endpoint_refuses_a_misspelt_column(model):
    with serving(model) as endpoint:
        for body, kind in [
            (MISSPELT, "application/json"),
            ({"text": "why", "Ratng": 2}, "application/json"),
            ({"inputs": [RIGHT, MISSPELT]}, "application/json"),
            ({"inputs": ["why"], "Ratng": 2}, "application/json"),
            (json.dumps(MISSPELT), LINES),
            ("text,team,Ratng\nwhy,a,2\n", CSV),
        ]:
            endpoint.post(body, kind).refused(400, "'Ratng'")
        right, misspelt = endpoint.post(f"{json.dumps(RIGHT)}\n{json.dumps(MISSPELT)}", LINES).lines()
        assert "has no 'Rating'" in misspelt["error"]
        left_out = endpoint.post(LEFT_OUT).json()
        assert endpoint.post(MISSPELT | {"Rating": None}).json() == left_out
        assert right["scores"] != pytest.approx(left_out["scores"], abs=1e-3)
        assert endpoint.post({"inputs": [RIGHT], "ratings": 1}).json()[0]["labels"] == right["labels"]


def test_so_do_predict_and_the_predictor(model, tmp_path):
    predictor = Predictor(model)
    for inputs in (MISSPELT, [RIGHT, MISSPELT], pd.DataFrame([MISSPELT]), pd.DataFrame([RIGHT, MISSPELT])):
        with pytest.raises(UserError, match="'Ratng'"):
            predictor.predict(inputs)
    run("predict", model, write_csv(tmp_path / "a.csv", [MISSPELT, MISSPELT.values()])).refused("'Ratng'")
    path = write_jsonl(tmp_path / "a.jsonl", [RIGHT, LEFT_OUT, MISSPELT])
    run("predict", model, path).refused("a.jsonl, row 3", "'Ratng'", "keep")
    assert len(predict(model, path, keep="Ratng")) == 3
    answers = predict(model, write_jsonl(tmp_path / "b.jsonl", [RIGHT | {"Ratings": 7}, LEFT_OUT | {"Ratings": 1}]))
    assert answers[1]["scores"] == pytest.approx(predictor.predict(LEFT_OUT)["scores"], abs=1e-5)


@pytest.mark.parametrize(
    ("extra", "is_misspelt"),
    [
        ({"taem": 1}, True),
        ({"UnitPrice": 1}, True),
        ({"meta": {"wieght": 1}}, True),
        ({"metta": {"weight": 1}}, True),
        ({"titel": "a"}, True),
        ({"meta": {"height": 1}, "account": 1, "TEAM": 1, "x": 1, "": 1}, False),
    ],
)
def test_what_counts_as_a_misspelling(extra, is_misspelt):
    names = ["team", "unit_price", "amount", "meta.weight", "meta.height"]
    columns = tuple(NumericColumn(name=name, thousands=",", knots=(0, 1)) for name in names)
    manifest = Manifest(max_seq_length=8, text_col=("title", "text"), columns=columns)
    if is_misspelt:
        with pytest.raises(UserError, match="which the model does not read"):
            read_input(manifest, {"text": "why"} | extra)
    else:
        assert read_input(manifest, {"text": "why"} | extra).cells["meta.weight"] == ""


def test_text_does_not_stand_in_for_a_misspelt_text_column(tmp_path):
    saved = SavedModel.written(tmp_path, Manifest(labels=("a",), max_seq_length=8, text_col=("title", "text")))
    path = str(write_csv(tmp_path / "a.csv", [("titel", "text"), ("a", "b")]))
    with pytest.raises(UserError, match=r"'titel'.*set text_col"):
        check_file(path, saved, {}, None)
    assert check_file(path, saved, {"text_col": "text"}, None).readings[0].inputs == ("text",)


RECORDS = [
    {"text": MARKER, "Rating": 1, "team": MARKER},
    {"text": f"{MARKER} " * 9000, "Rating": 1, "team": f"{MARKER}\ud83d"},
    {"text": [MARKER], "Rating": 1, "team": "a"},
    {"text": "a", "Rating": 1, "team": {MARKER: MARKER}},
    {"text": "a", "Rating": MARKER, "team": "a"},
    {f"my {MARKER}": "a"},
]
TABLES = [
    f"text,Rating,team\n{MARKER},1,{MARKER}\n",
    f"text,Rating,team\n{MARKER},{MARKER},a\n",
    f'text,Rating,team\n"{MARKER},1,a\n{MARKER},1,a,b\n',
    f"{MARKER},{MARKER}\n{MARKER},{MARKER}\n",
    f"my {MARKER},1,{MARKER}\nwhy,1,a\n",
    f"{MARKER}\n",
]


@pytest.mark.parametrize("batch", [False, True])
def test_no_text_reaches_the_servers_log_or_metrics(model, batch):
    with serving(model, batch=batch) as endpoint:
        replies = [endpoint.post(each) for each in (*RECORDS, f'{{"text": {MARKER}')]
        replies.append(endpoint.post("\n".join(map(json.dumps, RECORDS)), LINES))
        replies += [endpoint.post(table, kind) for table in TABLES for kind in (CSV, "text/plain", "application/x-npy")]
        metrics = endpoint.request("GET", "/metrics").text
        log = endpoint.process.send(signal.SIGTERM).result()
    assert {reply.status for reply in replies} == {200, 400} and "could not be read" in log.stdout
    assert MARKER not in metrics + log.stdout + log.stderr


def test_no_text_reaches_predicts_standard_error_or_an_exception(model, tmp_path):
    files = {f"{at}.csv": table for at, table in enumerate(TABLES)}
    files |= {f"{at}.jsonl": f"{json.dumps(record)}\n" * 2 for at, record in enumerate(RECORDS)}
    statuses = set()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        result = run("predict", model, tmp_path / name)
        statuses.add(result.status)
        assert MARKER not in result.stderr, name
    assert statuses == {0, 2}
    predictor = Predictor(model)
    for record in (*RECORDS[2:], [MARKER]):
        with pytest.raises(UserError) as caught:
            predictor.predict([record])
        assert MARKER not in str(caught.value)


def test_long_keys_are_not_kept():
    manifest = Manifest(max_seq_length=8, text_col=("body",))
    tracemalloc.start()
    for number in range(30):
        read_input(manifest, {str(number) + "k" * 2**20: 1, "text": "why"})
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**20
