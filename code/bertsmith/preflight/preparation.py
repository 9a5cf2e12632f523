"""The slower half of the checks, once the quick ones pass: hold out, tokenize and plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.dataset import Dataset
from bertsmith.data.holdout import hold_out
from bertsmith.data.plan import Plan, make_plan
from bertsmith.data.rows import Rows
from bertsmith.data.store import Store, write_store
from bertsmith.faults import Findings, counted
from bertsmith.models.limits import choose_length, position_limit
from bertsmith.models.source import ModelSource, description_folder
from bertsmith.models.tokenizer import Encoder, load_config, load_tokenizer
from bertsmith.preflight.token_checks import check_lengths, check_vocabulary
from bertsmith.settings.schema import Settings

FEWEST_MISTAKES = 3  # that the target must allow among the validation rows


@dataclass(frozen=True)
class Prepared:
    stores: Mapping[str, Path]
    tokenizer: Path
    pad_id: int
    max_length: int
    tokens: int  # in one epoch
    plan: Plan
    lr: float


def prepare(
    settings: Settings, dataset: Dataset, model: ModelSource, replicas: int, scratch: Path, findings: Findings
) -> Prepared:
    config = load_config(description_folder(model.checkpoint), model.title)
    # Again, now that the config has its class's defaults.
    max_length = choose_length(settings.max_seq_length, config.to_dict(), model.title)
    tokenizer = load_tokenizer(description_folder(model.tokenizer), config, max_length, model.title)
    tokenizer.save_pretrained(scratch / "tokenizer")

    encoder, stores = Encoder(tokenizer), {}
    splits = _with_validation(dataset.splits, settings, findings)
    for split, rows in splits.items():
        if len(rows):
            stores[split] = scratch / f"{split}.arrow"
            write_store(stores[split], rows, encoder)

    _require_rows_to_judge(settings, splits, findings)
    train = Store(stores["train"])
    check_lengths(splits["train"], train, max_length, position_limit(config.to_dict()), findings)
    check_vocabulary(splits["train"], train, tokenizer.unk_token_id, tokenizer.num_special_tokens_to_add(), findings)
    plan = make_plan(settings, len(train), replicas)
    if plan.warmup_steps >= plan.steps > 0:
        comparison = "exceed" if plan.warmup_steps > plan.steps else "take up all"
        findings.warn(
            f"The {plan.warmup_steps} warm-up steps {comparison} the {counted(plan.steps, 'update')} of this run, "
            f"so the learning rate only reaches {(plan.steps - 1) / plan.warmup_steps:.1%} of lr. "
            "Lower warmup_steps, or leave it out for a tenth of the run."
        )
    lr = settings.peak_lr(getattr(config.get_text_config(), "hidden_size", 768), len(train))
    return Prepared(
        stores,
        scratch / "tokenizer",
        tokenizer.pad_token_id,
        max_length,
        int(train.lengths.sum()),
        plan,
        lr,
    )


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
        findings.warn("No rows are held out for validation, so the last epoch is saved, unscored. Set val_file.")
        return splits
    findings.note(f"There is no validation file, so {counted(int(held.sum()), 'row')} will be held out.", train.name)
    return {**splits, "train": train.keep(~held), "val": train.keep(held)}
