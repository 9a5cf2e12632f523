"""What a job says of its model: the verdict, the report, the card, TensorBoard, and retraining."""

import random
import re
import shutil
import struct
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score
from tensorboardX.proto.event_pb2 import Event

from support.data import (
    FILLER,
    LABELS,
    messages,
    read_csv,
    read_json,
    write_csv,
    write_folder,
    write_job,
    write_messages,
)
from support.reference import weights_of
from support.running import predict, run
from support.tiny import as_fast_bert_saves

LEARNS = {"lr": 3e-3, "global_batch_size": 8, "dropout": 0}


class Page(HTMLParser):
    def __init__(self, out):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.source = (out / "results/report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.tone, self.headline = re.search(r'class="verdict (\w+)">\s*<h2>(.*?)<', self.source).groups()
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += f" {data}"


def test_the_report_opens_with_the_verdict_and_needs_nothing_else(trained):
    page, verdict = Page(trained), read_json(trained / "results/metrics.json")["verdict"]
    sections = ["95% interval", "TF-IDF", "Majority", "Learning curves", "Labels", "confused", "Calibration"]
    places = [page.text.index(phrase) for phrase in [*sections, "Confident mistakes", "Data warnings", "Settings"]]
    assert places[2:] == sorted(places[2:]) and places[0] < places[2]
    assert f"Macro F1 is {verdict['model']['f1_macro']:.3f}" in page.text and "cut to 16 tokens" in page.text
    assert verdict["baselines"]["majority"] == pytest.approx({"f1_macro": 1 / 6, "accuracy": 1 / 3})
    assert verdict["baselines"]["tfidf"]["accuracy"] > 0.8
    assert "svg" in page.tags and page.attributes.isdisjoint({"src", "href"})
    assert "cannot reproduce" in (trained / "model/model_out/README.md").read_text()


def test_a_manager_can_read_the_opening(trained):
    page, rows = Page(trained), read_csv(trained / "results/val_predictions.csv")
    matrix = confusion_matrix([row["ground_truth"] for row in rows], [row["predicted"] for row in rows])
    opening = page.text[: page.text.index("The score")]
    assert "gives it one of 3 labels" in opening and f"right for {matrix.trace() / 45:.1%} of the rows" in opening
    assert "rests on 45 labelled rows" in opening and "Next step" in opening and "F1" not in opening
    assert str(datetime.now(UTC).year) in opening and page.text.count("combines the two") == 1
    for label, counts in zip(LABELS, matrix, strict=True):
        assert " ".join([label, *(str(count or "·") for count in counts)]) in page.text


def test_only_a_model_with_nothing_amiss_is_green(tmp_path, out, bert):
    data = write_folder(tmp_path / "data", 150, 60)
    run("train", data, out=out, model_name=bert, epochs=6, **LEARNS).ok()

    def page_of(rows):
        run("evaluate", out / "model", write_messages(tmp_path / "new.csv", rows), out=tmp_path / "results").ok()
        return Page(tmp_path)

    assert page_of(messages(60, 2)).tone == "good"
    page = page_of([row for row in messages(60, 2) if row[1] != ["login"]])
    assert page.tone == "doubtful" and "not measured on 1 label" in page.headline and "login" in page.headline


def test_a_label_that_cannot_reach_its_precision_is_named_and_never_given(tmp_path, out, bert):
    data = tmp_path / "data"
    for name, seed in (("train", 0), ("val", 1)):  # each text comes once with the label 'luck' and once without
        rows = [(text, labels + luck) for text, labels in messages(70, seed, True) for luck in ([], ["luck"])]
        write_messages(data / f"{name}.csv", rows, multi_label=True)
    log = run("train", data, out=out, model_name=bert, min_label_precision=0.9, **LEARNS).ok().stdout
    metrics, page = read_json(out / "results/metrics.json"), Page(out)
    assert metrics["unreachable_labels"] == ["luck"] and "min_label_precision for 'luck'" in log
    assert page.tone == "bad" and "cannot reach a precision of 90.0% for &#39;luck" in page.headline
    answers = [each["labels"] for each in predict(out / "model", data / "val.csv")]
    assert not any("luck" in answer for answer in answers)
    for label in LABELS:
        right = [label in truth for (_, truth), answer in zip(rows, answers, strict=True) if label in answer]
        recall = sum(right) / sum(label in truth for _, truth in rows)
        assert sum(right) / len(right) >= 0.9 and metrics["per_label"][label]["recall_at_precision"] == recall


def test_a_wrong_label_is_shown_with_its_place_and_texts_stay_text(tmp_path, out, bert):
    names, attack = {"parcel": "<script>a</script>", "invoice": "[b](x) | {{ 7*7 }}"}, " <img src=x onerror=y>"
    rows = [(f"{cue} {word}{attack}", name) for word in FILLER * 3 for cue, name in names.items()]
    wrong = f"parcel parcel my{attack}"
    data = write_csv(tmp_path / "train.csv", [("text", "label", "key"), *((*row, "") for row in rows)]).parent
    write_csv(
        data / "val.csv",
        [
            ("text", "label", "key"),
            *((f"my {text}", name, "") for text, name in rows[:40]),
            (wrong, names["invoice"], "<T-7>"),
        ],
    )
    settings = {"run_text": "</title><b onclick=z>", "epochs": 6, "id_col": "key", **LEARNS}
    run("train", data, out=out, model_name=bert, **settings).ok()
    page, card = Page(out), (out / "model/model_out/README.md").read_text()
    assert f"<T-7> val.csv, row 42 {wrong} {names['invoice']} {names['parcel']}" in page.text
    assert "<mark>parcel</mark>" in page.source
    assert page.tags.isdisjoint({"script", "img"}) and page.attributes.isdisjoint({"onclick", "onerror"})
    assert "<" not in card and "[b](x)" not in card


def test_a_model_that_loses_to_a_baseline_is_called_out_and_min_score_fails_it(tmp_path, out, bert):
    data, weak = write_folder(tmp_path / "data", 60, 30), {"model_name": bert, "head_init": "random", "epochs": 1}
    result = run("train", data, out=out, min_score=0.9, **weak).refused("min_score", "report.html")
    assert "Warning: THE MODEL DOES NOT BEAT" in result.stdout and "Saved model" not in result.stdout
    assert "does not beat" in Page(out).text and not (out / "model").exists()
    assert "has finished before" in run("train", data, out=out, min_score=0.01, **weak).ok().stdout


@pytest.mark.parametrize("key", ["min_score", "target_precision"])
def test_a_target_needs_rows_to_be_judged_on(data, bert, key):
    run("check", data / "train.csv", model_name=bert, train_size=1, **{key: 0.9}).refused(key, "val_file")


def test_sparse_labels_lead_with_f1_and_mark_what_is_undefined(tmp_path, out, bert):
    labels, rng = [f"topic{index}" for index in range(50)], random.Random(0)

    def rows(count, positives):
        texts = (" ".join(rng.choices(FILLER, k=6)) for _ in range(count))
        return [(text, [labels[row % 50]] * (row < positives)) for row, text in enumerate(texts)]

    data = write_messages(tmp_path / "train.csv", rows(200, 90), multi_label=True).parent
    write_messages(data / "val.csv", rows(100, 49), multi_label=True)
    run("train", data, out=out, model_name=bert, epochs=2).ok()
    metrics, text = read_json(out / "results/metrics.json"), Page(out).text
    assert metrics["best_epoch"] == 2 and metrics["val"]["accuracy_thresh"] > 0.98
    assert metrics["per_label"]["topic49"].items() >= {"support": 0, "recall": None, "f1": None}.items()
    assert re.search(r"topic49 0 \S+ n/a n/a", text) and "Macro F1 is 0.0" in text and "accuracy_thresh" not in text


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_test_figures_are_those_of_the_served_answers(tmp_path, out, bert, multi_label):
    data, test = write_folder(tmp_path / "data", 60, 80, multi_label), messages(70, 2, multi_label)
    write_messages(data / "test.csv", test, multi_label)
    run("train", data, out=out, model_name=bert, test_file="test.csv", target_precision=0.9, epochs=2, **LEARNS).ok()
    metrics, answers = read_json(out / "results/metrics.json"), predict(out / "model", data / "test.csv")
    right = [each["labels"] == truth for each, (_, truth) in zip(answers, test, strict=True) if not each["abstained"]]
    assert 0 < len(right) < 70 and all(each["labels"] == [] for each in answers if each["abstained"])
    assert metrics["test"]["answered"] == len(right) / 70
    assert metrics["test"]["answered_precision"] == pytest.approx(sum(right) / len(right))
    cuts = read_json(out / "model/bertsmith.json")["decisions"]["thresholds"]
    scores = [list(each["scores"].values()) for each in answers]
    chosen = [[s > cuts[n] if multi_label else s == max(row) for n, s in enumerate(row)] for row in scores]
    expected = f1_score([[label in truth for label in LABELS] for _, truth in test], chosen, average="macro")
    assert metrics["test"]["f1_macro"] == metrics["verdict"]["model"]["f1_macro"] == pytest.approx(expected)
    assert "Abstaining" in Page(out).text


def test_neither_a_few_test_labels_nor_rows_meant_for_abstaining_decide_the_verdict(tmp_path, out, bert):
    data = write_folder(tmp_path / "data", 60)
    write_messages(data / "val.csv", [*messages(45, 1), *[("why", ["other"])] * 5])
    write_csv(data / "test.csv", [("text", "label"), ("parcel", "delivery"), ("why", "")])
    run("train", data, out=out, model_name=bert, test_file="test.csv", target_precision=0.9, epochs=0).ok()
    metrics = read_json(out / "results/metrics.json")
    assert (metrics["verdict"]["split"], metrics["verdict"]["rows"]) == ("val", 45)
    assert metrics["val"]["accuracy"] <= 0.9 and "unknown_abstained" in metrics["val"]


def test_tensorboard_events_go_where_the_job_has_the_folder(tmp_path, bert):
    write_folder(write_job(tmp_path, {"model_name": str(bert), "epochs": "2"}))
    (tmp_path / "output/tensorboard").mkdir(parents=True)
    result, found = run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).ok(), {}
    content = next((tmp_path / "output/tensorboard").glob("events.out.tfevents.*")).read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [found["val/loss", step] for step in range(3)] == pytest.approx(result.values("val_loss")[:3], rel=1e-5)


@pytest.mark.parametrize(("family", "head"), [("bert", "classifier"), ("roberta", "classifier.out_proj")])
def test_retraining_keeps_each_old_label_by_name(tmp_path, out, family, head):
    earlier = as_fast_bert_saves(tmp_path / "earlier", ["login", "gone", "billing"], family)
    data = write_folder(tmp_path / "data", 60, 30)
    for path in data.iterdir():
        path.write_text(path.read_text().replace("delivery", "api"))
    (data / "labels.csv").write_text("api\nbilling\nlogin")
    log = run("train", data, out=out, model_name=earlier, epochs=0).ok().stdout
    assert "Added: 'api'. Removed: 'gone'." in log
    before, after = torch.load(earlier / "model_out/pytorch_model.bin"), weights_of(out / "model/model_out")
    for name in (f"{head}.weight", f"{head}.bias"):
        assert torch.equal(after[name][1:], before[name][[2, 0]])
    metrics = read_json(out / "results/metrics.json")
    changes = {"kept": ["billing", "login"], "added": ["api"], "removed": ["gone"], "merged": []}
    assert metrics["label_changes"] == changes
    truth = [labels[0] for _, labels in messages(30, 1)]
    answers = [each["labels"][0] for each in predict(earlier, data / "val.csv")]
    truth, answers = zip(*(pair for pair in zip(truth, answers, strict=True) if pair[0] != "delivery"), strict=True)
    expected = [None, *f1_score(truth, answers, labels=["billing", "login"], average=None)]
    assert [row["earlier_f1"] for row in metrics["earlier_model"]["labels"]] == pytest.approx(expected)
    assert "Compared with the earlier model" in Page(out).text


def test_a_model_retrained_in_place_learns_its_new_label(tmp_path, out, bert):
    data = write_folder(tmp_path / "data", 90, 30)
    fewer = shutil.copytree(data, tmp_path / "fewer")
    for path in fewer.iterdir():
        path.write_text("".join(line for line in path.read_text().splitlines(True) if "billing" not in line))
    run("train", fewer, out=out, model_name=bert, **LEARNS).ok()
    run("train", data, out=out, model_name=out / "model", epochs=8, **LEARNS).ok()
    metrics = read_json(out / "results/metrics.json")
    assert metrics["label_changes"]["added"] == ["billing"] and metrics["per_label"]["billing"]["f1"] > 0.7
