"""Checks on texts and their tokens: duplicates, garbled letters, truncation, unknown tokens."""

import re
from collections import Counter
from collections.abc import Mapping

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import Rows
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, RowLocations
from bertsmith.errors import Fault, Findings, plural, quote
from bertsmith.settings.by_target import SOLE, about_target

MIN_LOST_SHARE = 0.01  # people do write "???" now and then
MIN_WORDS = 20  # different ones, to tell a language by

# UTF-8 read as cp1252 or Latin-1: a lead byte, then continuation bytes. Honest text can have one such pair, as
# a French word before a closing quote does, so it takes a telltale lead or two sequences in a row.
_NEXT = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_SEQUENCE = f"(?:[Â-ß]{_NEXT}|[à-ï]{_NEXT}{{2}})"
MOJIBAKE = f"(?:^|[^A-ZÇ])[ÂÃ]{_NEXT}|Ã[‰œ]|[a-z][ÄÅ]{_NEXT}|â€|ðŸ|{_SEQUENCE}{{2}}"


MAX_UNKNOWN = 0.05
# A tokenizer that knows a script needs under a third of a token per byte. One that spells it out has no
# unknown tokens to give it away, but needs about half.
MAX_TOKENS_PER_BYTE = 0.42
OTHER_MODEL = "Set model_name to a model for the language, such as FacebookAI/xlm-roberta-base."


def check_texts(splits: Mapping[str, Rows], findings: Findings) -> None:
    for split, rows in splits.items():
        _check_lost_letters(rows, findings)
        _check_mojibake(rows, findings)
        if len(rows) and split != "test":
            _check_repeats(rows, split, findings)


def detect_language(texts: pa.ChunkedArray) -> str | None:
    """The one that most of five samples are in, since chardet reads only the start of what it is given."""
    rows = np.random.default_rng(0).integers(len(texts), size=(5, 25)).tolist()
    samples = ["\n".join(texts[row].as_py()[:200] for row in sample).lower() for sample in rows]
    if len(set(re.findall(r"[^\W\d]+", " ".join(samples)))) < MIN_WORDS:
        return None
    ((language, votes),) = Counter(chardet.detect(sample.encode())["language"] for sample in samples).most_common(1)
    # Codes and abbreviations look like one language after another.
    return None if votes < len(samples) - 1 and all(map(str.isascii, samples)) else language


def _check_lost_letters(rows: Rows, findings: Findings) -> None:
    marks = pc.count_substring(rows.texts, "?").to_numpy()
    visible = pc.utf8_length(rows.texts).to_numpy() - pc.count_substring(rows.texts, " ").to_numpy()
    found = np.flatnonzero((marks > 1) & (2 * marks > visible))
    if found.size > max(1, MIN_LOST_SHARE * len(rows)):
        cause = "The text is mostly question marks"
        fix = "The file was probably saved in an encoding that lacks its letters. Export it again as UTF-8."
        is_ruined = 2 * found.size > len(rows)
        (findings.errors if is_ruined else findings.warnings).append(rows.locations.fault(found, cause, fix))


def _check_mojibake(rows: Rows, findings: Findings) -> None:
    found = np.flatnonzero(pc.match_substring_regex(rows.texts, MOJIBAKE).to_numpy())
    if found.size:
        example = re.findall(rf"\S{{0,20}}(?:{MOJIBAKE})\S{{0,20}}", rows.texts[int(found[0])].as_py())[0].strip()
        cause = "The text looks like UTF-8 that was read as cp1252"
        fix = "It is used as it is. Export the original again as UTF-8, and leave encoding unset."
        findings.warnings.append(rows.locations.fault(found, cause, fix, f"The first has {quote(example)}."))


def _check_repeats(rows: Rows, split: str, findings: Findings) -> None:
    _, first, group = np.unique(rows.whole_fingerprints, return_index=True, return_inverse=True)
    if len(first) == len(rows):
        return
    if len(first) == 1 and split == "train":
        message = "Every row has the same text, so there is nothing to learn. Check text_col."
        findings.error_of_all_rows(message, rows.name)
        return
    findings.note(
        f"{plural(len(rows) - len(first), 'row')} with the same text as an earlier row. The duplicates are kept.",
        rows.name,
    )
    for target in rows.by_target or [SOLE]:
        with about_target(target, findings) as own:
            _check_conflicts(rows.of_target(target), group, own)


def _check_conflicts(rows: Rows, group_of_row: Indices, findings: Findings) -> None:
    labelled = np.flatnonzero(rows.labelled)
    _, first, group = np.unique(group_of_row[labelled], return_index=True, return_inverse=True)
    positives = rows.positives[labelled]
    differs = (positives != positives[first[group]]).sum(axis=1) > 0
    conflicting = np.flatnonzero(np.isin(group, group[differs]))
    if conflicting.size:
        side_by_side = labelled[conflicting[np.argsort(first[group[conflicting]], kind="stable")]]
        cause, fix = "A repeated text has conflicting labels", "Give each text the same label everywhere."
        excerpt = f"The first is {quote(rows.texts[int(side_by_side[0])].as_py())}."
        findings.warnings.append(rows.locations.fault(side_by_side, cause, fix, excerpt))


def check_lengths(
    locations: RowLocations, store: Store, feature_config: FeatureConfig, limit: int | None, findings: Findings
) -> int:
    """Returns the number of rows that are cut."""
    cut = np.flatnonzero(store.truncated)
    if not cut.size:
        return 0
    max_length = feature_config.max_seq_length
    if feature_config.long_text == "windows":
        cause = f"The text is cut after {plural(feature_config.max_windows, 'window')} of {max_length} tokens"
        if feature_config.text_pair_col and not feature_config.encodes_apart:
            cause += ", or the shorter of its pair to half a window,"
        fix = f"The longest has {store.full_lengths.max():,} tokens. Raise max_windows or max_seq_length."
    else:
        cause = f"The text is cut to {max_length} tokens"
        enough = int(np.quantile(store.full_lengths, 0.99, method="inverted_cdf"))
        fix = f"That is {cut.size / len(store):.1%} of the rows; a length of {enough} would fit 99% of the texts."
        if enough > max_length:
            fix += f" {_how_to_read_more(max_length, limit)} With long_text set to windows, all of a text is read."
    findings.warnings.append(locations.fault(cut, cause, fix))
    return cut.size


def _how_to_read_more(max_length: int, limit: int | None) -> str:
    if limit is None:
        return "Raise max_seq_length."
    if limit > max_length:
        return f"Raise max_seq_length (at most {limit})."
    return f"That is more than this model reads (at most {limit})."


def unreadable_texts(
    rows: Rows, locations: RowLocations, store: Store, unknown_id: int | None, special: int
) -> Fault | None:
    """The store has those of the rows that are at `locations`. The tokenizer adds `special` tokens to each."""
    if unknown_id is not None:
        unknown = store.occurrences(unknown_id)
        share = unknown.sum() / np.maximum(store.lengths - special, 1).sum()
        if share > MAX_UNKNOWN:
            cause = f"The model's tokenizer does not know {share:.0%} of the tokens. They occur"
            return locations.fault(np.flatnonzero(unknown), cause, OTHER_MODEL)
    texts = [each for each in (rows.texts, rows.pairs) if each is not None]
    size = sum(pc.sum(pc.binary_length(each)).as_py() for each in texts)
    characters = sum(pc.sum(pc.utf8_length(each)).as_py() for each in texts)
    tokens = (store.full_lengths.mean() - special) * len(rows)
    if size > 1.5 * characters and tokens > MAX_TOKENS_PER_BYTE * size:
        return Fault(f"The model's tokenizer has to spell these texts out letter by letter. {OTHER_MODEL}", rows.name)
    return None
