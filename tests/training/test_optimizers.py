from functools import partial

import numpy as np
import pytest
import torch
import transformers

from bertsmith.settings.schema import Settings
from bertsmith.training.optimizers import Lamb, make_optimizer, rate_factor

SCHEDULES = {
    "none": lambda optimizer, _: transformers.get_constant_schedule(optimizer),
    "warmup_constant": transformers.get_constant_schedule_with_warmup,
    "warmup_linear": partial(transformers.get_linear_schedule_with_warmup, num_training_steps=24),
    "warmup_cosine": partial(transformers.get_cosine_schedule_with_warmup, num_training_steps=24),
    "warmup_cosine_hard_restarts": partial(
        transformers.get_cosine_with_hard_restarts_schedule_with_warmup, num_training_steps=24
    ),
}


@pytest.mark.parametrize("warmup", [0, 5, 24, 500])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_match_transformers(name, warmup):
    reference = SCHEDULES[name](torch.optim.SGD([torch.zeros(1)]), warmup).lr_lambdas[0]
    assert [rate_factor(name, step, warmup, 24) for step in range(24)] == pytest.approx(list(map(reference, range(24))))


@pytest.mark.parametrize("scale", [0.0, 0.1, 50.0], ids=["zero", "small", "capped"])
def test_lamb_follows_its_formula(scale):
    rng = np.random.default_rng(0)
    expected, mean, square = scale * rng.normal(size=(4, 3)), 0, 0
    weights = torch.tensor(expected, requires_grad=True)
    optimizer = Lamb([{"params": [weights], "weight_decay": 0.01}], lr=0.1)
    for gradient in rng.normal(size=(5, 4, 3)):
        weights.grad = torch.tensor(gradient)
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (np.sqrt(square) + 1e-12) + 0.01 * expected
        size = min(np.linalg.norm(expected), 10)
        expected = expected - 0.1 * direction * (size / np.linalg.norm(direction) if size else 1)
    np.testing.assert_allclose(weights.detach(), expected, rtol=1e-9)


@pytest.mark.parametrize("kind", ["adamw", "lamb", "sgd"])
def test_weight_decay_spares_biases(kind):
    layer = torch.nn.Linear(3, 3)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    layer.weight.grad, layer.bias.grad = torch.zeros(3, 3), torch.zeros(3)
    make_optimizer(layer, Settings(optimizer_type=kind, weight_decay=0.5), lr=0.1).step()
    assert layer.weight.norm() < weight.norm()
    assert torch.equal(layer.bias, bias)
