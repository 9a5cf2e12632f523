"""The slower half of the checks, once the quick ones pass: hold out, tokenize and plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.corpus import Corpus
from bertsmith.data.dataset import Dataset
from bertsmith.data.plan import Plan, make_plan
from bertsmith.data.store import Store
from bertsmith.faults import Findings, counted
from bertsmith.models.limits import choose_length, position_limit
from bertsmith.models.manifest import Reading
from bertsmith.models.source import ModelSource, description_folder
from bertsmith.models.tokenizer import complete_config, load_config, load_tokenizer
from bertsmith.preflight.corpus_stores import write_corpus_stores
from bertsmith.preflight.row_stores import write_row_stores
from bertsmith.settings.schema import Settings


@dataclass(frozen=True)
class Vocabulary:
    """What a replica needs of the tokenizer, which it never loads."""

    size: int
    pad_id: int
    mask_id: int | None
    special_ids: tuple[int, ...]


@dataclass(frozen=True)
class Prepared:
    stores: Mapping[str, Path]
    tokenizer: Path
    vocabulary: Vocabulary
    reading: Reading
    tokens: int  # in one epoch
    plan: Plan
    lr: float


def prepare(
    settings: Settings, data: Dataset | Corpus, model: ModelSource, replicas: int, scratch: Path, findings: Findings
) -> Prepared:
    checkpoint, tokenizer_folder = description_folder(model.checkpoint), description_folder(model.tokenizer)
    if not model.has_weights:
        complete_config(checkpoint, tokenizer_folder, model.title, settings.task, findings)
    config = load_config(checkpoint, model.title, settings.task)
    # Again, now that the config has its class's defaults.
    max_length = choose_length(settings, config.to_dict(), model.title)
    tokenizer = load_tokenizer(tokenizer_folder, config, max_length, model.title)
    if settings.tokenizer_name and model.has_weights and len(tokenizer) < 0.98 * config.get_text_config().vocab_size:
        findings.warn(f"tokenizer_name has fewer tokens than {model.title}, whose weights know only their own.")
    tokenizer.save_pretrained(scratch / "tokenizer")

    reading = Reading(
        **settings.model_dump(include={"task", "text_col", "text_pair_col", "id_col", "long_text", "max_windows"}),
        max_seq_length=max_length,
        mask_token=tokenizer.mask_token if settings.task == "masked_lm" else None,
    )
    if isinstance(data, Corpus):
        stores = write_corpus_stores(data, settings, tokenizer, max_length, scratch, findings)
    else:
        limit = position_limit(config.to_dict())
        stores, reading = write_row_stores(data, settings, tokenizer, reading, limit, scratch, findings)
    if "val" not in stores and "val" not in data.splits:
        findings.warn("No rows are held out for validation, so the last epoch is saved, unscored. Set val_file.")

    train = Store(stores["train"])
    plan = make_plan(settings, len(train), replicas)
    _check_plan(plan, model, findings)
    lr = settings.peak_lr(getattr(config.get_text_config(), "hidden_size", 768), len(train))
    special_ids = tuple(tokenizer.all_special_ids)
    vocabulary = Vocabulary(len(tokenizer), tokenizer.pad_token_id, tokenizer.mask_token_id, special_ids)
    return Prepared(stores, scratch / "tokenizer", vocabulary, reading, int(train.lengths.sum()), plan, lr)


def _check_plan(plan: Plan, model: ModelSource, findings: Findings) -> None:
    if not (plan.steps or model.has_weights):
        findings.error("epochs is 0 and the model starts from scratch, so nothing would be learned. Raise epochs.")
    if plan.warmup_steps >= plan.steps > 0:
        comparison = "exceed" if plan.warmup_steps > plan.steps else "take up all"
        findings.warn(
            f"The {plan.warmup_steps} warm-up steps {comparison} the {counted(plan.steps, 'update')} of this run, "
            f"so the learning rate only reaches {(plan.steps - 1) / plan.warmup_steps:.1%} of lr. "
            "Lower warmup_steps, or leave it out for a tenth of the run."
        )
