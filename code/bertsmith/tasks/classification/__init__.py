"""Single- and multi-label text classification."""

from bertsmith.tasks.base import ranked
from bertsmith.tasks.classification import postprocessing
from bertsmith.tasks.supervised.spec import ROW_SETTINGS, Parts, SupervisedSpec, sequence_classifier

PARTS = Parts(
    targets=f"{__name__}.targets:ClassTargets",
    head=f"{__name__}.head:ClassHead",
    answers=f"{__name__}.answers:ClassAnswers",
    scorer=f"{__name__}.scorer:ClassScorer",
    reporter=f"{__name__}.reporter:ClassReporter",
)
SPEC = SupervisedSpec(
    model_class=sequence_classifier("text classifier"),
    parts={"classification": PARTS},
    settings=(
        *ROW_SETTINGS,
        *("label_descriptions", "model_candidates", "label_smoothing", "multi_label", "label_separator", "label_file"),
        *("head_init", "class_weights", "target_precision", "min_label_precision", "target_recall", "quantize"),
        *("unlabelled_file", "label_budget", "weak_file", "corrections_file", "label_map"),
    ),
    has_scores=True,
    empty_prediction=postprocessing.empty_prediction,
    file_cells=postprocessing.file_cells,
    response_cells=postprocessing.ranked_cells,
    fast_bert_response=lambda prediction, manifest, count: ranked(prediction, manifest, count or 10),
)
