"""The padding-free pass against transformers' own."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier
from bertsmith.models.network import has_packed_pass
from bertsmith.models.packed import kernels, pack
from bertsmith.models.packed.kernels import PackedOptions
from support.data import LABELS
from support.planting import on_call
from support.reference import update_error, weights_of
from support.running import run, run_cold
from support.tiny import FAMILIES, make_config, save_model

CPU = torch.device("cpu")
VARIANTS = [(family, overrides) for family in FAMILIES for overrides in ({}, {"classifier_pooling": "mean"})]
each_variant = pytest.mark.parametrize(("family", "overrides"), VARIANTS)
each_tiling = pytest.mark.parametrize("tiling", list(pack.TILINGS.values()), ids=list(pack.TILINGS))


def build(family, **overrides):
    torch.manual_seed(0)
    config = make_config(family, num_labels=3, num_hidden_layers=3, **overrides)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for parameter in model.parameters():  # so that no bias is zero and no norm is one
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def ragged(model, lengths=(70, 31, 30, 9, 40, 4, 4, 1)):
    """Longer than ModernBERT's window, not quite in order, and with the pad token spelled out in places."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 16, length, np.int32) for length in lengths]
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    return Tokens(ids, [(row % 2).astype(np.int8) for row in ids] if has_segments else None)


def outputs(classifier, tokens, seed=0):
    torch.manual_seed(seed)
    logits = classifier(tokens)
    names, parameters = zip(*classifier.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits.sin().sum(), parameters, materialize_grads=True)
    return {"logits": logits.detach(), **dict(zip(names, gradients, strict=True))}


@each_variant
@each_tiling
def test_logits_and_gradients_agree_with_the_stock_pass(family, overrides, tiling, monkeypatch):
    monkeypatch.setitem(pack.TILINGS, "cpu", tiling)
    model = build(family, **overrides).double().eval()
    fast, stock = (outputs(Classifier(model, options), ragged(model)) for options in (PackedOptions(), None))
    torch.testing.assert_close(fast, stock, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_scatters_the_logits_as_the_stock_pass_does(family):
    model = build(family, **({"attention_dropout": 0.2} if family == "modernbert" else {})).train()
    two = ragged(model, (12, 5))
    tokens = Tokens(two.token_ids * 1000, None)
    with torch.no_grad():
        fast, stock = (Classifier(model, options)(tokens).view(-1, 2, 3) for options in (PackedOptions(), None))
    torch.testing.assert_close(fast.std(0).mean(), stock.std(0).mean(), rtol=0.05, atol=0)
    torch.testing.assert_close(fast.mean(0), stock.mean(0), rtol=0, atol=0.2 * float(stock.std(0).max()))


@each_variant
def test_recomputing_layers_draws_the_same_dropout(family, overrides):
    model = build(family, **overrides).train()
    kept, again = (outputs(Classifier(model, PackedOptions(recompute=flag)), ragged(model)) for flag in (False, True))
    torch.testing.assert_close(again, kept, rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_keeps_the_mean_and_follows_torchs_seed(rate):
    torch.manual_seed(0)
    first, second = (kernels.dropout(torch.ones(1001, 999), rate) for _ in range(2))
    assert float((first == 0).float().mean()) == pytest.approx(rate, abs=0.002)
    assert float(first.mean()) == pytest.approx(1, abs=0.004)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(rate**2, abs=0.002)
    torch.manual_seed(0)
    assert torch.equal(kernels.dropout(torch.ones(1001, 999), rate), first)


def test_attention_with_next_to_no_dropout_is_torchs():
    query, key, value = torch.randn(3, 2, 4, 7, 8)
    allowed = torch.arange(7) < torch.tensor([7, 3]).view(2, 1, 1, 1)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed)
    torch.testing.assert_close(kernels.attention(query, key, value, allowed.float().log(), 1e-9), expected)


def test_the_gradients_of_attention_with_dropout_match_finite_differences():
    def attend(*operands):
        torch.manual_seed(0)
        return kernels.attention(*operands, allowed.double().log(), 0.3)

    allowed = torch.arange(5) < torch.tensor([5, 3]).view(2, 1, 1, 1)
    operands = [torch.randn(2, 2, tokens, 3, dtype=torch.double, requires_grad=True) for tokens in (4, 5, 5)]
    assert torch.autograd.gradcheck(attend, operands)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("width", [5, 40])
def test_the_onednn_linear_layer_is_torchs(width, monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_wins", lambda: True)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((9, 16), (width, 16), (width,))]
    ours, theirs = kernels.linear(*operands), torch.nn.functional.linear(*operands)
    gradients = [torch.autograd.grad(each.sin().sum(), operands) for each in (ours, theirs)]
    torch.testing.assert_close([ours, gradients[0]], [theirs, gradients[1]], rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30))
def test_a_pack_gives_each_token_one_slot_in_its_own_row(lengths):
    rows = [np.full(length, number) for number, length in enumerate(lengths)]
    packed, count = pack.make_pack(Tokens(rows, None), CPU, None), sum(lengths)
    numbers = torch.arange(len(packed.token_ids))
    assert packed.gather(packed.spread(numbers))[:count].tolist() == list(range(count))
    lines = [line for part in packed.spread(packed.token_ids) for line in part]
    assert [line.unique().tolist() for line in lines] == [[number] for number in range(len(rows))]
    seen = [[g.width] * g.rows if g.real is None else g.real.sum(-1).flatten().tolist() for g in packed.grids]
    assert [length for grid in seen for length in grid] == lengths


def test_a_decoder_keeps_the_stock_pass():
    assert has_packed_pass(make_config("bert"))
    assert not has_packed_pass(make_config("bert", is_decoder=True))


def wrong_attention():
    pack.attention = lambda query, key, value, allowed, rate: kernels.attention(query, key, value, None, rate) * 0.9


def missing_kernel():
    pack.attention = lambda *_: torch.ops.aten.no_such_kernel()


@pytest.mark.parametrize(("sabotage", "cause"), [(wrong_attention, "it differs"), (missing_kernel, "no_such_kernel")])
def test_a_faulty_fast_pass_gives_way_to_the_stock_one(data, tmp_path, sabotage, cause):
    start = save_model(tmp_path / "start", labels=LABELS)
    config = {"model_name": start, "epochs": 1, "optimizer_type": "sgd", "lr_schedule": "none", "dropout": 0}
    result = run("train", data, out=tmp_path / "a", before=sabotage, **config).ok()
    assert "Warning: The padding-free forward pass is not used" in result.stdout and cause in result.stdout
    run("train", data, out=tmp_path / "b", fast_path=False, **config).ok()
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "ba")) < 1e-4


@pytest.mark.slow
@pytest.mark.long
def test_compile_without_a_compiler_warns_and_trains(data, out, bert, tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    result = run_cold("train", data, out=out, model_name=bert, epochs=1, compile=True, env=env).ok()
    assert "Warning: The compiled forward pass is not used" in result.stdout
    assert "The padding-free forward pass agrees" in result.stdout


@pytest.mark.slow
def test_a_compile_that_did_not_compile_says_so(data, out, bert):
    result = run_cold("train", data, out=out, model_name=bert, epochs=1, compile=True, env={"TORCHDYNAMO_DISABLE": 1})
    assert "not used: torch.compile did not compile it" in result.ok().stdout


def test_compile_says_that_it_leaves_the_stock_pass_alone(data, out, bert):
    result = run("train", data, out=out, model_name=bert, max_steps=1, compile=True, fast_path=False).ok()
    assert "Warning: compile has no effect" in result.stdout


def compile_without_generating_code(give_up_at=None):
    """Dynamo and its limits are what these tests are about, and Inductor would take minutes."""
    from bertsmith.training.step import TrainStep

    torch.compile = partial(torch.compile, backend="eager")
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    on_call(TrainStep, "update", give_up_at, partial(torch.compiler.set_stance, "force_eager"))


@pytest.mark.slow
@pytest.mark.parametrize("give_up_at", [None, 4])
def test_compile_lasts_through_a_job_in_half_precision_or_says_that_it_did_not(data, out, bert, give_up_at):
    settings = {"compile": True, "precision": "bf16", "global_batch_size": 29, "epochs": 2}
    before = partial(compile_without_generating_code, give_up_at)
    log = run("train", data, out=out, model_name=bert, before=before, **settings).ok().stdout
    assert "The compiled forward pass agrees" in log and log.count("ran uncompiled") == bool(give_up_at)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.long
def test_the_compiled_pass_agrees_and_needs_no_graph_for_a_new_shape(family):
    model = build(family).eval()
    compiled = Classifier(model, PackedOptions(compile=True))
    outputs(compiled, ragged(model))
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens = ragged(model, (90, 80, 50, 3, 3))
        actual = outputs(compiled, tokens)
    torch.testing.assert_close(actual, outputs(Classifier(model), tokens), rtol=1e-3, atol=1e-3)
