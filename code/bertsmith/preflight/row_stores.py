"""Labelled rows into token stores: hold out, fit the columns' encoders, tokenize."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertsmith.data.columns import fit_columns
from bertsmith.data.dataset import Dataset
from bertsmith.data.holdout import hold_out
from bertsmith.data.rows import Rows
from bertsmith.data.store import Store, write_store
from bertsmith.faults import Findings, counted
from bertsmith.models.encoding import Encoder
from bertsmith.models.manifest import Reading
from bertsmith.preflight.token_checks import check_lengths, check_vocabulary
from bertsmith.settings.schema import Settings

FEWEST_MISTAKES = 3  # that target_precision must allow among the validation rows


def write_row_stores(
    dataset: Dataset,
    settings: Settings,
    tokenizer: Any,
    reading: Reading,
    limit: int | None,
    scratch: Path,
    findings: Findings,
) -> tuple[dict[str, Path], Reading]:
    """The reading comes back with its columns' encoders. `limit` is the most tokens that the model can read."""
    splits = _with_validation(dataset.splits, settings, findings)
    _require_rows_to_judge(settings, splits, findings)
    columns = fit_columns(splits["train"].cells, settings.numeric_cols, settings.categorical_cols, findings)
    reading = reading.model_copy(update={"columns": columns})
    encoder, stores = Encoder(tokenizer, reading), {}
    for split, rows in splits.items():
        if len(rows):
            stores[split] = scratch / f"{split}.arrow"
            write_store(stores[split], rows, encoder)
    train = Store(stores["train"])
    check_lengths(splits["train"], train, reading, limit, findings)
    check_vocabulary(splits["train"], train, tokenizer.unk_token_id, encoder.template.size, findings)
    return stores, reading


def _require_rows_to_judge(settings: Settings, splits: Mapping[str, Rows], findings: Findings) -> None:
    val, test = splits.get("val"), splits.get("test")
    if settings.target_precision and not val:
        findings.error("target_precision needs validation rows to choose its cut-off on. Set val_file, or add rows.")
    elif settings.target_precision and val and len(val) * (1.001 - settings.target_precision) < FEWEST_MISTAKES:
        findings.warn(f"{counted(len(val), 'validation row')} can only roughly place the cut-off for target_precision.")
    if settings.min_score is not None and not (val or (test and test.labelled.any())):
        findings.error("min_score needs labelled validation or test rows. Set val_file, or add rows.")


def _with_validation(splits: Mapping[str, Rows], settings: Settings, findings: Findings) -> Mapping[str, Rows]:
    if "val" in splits:
        return splits
    train = splits["train"]
    held = hold_out(train, 1 - settings.train_size, settings.random_state)
    if not held.any():
        return splits
    findings.note(f"There is no validation file, so {counted(int(held.sum()), 'row')} will be held out.", train.name)
    return {**splits, "train": train.keep(~held), "val": train.keep(held)}
