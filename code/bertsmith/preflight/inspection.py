"""The quick checks: settings, files, labels and the model's config. No torch, and no transformers."""

from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.corpus import Corpus, read_corpus
from bertsmith.data.dataset import Dataset, read_dataset
from bertsmith.data.label_set import LabelSet
from bertsmith.faults import Findings, listing, quote
from bertsmith.layout import Inputs
from bertsmith.models.limits import choose_length
from bertsmith.models.saved import describe_saved
from bertsmith.models.source import ModelSource, find_model
from bertsmith.preflight.label_checks import check_labels
from bertsmith.preflight.text_checks import check_texts
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import MODEL_KEYS, Settings

# With one of these at its default for want of a valid value, further faults would be false alarms.
DATA_KEYS = {"train_file", "text_col", "label_col", "label_separator", "header", "encoding", "delimiter", "quoting"}


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset | Corpus | None
    model: ModelSource | None

    @property
    def label_set(self) -> LabelSet | None:
        return self.dataset.label_set if isinstance(self.dataset, Dataset) else None


def inspect(resolved: Resolved, inputs: Inputs, scratch: Path, findings: Findings) -> Inspection:
    settings, dataset, model = resolved.settings, None, None
    if resolved.faulty.isdisjoint(DATA_KEYS):
        dataset = (read_dataset if settings.classifies else read_corpus)(settings, inputs, findings)
    if isinstance(dataset, Dataset):
        check_labels(dataset, findings)
        check_texts(dataset, findings)
    if resolved.faulty.isdisjoint(MODEL_KEYS):
        with findings.collecting():
            model = find_model(settings, inputs, scratch, findings)
            _compare_model_type(settings.model_type, model, findings)
            _compare_inputs(settings, model, findings)
            choose_length(settings, model.config, model.title)
    return Inspection(dataset, model)


def _compare_inputs(settings: Settings, model: ModelSource, findings: Findings) -> None:
    """Settings are not inherited, so a forgotten flag would retrain a model that reads less."""
    is_saved = settings.classifies and model.has_weights and isinstance(model.checkpoint, Path)
    if not (earlier := describe_saved(Path(model.checkpoint)) if is_saved else None):
        return
    lost = [f"the column {quote(name)}" for name in earlier.other_cols if name not in settings.input_cols]
    if earlier.long_text != "truncate" and settings.long_text == "truncate":
        lost.append(f"long texts by {earlier.long_text}")
    if lost:
        findings.warn(f"The starting model read {listing(lost)}, and this job does not. Repeat its settings for that.")


def _compare_model_type(stated: str | None, model: ModelSource, findings: Findings) -> None:
    actual = str(model.config.get("model_type"))
    if stated and stated.lower().replace("_", "-") != actual.replace("_", "-"):
        findings.warn(f"model_type is {quote(stated)}, but {model.title} is {quote(actual)}. The checkpoint decides.")
