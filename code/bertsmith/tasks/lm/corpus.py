"""A language model's text. It is streamed, to check it and to tokenize it, and never held in memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from math import floor
from pathlib import Path
from typing import Any

from bertsmith.data.checks import MAX_UNKNOWN, OTHER_MODEL
from bertsmith.data.featurizer import FeatureConfig, SpecialTokens
from bertsmith.data.formats import read_texts
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.data.sources import Part, Source
from bertsmith.data.splits import Pairs, read_splits, require_columns
from bertsmith.data.store import TokenWriter
from bertsmith.data.table import Table, join_texts
from bertsmith.data.tokenizer import Ids, TextTokenizer, special_tokens
from bertsmith.errors import Findings, UserError, plural, quote
from bertsmith.files import Inputs
from bertsmith.models.source import ModelSource
from bertsmith.settings.by_target import SOLE
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import Tokenized
from bertsmith.tasks.lm.repeats import find_repeats

PIECE_CHARACTERS = 50_000
UNREADABLE = 0.25  # of the tokens: more unknown ones than emoji and names would explain
_WORD_END = re.compile(r"\S(?=\s)")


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
    label_sets: Mapping[str, None] = field(default_factory=lambda: {SOLE: None})

    def language(self) -> None:
        return None

    def label_counts(self, target: str) -> dict[str, dict[str, int]]:
        return {}

    def tokenize(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        model: ModelSource,
        scratch: Path,
        findings: Findings,
        saved: SavedPlan | None,
    ) -> Tokenized:
        if settings.task == "masked_lm":
            config = config.model_copy(update={"mask_token": tokenizer.mask_token})
            if tokenizer.mask_token_id is None:
                raise UserError(
                    "The tokenizer has no mask token, which masked_lm needs. Set tokenizer_name to another."
                )
        writers = {split: TokenWriter(scratch / f"{split}.arrow") for split in dict.fromkeys([*self.splits, "val"])}
        scored = [split for split in self.splits if split != "train"]
        if settings.conventions.scores_repeats:
            scored = [split for split in scored if split != "val"]
        others = {split: self._lines(split, settings) for split in scored}
        repeats = find_repeats(self._lines("train", settings), others, settings.line_by_line)
        repeated, truncated = dict[str, int](), dict[str, int]()
        for split, texts in self.splits.items():
            holds_out = split == "train" and "val" not in self.splits
            chunker = _Chunker(settings, tokenizer, config, writers[split], writers["val"] if holds_out else None)
            chunker.read(texts, split, repeats.get(split))
            chunker.report(texts.name, model, findings)
            truncated[split] = chunker.cut_rows
            if split in repeats:
                repeated[split] = chunker.repeated_lines
        for writer in writers.values():
            writer.close()
        for split, texts in self.splits.items():
            if not (writers[split].rows or repeated.get(split)):
                raise UserError("Has no tokens for the model to predict. Add text, or check the tokenizer.", texts.name)
        if "val" not in self.splits and writers["val"].rows:
            findings.note(f"There is no validation file, so {plural(writers['val'].rows, 'row')} will be held out.")
        stores = {split: writer.path for split, writer in writers.items() if writer.rows}
        return Tokenized(stores, config, repeated_rows=repeated, truncated_rows=truncated)

    def _lines(self, split: str, settings: Settings) -> Iterator[str]:
        for part in self.splits[split].parts:
            for table in read_texts(part, split, settings, Findings()):
                yield from _texts_of(table)


def read_corpus(settings: Settings, inputs: Inputs, findings: Findings) -> Corpus | None:
    rows = Counter[str]()
    splits = {
        split: Texts(name, {part: table.plain for part, table in pairs}, rows[split])
        for split, (name, pairs) in read_splits(
            settings, inputs, findings, partial(_count_texts, rows), is_corpus=True
        ).items()
    }
    return Corpus(splits) if "train" in splits else None


def _texts_of(table: Table) -> list[str]:
    return join_texts(list(table.cells.values())).to_pylist() if table.cells else []


def _count_texts(rows: Counter[str], source: Source, split: str, settings: Settings, findings: Findings) -> Pairs:
    pairs, earlier_errors = [], len(findings.errors)
    for part in source.parts:
        with findings.collecting():
            for table in read_texts(part, split, settings, findings):
                rows[split] += sum(1 for text in _texts_of(table) if text.strip())
            pairs.append((part, table))
            if table.header and not table.plain:
                require_columns(table, False, settings.model_copy(update={"id_col": None}), findings)
    if not rows[split] and len(findings.errors) == earlier_errors:
        findings.error("Has no text. Check the export that made it.", source.name)
    return pairs


class _Chunker:
    """Cuts one split's text into rows."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        writer: TokenWriter,
        held_out: TokenWriter | None,
    ) -> None:
        self._settings, self._tokenizer, self._writer, self._held_out = settings, tokenizer, writer, held_out
        self._special_tokens, self._special = SpecialTokens.of(tokenizer, 1), set(tokenizer.all_special_ids)
        self._max_length, self._room = config.max_seq_length, self._special_tokens.room(config.max_seq_length)
        self._tokenize, self._splits_special = (
            TextTokenizer(tokenizer, config.split_special_tokens),
            config.split_special_tokens,
        )
        self._special_pattern = re.compile("|".join(map(re.escape, special_tokens(tokenizer).values())) or "(?!)")
        self._spelled_special: re.Match[str] | None = None
        separators = (tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._separator = [token for token in separators if token is not None][:1]
        self._text, self._ids = "", Ids()  # what waits for the rest of its word, and of its block
        self._is_new_document = False
        self.cut_rows = self.repeated_lines = 0
        self._rows = self._tokens = self._unknown = 0

    def read(self, texts: Texts, split: str, is_repeat: Callable[[str], bool] | None) -> None:
        for part, is_plain in texts.parts.items():
            for table in read_texts(part, split, self._settings, Findings()):
                lines = _texts_of(table)
                if is_repeat:
                    lines = self._without_repeats(lines, is_repeat)
                if lines:
                    self._take(lines, is_plain)
            self._run_on(next(self._tokenized([self._text])), ends=True)
            self._text = ""
        self._emit(self._ids)

    def report(self, name: str, model: ModelSource, findings: Findings) -> None:
        if self.repeated_lines:
            outcome = "Left out of the score." if self._rows else "Nothing else is left, so this file gives no score."
            findings.warn(
                f"The training text has {plural(self.repeated_lines, 'line')} of this one too. {outcome}", name
            )
        if self.cut_rows:
            cut = f"{plural(self.cut_rows, 'line')} of {self._rows:,} cut to {self._max_length} tokens"
            findings.warn(f"{cut}. To train on all of the text, set line_by_line to false.", name)
        if self._spelled_special and self._splits_special:
            findings.warn(
                f"The text holds {quote(self._spelled_special[0])}, which is read as text and not as a special token. "
                "If it separates documents, give each one as a file or a row of its own.",
                name,
            )
        if self._unknown > MAX_UNKNOWN * self._tokens:
            share = self._unknown / self._tokens
            report = findings.error if model.may_lack_the_language and share > UNREADABLE else findings.warn
            report(f"The model's tokenizer does not know {share:.0%} of the tokens. {OTHER_MODEL}", name)

    def _without_repeats(self, lines: list[str], is_repeat: Callable[[str], bool]) -> list[str]:
        new = [line for line in lines if not is_repeat(line)]
        self.repeated_lines += len(lines) - len(new)
        return new if any(map(str.strip, new)) else []

    def _take(self, lines: list[str], is_plain: bool) -> None:
        if is_plain and not self._settings.line_by_line:
            self._read_on("\n".join(lines) + "\n")
            return
        texts = [line for line in lines if line.strip()]
        for text, ids in zip(texts, self._tokenized(texts), strict=True):
            if self._settings.line_by_line:
                self.cut_rows += len(ids) > self._room
                self._emit(ids[: self._room], text)
            else:
                self._run_on(ids, ends=True)

    def _read_on(self, more: str) -> None:
        """Pieces end where a word does, so their tokens are those that the whole text would give."""
        text, pieces, start = self._text + more, [], 0
        while end := _WORD_END.search(text, start + PIECE_CHARACTERS):
            pieces.append(text[start : end.end()])
            start = end.end()
        self._text = text[start:]
        for ids in self._tokenized(pieces):
            self._run_on(ids, ends=False)

    def _tokenized(self, texts: list[str]) -> Iterator[Ids]:
        unknown, unknown_id = self._tokenizer.unk_token, self._tokenizer.unk_token_id
        for text, ids in zip(texts, self._tokenize(texts), strict=True):
            self._tokens += len(ids)
            # A corpus may spell the unknown token out, as WikiText does.
            self._unknown += max(0, ids.count(unknown_id) - text.count(unknown)) if unknown else 0
            self._spelled_special = self._spelled_special or self._special_pattern.search(text)
            yield ids

    def _run_on(self, ids: Ids, ends: bool) -> None:
        if ids:
            pending = self._ids + self._separator * self._is_new_document + ids
            whole = len(pending) - len(pending) % self._room
            for start in range(0, whole, self._room):
                self._emit(pending[start : start + self._room])
            self._ids, self._is_new_document = pending[whole:], False
        self._is_new_document |= ends and bool(self._ids or self._rows)

    def _emit(self, ids: Ids, line: str | None = None) -> None:
        """A row with nothing to predict is left out."""
        row = self._special_tokens.around(ids)
        if not ids or (self._special.issuperset(ids) if self._settings.task == "masked_lm" else len(row) < 2):
            return
        writer = self._held_out if self._held_out and self._is_held_out(line) else self._writer
        writer.add(row)
        self._rows += 1

    def _is_held_out(self, line: str | None) -> bool:
        """Every tenth block. Lines go by their text, so that repeats stay on one side."""
        share = 1 - self._settings.train_size
        if line is None:
            return floor((self._rows + 1) * share + 0.5) > floor(self._rows * share + 0.5)
        digest = blake2b(f"{self._settings.random_state} {line.strip()}".encode(), digest_size=4).digest()
        return int.from_bytes(digest) < share * 2**32
