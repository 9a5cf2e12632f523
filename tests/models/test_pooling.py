"""Mean pooling: what is computed, what is saved, and what happens to it on retraining."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bertsmith import Predictor
from bertsmith.models.classifier import output_layer
from bertsmith.models.pooling import own_head, set_pooling
from bertsmith.models.pooling_layer import remove_pooling_layer, with_pooling_layer
from support.data import LABELS, messages, read_json, val_scores, write_messages, write_numbers
from support.reference import update_error, weights_of
from support.running import check, run
from support.tiny import FAMILIES, make_config, make_tokenizer, save_model, save_sentence_encoder

pytestmark = pytest.mark.slow

VAL = [text for text, _ in messages(9, 1)]


def means(encoder, tokenizer, texts):
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    mask = inputs["attention_mask"][..., None]
    mean = (encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    return torch.nn.functional.layer_norm(mean, mean.shape[1:], eps=1e-12)


def load(folder, kind=transformers.AutoModel, **options):
    return kind.from_pretrained(folder, **options).eval(), transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def plain_scores(out, **options):
    model, tokenizer = load(out / "model/model_out", transformers.AutoModelForSequenceClassification, **options)
    return model(**tokenizer(VAL, padding=True, return_tensors="pt")).logits.float().softmax(1).numpy()


def scores(rows):
    return np.array([[row[label] for label in LABELS] for row in rows])


def pooling(out):
    return read_json(out / "results/metrics.json")["pooling"]


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_transformers_gives_the_same_answers(data, tmp_path, out, family):
    start = save_sentence_encoder(tmp_path / "start", family)
    result = run("train", data, out=out, model_name=start, head_init="random", lr=3e-3, global_batch_size=8).ok()
    assert pooling(out) == "mean" and "padding-free forward pass agrees" in result.stdout
    expected = scores(val_scores(out))
    assert np.ptp(expected, axis=0).max() > 0.1
    assert plain_scores(out) == pytest.approx(expected, abs=1e-3)
    assert plain_scores(out, dtype=torch.float16) == pytest.approx(expected, abs=0.03)
    assert scores(each["scores"] for each in Predictor(out).predict(VAL)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_labels_in_the_thousands_survive_float16(tmp_path, out, family):
    path, start = write_numbers(tmp_path / "rows.csv", 90, scale=10), save_sentence_encoder(tmp_path / "start", family)
    run("train", path, out=out, task="regression", model_name=start, epochs=0, folds=0).ok()
    expected = [each["value"] for each in Predictor(out).predict(VAL)]
    assert np.ptp(expected) > 1000
    for dtype, tolerance in ((torch.float32, 0.5), (torch.float16, 40)):  # fp16 counts in steps of 8 here
        model, tokenizer = load(out / "model/model_out", transformers.AutoModelForSequenceClassification, dtype=dtype)
        values = model(**tokenizer(VAL, padding=True, return_tensors="pt")).logits[:, 0].tolist()
        assert values == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
@pytest.mark.parametrize(("outputs", "size"), [(3, 0.1), (1, 1500), (3, 300), (16, 100), (40, 100), (1, 1e9)])
@torch.no_grad()
def test_a_head_of_any_size_is_saved_and_loaded(family, outputs, size):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(make_config(family, num_labels=outputs)).eval()
    set_pooling(model, mean=True)
    output_layer(model).weight.normal_(size if size > 1 else 0, size)  # a large sum is what overflows DistilBERT's bias
    tokenizer = make_tokenizer(family)
    features, inputs = means(model.base_model, tokenizer, VAL), tokenizer(VAL, padding=True, return_tensors="pt")
    expected = own_head(model, features)
    scale = float(expected.abs().max())

    trained, before = model, deepcopy(model)
    model = with_pooling_layer(trained)
    # The report's explanations still come from the trained one.
    torch.testing.assert_close(trained.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert trained.config.num_hidden_layers == before.config.num_hidden_layers
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=2e-3 * scale)
    if scale < torch.finfo(torch.float16).max:
        torch.testing.assert_close(deepcopy(model).half()(**inputs).logits.float(), expected, rtol=0, atol=0.03 * scale)
    remove_pooling_layer(model, has_head=True)
    torch.testing.assert_close(own_head(model, features), expected, rtol=0, atol=1e-4 * scale)


def test_the_probe_reads_the_mean_and_learns_from_descriptions(data, tmp_path, out):
    start = save_sentence_encoder(tmp_path / "start")
    (data / "about.csv").write_text("label,description\nbilling,my invoice\nbilling,wrong invoice\n")
    run("train", data, out=out, model_name=start, epochs=0, label_descriptions="about.csv").ok()
    extra = {"my invoice": "billing", "wrong invoice": "billing", "delivery": "delivery", "login": "login"}
    texts, labels = zip(*((text, label) for text, (label,) in messages(30)), *extra.items(), strict=True)
    with torch.no_grad():
        train, val = (means(*load(start), list(each)).double().numpy() for each in (texts, VAL))
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 16, tol=1e-8)).fit(train, labels)
    assert scores(val_scores(out)) == pytest.approx(reference.predict_proba(val), abs=1e-3)
    assert read_json(out / "results/metrics.json")["rows"] == {"train": 30, "val": 9}


@pytest.mark.parametrize("fast_path", [True, False])
def test_an_update_matches_plain_pytorch_with_label_smoothing(tmp_path, fast_path):
    rows, start = messages(7), save_sentence_encoder(tmp_path / "start")
    path = write_messages(tmp_path / "rows.csv", rows)
    run("train", path, out=tmp_path / "probe", model_name=start, epochs=0, train_size=1).ok()
    sgd = {"optimizer_type": "sgd", "lr": 0.05, "lr_schedule": "none", "epochs": 1, "dropout": 0, "train_size": 1}
    layout = {"grad_accumulation_steps": 2, "fast_path": fast_path, "label_smoothing": 0.1}
    run("train", path, out=tmp_path / "out", model_name=tmp_path / "probe/model", **sgd, **layout).ok()

    (encoder, tokenizer), before = load(start), weights_of(tmp_path / "probe/model/model_out")
    head = [(before["classifier.weight"] / 512).requires_grad_(), before["classifier.bias"].clone().requires_grad_()]
    logits = torch.nn.functional.linear(means(encoder, tokenizer, [text for text, _ in rows]), *head)
    targets = torch.tensor([LABELS.index(label) for _, (label,) in rows])
    torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1).backward()
    torch.nn.utils.clip_grad_norm_([*encoder.parameters(), *head], 1.0)
    torch.optim.SGD(encoder.parameters(), lr=0.05).step()
    names = [name for name in weights_of(start) if "layer.0" in name or "embeddings" in name]
    after = weights_of(tmp_path / "out/model/model_out")
    actual = {name: after[f"bert.{name}"] for name in names}
    assert update_error({name: weights_of(start)[name] for name in names}, encoder.state_dict(), actual) < 1e-3


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_retraining_keeps_the_pooling_and_adds_no_second_layer(data, tmp_path, out, family):
    first = tmp_path / "first"
    run("train", data, out=first, model_name=save_sentence_encoder(tmp_path / "start", family), epochs=0).ok()
    assert "head is kept" in run("train", data, out=out, model_name=first / "model", epochs=0).ok().stdout
    torch.testing.assert_close(*(weights_of(each / "model/model_out") for each in (out, first)), rtol=0, atol=1e-5)

    learns = {"epochs": 8, "lr": 3e-3, "global_batch_size": 8, "dropout": 0}  # or the earlier model would win
    assert (
        "head is new" in run("train", data, out=out, model_name=first / "model", pooling="first", **learns).ok().stdout
    )
    assert (
        pooling(out) == "first"
        and transformers.AutoConfig.from_pretrained(out / "model/model_out").num_hidden_layers == 2
    )
    assert plain_scores(out) == pytest.approx(scores(val_scores(out)), abs=1e-4)


def test_a_model_that_cannot_be_saved_with_a_mean(data, tmp_path):
    start = save_sentence_encoder(tmp_path / "start", "electra")
    assert "first token is read" in str(check(data, model_name=start)["notes"])
    run("check", data, model_name=start, pooling="mean").refused("electra", "Leave pooling out")


@pytest.mark.parametrize(("given", "expected"), [("auto", "first"), ("mean", "mean")])
def test_another_encoder_reads_its_first_token_unless_told(data, tmp_path, out, given, expected):
    run("train", data, out=out, model_name=save_model(tmp_path / "start"), epochs=0, pooling=given).ok()
    assert pooling(out) == expected
