"""A short soak: each kind of blow once."""

import pytest

from soak import BLOWS, soak


@pytest.mark.slow
@pytest.mark.long
def test_every_blow_ends_on_identical_weights(tmp_path):
    assert [identical for _, identical in soak(tmp_path, len(BLOWS))] == [True] * len(BLOWS)
