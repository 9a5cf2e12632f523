"""The steps before training: resolve the settings, read and check the data, find the model, tokenize.

None of them loads weights or imports torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.commands.inheritance import read_inheriting
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import LabelSet
from bertsmith.data.sampler import BatchSchedule, make_schedule
from bertsmith.data.store import Store
from bertsmith.errors import Findings, UserError, plural, quote
from bertsmith.files import Inputs
from bertsmith.job import FOLDS, Prepared, Vocabulary
from bertsmith.models.config import (
    choose_length,
    choose_pooling,
    complete_config,
    load_config,
    load_tokenizer,
)
from bertsmith.models.source import ModelSource, description_folder, find_default_model, find_model
from bertsmith.settings.resolve import Resolved, resolve
from bertsmith.settings.schema import MODEL_KEYS, Settings
from bertsmith.tasks import TASKS, apply_task
from bertsmith.tasks.base import Dataset

Flags = Mapping[str, object]


# With one of these at its default for want of a valid value, further faults would be false alarms.
DATA_KEYS = {"train_file", "text_col", "label_col", "label_separator", "header", "encoding", "delimiter", "quoting"}


@dataclass(frozen=True)
class Checked:
    dataset: Dataset | None
    model: ModelSource | None
    is_corpus: bool = False
    candidates: tuple[ModelSource, ...] = ()  # the other models to choose from

    @property
    def label_set(self) -> LabelSet | None:
        return self.dataset.label_set if self.dataset else None


def resolve_settings(inputs: Inputs, flags: Flags, findings: Findings) -> Resolved:
    return apply_task(resolve(inputs, flags, findings), inputs, findings)


def check_inputs(resolved: Resolved, inputs: Inputs, scratch: Path, findings: Findings) -> tuple[Resolved, Checked]:
    """The quick checks: files, labels and the model's config. They do without transformers too.

    The settings that it returns include those that follow from the starting model or from the data.
    """
    spec, model, dataset = TASKS[resolved.settings.task], None, None
    can_read, can_find = (resolved.faulty.isdisjoint(keys) for keys in (DATA_KEYS, MODEL_KEYS))
    is_named = "model" in inputs.channels or resolved.origins.keys() & {*MODEL_KEYS, "model_candidates"}
    of_model = Findings()  # reported after those of the data
    if can_find and is_named:
        with of_model.collecting():
            model = find_model(resolved.settings, inputs, scratch, of_model)
    if can_read:
        resolved, dataset = read_inheriting(resolved, model, inputs, findings)
    settings = resolved.settings
    if dataset:
        defaults = spec.data_defaults(settings, dataset)
        settings = settings.model_copy(update={key: defaults[key] for key in defaults.keys() - resolved.origins.keys()})
    findings.extend(of_model)

    if can_find and not is_named:
        with findings.collecting():
            language = dataset.language() if dataset and settings.format_version > 1 else None
            model = find_default_model(settings, language, inputs, scratch, findings)
            model = replace(model, may_lack_the_language=True) if spec.is_language_model else model
            settings = _with_model(settings, model.title)
    models = [model] if model else []
    for number, name in enumerate(settings.model_candidates[1:] if model else ()):
        with findings.collecting():
            models.append(find_model(_with_model(settings, name), inputs, scratch / f"model-{number}", findings))
    for each in models:
        with findings.collecting():
            _check_model(settings, each, findings)
    return replace(resolved, settings=settings), Checked(dataset, model, spec.is_language_model, tuple(models[1:]))


def _with_model(settings: Settings, name: str) -> Settings:
    return settings.model_copy(update={"model_name": name})


def _check_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    spec = TASKS[settings.task]
    _compare_model_type(settings.model_type, model, findings)
    if settings.lora_rank and not model.has_weights:
        findings.error("lora_rank freezes the model's weights, but from scratch they are random. Leave it out.")
    spec.check_model(settings, model, findings)
    choose_length(settings, model.config, model.title, "long_text" in spec.settings)


def _compare_model_type(stated: str | None, model: ModelSource, findings: Findings) -> None:
    actual = str(model.config.get("model_type"))
    if stated and stated.lower().replace("_", "-") != actual.replace("_", "-"):
        findings.warn(
            f"model_type is {quote(stated)}, but {model.title} is {quote(actual)}. The checkpoint's own type is used."
        )


def prepare(
    settings: Settings, data: Dataset, model: ModelSource, replicas: int, scratch: Path, findings: Findings
) -> Prepared:
    """The slower half, once the quick checks have passed: hold rows out, tokenize, and schedule the updates."""
    spec = TASKS[settings.task]
    checkpoint, tokenizer_folder = description_folder(model.checkpoint), description_folder(model.tokenizer)
    if not model.has_weights:
        complete_config(checkpoint, tokenizer_folder, model.title, spec.model_class, findings)
    config = load_config(checkpoint, model.title, spec.model_class)
    # Again, now that the config has its class's defaults.
    max_length = choose_length(settings, config.to_dict(), model.title, "long_text" in spec.settings)
    tokenizer = load_tokenizer(tokenizer_folder, config, max_length, model.title)
    if settings.tokenizer_name and model.has_weights and len(tokenizer) < 0.98 * config.get_text_config().vocab_size:
        findings.warn(
            f"tokenizer_name has fewer tokens than {model.title}, so it is probably not that model's tokenizer."
        )
    split_special_tokens = settings.format_version > 1
    if split_special_tokens:  # for those who load the model with transformers, where a prompt may need its [MASK]
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = not spec.is_language_model
    tokenizer.save_pretrained(scratch / "tokenizer")

    feature_config = FeatureConfig(
        **settings.model_dump(include={"task", "text_col", "text_pair_col", "id_col", "long_text", "max_windows"}),
        max_seq_length=max_length,
        split_special_tokens=split_special_tokens,
    )
    pooling = (
        choose_pooling(settings, checkpoint, config, model.title, findings) if "pooling" in spec.settings else None
    )
    tokenized = data.tokenize(
        settings, tokenizer, feature_config, replace(model, config=config.to_dict()), scratch, findings
    )
    stores = tokenized.stores
    if "val" not in stores and "val" not in data.splits and not tokenized.folds:
        findings.warn("No rows are held out for validation, so the last epoch is saved without a score. Set val_file.")

    train = Store(stores["train"])
    schedule = make_schedule(settings, len(train), replicas)
    _check_schedule(schedule, model, findings)
    lr = settings.peak_lr(
        getattr(config.get_text_config(), "hidden_size", 768), len(train), spec.default_lr, spec.lr_scale
    )
    special_ids = tuple(tokenizer.all_special_ids)
    vocabulary = Vocabulary(len(tokenizer), tokenizer.pad_token_id, tokenizer.mask_token_id, special_ids)
    return Prepared(
        stores=stores,
        tokenizer=scratch / "tokenizer",
        vocabulary=vocabulary,
        feature_config=tokenized.config,
        tokens=int(train.lengths.sum()),
        schedule=schedule,
        lr=lr,
        pooling=pooling,
        folds=tokenized.folds,
        extras=tokenized.extras,
        repeated_rows=tokenized.repeated_rows,
        truncated_rows=tokenized.truncated_rows,
    )


def prepare_candidates(
    settings: Settings, checked: Checked, first: Prepared, scratch: Path, findings: Findings
) -> list[tuple[Settings, ModelSource, Prepared]]:
    """The other models of `model_candidates`. Each has its own tokens, and its own faults."""
    assert checked.dataset
    candidates = []
    for number, model in enumerate(checked.candidates):
        own_settings, own = _with_model(settings, model.title), Findings()
        (folder := scratch / f"tokens-{number}").mkdir()
        with own.collecting():
            prepared = prepare(own_settings, checked.dataset, model, first.schedule.replicas, folder, own)
            candidates.append((own_settings, model, prepared))
            if _validation_rows(prepared) != _validation_rows(first):
                raise UserError(
                    "One of model_candidates was trained on some of these rows, so the models would be scored on "
                    "different rows. Set val_file to new rows, or leave that model out."
                )
        for known, faults in ((findings.errors, own.errors), (findings.warnings, own.warnings)):
            known += [
                replace(each, message=f"With {model.title}: {each.message}") for each in faults if each not in known
            ]
    return candidates


def _validation_rows(prepared: Prepared) -> object:
    if prepared.folds:
        return prepared.extras[FOLDS].read_bytes()
    records = Store(prepared.stores["val"]).records() if "val" in prepared.stores else ()
    return [(record["file"], record["row"]) for record in records]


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
