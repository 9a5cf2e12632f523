"""A sentence-transformers model's prompt: which one applies, and that every reader of the saved model gets it."""

import json

import pytest
import torch
import transformers

from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.rows import Example
from bertsmith.models.config import load_tokenizer, save_tokenizer
from bertsmith.models.prompts import PROMPTS_FILE, find_prompt, has_prompt, with_prompt
from bertsmith.tasks.ner.featurizer import WORD_OFFSETS, WordFeaturizer
from support.data import LABELS, WORDS, messages, read_json, val_scores
from support.running import predict, run
from support.tiny import FAMILIES, make_config, make_tokenizer, save_sentence_encoder

PROMPT = f"{WORDS[0]} {WORDS[1]} "
TEXTS = [text for text, _ in messages(9, 1)]


def record(folder, prompts, default=None):
    (folder / PROMPTS_FILE).write_text(json.dumps({"prompts": prompts, "default_prompt_name": default}))
    return folder


def saved_with_prompt(folder, family):
    config = make_config(family)
    config.save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    plain = load_tokenizer(folder, config, 512, "")
    save_tokenizer(with_prompt(plain, PROMPT), folder)
    return plain, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "prompts", "default", "expected"),
    [
        ("any", {"a": "one: ", "classification": "two: "}, "a", "one: "),
        ("any", {"query": "one: ", "Classification": "two: "}, None, "two: "),
        ("any", {"query": "one: ", "document": ""}, None, ""),
        ("any", {"query": "one: ", "passage": "two: "}, None, "one: "),
        ("intfloat:e5-small-v2", {}, None, "query: "),
        ("models--intfloat--multilingual-e5-base/snapshots/ab12", {}, None, "query: "),
        ("multilingual-e5-large-instruct", {}, None, ""),
    ],
)
def test_which_prompt_applies(tmp_path, name, prompts, default, expected):
    make_config("bert").save_pretrained(folder := tmp_path / name)
    (folder / "vocab.txt").touch()
    assert find_prompt(record(folder, prompts, default)) == expected


@pytest.mark.parametrize("family", [*FAMILIES, "xlnet", "gpt2"])
def test_the_saved_tokenizer_gives_the_tokens_of_the_prompt_and_the_text(tmp_path, family):
    plain, saved = saved_with_prompt(tmp_path, family)
    assert has_prompt(saved, PROMPT) and not has_prompt(plain, PROMPT)
    for options in ({}, {"padding": True}, {"truncation": True, "max_length": 24}):
        assert dict(saved(TEXTS, **options)) == dict(plain([PROMPT + text for text in TEXTS], **options))
    space = " " if family in ("roberta", "gpt2") else ""  # which a pair's second text then gets too
    assert dict(saved(TEXTS[0], TEXTS[1])) == dict(plain(PROMPT + TEXTS[0], space + TEXTS[1]))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_every_window_has_the_prompt_and_no_word_moves(tmp_path, family):
    plain, saved = saved_with_prompt(tmp_path, family)
    config = FeatureConfig(max_seq_length=32, long_text="windows", max_windows=99)
    rows = [Example(" ".join(["I", *TEXTS]))]
    features = WordFeaturizer(saved, config)(rows).lists
    assert features[WORD_OFFSETS] == WordFeaturizer(plain, config)(rows).lists[WORD_OFFSETS]
    opening = plain(PROMPT.strip())["input_ids"][:-1]
    for (ids,) in (features["token_ids"], Featurizer(saved, config)(rows).lists["token_ids"]):
        assert len(ids) > 32 and all(ids[at : at + len(opening)] == opening for at in range(0, len(ids), 32))


@torch.no_grad()
def plain_scores(out, texts):
    folder = out / "model/model_out"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    return [pytest.approx(dict(zip(LABELS, row, strict=True)), abs=1e-3) for row in logits.softmax(1).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("is_built_in", [True, False])
def test_the_prompt_is_read_once_by_every_engine_and_after_retraining(data, tmp_path, out, is_built_in):
    start, first = record(save_sentence_encoder(tmp_path / "start"), {"a": PROMPT}, "a"), tmp_path / "first"
    if not is_built_in:  # a tokenizer that is written in Python has no template
        vocabulary = make_tokenizer("bert").get_vocab()
        (start / "tokenizer.json").unlink()
        (start / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
        (start / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertJapaneseTokenizer"}))
    run("train", data, out=first, model_name=start, epochs=0).ok()
    run("train", data, out=out, model_name=first / "model", epochs=0).ok()

    texts = TEXTS if is_built_in else [PROMPT + text for text in TEXTS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model/model_out")
    assert tokenizer(texts[0])["input_ids"] == make_tokenizer("bert")(PROMPT + TEXTS[0])["input_ids"]
    expected = plain_scores(out, texts)
    assert val_scores(first) == expected and val_scores(out) == expected
    assert [each["scores"] for each in predict(out, data / "val.csv")] == expected
    assert read_json(out / "results/metrics.json")["engine"] == ("onnx" if is_built_in else "torch")
    assert (PROMPT in (out / "model/model_out/README.md").read_text()) != is_built_in
