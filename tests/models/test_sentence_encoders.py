"""A sentence-transformers model keeps its pooling and its Dense modules, in training and once it is saved."""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from tokenizers import processors
from torch.nn.functional import layer_norm, linear, pad

from bertsmith.data.store import Tokens
from bertsmith.errors import Findings
from bertsmith.models import hub
from bertsmith.models.classifier import Classifier, output_layer
from bertsmith.models.depth import depth_of
from bertsmith.models.folders import files_of_model
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.pooling import set_pooling, set_sentence_head
from bertsmith.models.pooling_layer import remove_pooling_layer, with_pooling_layer
from bertsmith.models.sentence_encoder import SentenceEncoder, choose_head, choose_pooling
from bertsmith.models.source import StartingModel
from bertsmith.settings.schema import Conventions, Settings
from support.data import LABELS, messages, val_scores
from support.running import predict, run
from support.tiny import make_config, make_tokenizer, save_model

TEXTS = [text for text, _ in messages(9, 1)]
WIDTH = 32
FLAGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "last": "lasttoken"}


def add_modules(folder, mode, *dense):
    """Each Dense module is given as its outputs and its activation."""
    torch.manual_seed(1)
    configs, inputs = {"1_Pooling": {f"pooling_mode_{FLAGS[mode]}": True}}, WIDTH
    for number, (outputs, activation) in enumerate(dense, 2):
        (folder / f"{number}_Dense").mkdir(parents=True)
        weights = torch.nn.ModuleDict({"linear": torch.nn.Linear(inputs, outputs)}).state_dict()
        save_file(weights, folder / f"{number}_Dense/model.safetensors")
        shape = {"in_features": inputs, "out_features": outputs}
        configs[f"{number}_Dense"], inputs = shape | {"activation_function": f"torch.nn.{activation}"}, outputs
    for name, config in configs.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    modules = [{"path": name, "type": f"sentence_transformers.models.{name[2:]}"} for name in [*configs, "9_Normalize"]]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def planned(folder, config, is_cut=False, settings=None):
    settings, findings = settings or Settings(), Findings()
    encoder = SentenceEncoder.at(folder, "It", config)
    pooling = choose_pooling(settings, encoder, config, "It", findings)
    head = choose_head(settings.model_copy(update={"pooling": pooling}), encoder, is_cut, findings)
    return pooling, head, " ".join(each.message for each in findings.notes + findings.warnings)


def embeddings(encoder, inputs, folder, mode, dense):
    """As sentence-transformers computes them, before Normalize."""
    hidden, mask = encoder(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
    pooled = hidden[:, 0] if mode == "cls" else (hidden * mask).sum(1) / mask.sum(1)
    for number, (_, activation) in enumerate(dense, 2):
        weights = load_file(folder / f"{number}_Dense/model.safetensors")
        pooled = getattr(torch.nn, activation)()(linear(pooled, weights["linear.weight"], weights["linear.bias"]))
    return pooled


def classifier(folder, family, mode, dense):
    model = transformers.AutoModelForSequenceClassification.from_config(make_config(family)).eval()
    for name, parameter in model.base_model.named_parameters():
        if "norm" in name.lower():  # or to mistake one norm for another would change nothing
            parameter.data += 0.2 * torch.randn_like(parameter)
    pooling, head, notes = planned(add_modules(folder, mode, *dense), model.config)
    set_sentence_head(model, StartingModel(folder, "It", 0, pooling=pooling, sentence_head=head))
    set_pooling(model, mean=pooling == "mean")
    assert not notes
    return model


def unpadded(inputs):
    return Tokens([ids[mask == 1].numpy() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)])


DENSE = {"none": [], "tanh": [(16, "Tanh")], "linear": [(64, "Identity"), (24, "Identity")]}
CASES = [
    (family, mode, kind)
    for family in ("bert", "roberta", "distilbert", "modernbert")
    for mode in ("mean", "cls")
    for kind in DENSE
    if (family, kind) != ("distilbert", "tanh") and ((mode, kind) != ("mean", "none") or family == "modernbert")
]


@pytest.mark.parametrize(("family", "mode", "kind"), CASES)
@torch.no_grad()
def test_the_head_reads_the_models_own_embedding_and_is_saved_so(tmp_path, family, mode, kind):
    model = classifier(tmp_path, family, mode, DENSE[kind])
    inputs = make_tokenizer(family)(TEXTS, padding=True, return_tensors="pt")
    expected = embeddings(model.base_model, inputs, tmp_path, mode, DENSE[kind])
    expected = pad(expected, (0, WIDTH - expected.shape[1]))
    if kind != "tanh" or family == "modernbert":
        expected = layer_norm(expected, [WIDTH], eps=getattr(model.config, "norm_eps", 1e-12))
    for packed in (None, PackedOptions()):
        logits, features = Classifier(model, packed).with_features(unpadded(inputs))
        torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)

    saved = with_pooling_layer(model)
    assert depth_of(saved.config.to_dict()) == 2
    torch.testing.assert_close(saved(**inputs).logits, logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(deepcopy(saved).half()(**inputs).logits.float(), logits, atol=0.06, rtol=0)
    remove_pooling_layer(saved, has_head=True)
    torch.testing.assert_close(Classifier(saved).with_features(unpadded(inputs)), (logits, features), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_dense_module_wider_than_the_model_keeps_its_distances(tmp_path):
    model = classifier(tmp_path, "bert", "mean", [(80, "Identity")])
    inputs = make_tokenizer("bert")(TEXTS, padding=True, return_tensors="pt")
    ours = model.bert.pooler.dense(embeddings(model.bert, inputs, tmp_path, "mean", []))
    ratios = torch.pdist(ours) / torch.pdist(embeddings(model.bert, inputs, tmp_path, "mean", [(80, "Identity")]))
    torch.testing.assert_close(ratios, ratios.mean().expand_as(ratios))


@pytest.mark.parametrize(("mode", "kind"), [("mean", "linear"), ("mean", "tanh"), ("cls", "none"), ("cls", "linear")])
@torch.no_grad()
def test_a_pooling_layer_that_another_program_has_trained_stays(tmp_path, mode, kind):
    saved = with_pooling_layer(classifier(tmp_path, "bert", mode, DENSE[kind]))
    saved.bert.encoder.layer[-1].attention.self.value.weight += 1
    remove_pooling_layer(saved, has_head=True)
    assert depth_of(saved.config.to_dict()) == len(saved.bert.encoder.layer) == 3


@pytest.mark.parametrize(
    ("family", "mode", "dense", "is_cut", "pooling", "kind", "note"),
    [
        ("bert", "max", [], False, "mean", None, "The mean of its tokens is read"),
        ("bert", "mean", [(16, "ReLU")], False, "mean", None, "only one dense layer"),
        ("bert", "cls", [(16, "Tanh")], True, "first", "none", "trained on its last layer"),
        ("bert", "mean", [(64, "Tanh")], False, "mean", "linear", "without its tanh"),
        ("distilbert", "mean", [(16, "Tanh")], False, "mean", "linear", "without its tanh"),
        ("electra", "cls", [(16, "Tanh")], False, "auto", None, "cannot be saved with them"),
    ],
)
def test_what_cannot_be_kept_is_noted(tmp_path, family, mode, dense, is_cut, pooling, kind, note):
    chosen, head, notes = planned(add_modules(tmp_path, mode, *dense), make_config(family), is_cut)
    assert (chosen, head and head.kind) == (pooling, kind) and note in notes


@pytest.mark.parametrize(("mode", "pooling"), [("mean", "mean"), ("cls", "auto")])
def test_a_job_that_an_earlier_release_began_keeps_only_a_mean(tmp_path, mode, pooling):
    settings = Settings().following(Conventions(whole_sentence_encoder=False))
    assert planned(add_modules(tmp_path, mode, (16, "Tanh")), make_config("bert"), settings=settings) == (
        pooling,
        None,
        "",
    )


def test_a_dense_module_travels_with_the_model_and_is_missed_if_it_does_not(data, tmp_path):
    start = add_modules(save_model(tmp_path / "start"), "mean", (16, "Tanh"))
    assert set((start / "2_Dense").iterdir()) < set(files_of_model(start))
    (start / "2_Dense/config.json").write_text("{}")
    run("check", data, model_name=start).refused("2_Dense", "in_features")
    (start / "2_Dense/model.safetensors").unlink()
    assert "lacks the files" in planned(start, make_config("bert"))[2]


def test_the_hub_is_asked_for_the_modules_but_no_other_subfolder(tmp_path, monkeypatch):
    wanted = {"config.json", "model.safetensors", "1_Pooling/config.json", "2_Dense/config.json"}
    wanted |= {"2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"}
    repository, fetched = [*wanted, "pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"], set()

    def download(name, **patterns):
        fetched.update(filter_repo_objects(repository, **patterns))
        return tmp_path

    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(hub, "_hub_answers", lambda: True)
    monkeypatch.setattr(hub, "snapshot_download", download)
    hub.fetch_weights("acme/encoder")
    assert fetched == wanted


def load(out):
    folder = out / "model/model_out"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder), inputs


def as_scores(logits):
    return [pytest.approx(dict(zip(LABELS, row, strict=True)), abs=1e-3) for row in logits.softmax(1).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode", "kind", "settings"),
    [("bert", "mean", "tanh", {}), ("roberta", "cls", "linear", {"lora_rank": 2}), ("modernbert", "cls", "none", {})],
)
@torch.no_grad()
def test_every_engine_gives_the_same_answers_and_retraining_keeps_them(
    data, tmp_path, out, family, mode, kind, settings
):
    start, first = add_modules(save_model(tmp_path / "start", family), mode, *DENSE[kind]), tmp_path / "first"
    run("train", data, out=first, model_name=start, epochs=1, **settings).ok()
    model, inputs = load(first)
    expected = as_scores(model(**inputs).logits)
    assert model.config.classifier_dense == kind and val_scores(first) == expected
    assert [each["scores"] for each in predict(first, data / "val.csv", engine="onnx")] == expected
    if family == "bert":
        assert "head is kept" in run("train", data, out=out, model_name=first / "model", epochs=0).ok().stdout
        assert val_scores(out) == expected


@pytest.mark.slow
@torch.no_grad()
def test_a_decoder_reads_the_token_that_ends_a_text_even_if_it_padded_with_that(data, tmp_path, out):
    start = add_modules(save_model(tmp_path / "start", "gpt2", pad_token_id=0, vocab_size=300), "last")
    tokenizer = make_tokenizer("gpt2")
    tokenizer.add_special_tokens({"unk_token": "<unk>", "pad_token": tokenizer.eos_token})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", 0)])
    tokenizer.save_pretrained(start)
    run("train", data, out=out, model_name=start, epochs=0).ok()
    model, inputs = load(out)
    ends = (torch.arange(len(TEXTS)), inputs.attention_mask.sum(1) - 1)
    assert not inputs.input_ids[ends].any()
    logits = output_layer(model)(model.base_model(**inputs).last_hidden_state[ends])
    torch.testing.assert_close(model(**inputs).logits, logits)
    assert val_scores(out) == as_scores(logits)
