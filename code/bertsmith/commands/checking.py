"""`check`, and what `train` and `submit` share with it."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.aws.options import InstanceOptions
from bertsmith.commands.gpu_use import Cluster, check_batch, check_cluster, rented
from bertsmith.faults import Findings, UserError, counted
from bertsmith.files import scratch_folder
from bertsmith.layout import Hosts, Inputs, local_inputs
from bertsmith.log import say
from bertsmith.machine import has_gpu_device, survey
from bertsmith.preflight import report
from bertsmith.preflight.inspection import Inspection, inspect
from bertsmith.preflight.preparation import Prepared, prepare
from bertsmith.settings.resolve import Resolved, resolve, validated

Flags = Mapping[str, object]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    findings, inspection, prepared = Findings(), Inspection(None, None), None
    with stopping.interrupting(), findings.collecting():
        inputs = find_inputs(data, findings)
        own = {key: value for key, value in flags.items() if key in InstanceOptions.model_fields}
        cluster = _named_cluster(validated(InstanceOptions, own))
        resolved = resolve(inputs, {key: value for key, value in flags.items() if key not in own}, findings)
        if not as_json:
            say("\n".join(report.settings_lines(resolved)))
        inspection, prepared = examine(resolved, inputs, cluster, findings)
    if as_json:
        say(json.dumps(report.as_json(inspection, prepared, findings), indent=2))
        return 2 if findings.errors else 0
    conclude(report.summary_lines(inspection, prepared, findings), findings)
    warnings = f", with {counted(len(findings.warnings), 'warning')}" if findings.warnings else ""
    say(f"Ready to train{warnings}.")
    return 0


def examine(
    resolved: Resolved, inputs: Inputs, cluster: Cluster | None, findings: Findings
) -> tuple[Inspection, Prepared | None]:
    """Every check, with the tokens thrown away afterwards. Without a cluster, the job is one for this machine."""
    with scratch_folder() as scratch:
        settings, found, prepared = resolved.settings, inspect(resolved, inputs, scratch, findings), None
        if cluster:
            check_cluster(settings, cluster, findings)
        if found.dataset and found.model and not findings.errors:
            with findings.collecting():
                if cluster is None:  # only now, since to look at this machine's GPUs takes seconds
                    check_cluster(settings, cluster := _own_cluster(inputs), findings)
                with _without_torch():
                    prepared = prepare(
                        settings, found.dataset, found.model, cluster.replicas(settings), scratch, findings
                    )
                check_batch(settings, prepared, cluster, findings)
    return found, prepared


def find_inputs(data: Path | None, findings: Findings) -> Inputs:
    return container.job_inputs(findings) if data is None else local_inputs(data)


def count_hosts(hosts: Hosts | None) -> int:
    return len(hosts.names) if hosts else 1


def conclude(summary: list[str], findings: Findings) -> None:
    for line in summary:
        say(line)
    findings.raise_errors()


def _named_cluster(options: InstanceOptions) -> Cluster | None:
    if options.instance_type is None:
        if options.instance_count > 1:
            raise UserError("--instance-count needs an --instance-type, such as ml.g5.xlarge.")
        return None
    from bertsmith.aws.job_request import require_known_type

    require_known_type(options.instance_type)
    return rented(options.instance_type, options.instance_count)


def _own_cluster(inputs: Inputs) -> Cluster:
    if inputs.instance_type:
        return rented(inputs.instance_type, count_hosts(inputs.hosts))
    return Cluster(count_hosts(inputs.hosts), survey().gpus if has_gpu_device() else 0)


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch if it can, which doubles the time to load a tokenizer."""
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
