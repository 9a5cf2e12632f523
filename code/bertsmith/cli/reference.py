"""The facts for the manual's reference page, taken from the code that acts on them. Meanings are in Markdown."""

from dataclasses import dataclass
from pathlib import Path

from bertsmith import files, variables
from bertsmith.aws.options import flag
from bertsmith.cli.commands import COMMANDS, Command
from bertsmith.errors import ExitStatus
from bertsmith.models.layout import Layout
from bertsmith.serving.options import VARIABLES as SERVER_VARIABLES

Meanings = dict[str, str]  # by name


@dataclass(frozen=True)
class Reference:
    commands: list[Command]
    variables: Meanings
    server_variables: dict[str, list[str]]  # by flag of `serve`: those that stand for it, by preference
    model_files: Meanings
    result_files: Meanings  # of training
    evaluation_files: Meanings
    exit_statuses: dict[int, str]


def reference() -> Reference:
    return Reference(
        commands=list(COMMANDS.values()),
        variables=_variables(),
        server_variables={flag(key): names for key, names in SERVER_VARIABLES.items()},
        model_files=_model_files(),
        result_files=RESULT_FILES,
        evaluation_files=EVALUATION_FILES,
        exit_statuses={status.value: EXIT_STATUSES[status] for status in ExitStatus},
    )


EXIT_STATUSES = {
    ExitStatus.OK: "The command finished.",
    ExitStatus.FAILURE: "A failure that no other status describes.",
    ExitStatus.USER_ERROR: (
        "An error in the settings, the data or the access to AWS, a run that diverged, or a model that is below "
        "`min_score` or clearly worse than its starting model."
    ),
    ExitStatus.INTERRUPTED: "Stopped by Ctrl-C.",
    ExitStatus.PIPE_CLOSED: "What was reading the output of `predict` has ended, as `head` does.",
    ExitStatus.TERMINATED: "Stopped by SIGTERM.",
}
RESULT_FILES = {
    files.METRICS: "The scores.",
    files.REPORT: "The report, as one page.",
    files.VAL_PREDICTIONS: "Each validation row, with its truth and its prediction.",
    files.TEST_RESULT: "Each test row, with its prediction.",
    files.SUSPECT_LABELS: "Rows whose labels are worth checking.",
    files.TO_LABEL: "Rows that are worth labelling next.",
}
EVALUATION_FILES = {
    files.METRICS: RESULT_FILES[files.METRICS],
    files.REPORT: RESULT_FILES[files.REPORT],
    files.PREDICTIONS: "Each row, with its truth and its prediction.",
    files.CHANGED_ROWS: "With `--against`: the rows that the two models answer differently.",
}


def _variables() -> Meanings:
    meanings = {}
    for variable in variables.ALL:
        shown = f"{variable.default:g}" if isinstance(variable.default, float) else variable.default
        default = f" Default: `{shown}`." if variable.default else ""
        meanings[variable.name] = variable.meaning + default
    return meanings


def _model_files() -> Meanings:
    layout = Layout.of(Path("model"))
    meanings = {
        layout.checkpoint: "The transformers checkpoint, with its tokenizer.",
        layout.card: "The model card, which you may edit.",
        layout.manifest_file: "How a row is read and answered, and a checksum of each file that decides an answer.",
        layout.settings_file: "The settings that the job ran with. It may have stopped before its `epochs`.",
        layout.label_file: "A classifier's labels, in the order of its outputs.",
        layout.tag_file: "An entity model's tags, in the order of its outputs.",
        layout.column_weights: "The weights of numeric and categorical columns, if the model reads any.",
        layout.centroids: "Each label's mean features and main axes, if the model abstains on rows far from them.",
        layout.trained_rows: "Hashes of the training rows, so that none is ever scored. It holds no text.",
        layout.graph("onnx"): "The ONNX export, which predicts on a CPU without torch.",
        layout.graph("int8"): "With `quantize`: the same in int8.",
    }
    return {layout.name_of(path): meaning for path, meaning in meanings.items()}
