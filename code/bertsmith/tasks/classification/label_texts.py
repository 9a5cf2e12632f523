"""Texts that describe the labels, which the linear probe learns from beside the training rows."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from scipy import sparse

from bertsmith.data.formats import read_part
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.sources import Part, find_file, find_label_file
from bertsmith.data.spelling import clean_label
from bertsmith.data.table import TEXT, RowLocations
from bertsmith.errors import Findings, UserError, names, plural, quote, suggestion
from bertsmith.files import Inputs, read_json_object
from bertsmith.settings.schema import Settings

# A name of nothing but these and numbers says nothing about its texts.
GENERIC_WORDS = {
    *("label", "class", "category", "cat", "intent", "topic", "type", "tag", "group", "cluster", "code", "level", "id"),
    *("true", "false", "yes", "no", "none", "null", "nan", "other"),
}
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")


def read_label_texts(
    settings: Settings, inputs: Inputs, label_set: LabelSet, lacks_labels: bool, findings: Findings
) -> Rows | None:
    """A label's descriptions, or else its name."""
    if not settings.conventions.label_names or settings.head_init == "random":
        return None
    if len(settings.input_cols) > len(settings.text_col):
        if settings.label_descriptions:
            findings.warn("label_descriptions is ignored, because a row here is more than one text.")
        return None
    part, labels = find_file("label_descriptions", settings, inputs, findings), label_set.labels
    if not part and (lacks_labels or settings.unlabelled_file or settings.weak_file):
        part = _label_file_with_descriptions(settings, inputs, labels)
    pairs = _read_descriptions(part, labels, settings.label_map or {}, findings) if part else []
    described = {label for label, _ in pairs}
    if len(labels) == 1 or len({re.sub(r"\d+", "", label) for label in labels}) > 1:  # not SKU_1, SKU_2 and so on
        pairs += [(label, words) for label in labels if label not in described and (words := as_words(label))]
    if part and not described:
        findings.error("Describes no label. Write a label and its description on each line.", part.name)
    if not pairs:
        return None
    if part and described:
        findings.note(f"Describes {len(described):,} of the {plural(len(labels), 'label')}.", part.name)
    position, count = {label: index for index, label in enumerate(labels)}, len(pairs)
    cells = (np.ones(count, np.float32), (np.arange(count), [position[label] for label, _ in pairs]))
    targets = sparse.csr_array(cells, shape=(count, len(label_set.all_names)))
    texts = pa.chunked_array([[text for _, text in pairs]], TEXT)
    return Rows("labels", texts, None, targets, np.ones(count, bool), RowLocations.of("labels", range(count)), None, {})


def as_words(label: str) -> str:
    """`card_arrival` and `CardArrival` become "card arrival". Empty for an id such as 7, C12 or LABEL_3."""
    words = re.split(r"[\s_./:-]+", _WORD_START.sub(" ", label).lower())

    def is_telling(word: str) -> bool:
        return not re.search(r"\d", word) and word not in GENERIC_WORDS and len(word.encode()) > 2

    is_hexadecimal = re.fullmatch(r"[\da-f-]{8,}", label, re.IGNORECASE)
    return " ".join(words).strip() if any(map(is_telling, words)) and not is_hexadecimal else ""


def _label_file_with_descriptions(settings: Settings, inputs: Inputs, labels: Sequence[str]) -> Part | None:
    """Beside numbers, its descriptions have been read as the labels' names."""
    columns = Settings.model_validate({"text_col": "description"})
    with suppress(UserError):
        part = find_label_file(settings, inputs, Findings())
        table = read_part(part, "train", columns, Findings()) if part else None
        if table and table.has(["label", "description"]):
            return None if clean_label(table.cells["description"][0].as_py()) in labels else part
    return None


def _read_descriptions(
    part: Part, labels: Sequence[str], label_map: Mapping[str, str], findings: Findings
) -> list[tuple[str, str]]:
    written = [(clean_label(label), text) for label, text in _read_pairs(part, [*labels, *label_map], findings)]
    pairs = [(label_map.get(label, label), text.strip()) for label, text in written]
    if unknown := [label for label, _ in pairs if label not in labels]:
        raise UserError(
            f"Describes {names(unknown)}, which is not among the labels.{suggestion(unknown[0], labels)} "
            "Correct it. A label that has no rows must be in the label file.",
            part.name,
        )
    return [(label, text) for label, text in pairs if text]


def _read_pairs(part: Part, labels: Sequence[str], findings: Findings) -> list[tuple[str, str]]:
    """A JSON object by label; a table with these two columns; or one with two columns, the label first."""
    with suppress(UserError):
        content = read_json_object(part.path)
        pairs = [(label, text) for label, own in content.items() for text in (own if isinstance(own, list) else [own])]
        if all(isinstance(text, str) for _, text in pairs) and "description" not in content:
            return pairs
    for label, text in (("label", "description"), ("0", "1")):
        settings, attempt = Settings.model_validate({"label_col": label, "text_col": text}), Findings()
        table = read_part(part, "train", settings, attempt)
        if table.has([label, text]) and (label == "label" or len(table.header) == 2):
            findings.extend(attempt)
            pairs = list(zip(table.cells[label].to_pylist(), table.cells[text].to_pylist(), strict=True))
            has_header = label == "0" and not table.header_row and clean_label(pairs[0][0]) not in labels
            if has_header:
                excerpt = f"It is {quote(', '.join(pairs[0]))}."
                findings.note("The first line is read as a header.", part.name, excerpt=excerpt)
            return pairs[has_header:]
    raise UserError("Needs two columns, called label and description.", part.name)
