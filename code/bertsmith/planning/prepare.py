"""Preparing the job for one model: split and tokenize the rows, and settle the settings that follow from that."""

from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.sampler import BatchSchedule, make_schedule
from bertsmith.data.saved_plan import SavedPlan, SavedSplit
from bertsmith.data.store import Store
from bertsmith.errors import Findings, plural
from bertsmith.job import Prepared, Vocabulary
from bertsmith.models.config import (
    choose_length,
    complete_config,
    load_config,
)
from bertsmith.models.depth import check_layers, layers_to_keep
from bertsmith.models.sentence_encoder import SentenceEncoder, choose_head, choose_pooling
from bertsmith.models.source import ModelSource, description_folder
from bertsmith.planning.defaults import default_lr
from bertsmith.planning.tokenizer import prepare_tokenizer
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset

FEATURE_KEYS = {
    *("task", "text_col", "text_pair_col", "pair_encoding", "id_col"),
    *("max_seq_length", "long_text", "max_windows"),
}
BASE_HIDDEN_SIZE = 768  # for a config that names none


@dataclass(frozen=True)
class PreparedModel:
    """One model that the job may train. Its settings are final."""

    settings: Settings
    source: ModelSource
    prepared: Prepared
    split: SavedSplit | None


def prepare(
    resolved: Resolved,
    dataset: Dataset,
    model: ModelSource,
    replicas: int,
    scratch: Path,
    findings: Findings,
    saved: SavedPlan | None,
) -> PreparedModel:
    spec = TASKS[resolved.settings.task]
    checkpoint = description_folder(model.checkpoint)
    if not model.has_weights:
        complete_config(checkpoint, description_folder(model.tokenizer), model.title, spec.model_class, findings)
    config = load_config(checkpoint, model.title, spec.model_class)
    completed = replace(model, config=config.to_dict())  # with its class's defaults
    check_layers(resolved.settings, completed.config, model.title)

    max_length = choose_length(resolved.settings, completed.config, model.title, "long_text" in spec.settings)
    resolved = resolved.with_values({"max_seq_length": max_length})
    encoder = SentenceEncoder.at(checkpoint, model.title, config) if "pooling" in spec.settings else None
    tokenizer, prompt = prepare_tokenizer(resolved.settings, model, config, encoder, scratch / "tokenizer", findings)
    if "pooling" in spec.settings and "pooling" not in resolved.pinned:
        pooling = choose_pooling(resolved.settings, encoder, config, model.title, findings)
        resolved = resolved.with_values({"pooling": pooling})

    settings = resolved.settings
    sentence_head = choose_head(settings, encoder, bool(layers_to_keep(settings, completed.config)), findings)
    feature_config = FeatureConfig(
        **settings.model_dump(include=FEATURE_KEYS),
        split_special_tokens=settings.conventions.special_tokens_as_text,
        prompt=prompt,
    )
    tokenized = dataset.tokenize(settings, tokenizer, feature_config, completed, scratch, findings, saved)
    has_validation = "val" in tokenized.stores or "val" in dataset.splits or tokenized.folds
    train = Store(tokenized.stores["train"])
    if not has_validation and (spec.is_language_model or train.scored.any()):
        findings.warn("No rows are held out for validation, so the last epoch is saved without a score. Set val_file.")

    hidden_size = getattr(config.get_text_config(), "hidden_size", BASE_HIDDEN_SIZE)
    lr = settings.lr or default_lr(settings, spec, hidden_size, len(train))
    settings = resolved.with_values({"lr": lr}).settings
    schedule = make_schedule(settings, len(train), replicas)
    _check_schedule(schedule, model, findings)

    special_ids = tuple(tokenizer.all_special_ids)
    prepared = Prepared(
        stores=tokenized.stores,
        tokenizer=scratch / "tokenizer",
        vocabulary=Vocabulary(len(tokenizer), tokenizer.pad_token_id, tokenizer.mask_token_id, special_ids),
        feature_config=tokenized.config,
        tokens=int(train.lengths.sum()),
        schedule=schedule,
        lr=lr,
        pooling=None if settings.pooling == "auto" else settings.pooling,
        sentence_head=sentence_head,
        folds=tokenized.folds,
        extras=tokenized.extras,
        repeated_rows=tokenized.repeated_rows,
        truncated_rows=tokenized.truncated_rows,
    )
    return PreparedModel(settings, model, prepared, tokenized.split)


def _check_schedule(schedule: BatchSchedule, model: ModelSource, findings: Findings) -> None:
    if not (schedule.steps or model.has_weights):
        findings.error("epochs is 0 and the model starts from scratch, so nothing would be learned. Raise epochs.")
    if schedule.warmup_steps >= schedule.steps > 0:
        comparison = "exceed" if schedule.warmup_steps > schedule.steps else "take up all"
        findings.warn(
            f"The {schedule.warmup_steps} warm-up steps {comparison} the {plural(schedule.steps, 'update')} of this "
            f"run, so the learning rate only reaches {(schedule.steps - 1) / schedule.warmup_steps:.1%} of lr. "
            "Lower warmup_steps, or leave it out for a tenth of the run."
        )
