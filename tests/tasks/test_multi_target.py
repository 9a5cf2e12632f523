"""Several answers for each text. What every task must do is in test_contract.py."""

import json
import re
from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from scipy import sparse
from scipy.stats import entropy
from sklearn.metrics import f1_score, r2_score
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import bertsmith
from bertsmith import METRIC_DEFINITIONS, Predictor, metric_definitions
from bertsmith.models.manifest import Abstention, Decisions, Manifest
from bertsmith.tasks.classification.postprocessing import postprocess
from bertsmith.tasks.multi_target.hierarchy import find_parents
from bertsmith.tasks.multi_target.pipeline import MultiTargetPipeline
from support.data import LABELS, TARGETS, read_csv, read_json, tickets, write_jsonl, write_records
from support.reference import update_error
from support.running import check, run
from support.serving import serving
from support.tiny import save_model

TEXT = "my invoice invoice is late late help help again"


@pytest.fixture
def job(job_of):
    return job_of("multi_target")


def metrics(out):
    return read_json(out / "results/metrics.json")


# Hierarchies


def pairs(*rows):
    return sparse.csr_array(np.array(rows))


@pytest.mark.parametrize(
    ("counts", "parents"),
    [
        (pairs([20, 0], [20, 0], [0, 20], [0, 0]), [0, 0, 1, -1]),
        (pairs([20, 1], [20, 0], [1, 20], [0, 20]), [0, 0, 1, 1]),
        (pairs([20, 9], [20, 0], [9, 20]), None),  # related, but not determined
        (pairs([500, 0], [0, 500], [8, 6]), None),  # "Other" is in both
        (pairs([500, 1], [500, 2]), None),  # the parent is nearly constant
        (sparse.csr_array(np.eye(2)[np.arange(60) % 2]), None),  # each label has one row
    ],
)
def test_only_a_column_that_determines_another_is_a_hierarchy(counts, parents):
    found = find_parents(counts)
    assert (found if found is None else found.tolist()) == parents


def reconciled(sizes, parents, seed=0, decisions=None):
    """Random logits. Returns each target's answers before and after."""
    rng, decisions = np.random.default_rng(seed), decisions or {}
    manifests = {
        name: Manifest(
            max_seq_length=8,
            labels=tuple(map(str, range(size))),
            parents=parents.get(name, {}),
            decisions=decisions.get(name, Decisions()),
        )
        for name, size in sizes.items()
    }
    before = [
        postprocess(own.decisions, False, 2 * rng.normal(size=(300, len(own.labels))), np.zeros(300))
        for own in manifests.values()
    ]
    after = MultiTargetPipeline.reconcile(manifests, before)
    return dict(zip(sizes, before, strict=True)), dict(zip(sizes, after, strict=True))


def test_the_answers_are_the_likeliest_chain_that_exists():
    parents = {"leaf": {"branch": (0, 0, 1, 2, 2), "root": (0, 0, 0, 1, 1)}, "branch": {"root": (0, 0, 1)}}
    before, after = reconciled({"root": 2, "leaf": 5, "branch": 3}, parents)
    chains = [(leaf, parents["leaf"]["branch"][leaf], parents["leaf"]["root"][leaf]) for leaf in range(5)]
    names = ("leaf", "branch", "root")
    for row in range(300):
        best = max(
            chains, key=lambda chain: np.prod([before[n].scores[row, at] for n, at in zip(names, chain, strict=True)])
        )
        assert tuple(after[name].chosen[row].argmax() for name in names) == best
    assert all(np.array_equal(before[name].scores, after[name].scores) for name in names)


@pytest.mark.parametrize("seed", range(5))
def test_no_answer_contradicts_a_parent_that_two_targets_share(seed):
    parents = {"brand": {"shop": (0, 1, 1, 0, -1)}, "kind": {"shop": (0, 0, 1, 1), "size": (0, 1, 0, 1)}}
    _, after = reconciled({"shop": 2, "size": 2, "kind": 4, "brand": 5}, parents, seed)
    labels = {name: own.chosen.argmax(axis=1) for name, own in after.items()}
    for child, own in parents.items():
        for parent, numbers in own.items():
            implied = np.take(numbers, labels[child])
            assert ((implied == labels[parent]) | (implied == -1)).all()


def test_a_parent_may_stand_alone_and_a_recalled_label_stands():
    abstains = Decisions(abstention=Abstention(target_precision=0.9, cutoff=0.7))
    sizes, parents = {"parent": 2, "child": 4}, {"child": {"parent": (0, 0, 1, 1)}}
    _, after = reconciled(sizes, parents, decisions=dict.fromkeys(sizes, abstains))
    kinds = set(zip(after["parent"].abstained, after["child"].abstained, strict=True))
    assert kinds == {(False, False), (False, True), (True, True)}
    _, after = reconciled(sizes, parents, decisions={"parent": abstains})
    assert after["parent"].abstained.any() and not after["child"].abstained.any()
    insists = abstains.model_copy(update={"recall_thresholds": (1.0, 1.0, 1.0, 0.3), "target_recall": {"3": 0.9}})
    before, after = reconciled(sizes, parents, decisions={"parent": abstains, "child": insists})
    assert not after["child"].abstained[before["child"].scores[:, 3] > 0.3].any()
    recalls = Decisions(recall_thresholds=(1.0, 0.05), target_recall={"1": 0.9})
    before, after = reconciled(sizes, parents, decisions={"parent": recalls})
    assert after["parent"].chosen[before["parent"].scores[:, 1] > 0.05, 1].all()


def test_a_parent_with_no_children_stands_alone():
    before, after = reconciled({"parent": 3, "child": 4}, {"child": {"parent": (0, 0, 1, 1)}})
    is_childless = before["parent"].chosen[:, 2]
    assert is_childless.any() and np.array_equal(after["parent"].chosen[:, 2], is_childless)
    assert np.array_equal(after["child"].abstained, is_childless)


@pytest.mark.slow
def test_a_class_that_is_withheld_is_scored_as_a_mistake(tmp_path, out, encoder):
    rows = [row | ({"topic": ""} if row["team"] == "login" else {}) for row in tickets(150)]
    path = write_records(tmp_path / "rows.csv", rows)
    job = {"model_name": encoder, "targets": ["team", "topic"], "epochs": 0, "folds": 0, "quantize": True}
    run("train", path, out=out, **job).ok()
    assert metrics(out)["lacks"] == {}
    withheld = Predictor(out).predict("password password my why", explain=True)["targets"]["topic"]
    assert withheld["abstained"] and withheld["labels"] == []

    new = [row | ({"topic": "billing late"} if row["team"] == "login" else {}) for row in tickets(60, 1)]
    log = run("evaluate", out, write_records(tmp_path / "new.csv", new), against=out, out=tmp_path / "new").ok().stdout
    answers = read_csv(tmp_path / "new/predictions.csv")
    accuracy = np.mean([row["topic/predicted"] == row["topic/ground_truth"] for row in answers])
    assert read_json(tmp_path / "new/metrics.json")["test"]["topic/accuracy"] == pytest.approx(accuracy)
    assert accuracy < 0.8 and "which count as wrong" in log


def test_a_job_finds_the_hierarchy_and_lists_the_rows_that_break_it(tmp_path, out, encoder):
    rows = tickets(120)
    for row in (7, 50):
        rows[row]["team"] = LABELS[(row + 1) % 3]
    path = write_records(tmp_path / "rows.csv", [*rows, dict.fromkeys(rows[0], "") | {"text": "why why parcel"}])
    log = run("train", path, out=out, model_name=encoder, targets=["topic", "team"], epochs=0, folds=2).ok().stdout
    assert "'topic' determines 'team'" in log and metrics(out)["hierarchies"] == [{"child": "topic", "parent": "team"}]
    suspects = read_csv(out / "results/suspect_labels.csv")
    assert [(each["row"], each["target"], each["predicted"]) for each in suspects[:2]] == [
        ("9", "team", LABELS[1]),
        ("52", "team", LABELS[2]),
    ]
    assert max(Counter((each["row"], each["target"]) for each in suspects).values()) == 1
    (to_label,) = read_csv(out / "results/to_label.csv")
    assert (to_label["text"], to_label["topic"], to_label["team"]) == ("why why parcel", "", "")

    mixed = [" ".join(words) for words in product(["invoice", "parcel", "password", "late", "today"], repeat=3)]
    for answers in (each["targets"] for each in Predictor(out).predict(mixed, top_k=1)):
        assert answers["topic"]["labels"][0].startswith(answers["team"]["labels"][0])
        assert [list(own["scores"]) for own in answers.values()] == [own["labels"] for own in answers.values()]
    assert all(
        row["topic/predicted"].startswith(row["team/predicted"])
        for row in read_csv(out / "results/val_predictions.csv")
    )


# The loss


def reference_loss(logits, rows, every_row, spans):
    """The mean over the targets of each one's mean over the rows that have it."""
    losses = []
    for name, span in spans.items():
        places = [place for place, row in enumerate(rows) if row[name] != ""]
        own, cells = logits[places, span], [rows[place][name] for place in places]
        column = [row[name] for row in every_row if row[name] != ""]
        if name == "price":
            losses.append(functional.mse_loss(own[:, 0], (torch.tensor(cells) - np.mean(column)) / np.std(column)))
        elif name == "tags":
            truth = torch.tensor([[float(tag in cell) for tag in ("help", "wrong")] for cell in cells])
            shares = [np.mean([tag in cell for cell in column]) for tag in ("help", "wrong")]
            scale = max(1, sum(entropy([share, 1 - share]) for share in shares))
            losses.append(2 * functional.binary_cross_entropy_with_logits(own, truth) / scale)
        else:
            truth = torch.tensor([sorted(set(column)).index(cell) for cell in cells])
            losses.append(functional.cross_entropy(own, truth) / max(1, entropy(list(Counter(column).values()))))
    return sum(losses) / len(losses)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", [{}, {"processes": 3}, {"grad_accumulation_steps": 8}], ids=str)
def test_with_a_third_of_the_cells_empty_the_update_is_a_plain_loops(tmp_path, arrangement):
    rows = [row for row in tickets(40, missing=1 / 3) if any(row[name] != "" for name in TARGETS)]
    path = write_records(tmp_path / "rows.csv", rows)
    job = {"targets": TARGETS, "train_size": 1, "dropout": 0, "optimizer_type": "sgd", "lr_schedule": "none"}
    job |= {"global_batch_size": len(rows), "head_init": "random", "model_name": save_model(tmp_path / "bert")}
    run("train", path, out=tmp_path / "start", lr=1e-12, epochs=1, **job).ok()
    run("train", path, out=tmp_path / "ours", lr=0.1, epochs=3, **job, **arrangement).ok()

    def standardised(folder):
        model = AutoModelForSequenceClassification.from_pretrained(folder / "model/model_out").eval()
        prices = [row["price"] for row in rows if row["price"] != ""]
        model.classifier.bias.data[-1] -= np.mean(prices)
        for weights in (model.classifier.weight, model.classifier.bias):
            weights.data[-1] /= np.std(prices)
        return model

    model = standardised(tmp_path / "start")
    start = {name: each.clone() for name, each in model.state_dict().items()}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "start/model/model_out")
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    spans = {"team": slice(0, 3), "topic": slice(3, 9), "tags": slice(9, 11), "price": slice(11, 12)}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        reference_loss(model(**inputs).logits, rows, rows, spans).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert update_error(start, model.state_dict(), standardised(tmp_path / "ours").state_dict()) < 1e-4


# Answers and scores


def test_each_target_answers_as_a_model_of_its_own_would(job):
    predictor = Predictor(job)
    prediction = predictor.predict(TEXT, explain=True)
    assert list(prediction) == ["targets", "truncated"] and list(prediction["targets"]) == list(TARGETS)
    team, topic, tags, price = prediction["targets"].values()
    assert (team["labels"], topic["labels"], tags["labels"]) == (["billing"], ["billing late"], ["help"])
    assert list(team) == ["labels", "scores", "abstained", "explanation"] and sum(
        team["scores"].values()
    ) == pytest.approx(1)
    assert price["interval"][0] < 1250 < price["interval"][1]
    assert [own["explanation"][0]["text"] for own in (team, tags, price)] == ["invoice", "help", "again"]
    assert predictor.targets["team"] == LABELS and predictor.targets["price"] == []
    nothing = predictor.predict("")["targets"]
    assert nothing["team"]["abstained"] and nothing["price"]["value"] is None


def logits_of(out, function=None):
    """As the manual reads them."""
    classify = pipeline("text-classification", str(out / "model/model_out"), top_k=None, function_to_apply=function)
    (outputs,) = classify(TEXT)
    return {each["label"]: each["score"] for each in outputs}


def test_plain_transformers_gives_every_targets_logits(job):
    logits = logits_of(job)
    assert max((name for name in logits if name.startswith("team/")), key=logits.get) == "team/billing"
    assert logits["price/value"] == pytest.approx(Predictor(job).predict(TEXT)["targets"]["price"]["value"], rel=1e-4)
    assert "| price | `11:12` |" in (job / "model/model_out/README.md").read_text()


def test_each_target_is_scored_on_the_rows_that_have_it(job):
    scores, rows = metrics(job), read_csv(job / "results/val_predictions.csv")

    def columns(name):
        return np.transpose(
            [(row[f"{name}/ground_truth"], row[f"{name}/predicted"]) for row in rows if row[f"{name}/ground_truth"]]
        )

    assert 30 < columns("price").shape[1] < len(rows)
    by_target = {name: own["val"] for name, own in scores["targets"].items()}
    assert by_target["team"]["f1_macro"] == pytest.approx(f1_score(*columns("team"), average="macro"))
    parts = [
        *(by_target[name]["f1_macro"] for name in ("team", "topic", "tags")),
        r2_score(*columns("price").astype(float)),
    ]
    assert scores["val"]["score"] == pytest.approx(np.mean(parts), abs=1e-5)
    assert {row["target"] for row in read_csv(job / "results/suspect_labels.csv")} == set(TARGETS)


def test_the_endpoint_keeps_the_targets_apart(job):
    with serving(job, output_labels_count=2) as endpoint:
        header, row = endpoint.post(f"text\n{TEXT}", "text/csv").rows()
        cells = dict(zip(header, row, strict=True))
        assert (cells["topic/label_1"], len(cells)) == ("billing late", 1 + 3 * 4 + 3)
        assert list(endpoint.post({"text": TEXT}).json()["targets"]) == list(TARGETS)
        (best,) = endpoint.post({"inputs": [TEXT], "parameters": {"top_k": 1}}).json()
        assert list(best["targets"]["team"]["scores"]) == ["billing"]
        endpoint.post({"inputs": [TEXT] * 60}).ok()
        exposed = endpoint.request("GET", "/metrics").text
    assert 'rows_answered_total{label="team/billing"} 63' in exposed
    assert float(re.search(r'drift_labels{target="team"} (.+)', exposed)[1]) > 0.5
    run("serve", job, port=0, response_format="huggingface").refused("room for one answer")


@pytest.mark.slow
def test_the_weakest_target_leads_and_min_score_holds_for_each(tmp_path, out, encoder):
    rng = np.random.default_rng(0)
    rows = [row | {"<b>luck;=": rng.choice(["a", "b"])} for row in tickets(90)]
    path = write_records(tmp_path / "rows.csv", rows)
    job = {"model_name": encoder, "targets": ["team", "<b>luck;="], "epochs": 0, "out": out}
    run("train", path, min_score=0.8, **job).refused("Target '<b>luck;=': The model is below min_score")
    log = run("train", path, min_score={"team": 0.8}, **job).ok().stdout
    page = (out / "results/report.html").read_text()
    assert "<b>luck" not in page and page.index("<p>&lt;b&gt;luck;=: Macro F1") < page.index("<p>team: Macro F1")
    assert metrics(out)["verdict"]["target"] == "<b>luck;="
    charted = {each["Name"]: re.findall(each["Regex"], log) for each in metric_definitions(targets=job["targets"])}
    assert float(charted["val:team/f1_macro"][-1]) == pytest.approx(metrics(out)["targets"]["team"]["val"]["f1_macro"])
    assert all(values for name, values in charted.items() if name.startswith("val:"))

    new = write_records(tmp_path / "new.csv", [row | {"<b>luck;=": rng.choice(["a", "b"])} for row in tickets(60, 1)])
    run("evaluate", out, new, min_score={"team": 0.8}).ok()
    run("evaluate", out, new, min_score=0.8).refused("Target '<b>luck;='")
    run("evaluate", out, new, min_score={"tem": 0.8}).refused("Did you mean 'team'?")
    partial = write_records(tmp_path / "teams.csv", tickets(60, 1))
    assert "Has no column '<b>luck;='" in run("evaluate", out, partial).ok().stdout
    run("evaluate", out, partial, min_score=0.1).refused("no row to score has a label")
    run("evaluate", out, new, label_col="team").refused("the model answers")


@pytest.mark.slow
def test_settings_for_one_target_are_its_own_and_are_inherited(tmp_path, encoder):
    first, second, third = (tmp_path / name for name in "abc")
    (tmp_path / "teams.txt").write_text("login\nbilling\ndelivery\n")
    path = write_records(tmp_path / "rows.csv", tickets(150, missing=0.2))
    own = {"target_precision": {"topic": 0.99}, "target_recall": {"tags": {"wrong": 0.95}}}
    job = {"label_file": {"team": str(tmp_path / "teams.txt")}, "class_weights": "balanced", "quantize": True}
    run("train", path, out=first, model_name=encoder, targets=TARGETS, epochs=0, **own, **job).ok()
    assert set(metrics(first)["int8"]["targets"]) == set(TARGETS) and metrics(first)["lacks"] == {}
    assert str(tmp_path) not in (first / "model/model_config.json").read_text()
    assert Predictor(first, engine="int8").predict(TEXT)["targets"]["team"]["labels"] == ["billing"]

    def promises(out):
        targets = read_json(out / "model/bertsmith.json")["targets"].items()
        keys = ("abstention", "target_recall")
        return {(name, key) for name, own in targets for key in keys if own["decisions"][key]}

    assert promises(first) == {("topic", "abstention"), ("tags", "target_recall")}
    assert Predictor(first).targets["team"] == ["login", "billing", "delivery"]

    newer = write_records(tmp_path / "newer.csv", tickets(150, 1, missing=0.2))
    job = {"model_name": first / "model", "folds": 0, "train_size": 0.6}
    run("train", newer, out=second, epochs=1, lr=1e-5, target_precision={"team": 0.9}, **job).ok()
    assert promises(second) == promises(first) | {("team", "abstention")}
    assert all(own["earlier_model"] for own in metrics(second)["targets"].values())

    # Two of its targets, in another order, keep their weights.
    run("train", newer, out=third, targets={"price": "regression", "team": "classification"}, epochs=0, **job).ok()
    before, after = (Predictor(each, engine="torch").predict(TEXT)["targets"] for each in (first, third))
    assert after["price"]["value"] == pytest.approx(before["price"]["value"], rel=1e-4)
    assert logits_of(third) == pytest.approx({name: logits_of(first)[name] for name in logits_of(third)}, rel=1e-3)
    compared = tmp_path / "compared"
    run("evaluate", second, write_records(tmp_path / "test.csv", tickets(60, 2)), against=third, out=compared).ok()
    against = {name for name, own in read_json(compared / "metrics.json")["targets"].items() if own["against"]}
    assert against == {"price", "team"}


@pytest.mark.slow
@pytest.mark.parametrize("column", ["team", "price"])
def test_a_target_is_retrained_and_compared_from_alone_to_among_others_and_back(tmp_path, encoder, column):
    one, several, last = (tmp_path / name for name in ("one", "several", "last"))
    files = [write_records(tmp_path / f"{seed}.csv", tickets(90, seed)) for seed in range(4)]
    alone = {"label_col": column, "task": TARGETS[column], "epochs": 0}
    promise = {"target_precision": 0.9} if column == "team" else {}
    run("train", files[0], out=one, model_name=encoder, **alone, **promise).ok()
    run("train", files[1], out=several, model_name=one / "model", targets=TARGETS, epochs=0).ok()
    run("train", files[2], out=last, model_name=several / "model", **alone).ok()

    first = logits_of(one, "none")
    assert {name: logits_of(several)[f"{column}/{name}"] for name in first} == pytest.approx(first, rel=1e-3)
    assert logits_of(last, "none") == pytest.approx(first, rel=1e-3)
    assert [name for name, own in metrics(several)["targets"].items() if own["earlier_model"]] == [column]
    assert metrics(last)["earlier_model"]
    assert bool(read_json(last / "model/bertsmith.json")["decisions"]["abstention"]) == bool(promise)

    run("evaluate", several, files[3], against=one, out=tmp_path / "a").ok()
    run("evaluate", one, files[3], against=several, out=tmp_path / "b").ok()
    by_target = read_json(tmp_path / "a/metrics.json")["targets"]
    assert [name for name, own in by_target.items() if own["against"]] == [column]
    reverse = read_json(tmp_path / "b/metrics.json")["against"]
    assert by_target[column]["against"]["score"] == pytest.approx(reverse["own_score"])


@pytest.mark.slow
def test_a_sole_target_loses_nothing_unasked_by_joining_others(tmp_path, out, encoder):
    one, rows = tmp_path / "one", tickets(120, 1)
    run("train", write_records(tmp_path / "a.csv", tickets(90)), out=one, model_name=encoder, label_col="team").ok()
    job = {"model_name": one / "model", "targets": ["tags", "team"]}
    fewer = write_records(tmp_path / "fewer.csv", [row for row in rows if row["team"] != "login"])
    run("check", fewer, **job).refused("Target 'team': The starting model has 'login'")
    write_records(tmp_path / "data/train.csv", [row | {"team": LABELS[(at + 1) % 3]} for at, row in enumerate(rows)])
    write_records(tmp_path / "data/val.csv", tickets(60, 2))
    run("train", tmp_path / "data", out=out, epochs=8, lr=5e-3, **job).refused("Target 'team': The model is clearly")
    unrelated = run("check", fewer, model_name=one / "model", targets=["tags", "topic"]).ok()
    assert "the heads are new" in unrelated.stdout


def test_retraining_does_not_turn_a_number_into_classes_unasked(job, tmp_path):
    path = write_records(tmp_path / "rows.csv", tickets(60, 5))
    stated = {"team": "classification", "price": "regression"}
    run("check", path, model_name=job / "model", targets=["team", "price"]).refused(json.dumps(stated))
    run("check", path, model_name=job / "model", targets=["price"]).refused('{"price": "regression"}')
    classes = run("check", path, model_name=job / "model", targets=dict.fromkeys(stated, "classification")).ok()
    assert "So its head is new" in classes.stdout


@pytest.mark.slow
def test_a_sole_target_hands_on_how_its_cells_are_read(tmp_path, out, encoder):
    cells = ["a/b", "a", "b", "", "[]"] * 12
    path = write_records(
        tmp_path / "rows.csv", [row | {"tags": cell} for row, cell in zip(tickets(60), cells, strict=True)]
    )
    run("train", path, out=out, model_name=encoder, targets=["tags"], label_separator="/", epochs=0, folds=0).ok()
    assert check(path, model_name=out / "model")["rows"]["train"] == 48
    assert check(path, model_name=out / "model", targets=["team", "tags"])["targets"]["tags"]["labels"] == ["a", "b"]


@pytest.mark.slow
def test_a_single_target_is_stored_and_answers_as_with_label_col(tmp_path, encoder):
    path = write_records(tmp_path / "rows.csv", tickets(45))
    for name, settings in {
        "a": {"targets": {"price": "regression"}},
        "b": {"task": "regression", "label_col": "price"},
    }.items():
        run("train", path, out=tmp_path / name, model_name=encoder, epochs=0, **settings).ok()
    one, other = (read_json(tmp_path / name / "model/bertsmith.json") for name in "ab")
    assert one == other and {"targets", "parents"}.isdisjoint(one)


@pytest.mark.slow
def test_a_target_may_have_no_validation_rows_or_next_to_none(tmp_path, out, encoder):
    write_records(tmp_path / "data/train.csv", tickets(60))
    write_records(tmp_path / "data/val.csv", [row | {"topic": "", "price": ""} for row in tickets(40, 1)])
    run("train", tmp_path / "data", out=out, model_name=encoder, targets=TARGETS, epochs=1, quantize=True).ok()
    assert metrics(out)["lacks"] == {} and metrics(out)["targets"]["price"]["verdict"] is None

    rows = [row | ({"topic": "", "price": ""} if place > 3 else {}) for place, row in enumerate(tickets(60))]
    path = write_records(tmp_path / "sparse.csv", rows)
    run(
        "train",
        path,
        out=out,
        model_candidates=[str(encoder), str(save_model(tmp_path / "bert"))],
        targets=TARGETS,
        epochs=1,
    ).ok()
    assert metrics(out)["lacks"] == {}


@pytest.mark.slow
@pytest.mark.long
def test_a_frame_with_gaps_trains_as_its_file_does(tmp_path, encoder):
    rows = tickets(60, missing=0.2)
    frame = pd.DataFrame(rows).replace("", None).astype({"price": float, "team": "category"})
    frame["tags"] = frame["tags"].map(json.loads, na_action="ignore")
    job = {"targets": TARGETS, "model_name": encoder, "epochs": 0, "folds": 2}
    from_frame = bertsmith.train(frame, tmp_path / "a", **job)
    from_file = bertsmith.train(write_records(tmp_path / "rows.csv", rows), tmp_path / "b", **job)
    assert from_frame.metrics["val"] == from_file.metrics["val"]

    new = pd.DataFrame(tickets(30, 1))
    answers = Predictor(from_frame.model).predict(new)
    assert (answers["team/predicted"] == new["team"]).mean() > 0.7 and answers["price/value"].dtype == float
    scores = bertsmith.evaluate(from_frame.model, new, min_score={"team": 0.5}).metrics["targets"]
    assert all(own["verdict"] for own in scores.values())


# Reading and checking


def test_an_empty_cell_is_missing_and_an_empty_list_is_not(tmp_path, bert):
    cells = ["a|b", "a", "b", "", "[]"] * 6
    rows = [
        {"text": row["text"], "team": row["team"], "tags": cell} for row, cell in zip(tickets(30), cells, strict=True)
    ]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/labels.csv").write_text("of\nanother\njob\n")
    write_records(tmp_path / "data/train.csv", rows)
    report = check(tmp_path / "data", model_name=bert, targets=["team", "tags"])
    assert report["ok"] and report["targets"]["tags"]["multi_label"] and not report["targets"]["team"]["multi_label"]
    assert "'tags' is empty in 6 rows. That is a missing label, and not a 0 or an empty list." in [
        each["message"] for each in report["notes"]
    ]


def test_typed_files_give_each_target_its_labels(tmp_path, bert):
    rows = [
        {"text": row["text"], "team": row["team"], "tags": json.loads(row["tags"]) if place else None}
        for place, row in enumerate(tickets(30))
    ]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    features = {"info": {"features": {"team": {"_type": "ClassLabel", "names": LABELS}}}}
    table = pa.Table.from_pylist([row | {"team": LABELS.index(row["team"])} for row in rows])
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "rows.parquet")
    one, other = (
        check(tmp_path / name, model_name=bert, targets=["team", "tags"]) for name in ("rows.jsonl", "rows.parquet")
    )
    assert one["targets"] == other["targets"] and one["targets"]["team"]["labels"] == LABELS


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"targets": ["team", "topik"]}, "No column 'topik'. Did you mean 'topic'?"),
        ({"targets": ["team", "empty"]}, "No row has a label for the target 'empty'"),
        ({"targets": ["team", "same"]}, "Target 'same': Every row has the one class '1'"),
        ({"targets": {"team": None, "same": "regression"}}, "Target 'same': Every row has the label 1"),
        ({"targets": {"team": "regression", "topic": ""}}, 'set in targets, as in {"team": TASK}'),
        ({"targets": ["team", "text"]}, "'text' is in both text_col and targets"),
        ({"targets": ["team", "topic"], "categorical_cols": "topic"}, "'topic' is in both the inputs and targets"),
        ({"targets": ["team", "topic"], "label_col": "team"}, "but label_col is set too"),
        ({"targets": ["team", "topic"], "task": "ner"}, "but task is ner"),
        ({"targets": {"team": "ner", "topic": ""}}, "must be classification or regression"),
        ({"targets": ["team", "topic"], "target_recall": {"login": 0.9}}, '{"COLUMN": {"login": 0.9}}'),
        ({"targets": TARGETS, "target_precision": {"price": 0.9}}, "the target 'price' is a number"),
        ({"targets": TARGETS, "min_score": {"team": 2}}, "must be less than or equal to 1"),
        ({"label_col": "team", "min_score": {"team": 0.5}}, "but targets is not set"),
        ({"targets": ["Team", "topic"], "categorical_cols": "team"}, "are the same column"),
        ({"label_col": "Team", "categorical_cols": "team"}, "are the same column"),
        ({"targets": ["a b", "a-b"]}, "differ only in punctuation"),
        ({"targets": ["a", "a/b"]}, "has the name of another's output"),
        ({"task": "multi_target"}, "targets is not set"),
    ],
)
def test_bad_targets_are_refused_before_a_model_is_loaded(tmp_path, bert, settings, phrase):
    path = write_records(tmp_path / "rows.csv", [row | {"empty": "", "same": 1} for row in tickets(30)])
    given = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in settings.items()}
    run("check", path, model_name=bert, **given).refused(phrase)


def test_each_task_has_its_own_metrics_within_a_tuners_limit():
    assert metric_definitions() == METRIC_DEFINITIONS and len(METRIC_DEFINITIONS) == 20
    assert {"val:rmse", "val:spearman"} <= {each["Name"] for each in metric_definitions("regression")}
    assert metric_definitions(targets='["a", "b"]') == metric_definitions(targets=["a", "b"])
    many = [each["Name"] for each in metric_definitions(targets=[f"Column {number}" for number in range(16)])]
    assert len(many) == 20 and "val:Column_15/f1_macro" in many
