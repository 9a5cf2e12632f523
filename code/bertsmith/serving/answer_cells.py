"""A prediction as the cells of a CSV row, and the names that it takes."""

from bertsmith.data.rows import Example
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import PredictOptions
from bertsmith.settings.by_target import qualified
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Cells, Prediction, answers_in

RESERVED = ("labels", "scores", "abstained", "completion", "fills", "explanation")  # whatever the task


def answer_cells(example: Example, prediction: Prediction, manifest: Manifest, options: PredictOptions) -> Cells:
    cells: Cells = {"text": example.text}
    if manifest.text_pair_col:
        cells["text_pair"] = example.pair
    cells |= TASKS[manifest.task].file_cells(prediction, manifest, options.top_k)
    if options.explain:
        answers = answers_in(prediction)
        cells |= {qualified(target, "explanation"): answer.get("explanation") for target, answer in answers.items()}
    return cells


def empty_cells(manifest: Manifest, options: PredictOptions) -> Cells:
    return answer_cells(Example(""), TASKS[manifest.task].empty_prediction(manifest), manifest, options)


def answer_names(manifest: Manifest, options: PredictOptions) -> set[str]:
    """Those that no copied column may have, in CSV or in JSON."""
    keys = TASKS[manifest.task].empty_prediction(manifest)
    return {*RESERVED, *keys, *empty_cells(manifest, options)} - {"text", "text_pair"}
