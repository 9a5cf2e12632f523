"""Masked and causal language models, against transformers' own losses."""

import json
import math
import shutil

import numpy as np
import psutil
import pytest
import torch
import transformers

from bertsmith import Predictor, UserError
from bertsmith.data.store import Store
from bertsmith.errors import Findings
from bertsmith.files import local_inputs
from bertsmith.planning.given import resolve_settings
from bertsmith.planning.gpu_use import Cluster
from bertsmith.planning.plan import plan
from bertsmith.tasks.lm.task import VALIDATION, MaskedObjective
from support.data import read_json, write_csv, write_lines
from support.reference import update_error, weights_of
from support.running import check, predict, run, running
from support.serving import serving
from support.tiny import FAMILIES, make_tokenizer, save_language_model

SGD = {"optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "dropout": 0}


@pytest.fixture
def corpus(tmp_path):
    write_lines(tmp_path / "corpus/val.txt", 10, 1)
    return write_lines(tmp_path / "corpus/train.txt", 24).parent


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


def masker(tokenizer, seed=42):
    return MaskedObjective.of(seed, 0.15, tokenizer.mask_token_id, tuple(tokenizer.all_special_ids), len(tokenizer))


def stock_loss(model, tokenizer, path, epoch):
    """The whole file as one padded batch, with the model's own mean loss."""
    batch = tokenizer(path.read_text().splitlines(), padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, length in enumerate(batch["attention_mask"].sum(1)) if tokenizer.mask_token else ():
        given, asked, answers = masker(tokenizer).make_targets(
            batch["input_ids"][row, :length].numpy().copy(), row, epoch
        )
        batch["input_ids"][row, :length], labels[row] = torch.tensor(given), -100
        labels[row, asked] = torch.tensor(answers)
    return model(**batch, labels=labels).loss


@pytest.mark.parametrize("family", [*FAMILIES, "electra", "gpt2"])
def test_ragged_lines_give_the_update_and_the_perplexity_that_transformers_does(tmp_path, corpus, out, family):
    start, masked = save_language_model(tmp_path / "start", family), family != "gpt2"
    result = run(
        "train",
        corpus,
        out=out,
        model_name=start,
        mlm=masked,
        line_by_line="True",
        epochs=2,
        grad_accumulation_steps=5,
        **SGD,
    ).ok()
    assert ("padding-free forward pass agrees" in result.stdout) == (family in FAMILIES)
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(start).eval(),
        transformers.AutoTokenizer.from_pretrained(out / "model/model_out"),
    )
    optimizer, metrics = torch.optim.SGD(model.parameters(), lr=0.1), read_json(out / "results/metrics.json")
    for epoch in range(metrics["best_epoch"]):
        optimizer.zero_grad()
        (loss := stock_loss(model, tokenizer, corpus / "train.txt", epoch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert metrics["history"][epoch]["train_loss"] == pytest.approx(loss.item(), rel=1e-4)
    model.save_pretrained(tmp_path / "expected")
    assert update_error(*map(weights_of, (start, tmp_path / "expected", out / "model/model_out"))) < 1e-3
    expected = math.exp(stock_loss(model, tokenizer, corpus / "val.txt", VALIDATION).item())
    assert (
        metrics["val"]["perplexity"]
        == pytest.approx(expected, rel=1e-4)
        == pytest.approx(result.values("val_perplexity")[-1], rel=1e-4)
    )


def test_masks_follow_from_seed_epoch_and_row_in_berts_proportions():
    tokenizer = make_tokenizer("roberta")
    task, ids = masker(tokenizer), np.array(tokenizer("why is my parcel late " * 9)["input_ids"])
    posed = [task.make_targets(ids, row, 0) for row in range(300)]
    assert all(len(asked) == 30 and asked.min() > 0 and asked.max() < len(ids) - 1 for _, asked, _ in posed)
    given, answers = (np.concatenate(each) for each in zip(*((g[asked], a) for g, asked, a in posed), strict=True))
    assert [(given == tokenizer.mask_token_id).mean(), (given == answers).mean()] == pytest.approx(
        [0.8, 0.1], abs=0.015
    )
    others = [
        task.make_targets(ids, 0, 0),
        task.make_targets(ids, 0, 1),
        masker(tokenizer, 1).make_targets(ids, 0, 0),
        posed[1],
    ]
    assert [(each[0] == posed[0][0]).all() for each in others] == [True, False, False, False]


def stored_rows(data, model, scratch, **settings):
    inputs, findings = local_inputs(data), Findings()
    asked = resolve_settings(inputs, {"model_name": str(model), "train_size": 1, **settings}, findings)
    (candidate,) = plan(asked, inputs, Cluster(1, 0), scratch, findings).candidates
    store = Store(candidate.prepared.stores["train"])
    return [row.tolist() for row in store.tokens(np.arange(len(store))).token_ids]


def test_blocks_are_the_whole_text_cut_up_with_an_end_token_between_documents(tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr("bertsmith.tasks.lm.corpus.PIECE_CHARACTERS", 40)
    monkeypatch.setattr("bertsmith.data.formats.batches.BATCH_ROWS", 7)
    files = [write_lines(tmp_path / f"in/{name}.txt", 30, seed) for seed, name in enumerate(["a", "deep/b"])]
    files[0].write_text('{"text": 1}\tand\n \n\n' + files[0].read_text())
    tokenizer, rows = make_tokenizer("gpt2"), stored_rows(tmp_path / "in", gpt2, tmp_path, mlm=False, block_size=50)
    assert set(map(len, rows[:-1])) == {50}
    assert tokenizer.decode([token for row in rows for token in row]) == "<|endoftext|>".join(
        f.read_text() for f in files
    )
    table = write_csv(tmp_path / "rows.csv", [("id", "body"), (1, "one, two"), (2, ""), (3, "three")])
    (row,) = stored_rows(table, gpt2, tmp_path, task="causal_lm", text_col="body")
    assert tokenizer.decode(row) == "one, two<|endoftext|>three"


def test_a_bare_roberta_folder_trains_in_blocks_of_its_own_limit(tmp_path, out):
    start, folder = save_language_model(tmp_path / "start", "roberta"), tmp_path / "bare"
    folder.mkdir()
    shutil.copy(start / "config.json", folder)
    (folder / "vocab.json").write_text(json.dumps(make_tokenizer("roberta").get_vocab()))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    torch.save(weights_of(start), folder / "pytorch_model.bin")
    text = write_lines(tmp_path / "wiki.train.raw", 100)
    run("train", text, out=out, model_name=folder, mlm="True", block_size=-1, epochs=1).ok()
    assert read_json(out / "model/bertsmith.json")["max_seq_length"] == 512
    assert read_json(out / "results/metrics.json")["rows"]["val"] == 1
    run("check", text, model_name=folder, mlm="True", block_size=1024).refused("1024", "512")


def test_gpt2_from_scratch_on_japanese_files(tmp_path, out):
    data = tmp_path / "data"
    make_tokenizer("gpt2").save_pretrained(data / "tokenizer")
    for number in range(4):
        (data / f"章{number}の話.txt").write_text(f"猫が{number}匹、庭で寝ています。\n" * 50, encoding="utf-8")
    config = {"model_type": "gpt2", "n_positions": 768, "n_embd": 32, "n_layer": 1, "n_head": 2}
    (data / "small.json").write_text(json.dumps(config))
    job = {"task": "causal_lm", "model_config_file": "small.json", "tokenizer_name": "tokenizer"}
    run("train", data, out=out, max_seq_length=1024, **job).refused("1024", "768")
    assert check(data, **job)["plan"]["max_seq_length"] == 512
    run("train", data, out=out, max_seq_length=768, precision="bf16", grad_accumulation_steps=2, lr=1e-2, **job).ok()
    metrics, saved = read_json(out / "results/metrics.json"), read_json(out / "model/model_out/config.json")
    assert metrics["val"]["perplexity"] < metrics["start"]["perplexity"] / 1.5
    assert (saved["vocab_size"], saved["eos_token_id"]) == (257, 0)
    (data / "small.json").write_text(json.dumps(config | {"vocab_size": 100}))
    run("check", data, **job).refused("257", "100")
    (data / "small.json").write_text(json.dumps(config).replace("n_layer", "n_layers"))
    assert "Did you mean n_layer?" in str(check(data, **job)["errors"])


def test_settings_that_cannot_work_are_refused(corpus, bert, gpt2):
    run("check", corpus, model_name=bert, task="causal_lm").refused("cannot be used as a causal language model")
    run("check", corpus, model_name=gpt2, task="masked_lm").refused("cannot be used as a masked language model")
    run("check", corpus, model_name=gpt2, task="causal_lm", mlm=True).refused("mlm is true")
    (corpus / "train.txt").write_text("\n \n")
    run("check", corpus, model_name=gpt2, task="causal_lm").refused("train.txt", "no text")


def test_a_corpus_keeps_its_splits_apart_and_guesses_no_file(tmp_path, gpt2):
    job = {"task": "causal_lm", "model_name": gpt2}
    for name, count in (("ptb.train.txt", 9), ("ptb.valid.txt", 4), ("ptb.test.txt", 3)):
        write_lines(tmp_path / "ptb" / name, count)
    assert check(tmp_path / "ptb", **job)["rows"] == {"train": 9, "val": 4}
    (tmp_path / "parts.json").write_text(json.dumps({"train": [{"text": "one"}] * 2, "validation": [{"text": "two"}]}))
    assert check(tmp_path / "parts.json", **job)["rows"] == {"train": 2, "val": 1}
    for name in ("a.txt", "test-drive/b.txt", "c.test.txt", "d.md"):
        write_lines(tmp_path / "mixed" / name, 5)
    found = check(tmp_path / "mixed", **job)
    assert found["rows"] == {"train": 10} and "Not part of the corpus: 'd.md'" in str(found["warnings"])
    assert check(tmp_path / "mixed", train_file="*.md", **job)["rows"] == {"train": 5}
    write_csv(tmp_path / "mixed/reviews.csv", [["text"], ["one"]])
    run("check", tmp_path / "mixed", **job).refused("could each be")


def test_a_diverged_language_model_is_not_saved(corpus, out, gpt2):
    run("train", corpus, out=out, model_name=gpt2, task="causal_lm", lr=10).refused("diverged")
    assert not (out / "model").exists()


def test_a_masked_model_fills_masks_and_starts_a_classifier(tmp_path, corpus, data, out, bert):
    log = run("train", corpus, out=out, model_name=bert, task="masked_lm", max_seq_length=16, lr=3e-3).ok().stdout
    assert "no language-model head" in log and "perplexity" in (out / "results/report.html").read_text()
    (tmp_path / "new.txt").write_text("my [MASK] is late\n<mask> " + "why " * 40 + "[MASK]\n")
    short, long = predict(out, tmp_path / "new.txt")
    expected = transformers.pipeline("fill-mask", out / "model/model_out")("my [MASK] is late")
    assert short["fills"] == [
        [{"token": e["token_str"], "score": pytest.approx(e["score"], abs=1e-5)} for e in expected]
    ]
    assert short["completion"] == f"my {expected[0]['token_str']} is late" and not short["truncated"]
    assert long["truncated"] and list(map(len, long["fills"])) == [5, 0]
    with pytest.raises(UserError, match="no mask"):
        Predictor(out).predict("why")

    adapted = weights_of(out / "model/model_out")
    run("train", data, out=out, model_name=out / "model", epochs=0).ok()
    after = weights_of(out / "model/model_out")
    assert all(torch.equal(after[name], tensor) for name, tensor in adapted.items() if name.startswith("bert."))


def test_a_causal_model_continues_up_to_a_bound(corpus, out, gpt2):
    run("train", corpus, out=out, model_name=gpt2, task="causal_lm", block_size=40, epochs=10, lr=1e-2).ok()
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(out / "model/model_out"),
        make_tokenizer("gpt2"),
    )

    def greedy(text, count):
        ids = tokenizer(text)["input_ids"]
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        return tokenizer.decode(ids[-count:])

    texts = ["my", "why is my parcel", "late " * 30]
    with serving(out) as endpoint:
        answers = endpoint.post({"inputs": texts, "parameters": {"max_new_tokens": 6}}).json()
        assert [each["completion"] for each in answers] == [greedy(text[-34:], 6) for text in texts]
        assert [each["truncated"] for each in answers] == [False, False, True]
        assert endpoint.post("my", "text/plain").rows() == [["text", "completion"], ["my", greedy("my", 38)]]
        endpoint.post({"text": "my", "max_new_tokens": 10**6}).refused(400, "256")


def peak_mb(*arguments, **settings):

    with running(*arguments, **settings) as command:
        process, peak = psutil.Process(command.pid), 0
        while command.is_alive():
            try:
                peak = max(peak, process.memory_info().rss)
                process.wait(0.02)
            except psutil.Error:
                continue
        command.result().ok()
    return peak / 1e6


@pytest.mark.slow
@pytest.mark.long
def test_memory_stays_level_as_the_validation_set_grows(tmp_path):
    start = save_language_model(tmp_path / "start", "gpt2", vocab_size=30_000)
    write_lines(tmp_path / "train.txt", 2)

    def peak(rows):
        (tmp_path / "val.txt").write_text("x" * 64 * rows)
        return peak_mb(
            "train", tmp_path, out=tmp_path / str(rows), model_name=start, mlm=False, block_size=64, epochs=0
        )

    assert peak(1000) < peak(50) + 300  # all their logits would take 7,700


@pytest.mark.slow
@pytest.mark.long
def test_memory_stays_level_as_the_corpus_grows(tmp_path, gpt2):
    def peak(megabytes):
        (path := tmp_path / "train.txt").write_text("why is my parcel late today, I ask you?\n" * 25_000 * megabytes)
        return peak_mb("check", path, model_name=gpt2, task="causal_lm")

    assert peak(16) < peak(4) + 40  # as Python's integers, the further tokens would take 100
