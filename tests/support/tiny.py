"""Tiny models of each family, with random weights and real tokenizers. Nothing is downloaded."""

import io
import json

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.data import WORDS, messages, read_json
from support.reference import weights_of

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def make_tokenizer(family):
    if family in ("roberta", "gpt2"):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        if family == "gpt2":
            return transformers.GPT2Tokenizer(vocab=numbered(["<|endoftext|>", *alphabet]), merges=[])
        return transformers.RobertaTokenizer(vocab=numbered(ROBERTA_SPECIALS + alphabet), merges=[])
    if family == "xlm-roberta":
        pieces = ROBERTA_SPECIALS + [f"\u2581{word}" for word in WORDS]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if family == "xlnet":
        pieces = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", *(f"\u2581{word}" for word in WORDS)]
        return transformers.XLNetTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if family == "modernbert":
        backend = Tokenizer(models.WordLevel(numbered(BERT_SPECIALS + WORDS), unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        specials = dict(
            zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], BERT_SPECIALS, strict=False)
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)
    kind = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
    return kind(vocab=numbered(BERT_SPECIALS + WORDS))


def make_config(family, **overrides):
    tokenizer = make_tokenizer(family)
    shape = {
        "roberta": SIZES | {"max_position_embeddings": 514, "type_vocab_size": 1},
        "xlm-roberta": SIZES | {"max_position_embeddings": 514, "type_vocab_size": 1},
        "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
        "modernbert": SIZES
        | {"local_attention": 8, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
        "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48, "d_head": 8},
    }.get(family, SIZES)
    # Wider than the usual 0.02, at which so small a model gives every text nearly the same logits.
    common = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.2}
    return transformers.AutoConfig.for_model(family, **(common | shape | overrides))


def save_model(folder, family="bert", labels=None, **overrides):
    """An encoder, or with `labels` a classifier whose head training will keep."""
    torch.manual_seed(0)
    if labels:
        config = make_config(family, id2label=dict(enumerate(labels)), **overrides)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModel.from_config(make_config(family, **overrides))
    model.save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return folder


def save_sentence_encoder(folder, family="bert", **overrides):
    """With the file in which sentence-transformers records its pooling."""
    (save_model(folder, family, **overrides) / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    return folder


def save_language_model(folder, family, **overrides):
    torch.manual_seed(0)
    kind = transformers.AutoModelForCausalLM if family == "gpt2" else transformers.AutoModelForMaskedLM
    kind.from_config(make_config(family, **overrides)).save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return folder


def save_tagger(folder, family="bert"):
    """With a head for the types of `entity_rows`."""
    torch.manual_seed(0)
    config = make_config(family, id2label=dict(enumerate(["O", "B-DOC", "I-DOC", "B-THING", "I-THING"])))
    transformers.AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return folder


def as_fast_bert_saves(folder, labels, family="bert", **config):
    torch.save(weights_of(save_model(folder / "model_out", family, labels)), folder / "model_out/pytorch_model.bin")
    (folder / "model_out/model.safetensors").unlink()
    unnamed = {"id2label": {index: f"LABEL_{index}" for index in range(len(labels))}, "label2id": None}
    (folder / "model_out/config.json").write_text(json.dumps(read_json(folder / "model_out/config.json") | unnamed))
    (folder / "labels.csv").write_text("\n".join(labels))
    (folder / "model_config.json").write_text(json.dumps({"multi_label": False, "max_seq_length": 64} | config))
    return folder


def save_sentencepiece_model(folder, family):
    """As older checkpoints are: with a SentencePiece file, and no tokenizer.json."""
    file, model = {"deberta-v2": "spm.model", "xlm-roberta": "sentencepiece.bpe.model"}[family], io.BytesIO()
    specials = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]", "unk_piece": "[UNK]"}
    specials |= {"bos_piece": "[CLS]", "eos_piece": "[SEP]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text, _ in messages(200)),
        model_writer=model,
        **{"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2} | (specials if "deberta" in family else {}),
    )
    config = transformers.AutoConfig.for_model(family, **SIZES, vocab_size=64, max_position_embeddings=514)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / file).write_bytes(model.getvalue())
    return folder
