"""`bertsmith submit`."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws.bundle import gather
from bertsmith.aws.clients import connect
from bertsmith.aws.destination import choose_destination, idles_gpus
from bertsmith.aws.options import split_flags
from bertsmith.aws.submit import follow_and_fetch, require_known_type
from bertsmith.aws.submit import submit_job as send
from bertsmith.commands.check import log_summary, run_checks, settings_lines, summary_lines
from bertsmith.commands.gpu_use import Cluster, rented
from bertsmith.commands.prepare import Flags, resolve_settings
from bertsmith.errors import Findings, UserError
from bertsmith.files import Inputs, local_inputs, locked
from bertsmith.models import hub
from bertsmith.process import log
from bertsmith.settings.schema import Settings


def submit(data: Path | None, out: Path | None, flags: Flags) -> int:
    options, settings_flags = split_flags(flags)
    with stopping.interrupting(), locked(out) if out and not options.dry_run else nullcontext():
        if options.follow and not (data or options.dry_run):
            follow_and_fetch(connect(options), options.follow, out)
            return 0
        if data is None or options.follow:
            raise UserError("Give either DATA, or --follow with a job's name.")
        if options.instance_type:
            require_known_type(options.instance_type)
        if options.dry_run:
            hub.go_offline()
        inputs = local_inputs(data)
        with redirect_stdout(sys.stderr) if options.dry_run else nullcontext():
            options = choose_destination(options)
            cluster = rented(str(options.instance_type), options.instance_count)
            settings = _checked(inputs, settings_flags, Cluster(cluster.hosts, 0) if idles_gpus(options) else cluster)
        send(options, gather(settings, inputs), settings_flags, settings.run_text or data.absolute().stem, out)
    return 0


def _checked(inputs: Inputs, flags: Flags, cluster: Cluster) -> Settings:
    findings = Findings()
    resolved = resolve_settings(inputs, flags, findings)
    log("\n".join(settings_lines(resolved)))
    checked, prepared = run_checks(resolved, inputs, cluster, findings)
    # The image may have the model, or the job a way to the hub, where this machine has neither.
    if unreachable := [fault for fault in findings.errors if hub.UNREACHABLE in fault.message]:
        findings.errors.remove(unreachable[0])
        findings.warn(
            "The model is not on this machine and the hub is not in use, so only the job can check it, "
            "and whether the batch is large enough for the instance."
        )
    log_summary(summary_lines(checked, prepared, findings), findings)
    return resolved.settings
