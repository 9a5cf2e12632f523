"""A language model's course."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.evaluation.report.pages import Story, learning_curves, write_page
from bertsmith.models.forward import LanguageModel
from bertsmith.models.load import load_language_model
from bertsmith.models.packed.options import Options
from bertsmith.replica import Replica
from bertsmith.tasks.language import CausalLanguage, MaskedLanguage
from bertsmith.tasks.task import Evaluation, Task
from bertsmith.training.course import Conclusion
from bertsmith.training.job import Job
from bertsmith.training.loop import Loop
from bertsmith.training.progress import Progress


class LanguageCourse:
    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        self._stores, self.loaded = stores, load_language_model(job.start, job.settings.task)
        self.loaded.model.to(replica.device)
        self.starts_at_random, self._job = False, job
        self.task: Task = CausalLanguage()
        if job.settings.task == "masked_lm":
            seed, words = job.prepared.plan.seed, job.prepared.vocabulary
            assert words.mask_id is not None
            self.task = MaskedLanguage.of(
                seed, job.settings.mlm_probability, words.mask_id, words.special_ids, words.size
            )

    def network(self, packed: Options | None) -> LanguageModel:
        return LanguageModel(self.loaded.model, packed)

    def economizing(self) -> AbstractContextManager[None]:
        return nullcontext()  # every embedding takes part, as a row of the output layer

    def start(self, network: Any, progress: Progress) -> None:
        if not self._job.start.has_weights:
            progress.line(f"The model starts from scratch, with {self.loaded.model.num_parameters():,} weights.")
        elif self.loaded.untrained:
            progress.line(f"Warning: {self._job.start.title} has no language-model head, so that starts at random.")

    def last_evaluations(self, loop: Loop) -> dict[str, Evaluation]:
        test = self._stores.get("test")
        return loop.evaluations | ({"test": self.task.evaluate(loop.network, test, loop.replica)} if test else {})

    def conclude(self, loop: Loop, evaluations: Mapping[str, Evaluation], finished: bool) -> Conclusion:
        summary = {split: evaluations[split].metrics if split in evaluations else {} for split in ("val", "test")}
        before, after, remarks = loop.record.start.get("perplexity"), summary["val"].get("perplexity"), []
        if before and after and loop.record.steps:
            change = f"Validation perplexity went from {before:,.2f} to {after:,.2f}."
            remarks.append(change if after < before else f"Warning: {change} Lower lr or epochs.")
        return Conclusion(summary, _write_report, _write_card, remarks=remarks)


def _write_report(folder: Path, story: Story) -> None:
    curves = learning_curves(story, "Validation perplexity", {"perplexity": "perplexity"})
    write_page(folder / "report.html", "language.html", story, curves=curves)


def _write_card(folder: Path, story: Story) -> None:
    write_page(folder / "model_out/README.md", "language.md", story)
