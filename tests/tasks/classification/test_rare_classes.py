"""The prior's shift and target_recall: on scores whose truth is known, and then in jobs and at the endpoint."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score

import bertsmith
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.calibration import CalibrationOptions, cross_fit, fit_decisions
from bertsmith.tasks.classification.postprocessing import postprocess
from support.data import FILLER, LABELS, read_csv, read_json, write_csv, write_folder, write_numbers
from support.running import check, predict, run
from support.serving import serving

NAMES = ("a", "b", "c")


def draw(counts, seed, separation=1.5):
    """Calibrated logits of classes that overlap, with the rows' classes."""
    classes = np.repeat(np.arange(len(counts)), counts)
    evidence = np.random.default_rng(seed).normal(separation * np.eye(len(counts))[classes])
    return separation * evidence + np.log(counts), classes


def options_for(counts, **changes):
    return replace(CalibrationOptions(False, None, True, class_counts=counts, labels=NAMES[: len(counts)]), **changes)


def fit(options, logits, classes):
    return fit_decisions(options, logits, np.zeros(len(logits)), np.eye(logits.shape[1])[classes])


def answer(decisions, logits, multi_label=False):
    return postprocess(decisions, multi_label, logits, np.zeros(len(logits)))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_shift_comes_near_the_best_macro_f1_on_new_rows(is_weighted):
    counts, lean = (372, 28), np.log([372, 28]) * is_weighted
    new_logits, new_classes = draw((18_600, 1400), 0, separation=1.1)
    margins = new_logits[:, 1] - new_logits[:, 0]
    by_cut = [f1_score(new_classes, margins > cut, average="macro") for cut in np.arange(0, -3, -0.25)]
    reached = []
    for seed in range(1, 11):
        logits, classes = draw(counts, seed, separation=1.1)
        decisions = fit(options_for(counts, is_weighted=is_weighted), logits - lean, classes)
        reached.append(f1_score(new_classes, answer(decisions, new_logits - lean).chosen[:, 1], average="macro"))
    assert np.mean(reached) > max(by_cut) - 0.015 > by_cut[0] + 0.03


def test_the_shift_leaves_the_scores_and_gives_the_confidence_of_the_answer():
    logits, classes = draw((300, 60, 20), 0)
    shifted = answer(fit(options_for((300, 60, 20)), logits, classes), logits)
    plain = answer(fit(options_for(()), logits, classes), logits)
    assert np.array_equal(shifted.scores, plain.scores) and (shifted.chosen != plain.chosen).any()
    assert np.array_equal(shifted.confidence, (shifted.scores * shifted.chosen).sum(axis=1))


@pytest.mark.parametrize("counts", [(10, 10, 10), (10, 9, 10), (50, 0, 50)])
def test_balanced_classes_are_not_shifted(counts):
    assert fit(options_for(counts), *draw((300, 60, 20), 0)).shifts is None


def test_a_class_with_no_training_rows_gets_no_favour():
    assert fit(options_for((300, 0, 20)), *draw((300, 1, 20), 0)).shifts[:2] == (0, 0)


def test_a_rows_own_label_does_not_choose_its_shift_or_its_threshold():
    logits, classes = draw((80, 20), 0)
    options = options_for((80, 20), target_recall={"b": 1.0})
    row = (logits[:, 1] - logits[:, 0]).argmin()
    classes[row] = 1
    assert answer(fit(options, logits, classes), logits).chosen[row, 1]
    assert not cross_fit(options, logits, np.zeros(100), np.eye(2)[classes]).chosen[row, 1]


@pytest.mark.parametrize("target_precision", [None, 0.95])
def test_nine_in_ten_new_rows_are_found_from_28(target_precision):
    """With the threshold at the second lowest of 28 scores, 27 in 29 new ones lie above it."""
    options = options_for((372, 28), target_recall={"b": 0.9}, target_precision=target_precision)
    new_logits, new_classes = draw((9300, 700), 0, separation=2.2)
    recalls, declined = [], []
    for seed in range(1, 41):
        answers = answer(fit(options, *draw((372, 28), seed, separation=2.2)), new_logits)
        recalls.append(recall_score(new_classes, answers.chosen[:, 1] & ~answers.abstained))
        declined.append(answers.abstained.any())
    assert np.mean(recalls) == pytest.approx(27 / 29, abs=0.025) and any(declined) == bool(target_precision)


def test_a_target_that_is_met_already_changes_no_answer():
    logits, classes = draw((300, 100), 0)
    answers = answer(fit(options_for((300, 100), target_recall={"b": 0.3}), logits, classes), logits)
    assert np.array_equal(answers.chosen, answers.usual)


def test_labels_that_compete_for_rows_both_reach_their_targets():
    logits, classes = draw((2000, 300, 100), 0)
    options = options_for((2000, 300, 100), target_recall={"b": 0.85, "c": 0.8})
    recalls = recall_score(classes, answer(fit(options, logits, classes), logits).chosen.argmax(axis=1), average=None)
    assert 0.85 <= recalls[1] < 0.87 and 0.8 <= recalls[2] < 0.83


def test_targets_that_cannot_all_be_met_do_not_swallow_another_label():
    logits, classes = draw((300, 100, 100), 0, separation=3)
    logits[:, 1:] = logits[:, 1:].max(axis=1, keepdims=True) + np.random.default_rng(0).normal(size=(500, 2))
    options = options_for((300, 100, 100), target_recall={"b": 0.9, "c": 0.9})
    chosen = answer(fit(options, logits, classes), logits).chosen
    assert (chosen.sum(axis=1) == 1).all() and chosen[classes == 0, 0].mean() > 0.8


def test_a_multi_label_target_moves_only_its_own_label():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(8000, 3)) - 2
    truth = rng.random(logits.shape) < expit(logits)
    options = CalibrationOptions(True, None, True, target_recall={"b": 0.95}, labels=NAMES)
    decisions = fit_decisions(options, logits[:4000], np.zeros(4000), truth[:4000].astype(float))
    answers = answer(decisions, logits[4000:], multi_label=True)
    assert recall_score(truth[4000:, 1], answers.chosen[:, 1]) == pytest.approx(0.95, abs=0.02)
    assert (answers.chosen != answers.usual).any(axis=0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        *((form, {"a b": 0.9}) for form in ({"a b": "0.9"}, '{"a b": 0.9}', "{'a b': 0.9}")),
        *((form, {"1": 1.0, "0": 0.5}) for form in ({1: 1, 0: 0.5}, "{1: 1, 0: 0.5}")),
        *((form, {}) for form in (0, "0", "0.0", False, "false", "{}")),
    ],
)
def test_target_recall_is_read_however_it_is_sent(given, read):
    assert Settings(target_recall=given).target_recall == read


def test_check_refuses_a_target_that_cannot_be_kept(tmp_path, bert):
    def refuses(data, phrase, **settings):
        return phrase in json.dumps(check(data, model_name=bert, **settings)["errors"])

    data, tags = write_folder(tmp_path / "data", val=2), write_folder(tmp_path / "tags", multi_label=True)
    assert refuses(data, "must give each label a share", target_recall=0.9)
    assert refuses(data, "above 0 and at most 1", target_recall={"billing": 90})
    assert refuses(data, "Did you mean 'billing'?", target_recall={"biling": 0.9})
    assert refuses(data, "needs validation rows of 'login'", target_recall={"login": 0.9})
    assert refuses(tags, "Set one of them to 0", target_recall={"login": 0.9}, min_label_precision=0.9)
    write_numbers(tmp_path / "numbers.csv", 60)
    assert refuses(tmp_path / "numbers.csv", "no use for target_recall", task="regression", target_recall={"a": 0.9})
    warnings = check(data, model_name=bert, target_recall={"billing": 0.9})["warnings"]
    assert "can promise only 50.0%" in json.dumps(warnings)


def test_every_ranked_format_puts_the_answer_first(tmp_path, trained):
    model, text = shutil.copytree(trained / "model", tmp_path / "model"), "my invoice is wrong"
    manifest = read_json(model / "bertsmith.json")
    manifest["decisions"]["shifts"] = [0, 0, 100]
    (model / "bertsmith.json").write_text(json.dumps(manifest))
    texts = write_csv(tmp_path / "texts.csv", [["text"], [text]])

    (whole,) = predict(model, texts)
    scores = whole["scores"]
    assert whole["labels"] == ["login"] and list(scores) == LABELS and max(scores, key=scores.get) == "billing"
    order, score = ["login", "billing", "delivery"], pytest.approx(scores["login"], rel=1e-3)
    assert list(bertsmith.Predictor(model).predict(text, top_k=2)["scores"]) == order[:2]
    run("predict", model, texts, out=tmp_path / "answers.csv").ok()
    (row,) = read_csv(tmp_path / "answers.csv")
    assert [row[f"label_{place}"] for place in "123"] == order and float(row["confidence_1"]) == score
    with serving(model) as endpoint:
        assert [label for label, _ in endpoint.post({"text": text}).json()] == order
        assert endpoint.post({"inputs": [text], "parameters": {"top_k": 1}}).json()[0]["scores"] == {"login": score}
        assert endpoint.post(text, "text/csv").rows()[-1][1::2] == order
    with serving(model, response_format="huggingface") as endpoint:
        assert endpoint.post({"inputs": text}).json() == [{"label": "login", "score": score}]


def write_comments(path, count, seed):
    """One in eight is toxic, and the word that hints at it is in other rows too."""
    rng, rows = random.Random(seed), [("text", "label")]
    for index in range(count):
        is_toxic = index % 8 == 0
        hints = ["invoice" if rng.random() < (0.55 if is_toxic else 0.2) else "parcel" for _ in range(4)]
        rows.append((" ".join(hints + rng.choices(FILLER, k=8)), "toxic" if is_toxic else "clean"))
    return write_csv(path, rows)


@pytest.mark.slow
def test_a_job_reports_the_decision_that_it_serves_and_passes_its_target_on(tmp_path, bert):
    def train(name, data, **settings):
        log = run("train", data, out=tmp_path / name, **settings).ok()
        decisions = read_json(tmp_path / name / "model/bertsmith.json")["decisions"]
        return log, read_json(tmp_path / name / "results/metrics.json"), decisions

    def served(name):
        return [row["labels"][0] for row in predict(tmp_path / name / "model", test)]

    rows, test = write_comments(tmp_path / "train.csv", 480, 0), write_comments(tmp_path / "test.csv", 800, 1)
    truth = [row["label"] for row in read_csv(test)]
    job = {"model_name": bert, "epochs": 3, "lr": 2e-3, "folds": 2, "test_file": test}

    log, metrics, decisions = train("model", rows, **job)
    usual = served("model")
    assert decisions["shifts"][0] == 0 < decisions["shifts"][1]
    assert metrics["test"]["f1_macro"] == pytest.approx(f1_score(truth, usual, average="macro"))
    assert metrics["test"]["accuracy"] == pytest.approx(accuracy_score(truth, usual))
    assert [row["label_1"] for row in read_csv(tmp_path / "model/results/test_result.csv")] == usual
    assert log.values("val_f1_macro")[-1] in log.values("val_f1_macro")[:-1]  # as its epoch was measured

    log, metrics, decisions = train("model", rows, target_recall={"toxic": 0.9}, **job)
    answers, outcome = served("model"), metrics["target_recall"]
    assert outcome["labels"]["toxic"] == pytest.approx(
        {
            "target": 0.9,
            "support": 100,
            "recall": recall_score(truth, answers, pos_label="toxic"),
            "precision": precision_score(truth, answers, pos_label="toxic"),
            "recall_without": recall_score(truth, usual, pos_label="toxic"),
            "precision_without": precision_score(truth, usual, pos_label="toxic"),
        }
    )
    assert outcome["labels"]["toxic"]["recall"] > 0.8 and not log.values("tokens_per_second")
    assert outcome["f1_macro"] == metrics["test"]["f1_macro"] < outcome["f1_macro_without"]
    verdict = metrics["verdict"]
    scores = {name: figures["f1_macro"] for name, figures in verdict["baselines"].items()}
    assert verdict["unbeaten"] == [name for name, f1 in scores.items() if f1 >= outcome["f1_macro_without"]]
    assert "Aiming at 90.0%" in log.stdout and "Target recall" in (tmp_path / "model/results/report.html").read_text()
    assert bertsmith.evaluate(tmp_path / "model/model", test).metrics["target_recall"] == outcome

    again = {"model_name": tmp_path / "model/model", "epochs": 0}
    few = {"val_file": write_comments(tmp_path / "few.csv", 16, 2), **again}
    more = write_comments(tmp_path / "more.csv", 240, 3)
    assert train("few", more, **few)[2] == decisions
    assert train("off", more, target_recall=0, **few)[2] == decisions | dict.fromkeys(
        ["target_recall", "recall_thresholds"]
    )
    # It gives up so much F1 that it would lose to the earlier model, if it were judged with the target.
    assert train("all", more, target_recall={"toxic": 1}, val_file=test, **again)[2]["target_recall"] == {"toxic": 1}


@pytest.mark.slow
def test_a_multi_label_job_that_abstains_finds_what_it_was_asked_to(tmp_path, bert):
    data = write_folder(tmp_path / "data", 60, 80, multi_label=True)
    job = {"model_name": str(bert), "epochs": 0, "target_precision": 0.9}
    done = bertsmith.train(data, tmp_path / "out", target_recall={"login": 0.9}, **job)
    has_login = ["login" in row["label"] for row in read_csv(data / "val.csv")]
    answers = predict(done.model, data / "val.csv")
    assert recall_score(has_login, ["login" in row["labels"] for row in answers]) >= 0.9
    threshold = done.metrics["per_label"]["login"]["threshold"]
    assert all(("login" in row["labels"]) == (row["scores"]["login"] > threshold) for row in answers if row["labels"])
    assert any(row["abstained"] for row in answers) and not done.metrics["lacks"]
