"""What the texts show: repeats, conflicts, leaks between splits, garbled letters, and stand-ins for a missing value."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.dataset import Dataset
from bertsmith.data.rows import Rows
from bertsmith.data.table import TEXT
from bertsmith.faults import Findings, counted, quote

# What pandas, databases and spreadsheets write where a join found nothing.
STAND_INS = ["nan", "NaN", "<NA>", "NULL", "\\N", "#N/A", "#REF!", "#NAME?", "#VALUE!"]
LEAST_LOST_SHARE = 0.01  # people do write "???" now and then

# UTF-8 read as cp1252 or Latin-1: a lead byte, then continuation bytes. Honest text can have one such pair, as
# a French word before a closing quote does, so it takes a telltale lead or two sequences in a row.
_NEXT = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_SEQUENCE = f"(?:[Â-ß]{_NEXT}|[à-ï]{_NEXT}{{2}})"
MOJIBAKE = f"(?:^|[^A-ZÇ])[ÂÃ]{_NEXT}|Ã[‰œ]|[a-z][ÄÅ]{_NEXT}|â€|ðŸ|{_SEQUENCE}{{2}}"


def check_texts(dataset: Dataset, findings: Findings) -> None:
    train = dataset.splits.get("train")
    for split, rows in dataset.splits.items():
        _check_stand_ins(rows, findings)
        _check_lost_letters(rows, findings)
        _check_mojibake(rows, findings)
        if len(rows) and split != "test":
            _check_repeats(rows, split, findings)
        if (
            train
            and split != "train"
            and (leaked := np.flatnonzero(np.isin(rows.fingerprints, train.fingerprints))).size
        ):
            fix = "The score will be too good; remove them from one file."
            findings.warnings.append(
                rows.places.fault(leaked, f"A text of the training file, {train.name}, comes again", fix)
            )


def _check_stand_ins(rows: Rows, findings: Findings) -> None:
    found = np.flatnonzero(pc.is_in(rows.texts, pa.array(STAND_INS, TEXT)).to_numpy())
    if found.size:
        cause = f"The text is a stand-in for a missing value, such as {quote(rows.texts[int(found[0])].as_py())},"
        findings.warnings.append(rows.places.fault(found, cause, "Used as it is; restore the text, or remove the row."))


def _check_lost_letters(rows: Rows, findings: Findings) -> None:
    marks = pc.count_substring(rows.texts, "?").to_numpy()
    visible = pc.utf8_length(rows.texts).to_numpy() - pc.count_substring(rows.texts, " ").to_numpy()
    found = np.flatnonzero((marks > 1) & (2 * marks > visible))
    if found.size > max(1, LEAST_LOST_SHARE * len(rows)):
        cause = "The text is mostly question marks, as saving in an encoding that lacks its letters leaves it,"
        findings.warnings.append(rows.places.fault(found, cause, "Export the original again, as UTF-8."))


def _check_mojibake(rows: Rows, findings: Findings) -> None:
    found = np.flatnonzero(pc.match_substring_regex(rows.texts, MOJIBAKE).to_numpy())
    if found.size:
        example = re.findall(rf"\S{{0,20}}(?:{MOJIBAKE})\S{{0,20}}", rows.texts[int(found[0])].as_py())[0].strip()
        cause = f"The text looks like UTF-8 that was read as cp1252, such as {quote(example)},"
        fix = "Used as it is; export the original again as UTF-8, and leave encoding unset."
        findings.warnings.append(rows.places.fault(found, cause, fix))


def _check_repeats(rows: Rows, split: str, findings: Findings) -> None:
    _, first, group = np.unique(rows.whole_fingerprints, return_index=True, return_inverse=True)
    if len(first) == len(rows):
        return
    if len(first) == 1 and split == "train":
        findings.error("Every row has the same text, so there is nothing to learn. Check text_col.", rows.name)
        return
    findings.note(f"{counted(len(rows) - len(first), 'row')} with the text of an earlier row; all are used.", rows.name)
    differs = (rows.positives != rows.positives[first[group]]).sum(axis=1) > 0
    conflicting = np.flatnonzero(np.isin(group, group[differs]))
    if conflicting.size:
        side_by_side = conflicting[np.argsort(first[group[conflicting]], kind="stable")]
        fix = f"The first is {quote(rows.texts[int(side_by_side[0])].as_py())}. Give each text one answer."
        findings.warnings.append(rows.places.fault(side_by_side, "A repeated text has conflicting labels", fix))
