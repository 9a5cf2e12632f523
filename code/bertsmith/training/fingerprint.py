"""The run fingerprint: all that decides a run's updates. Hosts must agree on it, and a checkpoint must match it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.store import Store
from bertsmith.errors import UserError
from bertsmith.files import read_json_object
from bertsmith.job import FOLDS, Job, Prepared
from bertsmith.models.sentence_encoder import SentenceHead
from bertsmith.settings.by_target import SOLE
from bertsmith.settings.schema import Settings
from bertsmith.training.levelling import stops_when_level
from bertsmith.training.variants import as_trial, with_batch_size, with_only_top_layers

SETTINGS = {
    *("task", "optimizer_type", "lr_schedule", "weight_decay", "dropout", "head_init", "class_weights"),
    *("early_stopping_patience", "random_state", "mlm_probability", "precision", "fp16"),
}
DIGESTS = {
    "train": "the training rows",
    "val": "the validation rows",
    "test": "the test rows",
    "folds": "the folds",
    "label_texts": "the label descriptions",
    "unlabelled": "the unlabelled rows",
}
MODEL = "the starting model"
LABELS = "the labels"


def take_digests(settings: Settings, prepared: Prepared, model_folder: Path) -> dict[str, str]:
    """Of contents, so that a job may be moved to another folder or another host."""
    digests = {DIGESTS[split]: Store(path).digest() for split, path in prepared.stores.items()}
    for name, path in prepared.extras.items():
        if key := DIGESTS.get(name.partition("-")[0]):  # several targets have a file each
            digests[key] = digests.get(key, "") + hashlib.sha256(path.read_bytes()).hexdigest()
    if not settings.unlabelled_file:  # then nothing is learned from them
        digests.pop(DIGESTS["unlabelled"], None)
    return {**digests, MODEL: _model_digest(model_folder, prepared.sentence_head)}


def _model_digest(folder: Path, head: SentenceHead | None) -> str:
    weights = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = hashlib.sha256()
    if head:
        digest.update(head.kind.encode())
        weights += [folder / file for file in head.weights]
    for path in [*folder.glob("config.json"), *weights]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def fingerprint_of(job: Job) -> dict[str, Any]:
    schedule = job.prepared.schedule
    labels = {name: own and [own.labels, own.multi_label] for name, own in job.label_sets.items()}
    abstaining = {
        name: job.validates_only and bool(own.target_precision) for name, own in job.settings.by_target.items()
    }
    # These count only when they are on, so that a new one leaves the fingerprints of stopped jobs as they are.
    optional = {
        "pooling": job.prepared.pooling,
        "layers": job.start.layers,
        "frozen_layers": job.start.frozen_layers,
        "pair_encoding": job.prepared.feature_config.encodes_apart and "apart",
        "label_smoothing": _those_set({name: job.label_smoothing(name) for name in job.label_sets}),
        "lora_rank": job.settings.lora_rank,
        "early stopping": stops_when_level(job.settings, job.plan.given) and "once level",
        # A fold's weights are gone once it is done, so its out-of-scope scores cannot be added later.
        "abstaining": _those_set(abstaining),
    }
    return {
        **job.settings.model_dump(include=SETTINGS),
        "lr": job.prepared.lr,
        "max_seq_length": job.prepared.feature_config.max_seq_length,
        "global_batch_size": schedule.batch_size,
        "epochs": schedule.epochs,
        "updates": schedule.steps,
        "warmup_steps": schedule.warmup_steps,
        LABELS: hashlib.sha256(json.dumps(labels.get(SOLE, labels)).encode()).hexdigest(),
        **{name: digest for name, digest in job.digests.items() if name != DIGESTS["test"]},
        **{name: value for name, value in optional.items() if value},
    }


def _those_set(by_target: Mapping[str, object]) -> object:
    return by_target[SOLE] if SOLE in by_target else {name: value for name, value in by_target.items() if value}


def fingerprint_against(manifest: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Where only the hardware would change the size of an update, the checkpoint's size stands."""
    batch_size = manifest["recipe"].get("global_batch_size")
    own_rows = rows_per_replica(job)
    has_same_rows_per_replica = own_rows is not None and own_rows == manifest.get("rows_per_replica")
    if has_same_rows_per_replica and isinstance(batch_size, int) and batch_size > 0:
        job = with_batch_size(job, batch_size)
    return fingerprint_of(job)


def checkpoint_manifests(root: Path | None) -> Iterator[dict[str, Any]]:
    """Those of a job's own fit, and of its folds."""
    paths = [*root.glob("step-*/manifest.json"), *root.glob("fold-*/step-*/manifest.json")] if root else []
    for path in sorted(paths):
        with suppress(UserError):
            manifest = read_json_object(path)
            if isinstance(manifest.get("recipe"), dict):
                yield manifest


def is_checkpoint_of(manifest: Mapping[str, Any], job: Job) -> bool:
    """However many of its layers validation chose to train."""
    return is_fit_of(manifest, job) or is_fit_of(manifest, with_only_top_layers(job))


def is_fit_of(manifest: Mapping[str, Any], job: Job) -> bool:
    """Of the job's own fit, or of the first that it runs before that, to validate."""
    schedule = job.prepared.schedule
    rows = schedule.rows
    if job.prepared.folds:
        rows = int(np.count_nonzero(np.load(job.prepared.extras[FOLDS])))  # those outside fold 0
    first_trial = as_trial(job, schedule.batch_size, rows)
    return any(fingerprint_against(manifest, each) == manifest["recipe"] for each in (job, first_trial))


def run_name(fingerprint: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:8]


def model_run_name(jobs: Sequence[Job]) -> str:
    """Of a job's candidates. Unlike a checkpoint, its outputs also depend on what applies after training."""
    after = jobs[0].settings.model_dump(include={"target_precision", "min_label_precision", "target_recall"})
    return run_name(after | {"test": jobs[0].digests.get(DIGESTS["test"]), "jobs": list(map(fingerprint_of, jobs))})


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Such as "lr (0.001 there, 0.002 here)"."""
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    return [
        key if key in (*DIGESTS.values(), MODEL, LABELS) else f"{key} ({theirs.get(key)} there, {ours.get(key)} here)"
        for key in keys
    ]


def rows_per_replica(job: Job) -> int | None:
    """Where the settings fix this and not the size of an update, which then depends on the hardware."""
    settings = job.settings
    if settings.global_batch_size or not settings.train_batch_size:
        return None
    return settings.train_batch_size * settings.grad_accumulation_steps
