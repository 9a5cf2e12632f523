"""lora_rank: only adapters and the head train, and the saved model is an ordinary one."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier
from bertsmith.models.load import LoadedModel
from bertsmith.models.lora import add_adapters, merged
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.tasks.lm.model import LanguageModel
from support import planting
from support.data import LABELS, messages, read_json, val_scores, write_lines, write_messages
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import check, predict, run
from support.tiny import FAMILIES, make_config, make_tokenizer, save_language_model, save_model, save_sentence_encoder

TOKENS = Tokens([np.arange(5, 20), np.arange(8, 12)])


def adapted(family, kind=transformers.AutoModelForSequenceClassification, dtype=torch.float32):
    model = kind.from_config(make_config(family, pad_token_id=1)).eval()
    add_adapters(LoadedModel(model, frozenset(), {}), 4, dtype)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_pass_has_the_logits_and_gradients_of_pefts_own(family):
    model, results = adapted(family), []
    trained = [each for each in model.parameters() if each.requires_grad]
    for packed in (None, PackedOptions(recompute=True)):
        logits = Classifier(model, packed)(TOKENS)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), trained)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "kind"), [("bert", "MaskedLM"), ("gpt2", "CausalLM")])
def test_a_merged_language_model_gives_the_same_logits(family, kind, dtype):
    model = adapted(family, getattr(transformers, f"AutoModelFor{kind}"), dtype)
    frozen = {each.dtype for name, each in model.named_parameters() if "base_layer" in name and each.ndim == 2}
    assert frozen == {dtype} and not model.get_input_embeddings().weight.requires_grad
    plain = merged(model)
    assert plain.get_output_embeddings().weight is plain.get_input_embeddings().weight
    fresh = type(plain)(plain.config).eval()
    fresh.load_state_dict(plain.state_dict())
    torch.testing.assert_close(LanguageModel(fresh)(TOKENS), LanguageModel(model)(TOKENS), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_update_is_that_of_peft_and_plain_pytorch(tmp_path, out):
    start, rows = save_model(tmp_path / "start", "roberta", labels=LABELS), messages(11)
    sgd = {"optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "max_steps": 2, "dropout": 0, "train_size": 1}
    run("train", write_messages(tmp_path / "rows.csv", rows), out=out, model_name=start, lora_rank=4, **sgd).ok()

    torch.manual_seed(42)
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS")
    model = peft.get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(start), config).eval()
    inputs = make_tokenizer("roberta")([text for text, _ in rows], padding=True, return_tensors="pt")
    for _ in range(2):
        model.zero_grad()
        model(**inputs, labels=torch.tensor([LABELS.index(label) for _, (label,) in rows])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = model.merge_and_unload().state_dict()
    assert update_error(weights_of(start), expected, weights_of(out / "model/model_out")) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_checkpoints_hold_only_what_trains_and_the_export_answers_as_training_did(data, tmp_path, out, family):
    start = (save_sentence_encoder if family == "bert" else save_model)(tmp_path / "start", family)
    job = {"model_name": start, "lora_rank": 2, "precision": "bf16", "gradient_checkpointing": True, "lr": 1e-2}
    assert run("train", data, out=out, **job, **plant(planting.signal_in_update, 3)).status == 143
    stored = [name for path in out.glob("checkpoints/step-*/*.safetensors") for name in load_file(path)]
    assert any("lora_A" in name for name in stored)
    assert all(any(part in name for part in ("lora_", "classifier", "score", "validation")) for name in stored)
    assert "Resuming" in run("train", data, out=out, **job).ok().stdout
    assert not any("lora" in name for name in weights_of(out / "model/model_out"))
    assert read_json(out / "results/metrics.json")["engine"] == "onnx"
    scores = [each["scores"] for each in predict(out, data / "val.csv")]
    assert scores == [pytest.approx(each, abs=1e-3) for each in val_scores(out)]


def test_there_is_nothing_to_adapt_from_scratch(tmp_path):
    start, text = save_language_model(tmp_path / "start", "bert"), write_lines(tmp_path / "train.txt", 20)
    report = check(text, task="masked_lm", model_config_file=start / "config.json", tokenizer_name=start, lora_rank=4)
    assert "lora_rank freezes" in report["errors"][0]["message"]
