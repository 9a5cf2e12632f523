"""ONNX Runtime gives torch's answers, without torch."""

import json
import shutil
import sys
from functools import partial
from importlib.metadata import distribution

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import Predictor, UserError
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.rows import Example
from support.data import LABELS, ROOT, WORDS, messages, read_csv, read_json, write_folder, write_rich
from support.running import predict, run, run_cold
from support.tiny import FAMILIES, make_tokenizer, save_model, save_sentence_encoder

TEXTS = [text for text, _ in messages(40, seed=5, longest=60)] + ["", "[SEP] <s> </s>", "\u4f60\u597d \U0001f642"]
QUICK = {"epochs": 0, "max_seq_length": 24}


def scores(predictions):
    return np.array([list(each["scores"].values()) for each in predictions])


def assert_engines_agree(model, inputs):
    ours, theirs = (Predictor(model, engine=engine).predict(inputs) for engine in ("onnx", "torch"))
    assert scores(ours) == pytest.approx(scores(theirs), abs=1e-4) and np.ptp(scores(theirs), axis=0).max() > 0.05
    assert [each | {"scores": None} for each in ours] == [each | {"scores": None} for each in theirs]
    return ours


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    data, start = write_folder(folder / "data", train=150, val=90), save_sentence_encoder(folder / "start")
    log = run("train", data, out=folder, model_name=start, lr=3e-3, epochs=6, quantize=True).ok().stdout
    (folder / "log").write_text(log)
    return folder


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "xlnet"])
def test_each_family_exports_and_abstains_alike(tmp_path, out, family):
    data = write_folder(tmp_path / "data", train=60, val=60)
    start = save_model(tmp_path / "start", family)
    log = run("train", data, out=out, model_name=start, target_precision=0.9, quantize=True, **QUICK).ok().stdout
    assert "Exported the model to ONNX" in log, log[-600:]
    assert_engines_agree(out / "model", TEXTS)
    int8, fp32 = (scores(Predictor(out / "model", engine=engine).predict(TEXTS)) for engine in ("int8", "onnx"))
    assert np.abs(int8 - fp32).mean() < 0.03


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_windows_pairs_and_columns_agree(tmp_path, out, bert, pooling):
    write_rich(tmp_path / "data/train.csv", 60), write_rich(tmp_path / "data/val.csv", 40, 1)
    inputs = {"text_pair_col": "reply", "numeric_cols": "amount", "categorical_cols": "team", "long_text": "windows"}
    run("train", tmp_path / "data", out=out, model_name=bert, pooling=pooling, max_windows=3, **inputs | QUICK).ok()
    rows = read_csv(write_rich(tmp_path / "new.csv", 30, 2))
    rows += [rows[0] | {"text": "late parcel " * 9000}, rows[1] | {"team": "unseen", "amount": None}]
    assert any(each["truncated"] for each in assert_engines_agree(out / "model", rows))


def test_the_distance_from_the_centroids_agrees(tmp_path, out, bert):
    data = write_folder(tmp_path / "data", train=60, val=60, multi_label=False)
    run("train", data, out=out, model_name=bert, target_precision=0.9, long_text="windows", **QUICK).ok()
    manifest = read_json(out / "model/bertsmith.json")
    manifest["decisions"]["abstention"] = {"target_precision": 0.9, "cutoff": 0.2, "distance_weight": 20}
    (out / "model/bertsmith.json").write_text(json.dumps(manifest))
    assert {each["abstained"] for each in assert_engines_agree(out / "model", TEXTS[:40])} == {True, False}


def test_multi_label_thresholds_and_explanations_agree(tmp_path, out, bert):
    run("train", write_folder(tmp_path / "data", 60, 60, multi_label=True), out=out, model_name=bert, **QUICK).ok()
    assert_engines_agree(out / "model", TEXTS)
    ours, theirs = (Predictor(out / "model", engine=each).predict(TEXTS[0], explain=True) for each in ("onnx", "torch"))
    assert [span["text"] for span in ours["explanation"]] == [span["text"] for span in theirs["explanation"]]


def test_int8_is_scored_and_chosen_by_the_validation_rows(quantized):
    from sklearn.metrics import f1_score

    metrics, rows = read_json(quantized / "results/metrics.json"), read_csv(quantized / "data/val.csv")
    answers = Predictor(quantized / "model", engine="int8").predict([row["text"] for row in rows])
    expected = f1_score([row["label"] for row in rows], [each["labels"][0] for each in answers], average="macro")
    assert metrics["int8"]["f1_macro"] == pytest.approx(expected)
    assert metrics["int8"]["f1_macro_fp32"] == pytest.approx(metrics["val"]["f1_macro"])
    assert metrics["int8"]["change"] > -0.005 and Predictor(quantized / "model").engine == "int8"
    assert "int8 is the default" in (quantized / "log").read_text()
    assert "Quantized to int8" in (quantized / "results/report.html").read_text()


def test_an_int8_answer_does_not_depend_on_its_batch(quantized):
    predictor = Predictor(quantized / "model", engine="int8")
    alone = scores(map(predictor.predict, TEXTS))
    assert scores(predictor.predict(TEXTS)) == pytest.approx(alone, abs=1e-6)
    assert scores(predictor.predict(TEXTS[::-2])) == pytest.approx(alone[::-2], abs=1e-6)
    assert np.abs(alone - scores(Predictor(quantized / "model", engine="onnx").predict(TEXTS))).max() > 1e-4


def spoil(what):
    from bertsmith.models import onnx_export

    def noisy(function, *arguments):
        graph = function(*arguments) or arguments[0]
        for each in graph.graph.initializer:
            if each.data_type == each.FLOAT and each.dims and (what == "trace" or each.name.endswith("scales")):
                each.raw_data = (-np.frombuffer(each.raw_data, np.float32)).tobytes()
        return graph

    if what == "raise":
        onnx_export.trace = lambda *_: 1 / 0
    else:
        setattr(onnx_export, what, partial(noisy, getattr(onnx_export, what)))


@pytest.mark.parametrize(
    ("fault", "phrase", "engine"),
    [
        ("raise", "division by zero", "torch"),
        ("trace", "differ from torch", "torch"),
        ("quantize", "fp32 stays", "onnx"),
    ],
)
def test_a_bad_export_is_not_used_and_fails_no_job(quantized, out, fault, phrase, engine):
    shutil.copytree(quantized / "model", out / "model")  # whose export must not outlive it
    job = {"finetuned_model": quantized / "model", "epochs": 0, "quantize": True}
    assert phrase in run("train", quantized / "data", out=out, before=partial(spoil, fault), **job).ok().stdout
    assert (out / "model/onnx").exists() == (engine == "onnx")
    assert f"the {engine} engine" in run("predict", out / "model", quantized / "data/val.csv").ok().stderr


def test_an_engine_that_cannot_be_had_is_refused(trained):
    file = trained / "data/val.csv"
    run("predict", trained / "model", file, engine="int8").refused("--quantize true")
    run("predict", trained / "model", file, engine="fast").refused("'auto', 'torch', 'onnx', 'int8'")
    with pytest.raises(UserError, match="only on a CPU"):
        Predictor(trained / "model", "cuda", engine="onnx")


def test_the_serving_images_packages_are_enough(trained, tmp_path):
    (tmp_path / "bertsmith").symlink_to(ROOT / "code/bertsmith")
    for pin in (ROOT / "container/requirements-serving.txt").read_text().splitlines()[1:]:
        package = distribution(pin.split("==")[0])
        for name in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            (tmp_path / name).symlink_to(package.locate_file(name))
    command = ["env", f"PYTHONPATH={tmp_path}", sys.executable, "-S", "-m", "bertsmith"]
    arguments = ("predict", trained / "model", trained / "data/val.csv")
    lines = run_cold(*arguments, command=command, format="jsonl", explain=True).ok().stdout.splitlines()
    expected = predict(*arguments[1:], engine="torch")
    assert scores(map(json.loads, lines)) == pytest.approx(scores(expected), abs=1e-4)
    run_cold(*arguments, command=command, engine="torch").refused("full image")
    run_cold("check", trained / "data", command=command).refused("full image")


def test_predicting_imports_neither_torch_nor_transformers(trained):
    script = "import bertsmith, sys; bertsmith.Predictor(sys.argv[1]).predict('a'); print(*sys.modules)"
    modules = run_cold("-c", script, trained / "model", command=[sys.executable]).ok().stdout.split()
    assert "onnxruntime" in modules and not {"torch", "transformers", "scipy", "pandas"} & set(modules)


@pytest.mark.parametrize("name", ["model_out/model.safetensors", "model_out/tokenizer.json", "onnx/model.onnx_data"])
def test_a_damaged_or_missing_file_is_refused(trained, tmp_path, out, name):
    model, file = shutil.copytree(trained / "model", tmp_path / "model"), trained / "data/val.csv"
    with (model / name).open("r+b") as damaged:
        damaged.seek((model / name).stat().st_size // 2)
        damaged.write(b"\1" * 4)
    for command in (("predict", model, file), ("evaluate", model, file), ("serve", model, "--port", 0)):
        run(*command).refused(name, "checksum")
    if name.startswith("model_out"):
        run("train", trained / "data", out=out, finetuned_model=model).refused(name, "checksum")
    (model / name).unlink()
    run("predict", model, file).refused(name.rpartition("/")[2])


def test_the_export_and_the_card_may_go_but_not_the_manifest(trained, tmp_path):
    model, file = shutil.copytree(trained / "model", tmp_path / "model"), trained / "data/val.csv"
    shutil.rmtree(model / "onnx"), (model / "model_out/README.md").write_text("Ours")
    assert Predictor(model).engine == "torch"
    (model / "bertsmith.json").unlink()
    run("predict", model, file).refused("bertsmith.json is missing")
    assert Predictor(shutil.copytree(model / "model_out", tmp_path / "plain")).labels == LABELS


def test_weights_that_are_not_finite_give_no_answer(tmp_path, data):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(save_model(tmp_path / "m", labels=LABELS))
    model.classifier.bias.data[1] = float("nan")
    model.save_pretrained(tmp_path / "m")
    assert "NaN" not in run("predict", tmp_path / "m", data / "val.csv", format="jsonl").refused("not finite").stdout
    run("serve", tmp_path / "m", port=0).refused("not finite")


TOKENIZERS = {family: make_tokenizer(family) for family in ("bert", "roberta", "xlm-roberta")}
STRETCHES = st.tuples(st.sampled_from([*WORDS[:4], " ".join(WORDS[:9]), " ", "x", "\u4f60"]), st.integers(0, 900))
LONG_TEXTS = st.lists(STRETCHES, max_size=4).map(lambda stretches: " ".join(f"{s} " * n for s, n in stretches))


@given(
    st.sampled_from(sorted(TOKENIZERS)),
    st.sampled_from(["truncate", "head_tail", "windows"]),
    LONG_TEXTS,
    st.none() | LONG_TEXTS,
)
def test_tokenizing_only_the_ends_of_a_long_text_changes_no_token(family, long_text, text, pair):
    config = FeatureConfig(
        max_seq_length=15, long_text=long_text, max_windows=3, text_pair_col=None if pair is None else "pair"
    )
    ends, whole = (
        Featurizer(TOKENIZERS[family], config, every)([Example(text, pair or "")]) for every in (False, True)
    )
    assert (ends.lists, ends.truncated) == (whole.lists, whole.truncated)


def test_the_middle_of_a_huge_text_is_not_tokenized():
    featurize = Featurizer(TOKENIZERS["roberta"], FeatureConfig(max_seq_length=16), counts_all=False)
    assert featurize([Example("late parcel " * 500_000)]).full_lengths[0] < 100
    assert featurize([Example("late parcel " * 500 + " " * 10**6)]).full_lengths[0] < 100
