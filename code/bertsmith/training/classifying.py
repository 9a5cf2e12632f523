"""A classifier's course."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from bertsmith.data.label_file import write_label_file
from bertsmith.data.store import Store
from bertsmith.evaluation.assessment import Assessment
from bertsmith.evaluation.comparison import LabelChanges
from bertsmith.evaluation.familiarity import Landmarks, fit_landmarks, save_landmarks
from bertsmith.evaluation.predictions import write_test_result, write_val_predictions
from bertsmith.evaluation.report.classifier import write_card, write_report
from bertsmith.evaluation.report.pages import Story
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.models.load import load_classifier, save_columns
from bertsmith.models.packed.options import Options
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification
from bertsmith.tasks.task import Evaluation
from bertsmith.training.assessing import remarks, shortfall, weigh_up
from bertsmith.training.course import Conclusion
from bertsmith.training.job import Job
from bertsmith.training.loop import Loop
from bertsmith.training.probe import Probe
from bertsmith.training.progress import Progress
from bertsmith.training.speed import lean_embeddings


class ClassifierCourse:
    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        assert job.label_set
        self._job, self._stores, self._replica, labels = job, stores, replica, job.label_set.labels
        self.task = Classification(job.label_set)
        if job.settings.class_weights == "balanced":
            self.task = self.task.balanced(stores["train"])
        self.loaded = loaded = load_classifier(job.start, job.label_set)
        loaded.model.to(replica.device)
        self._probes = job.settings.head_init == "probe" and output_layer(loaded.model) is not None
        self._new = [index for index, label in enumerate(labels) if label not in loaded.kept_labels]
        self._changes = LabelChanges.between(loaded.earlier_labels, labels) if loaded.earlier_labels else None
        self._landmarks: Landmarks | None = None
        self.starts_at_random = not (loaded.kept_labels or self._probes)

    def network(self, packed: Options | None) -> Classifier:
        return Classifier(self.loaded.model, packed, self._job.prepared.reading.column_features)

    def economizing(self) -> AbstractContextManager[None]:
        seen = [store for split, store in self._stores.items() if split != "test"]
        return lean_embeddings(self._job, self.loaded.model, seen)

    def start(self, network: Classifier, progress: Progress) -> None:
        plan, kept = self._job.prepared.plan, self.loaded.kept_labels
        if self._new and not (self._probes or plan.steps):
            raise UserError(
                "epochs is 0 and the head is random, so nothing would be learned. "
                "Raise epochs, or set head_init to probe."
            )
        if self._changes or kept:
            progress.line(str(self._changes or "The starting model's head is kept."))
        probe, part = Probe(network, self.task, self._stores["train"], self._replica, self._job), "The rest of the head"
        if network.columns:
            probe.fit_columns(beside_text=not self._new)
        if self._new and self._probes:
            progress.line(f"{part if kept else 'The head'} is new. Fitting it on the frozen encoder's features.")
            progress.line(f"Fitted the head on {counted(probe.fit_outputs(self._new), 'row')}.")
        elif self._new:
            progress.line(f"{part if kept else 'The head'} is new, and starts at random.")

    def last_evaluations(self, loop: Loop) -> dict[str, Evaluation]:
        assert isinstance(loop.network, Classifier)
        landmarks, replica = None, self._replica
        if self._job.settings.target_precision and not self.task.label_set.multi_label:
            landmarks = fit_landmarks(loop.network, loop.train, replica)
        evaluations = {} if landmarks else loop.evaluations
        for split in ("val", "test"):
            if split in self._stores and split not in evaluations:
                evaluations[split] = self.task.evaluate(loop.network, self._stores[split], replica, landmarks)
        self._landmarks = landmarks
        return evaluations

    def conclude(self, loop: Loop, evaluations: Mapping[str, Evaluation], finished: bool) -> Conclusion:
        assert isinstance(loop.network, Classifier)
        label_set = self.task.label_set
        outcome = weigh_up(self._job, label_set, self._stores, evaluations, self._changes, self._replica)
        labels = {"labels": label_set.labels, "multi_label": label_set.multi_label}
        return Conclusion(
            summary=labels | outcome.summary(),
            write_results=partial(_write_results, outcome.assessment),
            write_model_files=partial(self._write_model_files, loop.network, outcome.assessment),
            manifest=labels | {"decisions": outcome.assessment.decisions},
            remarks=list(remarks(outcome, loop.record)),
            failure=shortfall(self._job, outcome) if finished else None,
        )

    def _write_model_files(self, network: Classifier, assessment: Assessment, folder: Path, story: Story) -> None:
        write_label_file(folder / "labels.csv", assessment.label_set.labels)
        write_card(folder / "model_out/README.md", story, assessment)
        save_columns(folder, network)
        if self._landmarks:
            save_landmarks(folder, self._landmarks)


def _write_results(assessment: Assessment, folder: Path, story: Story) -> None:
    write_report(folder / "report.html", story, assessment)
    if val := assessment.splits.get("val"):
        write_val_predictions(folder / "val_predictions.csv", val.store, val.served, assessment.label_set)
    if test := assessment.splits.get("test"):
        write_test_result(folder / "test_result.csv", test.store, test.served, assessment.label_set)
