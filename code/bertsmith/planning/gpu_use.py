"""Advice on whether a job will keep its GPUs busy."""

from dataclasses import dataclass
from math import ceil

from bertsmith.aws.instances import CHEAPEST_GPU_TYPE, count_gpus, has_bf16, smaller_type
from bertsmith.errors import Findings, plural
from bertsmith.job import Prepared
from bertsmith.settings.schema import Settings

# A rule of thumb. With fewer tokens per update, a GPU mostly waits for kernel launches and for the other GPUs.
TOKENS_PER_GPU = 4000
MIN_UPDATES = 20  # in an epoch; a batch that would leave fewer is not worth advising


@dataclass(frozen=True)
class Cluster:
    hosts: int
    gpus_per_host: int
    instance_type: str | None = None

    def replicas(self, settings: Settings) -> int:
        return self.hosts * (settings.processes or self.gpus_per_host or 1)


def rented(instance_type: str, count: int) -> Cluster:
    return Cluster(count, count_gpus(instance_type), instance_type)


def check_cluster(settings: Settings, cluster: Cluster, findings: Findings) -> None:
    """What can be said without the data or the model."""
    replicas, gpus = cluster.replicas(settings), cluster.hosts * cluster.gpus_per_host
    if replicas > gpus > 0:
        have = plural(cluster.gpus_per_host, "GPU")
        findings.error(f"processes is {settings.processes}, but each host has {have}. Lower it.")
    elif replicas < gpus and cluster.instance_type:
        findings.warn(
            f"processes is {settings.processes}, so {gpus - replicas} of the {gpus} GPUs will sit idle. "
            f"Leave processes out. Then, to pay for fewer GPUs, {_fewer_gpus(cluster, replicas)}."
        )
    if settings.precision == "bf16" and gpus and cluster.instance_type and not has_bf16(cluster.instance_type):
        findings.error(f"precision is bf16, which the GPUs of an {cluster.instance_type} lack. Use auto or fp16.")


def check_batch(settings: Settings, prepared: Prepared, cluster: Cluster, findings: Findings) -> None:
    schedule, row_tokens = prepared.schedule, prepared.tokens / prepared.schedule.rows
    gpus, batch_size = schedule.replicas, min(schedule.batch_size, schedule.rows)
    tokens = batch_size * row_tokens
    is_warned_of = cluster.instance_type and gpus != cluster.hosts * cluster.gpus_per_host
    if is_warned_of or not (cluster.gpus_per_host and schedule.steps) or tokens >= gpus * TOKENS_PER_GPU:
        return
    grows_with_gpus = settings.train_batch_size and not settings.global_batch_size
    fixes, rows_per_gpu = [], 8 * ceil(TOKENS_PER_GPU / row_tokens / 8)
    if rows_per_gpu * gpus * MIN_UPDATES <= schedule.rows:
        if grows_with_gpus:
            fixes.append(f"set train_batch_size to {ceil(rows_per_gpu / settings.grad_accumulation_steps)}")
        else:
            fixes.append(f"set global_batch_size to {rows_per_gpu * gpus}")
    if gpus > 1:
        fewer = _fewer_gpus(cluster, max(1, int(tokens / TOKENS_PER_GPU)))
        same_batch = f" with global_batch_size {schedule.batch_size} in place of train_batch_size"
        fixes.append(fewer + same_batch if grows_with_gpus else fewer)
    elif cluster.instance_type not in (None, CHEAPEST_GPU_TYPE) and settings.precision != "bf16":
        fixes.append(f"use a cheaper instance, such as {CHEAPEST_GPU_TYPE}")
    if not fixes:
        return
    # Several starved GPUs are slower than one. A single one only has time to spare.
    (findings.warn if gpus > 1 else findings.note)(
        f"A batch of {plural(batch_size, 'row')} is too small to keep {plural(gpus, 'GPU')} "
        f"busy: {'each' if gpus > 1 else 'it'} gets about {tokens / gpus:,.0f} tokens per update, and needs about "
        f"{TOKENS_PER_GPU:,}. To waste less, {', or '.join(fixes)}."
    )


def _fewer_gpus(cluster: Cluster, gpus: int) -> str:
    if (hosts := gpus // cluster.gpus_per_host) > 1 or (hosts and not cluster.instance_type and cluster.hosts > 1):
        return f"use {plural(hosts, 'instance')}"
    if cluster.instance_type:
        return f"use one {smaller_type(cluster.instance_type, gpus)}"
    return f"set processes to {gpus} on a single host" if cluster.hosts > 1 else f"set processes to {gpus}"
