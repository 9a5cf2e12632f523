"""The promises of the loop hold for every task and every kind of input."""

import pytest
from safetensors.torch import load_file

from support import planting
from support.data import read_json, write_entities, write_folder, write_lines, write_numbers, write_rich
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run
from support.tiny import save_language_model, save_model, save_tagger

pytestmark = pytest.mark.slow

KINDS = {
    "masked": {"task": "masked_lm", "line_by_line": True},
    "causal": {"task": "causal_lm", "block_size": 48},
    "head_tail": {"long_text": "head_tail", "max_seq_length": 10},
    "windows": {"long_text": "windows", "max_seq_length": 10, "multi_label": True},
    "pairs": {"text_pair_col": "reply", "max_seq_length": 20},
    "columns": {"numeric_cols": "amount", "categorical_cols": "team", "max_seq_length": 20},
    "regression": {"task": "regression", "head_init": "random"},
    "entities": {"task": "ner", "max_seq_length": 10},
    "adapters": {"task": "ner", "lora_rank": 2},
}


@pytest.fixture(params=KINDS)
def train(request, tmp_path, bert):
    kind, data, model = request.param, tmp_path / "data", bert
    if kind == "regression":
        # The saved head is in the labels' units. With large labels, its update would hide that of the encoder.
        write_numbers(data / "train.csv", 23, scale=0.005), write_numbers(data / "val.csv", 7, 1, scale=0.005)
        model = save_model(tmp_path / "start", labels=["LABEL_0"])
    elif KINDS[kind].get("task") == "ner":
        write_entities(data / "train.jsonl", 23), write_entities(data / "val.jsonl", 7, 1)
        model = save_tagger(tmp_path / "start")
    elif "task" in KINDS[kind]:
        write_lines(data / "train.txt", 23), write_lines(data / "val.txt", 7, 1)
        model = save_language_model(tmp_path / "start", "roberta" if kind == "masked" else "gpt2")
    elif kind == "windows":
        write_folder(data, 23, 7, multi_label=True)
    else:
        write_rich(data / "train.csv", 23), write_rich(data / "val.csv", 7, 1)

    def train(name, **options):
        settings = {"model_name": model, "global_batch_size": 7, "epochs": 2} | KINDS[kind] | options
        return run("train", data, out=tmp_path / name, **settings)

    return train


def all_weights(out):
    columns = out / "model/columns.safetensors"
    return weights_of(out / "model/model_out") | (load_file(columns) if columns.exists() else {})


def test_a_stopped_job_resumes_bit_for_bit(train, tmp_path):
    train("a", lr=1e-3).ok()
    assert train("b", lr=1e-3, **plant(planting.signal_in_update, 6)).status == 143
    assert "Resuming at update 5" in train("b", lr=1e-3).ok().stdout
    for path in (tmp_path / "a").glob("[mr]*/**/*.*"):
        assert path.read_bytes() == (tmp_path / "b" / path.relative_to(tmp_path / "a")).read_bytes(), path


def test_replicas_and_accumulation_give_the_same_update(train, tmp_path):
    config = {"optimizer_type": "sgd", "lr": 0.1, "dropout": 0}
    train("start", epochs=0, **config).ok()
    train("one", **config).ok()
    train("two", processes=2, grad_accumulation_steps=2, **config).ok()
    assert update_error(*(all_weights(tmp_path / name) for name in ("start", "one", "two"))) < 1e-4
    one, two = (read_json(tmp_path / name / "results/metrics.json")["val"] for name in ("one", "two"))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-5)


def test_a_row_of_1487_tokens_beside_columns_is_cut_and_the_job_resumes_exactly(tmp_path, bert):
    rows = write_rich(tmp_path / "rows.csv", 15)
    rows.write_text(rows.read_text() + f"{'late ' * 1485},why,3,d,delivery\n")
    job = {"model_name": bert, "numeric_cols": "amount", "categorical_cols": "team", "train_size": 1}
    job |= {"global_batch_size": 8, "epochs": 2, "max_seq_length": 512}
    assert "cut to 512 tokens" in run("train", rows, out=tmp_path / "a", **job).ok().stdout
    assert run("train", rows, out=tmp_path / "b", **job, **plant(planting.signal_in_update, 2)).status == 143
    assert "Resuming at update 1" in run("train", rows, out=tmp_path / "b", **job).ok().stdout
    unbroken, resumed = (all_weights(tmp_path / name) for name in "ab")
    assert all(unbroken[name].equal(resumed[name]) for name in unbroken)


def test_a_masked_model_that_runs_out_of_memory_splits_its_passes(tmp_path):
    start, text = save_language_model(tmp_path / "start", "bert"), write_lines(tmp_path / "train.txt", 32)
    job = {"model_name": start, "mlm": True, "line_by_line": True, "optimizer_type": "sgd", "dropout": 0, "lr": 0.1}
    run("train", text, out=tmp_path / "a", **job).ok()
    tight = run("train", text, out=tmp_path / "b", **job, **plant(planting.little_memory, 80, False, "LanguageModel"))
    assert "Out of memory" in tight.ok().stdout
    assert update_error(weights_of(start), *(all_weights(tmp_path / name) for name in "ab")) < 1e-4
