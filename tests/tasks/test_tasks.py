"""The boundary between the tasks and the rest of the code."""

import re
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax

from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.classification.postprocessing import to_scores
from support.data import ROOT
from support.running import run_cold

WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
import numpy as np
from bertsmith.models.manifest import Decisions
from bertsmith.tasks import TASKS
from bertsmith.tasks.classification.postprocessing import postprocess
print(*TASKS, postprocess(Decisions(temperature=2), False, np.log([[1.0, 9.0]]), np.zeros(1)).scores.round(6))
"""


def test_the_registry_names_real_settings():
    assert all(set(spec.settings) <= set(Settings.model_fields) for spec in TASKS.values())


def test_the_registry_and_postprocessing_work_without_torch():
    printed = run_cold("-c", WITHOUT_TORCH, command=[sys.executable]).ok().stdout
    assert printed == "classification regression ner multi_target masked_lm causal_lm [[0.25 0.75]]\n"


@pytest.mark.parametrize("package", ["training", "serving", "commands", "planning", "report", "aws"])
def test_shared_code_names_no_task(package):
    paths = list((ROOT / "code/bertsmith" / package).rglob("*.py"))
    assert paths and [path.name for path in paths if re.search(rf"\b({'|'.join(TASKS)})\b", path.read_text())] == []


@pytest.mark.filterwarnings("error")
def test_scores_are_scipys_even_for_extreme_logits():
    logits = np.random.default_rng(0).normal(size=(50, 4)) * np.logspace(-2, 4, 50)[:, None]
    np.testing.assert_allclose(to_scores(logits, multi_label=True), expit(logits), atol=1e-15)
    np.testing.assert_allclose(to_scores(logits, multi_label=False), softmax(logits, axis=1), atol=1e-15)
