"""Choosing which of a job's candidates to train, by their linear probes on a sample of rows.

An encoder reads the sample once, in fp32, for all of its depths. The leader cross-validates the probes, and decides.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np
from pydantic import BaseModel

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.distributed import Replica
from bertsmith.errors import UserError
from bertsmith.job import Candidate, ChoiceSample, Job, describe_model
from bertsmith.migration import lift_plan
from bertsmith.models.classifier import Classifier, compute_features_by_depth, output_layer
from bertsmith.models.pooling import is_plain_mean
from bertsmith.process import log
from bertsmith.settings.schema import LITTLE_DATA
from bertsmith.tasks import TASKS
from bertsmith.tasks.supervised.features import features_key
from bertsmith.tasks.supervised.health import require_finite
from bertsmith.tasks.supervised.metrics import Metric, Score, Tally
from bertsmith.tasks.supervised.task import SupervisedTask
from bertsmith.training.fingerprint import checkpoint_manifests, is_checkpoint_of, is_fit_of
from bertsmith.training.fit import load_task
from bertsmith.training.precision import without_cudnn_attention
from bertsmith.training.progress import Progress
from bertsmith.training.speed import choose_network
from bertsmith.training.variants import TOP_LAYERS, with_only_top_layers

ALL_LAYERS = -1
STRONG_PROBE = 0.8  # macro F1. benchmarks/README.md has the runs behind training only the top layers


class Choice(BaseModel):
    """Each number is a place among the job's options."""

    chosen: int = 0
    without_fold: dict[int, int] = {}  # for a job that cross-validates: the choice that its other folds would make
    table: list[Candidate] = []
    trains_only_top: bool = False

    def options(self, job: Job) -> list[Job]:
        return list(map(with_only_top_layers, job.options)) if self.trains_only_top else job.options


def choose_model(job: Job, replica: Replica) -> Choice:
    """The same on all replicas. A job that has begun to train keeps its model."""
    assert job.sample
    options = job.options
    begun, began_with_top = map(max, replica.gather(*_begun_option(job)))
    scores: dict[int, Score] = {}
    try:
        for places in _by_encoder(options):
            if replica.is_leader:
                log(f"Probing {options[places[0]].start.title}.")
            metric, own = _probe([options[place] for place in places], job.sample, replica)
            scores |= zip(places, own, strict=False)
    except stopping.Stop:
        raise stopping.Stopped("Run the same job again to resume.") from None
    choice = Choice()
    if replica.is_leader:
        choice = _decide(job, metric, [scores[place] for place in range(len(options))], begun)
        choice.trains_only_top = bool(began_with_top) if begun >= 0 else _needs_only_top(options, choice, metric)
        _log_choice(choice, metric, begun)
    return Choice.model_validate_json(replica.share(choice.model_dump_json().encode(), 0))


def _begun_option(job: Job) -> tuple[int, bool]:
    """The one that has a checkpoint, or -1, and whether it trains only its top layers.

    On other hardware, rounding could tip a close choice the other way.
    """
    for manifest in checkpoint_manifests(job.outputs.checkpoints):
        plan = lift_plan(manifest, job.settings.task)
        for place, option in enumerate(job.options):
            if plan and plan.settles_choice_of(job.plan) and is_checkpoint_of(manifest, option):
                return place, not is_fit_of(manifest, option)
    return -1, False


def _needs_only_top(options: Sequence[Job], choice: Choice, metric: Metric) -> bool:
    job = options[choice.chosen]
    schedule = job.prepared.schedule
    is_open = with_only_top_layers(job).start != job.start and schedule.steps > 0
    is_strong = metric.key == "f1_macro" and (choice.table[choice.chosen].val[metric.key] or 0) >= STRONG_PROBE
    return is_open and is_strong and schedule.rows <= LITTLE_DATA


def _by_encoder(options: Sequence[Job]) -> list[list[int]]:
    """The places of the options that differ only in depth, from the shallowest."""

    def tokens(place: int) -> str:
        return str(options[place].prepared.stores["train"])

    places = sorted(range(len(options)), key=lambda place: (tokens(place), _cost(options[place])))
    return sorted(list(group) for _, group in groupby(places, tokens))


def _cost(job: Job) -> int:
    """The encoders of the shortlist are equally wide."""
    return job.settings.layers or 0


def _probe(jobs: Sequence[Job], sample: ChoiceSample, replica: Replica) -> tuple[Metric, list[Score]]:
    """One encoder at each job's depth. Only the leader gets the scores."""
    deepest = jobs[-1].model_copy(update={"settings": jobs[-1].settings.model_copy(update={"compile": False})})
    path = deepest.prepared.stores[sample.split]
    rows, folds = np.array(sample.rows), np.array(sample.folds)
    store = Store(path, rows)
    task = load_task(deepest, {"train": store}, replica)
    assert isinstance(task, SupervisedTask)
    if output_layer(task.loaded.model) is None:
        raise UserError(f"The head of {deepest.start.title} has no linear layer to probe. Name it in model_name.")
    with without_cudnn_attention():
        network = choose_network(deepest, task.network, store, replica, Progress())
        assert isinstance(network, Classifier)
        depths = [job.settings.layers or ALL_LAYERS for job in jobs]
        by_depth = compute_features_by_depth(network, store, depths, replica)
    for job, features in zip(jobs, by_depth, strict=True):
        require_finite(features.numpy())
        if is_plain_mean(network.model.config) and not (network.per_token or job.prepared.feature_config.encodes_apart):
            replica.kept[features_key(job, store, np.arange(len(store)))] = features  # as its own head would read them
    scores = []
    if replica.is_leader:
        scored = Store(path, rows[folds >= 0])
        with suppress(stopping.Stop):  # the poll raises it again, on all replicas
            scores = [task.validate_probe(features, folds, scored) for features in by_depth]
    replica.poll()
    return task.metric, scores


def _decide(job: Job, metric: Metric, scores: Sequence[Score], begun: int) -> Choice:
    assert job.sample
    ruled_out = _ruled_out(job, scores)
    tallies = {place: score.tally for place, score in enumerate(scores) if place not in ruled_out}
    chosen = begun if begun >= 0 else _pick(job, metric, tallies)
    folds = np.array([fold for fold in job.sample.folds if fold >= 0])
    without_fold = {
        fold: _pick(job, metric, {place: tally[folds != fold] for place, tally in tallies.items()})
        for fold in range(job.prepared.folds)
        if (folds != fold).any()
    }
    table = [
        Candidate(
            model=option.start.title,
            description=describe_model(option.start.title, option.settings),
            layers=option.settings.layers,
            pair_encoding=option.settings.pair_encoding,
            val=score.figures,
            ruled_out=ruled_out.get(place),
            chosen=place == chosen,
        )
        for place, (option, score) in enumerate(zip(job.options, scores, strict=True))
    ]
    return Choice(chosen=chosen, without_fold=without_fold, table=table)


def _ruled_out(job: Job, scores: Sequence[Score]) -> dict[int, str]:
    """The task's reasons, by place. They count only if they leave an option."""
    spec = TASKS[job.settings.task]
    reasons = (
        spec.rules_out(option.settings, score.figures) for option, score in zip(job.options, scores, strict=True)
    )
    by_place = {place: reason for place, reason in enumerate(reasons) if reason}
    return by_place if len(by_place) < len(scores) else {}


def _pick(job: Job, metric: Metric, by_place: Mapping[int, Tally]) -> int:
    places, tallies = list(by_place), list(by_place.values())
    if job.settings.model_candidates:  # the user will pay for any of them
        return places[best_of(metric, tallies)]
    return places[cheapest_within_noise(metric, tallies, [_cost(job.options[place]) for place in places])]


def best_of(metric: Metric, tallies: Sequence[Tally]) -> int:
    return int(np.argmax([metric.sign * metric.value(tally) for tally in tallies]))


def cheapest_within_noise(metric: Metric, tallies: Sequence[Tally], costs: Sequence[int]) -> int:
    """The one-standard-error rule. A wider margin would give up points of accuracy; see benchmarks/README.md."""
    best = best_of(metric, tallies)
    cheaper = [place for place in range(len(tallies)) if costs[place] < costs[best]]
    for place in sorted(cheaper, key=lambda place: (costs[place], metric.lead(tallies[best], tallies[place]))):
        if metric.lead(tallies[best], tallies[place]) <= metric.lead_error(tallies[best], tallies[place]):
            return place
    return best


def _log_choice(choice: Choice, metric: Metric, begun: int) -> None:
    for each in choice.table:
        remark = f" (ruled out: {each.ruled_out})" if each.ruled_out else ""
        log(f"  {each.description}: {metric.title} {metric.show(each.val[metric.key])}{remark}")
    chosen = choice.table[choice.chosen]
    best = max(metric.sign * (each.val[metric.key] or 0) for each in choice.table if not each.ruled_out)
    if begun >= 0:
        reason = "this job has begun with it"
    elif metric.sign * (chosen.val[metric.key] or 0) == best:
        reason = "its linear probe validates best"
    else:
        reason = "its linear probe is within noise of the best, and it is cheaper to run"
    log(f"The model is {chosen.description}, because {reason}.")
    if choice.trains_only_top:
        log(f"Its probe is strong already, so only its top {TOP_LAYERS} layers are fine-tuned.")
