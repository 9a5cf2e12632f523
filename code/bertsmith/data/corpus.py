"""A language model's text. It is only ever streamed: once here for faults, and once more into the token store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bertsmith.data.formats.request import Stream
from bertsmith.data.read import read_part
from bertsmith.data.sources import Part, Source
from bertsmith.data.table import Table, join_texts
from bertsmith.data.tables import find_sources, require_columns
from bertsmith.faults import Findings
from bertsmith.layout import Inputs
from bertsmith.settings.schema import Settings


@dataclass(frozen=True)
class Texts:
    """One split."""

    name: str
    parts: Mapping[Part, bool]  # each with whether it is plain text, and so one document
    rows: int  # lines or cells that are not blank

    def __len__(self) -> int:
        return self.rows


@dataclass(frozen=True)
class Corpus:
    splits: Mapping[str, Texts]


def read_corpus(settings: Settings, inputs: Inputs, findings: Findings) -> Corpus | None:
    sources = find_sources(settings, inputs, findings)
    splits = {split: _survey(source, split, settings, findings) for split, source in sources.items()}
    return Corpus(splits) if "train" in splits else None


def stream_texts(
    part: Part, split: str, settings: Settings, findings: Findings, sink: Callable[[list[str]], None]
) -> Table:
    def on_batch(table: Table) -> None:
        if table.cells:
            sink(join_texts(list(table.cells.values())).to_pylist())

    return read_part(part, split, settings, findings, Stream(settings.text_col, on_batch, is_corpus=True))


def _survey(source: Source, split: str, settings: Settings, findings: Findings) -> Texts:
    parts, rows, earlier_errors = {}, 0, len(findings.errors)

    def count(texts: list[str]) -> None:
        nonlocal rows
        rows += sum(1 for text in texts if text.strip())

    for part in source.parts:
        with findings.collecting():
            table = stream_texts(part, split, settings, findings, count)
            parts[part] = table.plain
            if table.header and not table.plain:
                require_columns(table, split, settings.model_copy(update={"id_col": None}), findings)
    if not rows and len(findings.errors) == earlier_errors:
        findings.error("Has no text. Check the export that made it.", source.name)
    return Texts(source.name, parts, rows)
