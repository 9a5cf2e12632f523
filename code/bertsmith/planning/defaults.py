"""The defaults that depend on the data or on the model. A task may have its own, in its TaskSpec."""

from bertsmith.settings.schema import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DEFAULT_FOLDS, LITTLE_DATA, Settings
from bertsmith.tasks.base import Dataset, TaskSpec

LARGE_DATA = 20_000  # rows; with fewer, the rate rises
MAX_RISE = 3
OTHER_OPTIMIZERS = {"lamb": 2e-3, "sgd": 1e-2}


def data_defaults(settings: Settings, spec: TaskSpec, dataset: Dataset) -> dict[str, object]:
    defaults = schedule_defaults(settings)
    if settings.folds is None and "folds" in spec.settings:
        has_little_data = len(dataset.splits.get("train", ())) <= LITTLE_DATA
        defaults["folds"] = DEFAULT_FOLDS if has_little_data and "val" not in dataset.splits else 0
    return defaults | dict(spec.data_defaults(settings, dataset))


def schedule_defaults(settings: Settings) -> dict[str, object]:
    """Unless max_steps decides the epochs, or train_batch_size the size of a batch."""
    defaults: dict[str, object] = {}
    if settings.epochs is None and not settings.max_steps:
        defaults["epochs"] = DEFAULT_EPOCHS
    if not (settings.global_batch_size or settings.train_batch_size):
        defaults["global_batch_size"] = DEFAULT_BATCH_SIZE
    return defaults


def default_lr(settings: Settings, spec: TaskSpec, hidden_size: int, rows: int) -> float:
    """The benchmarks have the runs behind AdamW's rates."""
    if settings.optimizer_type in OTHER_OPTIMIZERS:
        return OTHER_OPTIMIZERS[settings.optimizer_type]
    if settings.model_config_file:
        lr = 5e-4 if hidden_size <= 512 else 1e-4
    elif spec.default_lr:
        lr = spec.default_lr
    else:
        rise = min(MAX_RISE, max(1, (LARGE_DATA / rows) ** 0.5))
        lr = _rounded(spec.lr_scale * _lr_on_large_data(hidden_size) * rise)
    return _rounded(min(1e-3, 10 * lr)) if settings.lora_rank else lr


def _lr_on_large_data(hidden_size: int) -> float:
    if hidden_size <= 512:
        return 5e-5
    return 2e-5 if hidden_size <= 768 else 1e-5


def _rounded(lr: float) -> float:
    """To two digits."""
    return float(f"{lr:.1e}")
