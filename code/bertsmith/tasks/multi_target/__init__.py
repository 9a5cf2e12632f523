"""Several answers for each text, from one pass through one encoder.

Each target has the five parts of its own task. This folder has only what joins them: their losses, their scores, their
answers and their report.
"""

from typing import TYPE_CHECKING

from bertsmith.errors import Findings
from bertsmith.tasks.multi_target import cells
from bertsmith.tasks.multi_target.settings import MEMBERS
from bertsmith.tasks.supervised.spec import SupervisedSpec, sequence_classifier

if TYPE_CHECKING:
    from bertsmith.tasks.supervised.dataset import LabelledDataset


class MultiTargetSpec(SupervisedSpec):
    def relate(self, dataset: "LabelledDataset", findings: Findings) -> "LabelledDataset":
        from bertsmith.tasks.multi_target.hierarchy import with_hierarchies  # a server has no scipy

        return with_hierarchies(dataset, findings)


_USED = dict.fromkeys(key for spec in MEMBERS.values() for key in spec.settings)

SPEC = MultiTargetSpec(
    model_class=sequence_classifier("text classifier"),
    parts={task: spec.parts[task] for task, spec in MEMBERS.items()},
    pipeline=f"{__name__}.pipeline:MultiTargetPipeline",
    training=f"{__name__}.task:MultiTargetTask",
    presentation=f"{__name__}.presentation:JointPresentation",
    settings=tuple(key for key in _USED if key not in ("pair_encoding", "weak_file")),
    has_scores=True,
    empty_prediction=cells.empty_prediction,
    file_cells=cells.file_cells,
    response_cells=cells.response_cells,
)
