"""A prediction of several targets as a row of CSV: each one's usual cells, under its name."""

from bertsmith.models.manifest import Manifest
from bertsmith.settings.by_target import qualified
from bertsmith.tasks.base import Cells, Prediction
from bertsmith.tasks.multi_target.settings import MEMBERS


def empty_prediction(manifest: Manifest) -> Prediction:
    answers = {name: MEMBERS[own.task].empty_prediction(own) for name, own in manifest.targets.items()}
    return {"targets": answers, "truncated": False}


def file_cells(prediction: Prediction, manifest: Manifest, top_k: int | None) -> Cells:
    cells: Cells = {}
    truncated = {"truncated": prediction["truncated"]}
    for name, own in manifest.targets.items():
        own_cells = MEMBERS[own.task].file_cells(prediction["targets"][name] | truncated, own, top_k)
        cells |= {qualified(name, key): cell for key, cell in own_cells.items() if key not in truncated}
    return cells | truncated


def response_cells(prediction: Prediction, manifest: Manifest, count: int | None) -> Cells:
    """Those of a target that abstains are empty."""
    cells: Cells = {}
    for name, own in manifest.targets.items():
        answer = prediction["targets"][name]
        own_cells = MEMBERS[own.task].response_cells(answer, own, count)
        cells |= {qualified(name, key): "" if answer.get("abstained") else cell for key, cell in own_cells.items()}
    return cells
