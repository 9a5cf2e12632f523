"""The labelling loop, through real jobs. test_labelling_files.py has the reading of its files."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import bertsmith
from bertsmith.data.rows import LabelSet
from bertsmith.tasks.classification.guessing import guess_from_names, pool_helps
from bertsmith.tasks.classification.loss import ClassificationLoss
from bertsmith.tasks.classification.next_steps import worth_labelling
from bertsmith.tasks.classification.probe import trial_probe
from support.data import CUES, LABELS, read_csv, read_json, tickets, write_csv, write_records
from support.running import predict, run

WEIGHTS = "model/model_out/model.safetensors"


def rows_of(count, seed=0):
    """Each text is another, and its cue is in it twice."""
    return [{"text": row["text"], "label": row["team"]} for row in tickets(count, seed)]


def metrics(out):
    return read_json(out / "results/metrics.json")


def accuracy(out, tmp_path):
    rows = rows_of(60, 99)
    answers = predict(out / "model", write_records(tmp_path / "new.csv", rows))
    return np.mean([answer["labels"] == [row["label"]] for answer, row in zip(answers, rows, strict=True)])


def blobs(count, labels, seed, spread=0.25):
    centres = torch.randn(labels, 32, generator=torch.Generator().manual_seed(0))
    truth = torch.arange(count) % labels
    return centres[truth] + spread * torch.randn(count, 32, generator=torch.Generator().manual_seed(seed)), truth


def probe_of(labels, penalty=3.0):
    loss = ClassificationLoss(LabelSet(tuple(map(str, range(labels))), False))
    return lambda *arguments: trial_probe(loss, penalty, *arguments)


def test_clusters_mend_what_the_names_get_wrong_unless_they_are_of_something_else():
    pool, truth = blobs(600, 10, 1, spread=0.8)
    names, _ = blobs(10, 10, 2, spread=1.0)
    guesses, by_clusters = guess_from_names(pool, names, torch.eye(10))
    by_names = torch.cosine_similarity(pool[:, None], names[None], dim=2).argmax(1)
    assert by_clusters and (guesses.argmax(1) == truth).sum() > (by_names == truth).sum()

    unrelated = torch.randn(2, 32, generator=torch.Generator().manual_seed(3))
    guesses, by_clusters = guess_from_names(pool, unrelated, torch.eye(2))
    nearest = torch.cosine_similarity(pool[:, None], unrelated[None], dim=2).argmax(1)
    assert not by_clusters and torch.equal(guesses.argmax(1), nearest)


def test_a_pool_is_used_only_where_it_helps():
    pool, _ = blobs(2000, 10, 1, spread=1.6)
    known, truth = blobs(45, 10, 2, spread=1.6)
    assert pool_helps(pool, known, torch.eye(10)[truth], 45, probe_of(10))
    known, _ = blobs(200, 10, 2, spread=1.6)
    across_clusters = (known[:, 0] > 0).long()
    assert not pool_helps(pool, known, torch.eye(2)[across_clusters], 200, probe_of(2))


def test_a_probe_weighs_rows_as_scikit_learn_does():
    features, truth = blobs(90, 3, 1, spread=4.0)
    features = (features - features.mean(0)) / features.std(0, correction=0)
    weights = torch.where(torch.arange(90) < 30, 1.0, 0.1)
    logits = probe_of(3)(features, torch.eye(3)[truth], weights, features)
    reference = LogisticRegression(C=1 / 3, tol=1e-8).fit(features, truth, sample_weight=weights)
    assert logits.softmax(1).numpy() == pytest.approx(reference.predict_proba(features), abs=0.01)


def test_rows_to_label_cover_the_pool_first_and_then_turn_to_doubt():
    features, truth = blobs(400, 20, 1)
    uncertainty = np.where(truth < 4, 0.9, 0.1)
    first, later = (worth_labelling(features.numpy(), uncertainty, labelled, 20) for labelled in (0, 500))
    assert len(set(truth[first].tolist())) == 20
    assert (truth[later] < 4).sum() >= 12 and len(set(later)) == 20
    assert len(worth_labelling(np.ones((50, 4)), np.ones(50), 0, 20)) == 1


def test_the_loop_leads_from_no_labels_to_a_scored_model(tmp_path, encoder):
    rows, first, second = rows_of(150), tmp_path / "first", tmp_path / "second"
    pool = write_csv(tmp_path / "pool.csv", [("message",), *((row["text"],) for row in rows)])
    labels = write_csv(tmp_path / "labels.csv", [("label", "description"), *CUES.items()])
    job = {"model_name": encoder, "text_col": "message", "label_file": labels, "label_budget": 36}
    run("check", pool, min_score=0.1, **job).refused("min_score needs labelled")
    run("train", pool, out=first, **job).ok()
    assert metrics(first)["verdict"] is None and metrics(first)["lacks"] == {} and accuracy(first, tmp_path) > 0.8
    assert "Fill in the column label of to_label.csv" in (first / "results/report.html").read_text()

    label_of = {row["text"]: row["label"] for row in rows}
    filled = [line | {"label": label_of[line["text"]]} for line in read_csv(first / "results/to_label.csv")]
    assert len(filled) == 36
    path = write_records(tmp_path / "filled.csv", filled)
    log = run("train", path, out=second, unlabelled_file=pool, epochs=0, folds=2, **job).ok().stdout
    assert "In cross-validation, the 114 unlabelled rows" in log and metrics(second)["verdict"]["chosen_rows"] == 36
    assert "The score cannot be relied on" in (second / "results/report.html").read_text()
    texts = {line["text"] for line in read_csv(second / "results/to_label.csv")}
    assert len(texts) == 36 and texts.isdisjoint(line["text"] for line in filled)


def noisy(rows, share=0.25):
    rng = np.random.default_rng(0)
    return [row | {"label": rng.choice(LABELS)} if rng.random() < share else row for row in rows]


def test_weak_rows_are_trained_on_and_never_scored_and_their_teacher_is_compared(tmp_path, out, encoder):
    rows = rows_of(240)
    weak, people = noisy(rows), rows[:36]
    job = {"weak_file": write_records(tmp_path / "weak.csv", weak), "model_name": encoder, "epochs": 1, "folds": 2}
    log = run("train", write_records(tmp_path / "people.csv", people), out=out, **job).ok().stdout
    scores = metrics(out)
    assert (scores["rows"]["train"], scores["verdict"]["rows"], scores["lacks"]) == (240, 36, {})
    assert {row["file"] for row in read_csv(out / "results/val_predictions.csv")} == {"people.csv"}
    truth, given = ([row["label"] for row in each[:36]] for each in (people, weak))
    assert scores["teacher"]["score"]["f1_macro"] == pytest.approx(f1_score(truth, given, average="macro"))
    assert scores["teacher"]["own_score"]["f1_macro"] == pytest.approx(scores["val"]["f1_macro"])
    assert "its teacher" in log and "its teacher" in (out / "results/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("side", ["weak_file", pytest.param("unlabelled_file", marks=pytest.mark.long)])
def test_the_sides_give_the_same_model_on_two_replicas_and_from_frames(tmp_path, encoder, side):
    rows = rows_of(150)
    people = write_records(tmp_path / "people.csv", rows[:12] if side == "weak_file" else [{"text": rows[0]["text"]}])
    labels = write_csv(tmp_path / "labels.csv", [("label", "description"), *CUES.items()])
    job = {"model_name": encoder, "label_file": labels, "dropout": 0, "folds": 2}
    job |= {"epochs": 1, "target_precision": 0.5} if side == "weak_file" else {}
    path = write_records(tmp_path / "side.csv", noisy(rows))
    run("train", people, out=tmp_path / "a", processes=2, **job, **{side: path}).ok()
    bertsmith.train(pd.read_csv(people), tmp_path / "b", **job, **{side: pd.DataFrame(noisy(rows))})
    ours, theirs = (bertsmith.Predictor(tmp_path / name).predict(rows[0]["text"])["scores"] for name in "ab")
    assert ours == pytest.approx(theirs, abs=5e-3)


@pytest.mark.slow
@pytest.mark.long
def test_weak_labels_alone_give_no_score_and_with_people_they_choose_a_model(tmp_path, out, encoder, bert):
    frame = pd.DataFrame(noisy(rows_of(150)))
    result = bertsmith.train(frame, out, weak_file=frame, model_name=encoder, epochs=0)
    assert result.metrics["verdict"] is None and result.metrics["teacher"] is None and accuracy(out, tmp_path) > 0.8
    job = {"model_candidates": [str(bert), str(encoder)], "epochs": 0, "folds": 0, "train_size": 0.5}
    result = bertsmith.train(pd.DataFrame(rows_of(60, 1)), tmp_path / "both", weak_file=frame, **job)
    assert result.metrics["verdict"]["rows"] == 30 and len(result.metrics["candidates"]) == 2


@pytest.mark.slow
def test_corrected_suspects_give_the_model_of_clean_data(tmp_path, encoder):
    rows, job = rows_of(90), {"model_name": encoder, "epochs": 0, "folds": 0, "train_size": 1}
    wrong = write_records(tmp_path / "wrong.csv", noisy(rows, 0.1))
    run("train", wrong, out=tmp_path / "first", model_name=encoder, epochs=0, folds=2).ok()
    label_of = {row["text"]: row["label"] for row in rows}
    suspects = read_csv(tmp_path / "first/results/suspect_labels.csv")
    fixes = write_records(tmp_path / "fixes.csv", [line | {"label": label_of[line["text"]]} for line in suspects])
    run("train", wrong, out=tmp_path / "fixed", corrections_file=fixes, **job).ok()
    run("train", write_records(tmp_path / "clean.csv", rows), out=tmp_path / "clean", **job).ok()
    assert (tmp_path / "fixed" / WEIGHTS).read_bytes() == (tmp_path / "clean" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_a_map_renames_and_merges_an_earlier_models_labels(tmp_path, encoder):
    old, renamed, merged = (tmp_path / name for name in ("old", "renamed", "merged"))
    files = [write_records(tmp_path / f"{seed}.csv", rows_of(90, seed)) for seed in range(3)]
    job = {"epochs": 0, "folds": 0, "train_size": 0.6}
    run("train", files[0], out=old, model_name=encoder, target_recall={"login": 0.9}, **job).ok()
    job["model_name"] = old / "model"
    run("train", files[1], out=renamed, label_map={"login": "access"}, **job).ok()
    before, after = (predict(each / "model", files[2])[0]["scores"] for each in (old, renamed))
    assert sorted(before, key=before.get) == [
        label.replace("access", "login") for label in sorted(after, key=after.get)
    ]
    assert read_json(renamed / "model/bertsmith.json")["decisions"]["target_recall"] == {"access": 0.9}
    assert metrics(renamed)["label_changes"]["kept"] == ["access", "billing", "delivery"]

    merge = {"login": "account", "billing": "account"}
    run("train", files[1], out=merged, label_map=merge, target_recall=0, **job).ok()
    assert metrics(merged)["label_changes"]["merged"] == ["account"] and metrics(merged)["earlier_model"]["rows"] == 36

    # The new model brings its map, and the old one's answers are merged as a client would merge them.
    truth = [merge.get(row["label"], row["label"]) for row in rows_of(90, 2)]
    answers = [merge.get(label, label) for each in predict(old / "model", files[2]) for label in each["labels"]]
    expected = pytest.approx(f1_score(truth, answers, average="macro"))
    compared = bertsmith.evaluate(merged / "model", files[2], against=old / "model").metrics
    assert compared["test"]["f1_macro"] > 0.9 and compared["against"]["score"]["f1_macro"] == expected
    for settings in ({"label_map": merge}, {"against": merged / "model"}):
        assert bertsmith.evaluate(old / "model", files[2], **settings).metrics["test"]["f1_macro"] == expected
