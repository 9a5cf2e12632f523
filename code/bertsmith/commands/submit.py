"""`bertsmith submit`."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws.bundle import gather
from bertsmith.aws.clients import Clients, connect, explained
from bertsmith.aws.destination import for_training
from bertsmith.aws.options import SubmitOptions, flag, split_flags
from bertsmith.aws.requests import require_valid
from bertsmith.aws.s3 import S3Path, is_s3
from bertsmith.aws.sample import Listing, Sample, copy_sample, guess_listing, list_data
from bertsmith.aws.submit import follow_and_fetch, print_job, submit_job
from bertsmith.commands.check import log_summary, run_checks, settings_lines
from bertsmith.commands.gpu_use import check_cluster, rented
from bertsmith.commands.prepare import Checked, Flags, check_inputs, resolve_settings
from bertsmith.errors import Fault, Findings, UserError, names
from bertsmith.files import Inputs, local_inputs, locked, scratch_folder
from bertsmith.models import hub
from bertsmith.process import log
from bertsmith.settings.resolve import KEYS
from bertsmith.settings.schema import Settings

CHANNELS = {"training": "train_file", "validation": "val_file", "test": "test_file"}


def submit(data: str | None, out: Path | None, flags: Flags) -> int:
    options, flags = split_flags(SubmitOptions, "submit", flags, KEYS)
    require_valid(options, instance_type="TrainingInstanceType", env="TrainingEnvironmentMap", group="EntityName")
    with stopping.interrupting(), locked(out) if out and not options.dry_run else nullcontext():
        if options.follow and not (data or options.dry_run):
            follow_and_fetch(connect(options), options, options.follow, out)
            return 0
        if data is None or options.follow:
            raise UserError("Give either DATA, or --follow with a job's name.")
        if options.dry_run:
            hub.go_offline()
        places, flags = _take_s3_paths(data, flags)
        with scratch_folder() as mirror:
            inputs = Inputs(mirror / "training") if is_s3(data) else local_inputs(Path(data))
            (mirror / "training").mkdir()
            with redirect_stdout(sys.stderr) if options.dry_run else nullcontext():
                clients = connect(options) if (places or options.stack) and not options.dry_run else None
                options = for_training(clients, options)
                listings, sample = _sample(clients, places, flags, mirror)
                named = {CHANNELS[channel]: each.uri.name for channel, each in listings.items() if each.is_file}
                if "train_file" in named and "train_file" in flags:
                    raise UserError("DATA is a file and train_file is set too. Give DATA as the folder.")
                job_flags = {**flags, **named}
                if clients:
                    inputs = replace(inputs, channels={name: mirror / name for name in places if name != "training"})
                settings = _checked(options, inputs, job_flags if clients else flags, sample, listings, mirror)
            bundle, title = gather(settings, inputs, listings, mirror), settings.run_text or Path(data).absolute().stem
            if options.dry_run:
                print_job(options, bundle, job_flags, title)
            else:
                submit_job(clients or connect(options), options, bundle, job_flags, title, out)
    return 0


def _take_s3_paths(data: str, flags: Flags) -> tuple[dict[str, S3Path], Flags]:
    """Those by channel, and the other flags."""
    given = {"training": data, "validation": flags.get("val_file"), "test": flags.get("test_file")}
    places = {channel: S3Path.parse(str(place)) for channel, place in given.items() if is_s3(place)}
    rest = {key: value for key, value in flags.items() if not (key in ("val_file", "test_file") and is_s3(value))}
    if misplaced := next((key for key, value in rest.items() if is_s3(value)), None):
        raise UserError(f"{flag(misplaced)} cannot be in S3. Download it, or name it from within the folder DATA.")
    return places, rest


def _sample(
    clients: Clients | None, places: Mapping[str, S3Path], flags: Flags, mirror: Path
) -> tuple[dict[str, Listing], Sample | None]:
    """Copies some of each place into a folder of the mirror. A dry run has no clients, and so no sample."""
    if clients is None:
        return {channel: guess_listing(place) for channel, place in places.items()}, None
    listings, samples = {}, []
    for channel, place in places.items():
        with explained(f"read {place}", "No job was started."):
            listings[channel] = list_data(clients.s3, place)
            samples.append(copy_sample(clients.s3, listings[channel], mirror / channel, list(map(str, flags.values()))))
    unreadable = tuple(name for sample in samples for name in sample.unreadable)
    return listings, Sample(all(sample.is_whole for sample in samples), unreadable)


def _checked(
    options: SubmitOptions,
    inputs: Inputs,
    flags: Flags,
    sample: Sample | None,
    listings: Mapping[str, Listing],
    mirror: Path,
) -> Settings:
    cluster = rented(str(options.instance_type), options.instance_count)
    findings, checked, prepared = Findings(), Checked(None, None), None
    resolved = resolve_settings(inputs, flags, findings)
    log("\n".join(settings_lines(resolved)))
    if sample is None and "training" in listings:
        check_cluster(resolved.settings, cluster, findings)
        findings.warn("A dry run does not look into S3, so only the settings are checked.")
    elif sample is None or sample.is_whole:
        checked, prepared = run_checks(resolved, inputs, cluster, findings)
    else:  # a plan would be one for the sample
        check_cluster(resolved.settings, cluster, findings)
        of_sample = Findings(is_sample=True)
        with scratch_folder() as scratch:
            _, checked = check_inputs(resolved, inputs, scratch, of_sample)
        findings.extend(_true_of_the_whole(of_sample, sample))
    # The image may have the model, or the job a way to the hub, where this machine has neither.
    if unreachable := [fault for fault in findings.errors if hub.UNREACHABLE in fault.message]:
        findings.errors.remove(unreachable[0])
        findings.warn(
            "The model is not on this machine and the hub is not in use, so only the job can check it, "
            "and whether the batch is large enough for the instance."
        )
    if options.network_isolation and checked.model and isinstance(checked.model.checkpoint, str):
        findings.warn(f"An isolated job cannot download {checked.model.title}, so it must be baked into the image.")
    for channel, listing in listings.items():
        _rename(
            findings, str(mirror / channel), str(listing.uri.parent if listing.is_file else listing.uri).rstrip("/")
        )
    log_summary(checked, prepared, findings)
    return resolved.settings


def _true_of_the_whole(found: Findings, sample: Sample) -> Findings:
    """Leaves out what may come only of the sample: faults of files that were cut, and warnings about counts."""
    errors = [fault for fault in found.errors if not (fault.file or "").partition("#")[0].endswith(sample.unreadable)]
    findings = Findings(errors, [fault for fault in found.warnings if fault.row or not fault.file], found.notes)
    findings.note("The counts are those of a sample from the start of the files in S3. The job checks every row.")
    if len(errors) < len(found.errors):
        findings.warn(
            f"Too large to download, and of a kind that cannot be checked in part: {names(sample.unreadable)}."
        )
    return findings


def _rename(findings: Findings, old: str, new: str) -> None:
    for faults in (findings.errors, findings.warnings, findings.notes):
        faults[:] = [
            Fault(each.message.replace(old, new), each.file and each.file.replace(old, new), each.row)
            for each in faults
        ]
