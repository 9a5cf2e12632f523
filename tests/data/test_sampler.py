"""Which rows make up an update, and how replicas and passes divide them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.data.sampler import make_schedule, micro_batches, split_among_replicas
from bertsmith.planning.defaults import schedule_defaults
from bertsmith.settings.schema import Settings


def schedule(rows, replicas, **given):
    return make_schedule(Settings(**given | schedule_defaults(Settings(**given))), rows, replicas)


lengths = st.lists(st.integers(1, 512), min_size=1, max_size=80).map(np.array)


@given(st.integers(1, 200), st.integers(1, 64), st.integers(1, 9), st.integers(1, 5), st.integers(0, 3))
def test_an_epoch_has_each_row_once_whatever_the_hardware(rows, batch, replicas, accumulation, epoch):
    alone = make_schedule(Settings(global_batch_size=batch, epochs=4), rows, 1)
    divided = make_schedule(
        Settings(global_batch_size=batch, epochs=4, grad_accumulation_steps=accumulation), rows, replicas
    )
    updates = [update.tolist() for update in divided.updates(epoch)]
    assert updates == [update.tolist() for update in alone.updates(epoch)]
    assert sorted(row for update in updates for row in update) == list(range(rows))
    assert {len(update) for update in updates[:-1]} <= {batch}


@given(lengths, st.integers(1, 9), st.integers(1, 16), st.sampled_from([0, 128, 4096]))
def test_division_neither_repeats_nor_drops_a_row(lengths, replicas, max_rows, pass_cost):
    shares = split_among_replicas(np.arange(len(lengths)), lengths, replicas)
    batches = [batch for share in shares for batch in micro_batches(share, lengths, max_rows, pass_cost)]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert max(map(len, shares)) == -(-len(lengths) // replicas)
    for batch in batches:
        assert 1 <= len(batch) <= max_rows
        assert (np.diff(lengths[batch]) <= 0).all()
        assert lengths[batch[0]] - lengths[batch[-1]] <= pass_cost


@given(lengths, st.integers(1, 4000))
def test_a_padded_pass_stays_within_the_budget_with_its_padding(lengths, budget):
    (share,) = split_among_replicas(np.arange(len(lengths)), lengths, 1)
    batches = micro_batches(share, lengths, len(lengths), max_tokens=budget, padded=True)
    assert np.concatenate(batches).tolist() == share.tolist()
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= budget for batch in batches)
    assert all((len(batch) + 1) * lengths[batch].max() > budget for batch in batches[:-1])


def test_replicas_get_about_as_many_tokens_each():
    lengths = np.random.default_rng(0).integers(10, 512, 64)
    tokens = [lengths[share].sum() for share in split_among_replicas(np.arange(64), lengths, 4)]
    assert max(tokens) / min(tokens) < 1.02


def test_the_order_depends_on_seed_and_epoch():
    firsts = {tuple(schedule(100, 1, random_state=seed).updates(epoch)[0]) for seed in (1, 2) for epoch in (0, 1)}
    assert len(firsts) == 4


@pytest.mark.parametrize(
    ("settings", "batch", "micro", "steps"),
    [
        ({"epochs": 3}, 32, 8, 12),
        ({"train_batch_size": 8, "epochs": 6}, 32, 8, 24),
        ({"train_batch_size": 8, "grad_accumulation_steps": 2, "epochs": 1}, 64, 8, 2),
        ({"global_batch_size": 50, "train_batch_size": 4, "epochs": 1}, 50, 4, 2),
        ({"grad_accumulation_steps": 4, "max_steps": 50}, 32, 2, 50),
        ({"epochs": 2, "max_steps": 50}, 32, 8, 8),
        ({"epochs": 2, "max_steps": 5}, 32, 8, 5),
    ],
)
def test_batch_sizes_and_steps_on_four_replicas(settings, batch, micro, steps):
    plan = schedule(100, 4, **settings)
    assert (plan.batch_size, plan.micro_batch_size, plan.steps) == (batch, micro, steps)
    assert sum(len(plan.updates(epoch)) for epoch in range(plan.epochs)) == steps
