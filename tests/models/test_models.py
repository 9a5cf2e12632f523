"""Finding and loading the model to start from."""

import io
import json
import shutil
import socket
import tarfile

import pytest
import torch
import transformers
from safetensors.torch import save_file

from bertsmith.models.config import COUNT_FROM_PADDING, position_limit
from support.data import LABELS, read_json, write_csv, write_folder, write_job
from support.reference import weights_of
from support.running import check, run, run_cold
from support.tiny import SIZES, make_tokenizer, save_model, save_sentencepiece_model

pytestmark = pytest.mark.slow

STANDSTILL = {"lr": 1e-30, "max_steps": 1}  # so that the saved weights are those that were loaded
EMBEDDINGS = "embeddings.word_embeddings.weight"


def assert_started_from(source, model):
    assert torch.allclose(weights_of(model / "model_out")[f"bert.{EMBEDDINGS}"], weights_of(source)[EMBEDDINGS])


@pytest.mark.parametrize(
    "family", ["bert", "electra", *sorted(COUNT_FROM_PADDING - {"layoutlmv3", "lilt", "longformer"})]
)
def test_the_limit_is_the_longest_input_that_the_model_takes(family):
    extra = {"xmod": {"default_language": "en_XX"}, "luke": {"entity_vocab_size": 4}}.get(family, {})
    config = transformers.AutoConfig.for_model(
        family, vocab_size=20, max_position_embeddings=34, pad_token_id=1, **SIZES, **extra
    )
    model, limit = transformers.AutoModel.from_config(config), position_limit(config.to_dict())
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_513_tokens_are_refused_and_512_train(tmp_path, out, family):
    model = save_model(tmp_path / "model", family)
    data = write_csv(tmp_path / "long.csv", [("text", "label"), ("late " * 600, "a"), ("why", "b")])
    run("train", data, out=out, model_name=model, max_seq_length=513).refused("513", "512", "long_text")
    run("train", data, out=out, model_name=model, epochs=1).ok()
    assert read_json(out / "model/bertsmith.json")["max_seq_length"] == 512


def test_the_tokenizers_own_limit_is_ignored(tmp_path, data):
    model, tokenizer = save_model(tmp_path / "model"), make_tokenizer("bert")
    tokenizer.model_max_length = 4
    tokenizer.backend_tokenizer.enable_padding(length=4)
    tokenizer.save_pretrained(model)
    assert check(data, model_name=model)["plan"] == check(data, model_name=save_model(tmp_path / "plain"))["plan"]


@pytest.mark.parametrize("form", ["baked", "old baked", "finetuned", "state dict", "channel", "archive", "zip"])
def test_each_way_of_supplying_a_model(tmp_path, bert, form):
    source = shutil.copytree(bert, tmp_path / "source/model_out")
    save_file({name: tensor * 1.5 for name, tensor in weights_of(bert).items()}, source / "model.safetensors")
    base, channel = tmp_path / "ml", tmp_path / "ml/input/data/model"
    settings = {
        "baked": {"model_name": "acme/tiny"},
        "old baked": {"model_name": "acme/tiny"},
        "finetuned": {"finetuned_model": "mine"},
        "state dict": {"finetuned_model": "mine.bin", "model_name": str(bert)},
    }.get(form, {})
    training = write_folder(write_job(base, settings | STANDSTILL))
    if form in ("archive", "zip"):
        shutil.make_archive(channel / "model", "gztar" if form == "archive" else "zip", source.parent)
    elif form == "state dict":
        (training / "finetuned").mkdir()
        torch.save(weights_of(source), training / "finetuned/mine.bin")
    else:
        places = {
            "baked": tmp_path / "baked/acme:tiny",
            "old baked": base / "code/pretrained_models/acme:tiny",
            "finetuned": training / "finetuned/mine",
            "channel": channel,
        }
        shutil.copytree(source, places[form])
    run("train", env={"SAGEMAKER_BASE_DIR": base, "BERTSMITH_BAKED_MODELS": tmp_path / "baked"}).ok()
    assert_started_from(source, base / "model")


def test_a_model_from_the_hub_and_then_from_its_cache(data, out):
    name = "google/bert_uncased_L-2_H-128_A-2"
    assert run_cold("train", data, out=out, model_name=name, max_steps=1, env={"HF_HUB_OFFLINE": 0}).ok().stderr == ""
    run("train", data, out=out, model_name=name, max_steps=1).ok()


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_with_no_network_it_says_how_to_supply_a_model(tmp_path, data, out, listening):
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if listening:
            hub.listen()
        env = {"HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        result = run_cold("train", data, out=out, model_name="roberta-base", env=env)
    result.refused("roberta-base", "cannot be reached", "`model` channel", "finetuned_model", "MODELS=")


def test_a_decoder_without_a_pad_token_trains(tmp_path, data, out):
    run("train", data, out=out, model_name=save_model(tmp_path / "gpt2", "gpt2"), epochs=1).ok()
    assert read_json(out / "model/model_out/config.json")["pad_token_id"] == 0


@pytest.mark.parametrize(("labels", "kept"), [(LABELS, True), (["x", "y", "z"], False)])
def test_a_head_is_kept_only_for_the_same_labels(tmp_path, data, out, labels, kept):
    start = save_model(tmp_path / "start", labels=labels)
    run("train", data, out=out, model_name=start, **STANDSTILL).ok()
    before, after = weights_of(start), weights_of(out / "model/model_out")
    assert torch.allclose(before["classifier.weight"], after["classifier.weight"]) == kept


def test_a_named_weights_file_is_the_one_that_loads(tmp_path, data, out, bert):
    start = shutil.copytree(bert, tmp_path / "start")
    torch.save({name: tensor * 1.5 for name, tensor in weights_of(bert).items()}, start / "pytorch_model.bin")
    run("train", data, out=out, finetuned_model=start / "pytorch_model.bin", dropout=0, **STANDSTILL).ok()
    assert torch.allclose(weights_of(out / "model/model_out")[f"bert.{EMBEDDINGS}"], weights_of(bert)[EMBEDDINGS] * 1.5)
    assert read_json(out / "model/model_out/config.json")["hidden_dropout_prob"] == 0.1


@pytest.mark.parametrize("name", ["~nobody-here/x", "x" * 300])
@pytest.mark.parametrize("key", ["model_name", "finetuned_model", "val_file"])
def test_an_impossible_path_is_an_ordinary_fault(data, bert, key, name):
    assert check(data, **{"model_name": bert, key: name})["errors"]


def test_a_half_precision_checkpoint_trains_in_full_precision(tmp_path, data, out):
    start = save_model(tmp_path / "start")
    transformers.AutoModel.from_pretrained(start).half().save_pretrained(start)
    run("train", data, out=out, model_name=start, max_steps=1).ok()
    assert {tensor.dtype for tensor in weights_of(out / "model/model_out").values()} == {torch.float32}


def test_a_disagreeing_model_type_is_a_warning(data, bert):
    assert "'roberta'" in str(check(data, model_name=bert, model_type="roberta")["warnings"])


def test_weights_of_another_model_are_refused(tmp_path, data, out):
    start = save_model(tmp_path / "start")
    shutil.copy(save_model(tmp_path / "other", "distilbert") / "model.safetensors", start)
    run("train", data, out=out, model_name=start).refused("do not fit")


def test_a_folder_without_a_vocabulary_is_refused(tmp_path, data):
    start = save_model(tmp_path / "start")
    (start / "tokenizer.json").unlink()
    run("check", data, model_name=start).refused("no vocabulary")


def test_a_models_own_code_is_never_run(tmp_path, data, out):
    start = save_model(tmp_path / "start")
    (start / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (start / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))
    run("train", data, out=out, model_name=start).refused("never run")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_may_hold_only_tensors(tmp_path, data, out, bert):
    class Surprise:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Surprise()}, tmp_path / "weights.bin")
    run("train", data, out=out, model_name=bert, finetuned_model=tmp_path / "weights.bin").refused("only tensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entry", ["../../../escaped", "absolute", "link"])
def test_an_archive_never_writes_outside_its_folder(tmp_path, data, entry):
    member = tarfile.TarInfo(str(tmp_path / "escaped") if entry == "absolute" else entry)
    if entry == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.addfile(member, io.BytesIO())
    run("check", data, finetuned_model=tmp_path / "model.tar.gz").refused("Cannot unpack")
    assert not (tmp_path / "escaped").exists()


def test_a_model_of_a_later_format_is_refused(tmp_path, data):
    save_model(tmp_path / "later/model_out")
    (tmp_path / "later/bertsmith.json").write_text('{"format_version": 99}')
    run("check", data, model_name=tmp_path / "later").refused("format_version 99")


@pytest.mark.parametrize("family", ["deberta-v2", "xlm-roberta"])
def test_a_checkpoint_with_only_a_sentencepiece_file_trains(data, tmp_path, out, family):
    result = run("train", data, out=out, model_name=save_sentencepiece_model(tmp_path / "start", family), epochs=1).ok()
    assert "tokenizer" not in result.stdout.partition("Data:")[2] and (out / "model/model_out/tokenizer.json").is_file()


def test_a_hub_kernel_that_a_config_names_is_not_fetched(data, tmp_path, out, aws):
    config = save_model(tmp_path / "start") / "config.json"
    config.write_text(json.dumps(read_json(config) | {"attn_implementation": "acme/flash-attn"}))
    hub = {"HF_HUB_OFFLINE": 0, "HF_ENDPOINT": aws.url}
    run_cold("train", data, out=out, model_name=config.parent, max_steps=1, env=hub).ok()
    assert aws.calls == [] and "acme" not in (out / "model/model_out/config.json").read_text()


def test_weights_that_are_stored_transposed_train_the_same(data, tmp_path):
    plain, transposed = (save_model(tmp_path / name, labels=LABELS) for name in ("plain", "transposed"))
    weights = {name: each.t().contiguous().t() for name, each in weights_of(transposed).items()}
    torch.save(weights, transposed / "pytorch_model.bin")
    (transposed / "model.safetensors").unlink()
    for start in (plain, transposed):
        run("train", data, out=start / "out", model_name=start, optimizer_type="lamb", max_steps=3).ok()
    torch.testing.assert_close(*(weights_of(start / "out/model/model_out") for start in (plain, transposed)))
