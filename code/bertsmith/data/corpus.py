"""A language model's text. It is only ever streamed: once here for faults, and once more into the token store."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from bertsmith.data.formats.request import Stream
from bertsmith.data.read import read_part
from bertsmith.data.sources import Part, Source
from bertsmith.data.table import Table, join_texts
from bertsmith.data.tables import Pairs, read_splits, require_columns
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
    rows = Counter[str]()
    splits = {
        split: Texts(name, {part: table.plain for part, table in pairs}, rows[split])
        for split, (name, pairs) in read_splits(settings, inputs, findings, partial(_survey, rows)).items()
    }
    return Corpus(splits) if "train" in splits else None


def stream_texts(
    part: Part, split: str, settings: Settings, findings: Findings, sink: Callable[[list[str]], None]
) -> Table:
    def on_batch(table: Table) -> None:
        if table.cells:
            sink(join_texts(list(table.cells.values())).to_pylist())

    return read_part(part, split, settings, findings, Stream(settings.text_col, on_batch, is_corpus=True))


def _survey(rows: Counter[str], source: Source, split: str, settings: Settings, findings: Findings) -> Pairs:
    pairs, earlier_errors = [], len(findings.errors)

    def count(texts: list[str]) -> None:
        rows[split] += sum(1 for text in texts if text.strip())

    for part in source.parts:
        with findings.collecting():
            pairs.append((part, table := stream_texts(part, split, settings, findings, count)))
            if table.header and not table.plain:
                require_columns(table, split, settings.model_copy(update={"id_col": None}), findings)
    if not rows[split] and len(findings.errors) == earlier_errors:
        findings.error("Has no text. Check the export that made it.", source.name)
    return pairs
