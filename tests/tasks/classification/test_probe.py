"""The head that starts trained, against scikit-learn on the stock model's features."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from support.data import LABELS, messages, read_csv, read_json, write_csv, write_folder
from support.reference import weights_of
from support.running import predict, run
from support.tiny import FAMILIES, save_model

HEADS = {"roberta": "classifier.out_proj", "xlm-roberta": "classifier.out_proj", "xlnet": "logits_proj"}


def features(folder, family, rows):
    """One row at a time, by the saved model's own forward pass."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(folder), []
    model.get_submodule(HEADS.get(family, "classifier")).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        for text, _ in rows:
            model(**tokenizer(text, return_tensors="pt"))
    return torch.cat(seen).double().numpy()


def val_scores(out):
    rows = read_csv(out / "results/val_predictions.csv")
    return np.array([[float(row[f"score_{label}"]) for label in LABELS] for row in rows])


@pytest.mark.parametrize(
    ("family", "multi_label", "class_weights"),
    [
        *((family, False, "none") for family in FAMILIES if family != "distilbert"),
        ("xlnet", False, "none"),
        ("bert", False, "balanced"),
        ("bert", True, "none"),
    ],
)
def test_the_probe_is_a_logistic_regression(tmp_path, out, family, multi_label, class_weights):
    data, start = write_folder(tmp_path / "data", 100, 9, multi_label), save_model(tmp_path / "start", family)
    run("train", data, out=out, model_name=start, epochs=0, class_weights=class_weights).ok()
    train, val = messages(100, 0, multi_label), messages(9, 1, multi_label)
    weights = {label: 100 / 3 / sum(label in row for _, row in train) for label in LABELS}
    train += [(label, [label]) for label in LABELS]
    fitted, scored = (features(out / "model/model_out", family, rows) for rows in (train, val))
    scaler = StandardScaler().fit(fitted)
    scaler.scale_ = np.maximum(scaler.scale_, 0.1 * scaler.scale_.mean())

    def predict(targets, c):
        regression = LogisticRegression(C=c, tol=1e-8, class_weight=None if class_weights == "none" else weights)
        return regression.fit(scaler.transform(fitted), targets).predict_proba(scaler.transform(scored))

    if multi_label:
        expected = np.stack([predict([label in row for _, row in train], 0.01)[:, 1] for label in LABELS], axis=1)
    else:
        expected = predict([row[0] for _, row in train], 3 / 500)
    assert val_scores(out) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_epochs_0_fits_the_head_and_leaves_the_encoder(tmp_path, out, family):
    data = write_csv(tmp_path / "train.csv", [("text", "label"), *[("parcel", "a"), ("my invoice", "b")] * 200]).parent
    start = save_model(tmp_path / "start", family)
    run("train", data, out=out, model_name=start, epochs=0, train_size=1).ok()
    assert read_json(out / "results/metrics.json")["steps"] == 0
    first, second = predict(out / "model", write_csv(tmp_path / "rows.csv", [["text"], ["parcel"], ["my invoice"]]))
    assert min(first["scores"]["a"], second["scores"]["b"]) > 0.75
    saved = {name.partition(".")[2]: tensor for name, tensor in weights_of(out / "model/model_out").items()}
    assert all(torch.equal(saved[name], tensor) for name, tensor in weights_of(start).items())


@pytest.mark.slow
def test_replicas_fit_the_same_head(tmp_path, bert):
    data = write_folder(tmp_path / "data", 101)
    for processes in (1, 2):
        run("train", data, out=tmp_path / str(processes), model_name=bert, epochs=0, processes=processes).ok()
    one, two = (weights_of(tmp_path / name / "model/model_out") for name in "12")
    torch.testing.assert_close(two, one, rtol=0, atol=1e-5)


def test_a_trained_head_is_left_alone(data, out, tmp_path):
    start = save_model(tmp_path / "start", labels=LABELS)
    assert "head is kept" in run("train", data, out=out, model_name=start, epochs=0).ok().stdout
    torch.testing.assert_close(weights_of(out / "model/model_out"), weights_of(start), rtol=0, atol=0)


def test_a_random_head_is_not_saved_untrained(data, out, bert):
    run("train", data, out=out, model_name=bert, epochs=0, head_init="random").refused("epochs is 0", "head_init")
    assert not (out / "model").exists()


def few_rows():
    from bertsmith.tasks.classification import head

    head.PROBE_ROWS = 20


def test_large_data_is_sampled_and_a_label_outside_the_sample_stays_finite(tmp_path, out, bert):
    rows = [(f"{text} {n}", labels[0]) for n, (text, labels) in enumerate(messages(300))]
    path = write_csv(tmp_path / "rows.csv", [("text", "label"), *rows, ("why", "rare")])
    assert "on 20 rows" in run("train", path, out=out, model_name=bert, epochs=0, before=few_rows).ok().stdout
    assert weights_of(out / "model/model_out")["classifier.bias"].abs().max() < 20
