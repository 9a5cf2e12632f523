"""Finding entities in texts that are odd or very long."""

import io
import tracemalloc
from functools import cache

import numpy as np
import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bertsmith import Predictor
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import Example
from bertsmith.models.engine import ModelOutputs
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_export import save_tokenizer
from bertsmith.models.onnx_runtime import SavedTokenizer
from bertsmith.tasks.ner import pipeline
from bertsmith.tasks.ner.answers import EntityAnswers
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.ner.tags import decode, decode_parts, tag_names
from support.data import WORDS, messages
from support.tiny import make_tokenizer, save_tagger

INVISIBLE = "\0\x01\x7f\x8f\u200b\u200e\ufeff\xad"
ODD = [*INVISIBLE, " ", "\r\n", "\u0301", "\ufb01", "\u2026", "\u0130", "\U0001f642", "<added>", "<unk>", "why"]


@cache
def sentencepiece_rules():
    texts, model = (text for text, _ in messages(20)), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, vocab_size=40, hard_vocab_limit=False, minloglevel=2
    )
    return ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


@pytest.fixture(scope="module", params=["bert", "nmt", "sentencepiece", "stripping sentencepiece"])
def tokenizers(request, tmp_path_factory):
    """As torch's engine has it, and as ONNX Runtime's does."""
    precompiled = normalizers.Precompiled(sentencepiece_rules())
    stripping = [normalizers.Strip(), normalizers.NFKD(), normalizers.StripAccents(), precompiled]
    pieces = ["<unk>", "<pad>", "\u2581a", *(f"\u2581{word}" for word in WORDS)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.normalizer = {
        "bert": normalizers.BertNormalizer(),
        "nmt": normalizers.Nmt(),
        "sentencepiece": precompiled,
        "stripping sentencepiece": normalizers.Sequence(stripping),
    }[request.param]
    backend.add_tokens(["<added>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    save_tokenizer(tokenizer, folder := tmp_path_factory.mktemp("saved"), split_special_tokens=False)
    return tokenizer, SavedTokenizer(folder)


@given(st.lists(st.tuples(st.lists(st.sampled_from(ODD), max_size=4), st.text(INVISIBLE, max_size=2)), max_size=3))
def test_offsets_are_into_the_text_as_given(tokenizers, surroundings):
    text, expected = "", []
    for odd, invisible in surroundings:
        text += "".join(odd) + " " + invisible
        expected.append([len(text), len(text) + len("invoice")])
        text += "invoice "
    strips = isinstance(tokenizers[0].backend_tokenizer.normalizer, normalizers.Sequence)
    for tokenizer in tokenizers:
        features = WordFeaturizer(tokenizer, FeatureConfig(max_seq_length=512))([Example(text)])
        (words,), tokens = words_of(features, np.array([0])), features.tokens(np.array([0]))
        if not strips:  # or a space after a dropped first character would be stripped too
            assert tokens.token_ids[0].tolist() == (tokenizers[0](text)["input_ids"] or [tokenizer.pad_token_id])
        assert [span for span in words.tolist() if text[slice(*span)] == "invoice"] == expected


def assert_same(found, expected):
    assert [each[:3] for each in found] == [each[:3] for each in expected]
    assert [each[3] for each in found] == pytest.approx([each[3] for each in expected], abs=1e-5)


@pytest.mark.parametrize("is_lenient", [False, True])
def test_decoding_in_parts_changes_nothing(is_lenient):
    rng, words = np.random.default_rng(0), np.arange(120).reshape(-1, 2)
    for logits in rng.normal(size=(100, 60, 7)).astype(np.float32):
        parts = np.split(logits, np.sort(rng.integers(60, size=5)))
        assert_same(decode_parts(parts, words, is_lenient), decode(logits, words, is_lenient))


def test_a_text_that_is_tagged_in_parts_gets_the_same_entities(tmp_path, monkeypatch):
    predictor = Predictor(save_tagger(tmp_path))
    texts = ["my invoice", " ".join(text for text, _ in messages(200)), "", "why", "late parcel " * 200]

    def found():
        entities = (answer["entities"] for answer in predictor.predict(texts))
        return [[(each["start"], each["end"], each["label"], each["score"]) for each in row] for row in entities]

    whole = found()
    monkeypatch.setattr(pipeline, "MAX_LOGITS", 1)
    assert len(whole[1]) > 100
    for parts, expected in zip(found(), whole, strict=True):
        assert_same(parts, expected)


@pytest.mark.parametrize("rows", [1, 300])
def test_memory_does_not_grow_with_words_times_types(rows):
    labels = tuple(f"T{number}" for number in range(1000))
    manifest = Manifest(task="ner", labels=labels, max_seq_length=512, long_text="windows", max_windows=1024)
    tokenizer, words = make_tokenizer("bert"), 60_000

    def engine(tokens):
        is_invoice = np.concatenate(tokens.token_ids)[tokens.flat_positions()] == tokenizer.vocab["invoice"]
        logits = np.zeros((len(is_invoice), len(tag_names(labels))), np.float32)
        logits[np.arange(len(logits)), is_invoice.astype(int)] = 20
        return ModelOutputs(logits)

    tag = pipeline.EntityPipeline(manifest, WordFeaturizer(tokenizer, manifest), engine, [EntityAnswers(manifest)])
    tracemalloc.start()
    answers = list(tag([Example("why is my invoice " * (words // rows // 4))] * rows))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(len(answer["entities"]) for answer in answers) == words // 4
    assert peak < words * 2001 * 4 / 3
