"""A job that names no model chooses one. Tiny encoders stand in for the shortlist, baked under its names."""

import random
import re
import shutil
from functools import partial

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification

from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.pooling import set_pooling
from bertsmith.models.stack import cut_layers
from bertsmith.planning.shortlist import ENCODERS
from bertsmith.tasks.classification.head import ClassHead
from bertsmith.tasks.regression.scorer import RMSE
from bertsmith.tasks.supervised.features import FrozenFeatures
from bertsmith.training import model_choice
from bertsmith.training.model_choice import cheapest_within_noise
from support import planting
from support.cases import CASES
from support.data import CUES, FILLER, LABELS, ROOT, read_csv, read_json, write_csv
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import check, run
from support.tiny import make_config, save_sentence_encoder

MINILM, E5 = ENCODERS


def blinded(folder, layer):
    """From that layer up, counted from 0, every text has the same features."""
    weights = load_file(folder / "model.safetensors")
    weights[f"encoder.layer.{layer}.output.LayerNorm.weight"].zero_()
    weights[f"encoder.layer.{layer}.output.LayerNorm.bias"].normal_()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def bake(folder, blind_from):
    """MiniLM has 3 layers and e5 has 6. Returns the job's environment."""
    for name, layer in blind_from.items():
        depth = 3 if name == MINILM else 6
        path = folder / "baked" / name.replace("/", ":")
        save_sentence_encoder(path, num_hidden_layers=depth, initializer_range=0.05)
        if layer is not None:
            blinded(path, layer)
    return {"BERTSMITH_BAKED_MODELS": folder / "baked"}


def use_cache(folder):
    """The hub's client has read its variables before a job is forked, and this machine may have the real models."""
    huggingface_hub.constants.HF_HUB_CACHE = str(folder)


def write_rows(path, count, noise=0.0, seed=0):
    """All different, and balanced. The labels of a share of them are shuffled."""
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        label = LABELS[len(rows) % 3]
        text = " ".join([CUES[label]] * 3 + rng.sample(FILLER, 4))
        rows[text] = label
    noisy = list(rows)[: round(noise * count)]
    rows |= zip(noisy, rng.sample([rows[text] for text in noisy], len(noisy)), strict=True)
    return write_csv(path, [("text", "label"), *rows.items()])


def metrics(out):
    return read_json(out / "results/metrics.json")


def chosen(out):
    (only,) = (each for each in metrics(out)["candidates"] if each["chosen"])
    return only["model"], only["layers"]


def errors(*values):
    return np.column_stack([np.square(values), np.ones(len(values))])


def test_a_lead_within_a_standard_error_goes_to_the_cheaper():
    rng = np.random.default_rng(0)
    best = rng.normal(size=400)
    close, far = 1.01 * rng.permutation(best), 1.2 * rng.permutation(best)
    tallies = [errors(*each) for each in (far, best, close, close)]
    assert cheapest_within_noise(RMSE, tallies, costs=[4, 8, 6, 12]) == 2
    assert cheapest_within_noise(RMSE, tallies, costs=[4, 6, 8, 12]) == 1
    # The same small lead is no noise if it holds on every row.
    assert cheapest_within_noise(RMSE, [errors(*1.01 * best), errors(*best)], costs=[4, 8]) == 1


@pytest.mark.parametrize("packed", [PackedOptions(), None], ids=["packed", "stock"])
def test_one_pass_gives_the_features_of_each_cut_model(packed):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(make_config("bert", num_hidden_layers=3)).eval()
    set_pooling(model, mean=True)
    ids = [np.array([2, 5, 6, 3, 2, 7, 3]), np.array([2, 8, 3])]
    tokens = Tokens(ids, window_lengths=[np.array([4, 3]), np.array([3])])
    with torch.no_grad():
        lower, whole = Classifier(model, packed).features_by_depth(tokens, [2, 3])
        torch.testing.assert_close(whole, Classifier(model).with_features(tokens)[1])
        cut_layers(model, 2)
        torch.testing.assert_close(lower, Classifier(model).with_features(tokens)[1])


@pytest.mark.parametrize("file", ["Makefile", "container/Dockerfile", "container/pipeline.yaml"])
def test_the_image_has_the_shortlist(file):
    assert f"{' '.join(ENCODERS)}\n" in (ROOT / file).read_text().replace('"', "")


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_the_encoder_and_the_depth_that_can_see_the_labels_are_chosen(tmp_path, out, task):
    env = bake(tmp_path, {MINILM: 0, E5: 5})
    CASES[task].write(tmp_path / "data")
    result = run(
        "train", tmp_path / "data", out=out, env=env, task=task, targets=CASES[task].settings.get("targets"), epochs=1
    ).ok()
    table = [(each["model"], each["layers"]) for each in metrics(out)["candidates"]]
    assert table == [(MINILM, 3), (MINILM, 2), (E5, 6), (E5, 4)]
    assert chosen(out) == (E5, 4) and f"The model is {E5}, 4 layers" in result.stdout
    saved = read_json(out / "model/model_config.json")
    assert (saved["model_name"], saved["layers"]) == (E5, 4)
    pooling_layers = 0 if task == "ner" else 1
    assert read_json(out / "model/model_out/config.json")["num_hidden_layers"] == 4 + pooling_layers
    assert f"{E5}, 4 layers (chosen)" in (out / "results/report.html").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_among_equals_the_cheapest_is_chosen_on_any_number_of_replicas(tmp_path):
    env, path = bake(tmp_path, {MINILM: None, E5: None}), write_rows(tmp_path / "rows.csv", 45)
    job = {"folds": 2, "epochs": 1, "dropout": 0, "optimizer_type": "sgd", "env": env}
    one, two = tmp_path / "1", tmp_path / "2"
    run("train", path, out=one, **job).ok()
    run("train", path, out=two, processes=2, **job).ok()
    assert {each["val"]["f1_macro"] for each in metrics(one)["candidates"]} == {1}
    assert chosen(one) == chosen(two) == (MINILM, 2)
    weights = [weights_of(each / "model/model_out") for each in (one, two)]
    assert update_error({name: 0 * each for name, each in weights[0].items()}, *weights) < 1e-4


@pytest.mark.slow
def test_what_is_given_limits_the_choice(tmp_path):
    env, path = bake(tmp_path, {MINILM: None, E5: None}), write_rows(tmp_path / "rows.csv", 45)

    def candidates(data=path, **settings):
        report = check(data, env=env, **settings)
        assert report["ok"]
        return [(each["model"], each["layers"]) for each in report["candidates"]]

    assert candidates(model_name=E5) == []
    assert candidates(model_candidates=[E5, MINILM]) == [(E5, None), (MINILM, None)]
    assert candidates(layers=2) == [(MINILM, 2), (E5, 2)]
    assert candidates(frozen_layers=4) == [(E5, 6), (E5, 4)]
    assert candidates(write_rows(tmp_path / "few.csv", 24)) == []
    assert candidates(frozen_layers=4, lora_rank=2) == []
    run("check", path, env=env, layers=7).refused("has 6 layers")


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["everything", "weights"])
def test_a_model_that_cannot_be_had_is_skipped(tmp_path, out, lacks):
    env = bake(tmp_path, {MINILM: None, E5: None})
    cached = tmp_path / f"models--{MINILM.replace('/', '--')}"
    shutil.move(tmp_path / "baked" / MINILM.replace("/", ":"), cached / "snapshots/0")
    (cached / "snapshots/0/model.safetensors").unlink()
    if lacks == "weights":  # as after `check`, which fetches none
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0")
    path = write_rows(tmp_path / "rows.csv", 45)
    run("train", path, out=out, env=env, before=partial(use_cache, tmp_path), epochs=0, folds=0).ok()
    assert [each["model"] for each in metrics(out)["candidates"]] == [E5, E5]
    assert f"{MINILM} is neither here nor to be had" in (out / "results/report.html").read_text()


def prefer(place, cache, stop_at=None):
    """As rounding might, between two that are close."""
    use_cache(cache)
    model_choice._pick = lambda job, *_: place % len(job.options)
    if stop_at:
        planting.signal_in_update(stop_at)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [0, 2])
def test_a_stopped_job_keeps_its_model(tmp_path, out, folds):
    path = write_rows(tmp_path / "rows.csv", 60)
    job = {"folds": folds, "global_batch_size": 8, "env": bake(tmp_path, {MINILM: None, E5: None})}
    run("train", path, out=tmp_path / "unbroken", **job, before=partial(prefer, -1, tmp_path)).ok()
    assert run("train", path, out=out, **job, **plant(planting.signal_in_probe)).status == 143
    assert run("train", path, out=out, **job, before=partial(prefer, -1, tmp_path, stop_at=3)).status == 143
    if not folds:  # nor does it need the others any more
        shutil.rmtree(tmp_path / "baked" / MINILM.replace("/", ":"))
    resumed = run("train", path, out=out, **job, before=partial(prefer, 0, tmp_path)).ok()
    assert "Resuming at update 2" in resumed.stdout
    assert chosen(out) == chosen(tmp_path / "unbroken") == (E5, 4)
    ours, unbroken = (weights_of(each / "model/model_out") for each in (out, tmp_path / "unbroken"))
    assert all(ours[name].equal(unbroken[name]) for name in unbroken)


def count_encoded_rows(cache, path):
    """Those whose features or frozen activations are computed."""
    use_cache(cache)
    original, features_of = Classifier.hidden_states, FrozenFeatures.of

    def count(rows):
        with path.open("a") as file:
            file.write("." * rows)

    def counted(self, tokens, depths):
        count(len(tokens.token_ids))
        return original(self, tokens, depths)

    def counted_features(self, store, rows):
        count(len(rows))
        return features_of(self, store, rows)

    Classifier.hidden_states = counted
    FrozenFeatures.of = counted_features


@pytest.mark.slow
def test_a_strong_probe_leaves_only_the_top_layers_to_train_and_no_row_is_encoded_again(tmp_path, out):
    job = {"folds": 3, "epochs": 2, "env": bake(tmp_path, {MINILM: 0, E5: 4})}
    planted = partial(count_encoded_rows, tmp_path, counter := tmp_path / "encoded")
    log = run("train", write_rows(tmp_path / "rows.csv", 90), out=out, before=planted, **job).ok().stdout
    assert chosen(out) == (E5, 4) and "only its top 2 layers" in log
    assert read_json(out / "model/model_config.json")["frozen_layers"] == 2
    assert len(counter.read_text()) == 90 * 3 + len(LABELS)  # by each encoder and the frozen layers; the names


def ruin_fine_tuning():
    """Each update turns the head's answers further the wrong way."""
    loss_sum = ClassHead.loss_sum
    ClassHead.loss_sum = lambda self, logits, *rest: loss_sum(self, logits.roll(1, 1), *rest)


@pytest.mark.slow
def test_folds_stop_fine_tuning_that_clearly_loses_and_the_probe_is_scored_on_all_rows(tmp_path, out):
    path, start = write_rows(tmp_path / "rows.csv", 120), save_sentence_encoder(tmp_path / "start")
    job = {"model_name": start, "lr": 0.01, "global_batch_size": 8, "epochs": 2, "before": ruin_fine_tuning}
    log = run("train", path, out=out, **job).ok().stdout
    assert "After 2 folds, fine-tuning is clearly behind" in log and log.count("epoch=2; step") == 2
    assert "without fine-tuning" in log and len(read_csv(out / "results/val_predictions.csv")) == 120
    assert metrics(out)["val"]["accuracy"] > 0.9 > metrics(out)["history"][-1]["val"]["accuracy"]
    assert "in the first 2 folds, and the linear probe" in log and metrics(out)["given_up_after"] == 2
    assert "of the first 2 folds" in (out / "results/report.html").read_text()
    first = metrics(out)["val"]
    assert "After 2 folds" in run("train", path, out=out, **job).ok().stdout and metrics(out)["val"] == first


@pytest.mark.slow
def test_each_fold_is_scored_by_the_model_that_the_others_choose(tmp_path, out):
    """With labels at random, the best of several models looks better than it is."""
    path = write_rows(tmp_path / "rows.csv", 90, noise=1)
    models = [str(save_sentence_encoder(tmp_path / f"m{size}", hidden_size=size)) for size in range(8, 32, 4)]
    log = run("train", path, out=out, model_candidates=models, epochs=0, folds=3).ok().stdout
    others = dict(re.findall(r"Without fold (\d) the choice would be (\S+),", log))
    assert others
    best = max(each["val"]["f1_macro"] for each in metrics(out)["candidates"])
    score = metrics(out)["verdict"]["model"]["f1_macro"]
    assert score == metrics(out)["val"]["f1_macro"] < best

    def likeliest(folder):
        rows = read_csv(folder / "results/val_predictions.csv")
        return [max(LABELS, key=lambda label: float(row[f"score_{label}"])) for row in rows]

    truth = [row["label"] for row in read_csv(path)]
    assert f"It would be {f1_score(truth, likeliest(out), average='macro'):.3f} without" in log
    # The predictions and the calibration are still the saved model's own.
    run("train", path, out=tmp_path / "named", model_name=chosen(out)[0], epochs=0, folds=3).ok()
    assert likeliest(tmp_path / "named") == likeliest(out)
    manifests = [read_json(each / "model/bertsmith.json") for each in (out, tmp_path / "named")]
    assert manifests[0]["decisions"] == manifests[1]["decisions"]


@pytest.mark.slow
def test_validation_rows_have_no_say_in_the_choice(tmp_path):
    env = bake(tmp_path, {MINILM: None, E5: None})
    write_rows(tmp_path / "data/train.csv", 60, noise=0.5)
    for seed in (1, 2):
        write_rows(tmp_path / "data/val.csv", 40, noise=1, seed=seed)
        run("train", tmp_path / "data", out=tmp_path / str(seed), env=env, epochs=0).ok()
    assert metrics(tmp_path / "1")["candidates"] == metrics(tmp_path / "2")["candidates"]


@pytest.mark.slow
def test_rows_of_one_group_do_not_vouch_for_each_other(tmp_path, out):
    """Each group has a label at random, and words of its own."""
    rng, rows = random.Random(0), []
    for group in range(24):
        words, label = rng.sample(FILLER, 5), rng.choice(LABELS)
        rows += [(" ".join([*rng.sample(words, 5), extra]), label, group) for extra in rng.sample(FILLER, 6)]
    path = write_csv(tmp_path / "rows.csv", [("text", "label", "user"), *rows])
    job = {"env": bake(tmp_path, {MINILM: None, E5: 0}), "epochs": 0, "folds": 0}
    run("train", path, out=tmp_path / "leaky", **job).ok()
    run("train", path, out=out, group_col="user", **job).ok()
    leaky, honest = (metrics(each)["candidates"][0]["val"]["f1_macro"] for each in (tmp_path / "leaky", out))
    assert honest < 0.4 and leaky > 0.5


@pytest.mark.slow
def test_a_candidate_that_has_learned_the_training_rows_is_compared_on_the_validation_rows(trained, out, bert):
    report = run("train", trained / "data", out=out, model_candidates=[str(bert), str(trained / "model")], epochs=0)
    assert f"linear probes, on {metrics(out)['rows']['val']} rows" in report.ok().stdout


@pytest.mark.slow
def test_a_new_candidate_reopens_the_choice(tmp_path, out):
    path = write_rows(tmp_path / "rows.csv", 45)
    job = {"out": out, "epochs": 0, "folds": 0, "before": partial(use_cache, tmp_path)}
    run("train", path, env=bake(tmp_path, {E5: None}), **job).ok()
    log = run("train", path, env=bake(tmp_path, {MINILM: None}), **job).ok().stdout
    assert chosen(out) == (MINILM, 2) and "skipped" not in log

    first, blind = (save_sentence_encoder(tmp_path / name, num_hidden_layers=1) for name in "ab")
    run("train", path, model_candidates=[str(blinded(blind, 0)), str(first)], **job).ok()
    log = run("train", path, model_candidates=[MINILM, str(first)], env=bake(tmp_path, {}), **job).ok().stdout
    assert chosen(out)[0] == MINILM and "has begun with it" not in log


@pytest.mark.slow
def test_a_rare_label_has_a_say_in_a_large_file(tmp_path, out):
    rng = random.Random(0)
    rows = [(" ".join(rng.sample(FILLER, 6)), "usual") for _ in range(12_000)]
    rows += [(" ".join([CUES[LABELS[0]]] * 3 + rng.sample(FILLER, 3)), "rare") for _ in range(12)]
    path = write_csv(tmp_path / "rows.csv", [("text", "label"), *rows])
    run("train", path, out=out, env=bake(tmp_path, {MINILM: 0, E5: None}), epochs=0).ok()
    assert chosen(out)[0] == E5
