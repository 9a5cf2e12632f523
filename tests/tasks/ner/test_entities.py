"""The task ner: tags, windows, metrics, and a trained model in use."""

import itertools
import json
import re

import numpy as np
import pytest
import torch
import transformers
from nervaluate import Evaluator

from bertsmith import Predictor
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import Example
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.tasks.ner import network
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.ner.tags import best_tags, tag_names
from support.data import FILLER, entity_rows, read_csv, read_json, write_csv, write_entities, write_jsonl
from support.reference import update_error, weights_of
from support.running import check, predict, run
from support.serving import serving
from support.tiny import FAMILIES, make_config, make_tokenizer, numbered, save_model, save_tagger

TAGS = tag_names(["DOC", "THING"])
LEARNING = {"task": "ner", "lr": 5e-3, "dropout": 0}


def spans_of(prediction):
    return [[each["start"], each["end"], each["label"]] for each in prediction["entities"]]


@pytest.fixture(scope="module")
def job(job_of):
    return job_of("ner")


def test_decoding_finds_the_best_valid_sequence():
    rng = np.random.default_rng(0)
    valid = [
        tags
        for tags in itertools.product(range(5), repeat=4)
        if all(
            TAGS[tag][0] != "I" or TAGS[before][2:] == TAGS[tag][2:] for before, tag in itertools.pairwise([0, *tags])
        )
    ]
    for logits in rng.normal(size=(200, 4, 5)):
        assert tuple(best_tags(logits)) == valid[logits[np.arange(4), valid].sum(axis=1).argmax()]


def tagged(tokenizer, text, **config):
    features = WordFeaturizer(tokenizer, FeatureConfig(**{"max_seq_length": 512} | config))([Example(text)])
    (words,), tokens = words_of(features, np.array([0])), features.tokens(np.array([0]))
    return [text[start:end] for start, end in words], tokens, features.truncated[0]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_words_are_pieces_of_the_text_as_given(family):
    text = " Cafe\u0301's  \U0001f468\u200d\U0001f467\r\n東京 invoice,\xa0[SEP]"
    expected = ["Cafe\u0301", "'", "s", "\U0001f468\u200d\U0001f467", "東", "京", "invoice", ",", "[", "SEP", "]"]
    assert tagged(make_tokenizer(family), text, split_special_tokens=True)[0] == expected


def test_a_link_a_handle_and_a_hashtag_are_one_word_each():
    found, *_ = tagged(make_tokenizer("roberta"), "@ann_1: #late (https://a.b/c?d=1). a@b")
    assert found == ["@ann_1", ":", "#late", "(", "https://a.b/c?d=1", ")", ".", "a", "@", "b"]


@pytest.mark.parametrize("length", [0, 1, 8, 9, 14, 15, 100])
def test_each_word_is_tagged_once_with_context_on_both_sides(length):
    tokenizer, words = make_tokenizer("bert"), list(itertools.islice(itertools.cycle(FILLER), length))
    found, tokens, truncated = tagged(
        tokenizer, " ".join(words), max_seq_length=10, long_text="windows", max_windows=99
    )
    positions = tokens.target_positions[0]
    assert found == words == tokenizer.convert_ids_to_tokens(tokens.token_ids[0][positions].tolist()) and not truncated
    assert length < 9 or set(positions[1:-1] % 10) <= set(range(2, 8))
    found, _, truncated = tagged(tokenizer, " ".join(words), max_seq_length=10)
    assert found == words[:8] and truncated == (length > 8)


@pytest.mark.parametrize("family", [*FAMILIES, "xlnet", "gpt2"])
def test_every_pass_gives_the_logits_of_transformers_for_each_window(family, monkeypatch):
    model, tokenizer = (
        transformers.AutoModelForTokenClassification.from_config(make_config(family)).eval(),
        make_tokenizer(family),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = FeatureConfig(max_seq_length=12, long_text="windows", max_windows=99)
    features = WordFeaturizer(tokenizer, config)([Example("my invoice"), Example(" ".join(FILLER * 2))])
    monkeypatch.setattr(network, "PART_TOKENS", 30)
    model.config.pad_token_id = tokenizer.pad_token_id
    for rows in ([0, 1], [1]):
        tokens = features.tokens(np.array(rows))
        windows, logits = tokens.each_window(), []
        for ids, segments in itertools.zip_longest(windows.token_ids, windows.segment_ids or []):
            inputs = {} if segments is None else {"token_type_ids": torch.tensor(segments)[None]}
            logits.append(model(torch.tensor(ids)[None], **inputs).logits[0])
        for packed in [None, PackedOptions()][: 1 + (family in FAMILIES)]:
            ours = network.TokenClassifier(model, packed).eval()(tokens)
            torch.testing.assert_close(ours, torch.cat(logits)[tokens.flat_positions()], atol=1e-4, rtol=1e-4)


def test_the_update_weighs_every_word_alike(tmp_path, out):
    start, rows = save_tagger(tmp_path / "start"), entity_rows(11)
    sgd = {"optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "max_steps": 1, "dropout": 0, "train_size": 1}
    path = write_entities(tmp_path / "rows.jsonl", 11)
    run("train", path, out=out, task="ner", model_name=start, grad_accumulation_steps=3, **sgd).ok()

    model = transformers.AutoModelForTokenClassification.from_pretrained(start)
    inputs = make_tokenizer("bert")([text for text, _ in rows], padding=True, return_tensors="pt")
    labels = torch.where(inputs["input_ids"] > 4, 0, -100)
    for row, (_, spans) in enumerate(rows):
        for first, last, label in spans:
            labels[row, inputs.char_to_token(row, last - 1)] = TAGS.index(f"I-{label}")
            labels[row, inputs.char_to_token(row, first)] = TAGS.index(f"B-{label}")
    model(**inputs, labels=labels).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert update_error(weights_of(start), model.state_dict(), weights_of(out / "model/model_out")) < 1e-4


def test_metrics_are_those_of_nervaluate(job):
    rows, metrics = read_csv(job / "results/test_result.csv"), read_json(job / "results/metrics.json")
    true, found = ([json.loads(row[key]) for row in rows] for key in ("ground_truth", "predicted"))
    true, found = ([[each | {"end": each["end"] - 1} for each in row] for row in side] for side in (true, found))
    whole = Evaluator(true, found, tags=["DOC", "THING", "<i>"], loader="dict").evaluate()
    strict, by_type = whole["overall"]["strict"], [each["strict"].f1 for each in whole["entities"].values()]
    expected = {
        "f1_micro": strict.f1,
        "precision": strict.precision,
        "recall": strict.recall,
        "f1_macro": np.mean(by_type),
    }
    assert {key: metrics["test"][key] for key in expected} == pytest.approx(expected)
    assert 0.7 < strict.f1 < 1 and metrics["val"]["f1_micro"] > 0.85
    assert metrics["verdict"]["baselines"]["dictionary"]["recall"] == pytest.approx(1 - 2 / sum(map(len, true)))


def test_the_report_marks_mistakes_and_keeps_text_as_text(job):
    page = (job / "results/report.html").read_text()
    assert '&lt;b&gt;<mark class="wrong">why<small>&lt;i&gt;</small></mark>' in page and "<b>why" not in page
    assert (job / "model/labels.txt").read_text().split() == list(TAGS)


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_a_long_text_is_read_whole_and_offsets_count_code_points(job, engine):
    predictor, rows = Predictor(job, engine=engine), read_csv(job / "results/test_result.csv")
    answers = predictor.predict([row["text"] for row in rows])
    assert list(map(spans_of, answers)) == [spans_of({"entities": json.loads(row["predicted"])}) for row in rows]
    text = "\U0001f600\t " + "why is the invoice not  here\n" * 300
    answer, empty = predictor.predict([text, " "])
    assert [each for each in spans_of(answer) if each[0]] == [
        [*each.span(), "DOC"] for each in re.finditer("invoice", text)
    ]
    assert not answer["truncated"] and empty == {"entities": [], "truncated": False}


def test_files_of_tokens_and_fast_berts_response(job, tmp_path):
    (tmp_path / "new.conll").write_text("my O\ninvoice O\n")
    (answer,) = predict(job, tmp_path / "new.conll")
    score = pytest.approx(1, abs=0.2)
    assert answer["entities"] == [{"start": 3, "end": 10, "text": "invoice", "label": "DOC", "score": score}]
    assert predict(job, write_jsonl(tmp_path / "new.jsonl", [{"tokens": ["my", "invoice"]}])) == [answer]
    run("predict", job, write_csv(tmp_path / "new.csv", [["text"], ["my invoice"]]), out=tmp_path / "out.csv").ok()
    assert json.loads(read_csv(tmp_path / "out.csv")[0]["entities"]) == answer["entities"]
    with serving(job) as endpoint:
        assert (
            endpoint.post({"text": "my invoice " * 12}).json()
            == [{"entity": "DOC", "word": "invoice", "score": score}] * 10
        )
        assert 'bertsmith_rows_answered_total{label="DOC"} 12.0' in endpoint.request("GET", "/metrics").text


@pytest.mark.slow
def test_a_model_that_fast_bert_trained_is_served(job, tmp_path):
    """With its outputs in another order, and named only in labels.txt."""
    model, order = (
        transformers.AutoModelForTokenClassification.from_pretrained(job / "model/model_out"),
        [3, 4, 1, 2, 0],
    )
    model.classifier.weight.data, model.classifier.bias.data = (
        model.classifier.weight[order],
        model.classifier.bias[order],
    )
    model.config.id2label, model.config.label2id = {at: f"LABEL_{at}" for at in range(5)}, None
    model.save_pretrained(tmp_path / "model_out"), make_tokenizer("bert").save_pretrained(tmp_path / "model_out")
    (tmp_path / "labels.txt").write_text("\n".join(TAGS[at] for at in order))
    texts = [text for text, _ in entity_rows(20, longest=5)]
    theirs, ours = (list(map(spans_of, Predictor(folder).predict(texts))) for folder in (tmp_path, job))
    assert theirs == ours and any(ours)


def test_check_names_a_span_that_cuts_through_a_token(tmp_path):
    start = save_model(tmp_path / "start")
    transformers.BertTokenizer(
        numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "カメラの", *FILLER])
    ).save_pretrained(start)
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"text": "カメラの", "label": [[0, 3, "ORG"]]}, {"text": "a", "label": []}]
    )
    warnings = check(path, task="ner", model_name=start, label_smoothing=0.1)["warnings"]
    assert "no use for label_smoothing" in warnings[0]["message"]
    assert [each["row"] for each in warnings if "A span cuts through one of the model's tokens" in each["message"]] == [
        1
    ]


@pytest.mark.slow
def test_folds_retraining_with_a_new_type_and_evaluate(job, tmp_path):
    rows = [
        (text, spans + [[*each.span(), "KEY"] for each in re.finditer("password", text)])
        for text, spans in entity_rows(60, 3)
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", ({"text": text, "label": spans} for text, spans in rows))
    result = run("train", path, out=tmp_path / "new", model_name=job / "model", folds=2, epochs=15, **LEARNING).ok()
    assert "head is kept for 'DOC', 'THING'" in result.stdout
    metrics = read_json(tmp_path / "new/results/metrics.json")
    assert metrics["folds"] == 2 and metrics["per_label"]["KEY"]["f1"] > 0.8 and metrics["val"]["f1_micro"] > 0.8
    path = write_jsonl(tmp_path / "later.jsonl", ({"text": f"{text} help", "label": spans} for text, spans in rows))
    result = run("evaluate", job, path, against=tmp_path / "new", out=tmp_path / "scores", min_score=0.99)
    assert result.status == 2 and "micro F1 is" in result.stderr and "this model lacks 'KEY'" in result.stdout
    changed = read_csv(tmp_path / "scores/changed_rows.csv")
    assert sum("KEY" in row["before"] for row in changed) > 20 and not any("KEY" in row["after"] for row in changed)


@pytest.mark.slow
def test_entities_inside_words_are_found_by_tagging_each_token(tmp_path, out):
    rows = [(f"{word} Xab{word}", len(word) + 1) for word in FILLER * 4]
    path = write_jsonl(tmp_path / "rows.jsonl", ({"text": text, "label": [[at, at + 3, "X"]]} for text, at in rows))
    run("train", path, out=out, model_name=save_model(tmp_path / "start", "roberta"), train_size=1, **LEARNING).ok()
    assert spans_of(Predictor(out).predict("help Xabmy")) == [[5, 8, "X"]]
