"""Planning a job that is to train on this host, where a checkpoint's plan goes before today's."""

import tempfile
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from bertsmith.data.saved_plan import SavedPlan, given_values, resolved_values
from bertsmith.data.sources import find_sources
from bertsmith.errors import Findings, UserError, merged
from bertsmith.files import Inputs, Outputs
from bertsmith.hardware import Hardware, Machine, check_hardware, choose_hardware, detect_machine
from bertsmith.job import Job
from bertsmith.migration import lift_plan
from bertsmith.models.checksums import digests
from bertsmith.models.depth import layers_to_keep
from bertsmith.models.layout import Layout
from bertsmith.models.source import ModelSource, StartingModel, weights_folder
from bertsmith.outputs import holds_finished_model
from bertsmith.planning.gpu_use import Cluster
from bertsmith.planning.plan import Plan, plan
from bertsmith.planning.prepare import PreparedModel
from bertsmith.planning.shortlist import note_skipped
from bertsmith.process import log
from bertsmith.settings.resolve import Resolved
from bertsmith.tasks import TASKS
from bertsmith.training.fingerprint import checkpoint_manifests, is_checkpoint_of, model_run_name, take_digests


@dataclass(frozen=True)
class Planner:
    asked: Resolved
    inputs: Inputs
    outputs: Outputs
    scratch: Path
    findings: Findings  # so far. Each plan goes on from a copy
    progress_bar: bool = False

    def plan(self, saved: SavedPlan | None = None) -> Plan:
        findings = deepcopy(self.findings)

        def find_cluster() -> Cluster:
            check_hardware(self.asked.settings, self._machine, findings)
            return Cluster(self.inputs.host_count, self._machine.gpus, self.inputs.instance_type)

        return plan(self.asked, self.inputs, find_cluster, Path(tempfile.mkdtemp(dir=self.scratch)), findings, saved)

    def plan_of_checkpoint(self, todays: Plan) -> Plan | None:
        """The plan that this job began with, if a default or a rule has changed since."""
        manifests = list(checkpoint_manifests(self.outputs.checkpoints))
        plans = [lift_plan(manifest, self.asked.settings.task) for manifest in manifests]
        tried: list[SavedPlan] = []
        own_plan = None if todays.findings.errors else self.saved(todays)
        if own_plan and own_plan in plans:
            return None
        has_finished = holds_finished_model(self.outputs.model)
        for saved in plans:
            if saved is None or saved in tried or not saved.may_be_of(self.asked, self._data_bytes):
                continue
            if has_finished and own_plan and saved.lacks_a_model_of(own_plan):  # one that was skipped is here now
                continue
            tried.append(saved)
            with suppress(UserError):
                earlier = self.plan(saved)
                earlier.findings.raise_errors()
                if not saved.starts_like(self.saved(earlier)):
                    continue
                job = self.job(earlier)
                own = (manifest for manifest, each in zip(manifests, plans, strict=True) if each == saved)
                if any(is_checkpoint_of(manifest, option) for manifest in own for option in job.options):
                    return earlier
        return None

    def saved(self, plan: Plan) -> SavedPlan:
        first = plan.candidates[0]
        return SavedPlan(
            given=given_values(self.asked),
            data_bytes=self._data_bytes,
            start_digests=tuple(digest for each in plan.candidates for digest in _start_digests(each.source)),
            models=tuple(sha256(each.source.title.encode()).hexdigest()[:16] for each in plan.candidates),
            resolved=tuple(resolved_values(self.asked, each.settings) for each in plan.candidates),
            conventions=first.settings.conventions,
            split=first.split,
        )

    def job(self, plan: Plan) -> Job:
        """Of a plan that has no errors. This fetches the weights."""
        saved = self.saved(plan)
        candidates = _with_weights(plan)
        jobs = [self._job_of(candidate, plan, saved) for candidate in candidates]
        run = model_run_name(jobs)
        first, *others = (job.model_copy(update={"run": run}) for job in jobs)
        return first.model_copy(update={"candidates": tuple(others), "sample": plan.sample})

    @property
    def hardware(self) -> Hardware:
        return choose_hardware(self.asked.settings, self._machine)

    def _job_of(self, candidate: PreparedModel, plan: Plan, saved: SavedPlan) -> Job:
        assert plan.data
        settings, source, prepared = candidate.settings, candidate.source, candidate.prepared
        start = StartingModel(
            folder=weights_folder(source.checkpoint),
            title=source.title,
            pad_id=prepared.vocabulary.pad_id,
            dropout=settings.dropout,
            has_weights=source.has_weights,
            pooling=prepared.pooling,
            sentence_head=prepared.sentence_head,
            layers=layers_to_keep(settings, source.config),
            frozen_layers=settings.frozen_layers or 0,
        )
        metadata = self.inputs.folder / "labels_metadata.json"
        return Job(
            settings=settings,
            plan=saved,
            label_sets=dict(plan.data.label_sets),
            prepared=prepared,
            origins=dict(plan.origins),
            warnings=[warning.with_excerpt() for warning in merged(plan.findings.warnings)],
            notes=[note.with_excerpt() for note in merged(plan.findings.notes)],
            data_title=plan.data.names["train"],
            start=start,
            digests=take_digests(settings, prepared, start.folder),
            hosts=self.inputs.hosts,
            labels_metadata=metadata if metadata.is_file() and not self.inputs.train_file else None,
            outputs=self.outputs,
            device_type=self.hardware.device_type,
            precision=self.hardware.precision,
            progress_bar=self.progress_bar,
        )

    @cached_property
    def _machine(self) -> Machine:
        return detect_machine()

    @cached_property
    def _data_bytes(self) -> int:
        """It spares a folder with the checkpoints of many data sets a plan for each."""
        settings = self.asked.settings
        source = find_sources(settings, self.inputs, TASKS[settings.task].is_language_model, Findings()).get("train")
        return sum(path.stat().st_size for part in source.parts for path in part.files) if source else 0


def _with_weights(plan: Plan) -> list[PreparedModel]:
    """One of the shortlist is skipped if its weights cannot be had, as long as another's can."""
    if len(plan.candidates) == 1 or plan.candidates[0].settings.model_candidates:
        return list(plan.candidates)
    lacking = set()
    for source in {each.source.title: each.source for each in plan.candidates}.values():
        try:
            weights_folder(source.checkpoint)
        except UserError:
            lacking.add(source.title)
            note_skipped(source.title, plan.findings)
            log(f"Note: {plan.findings.notes[-1]}")
    return [each for each in plan.candidates if each.source.title not in lacking] or list(plan.candidates)


def _start_digests(source: ModelSource) -> list[str]:
    layout = Layout.around(Path(source.checkpoint))
    files = [*filter(layout.has, layout.side_files), *layout.checkpoint.glob("*_Pooling/config.json")]
    return digests(files)
