"""One log, one metrics.json and one report for several targets. Each says of itself what it would say alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.errors import plural, quote
from bertsmith.files import CHANGED_ROWS, SUSPECT_LABELS, TO_LABEL
from bertsmith.job import Metrics, TrainState
from bertsmith.report import Headline, ReportData, learning_curves, render_page
from bertsmith.settings.by_target import line_about, qualified, unqualified
from bertsmith.tasks.base import Results
from bertsmith.tasks.multi_target import tables
from bertsmith.tasks.multi_target.score import SCORE, MeanScore, averages
from bertsmith.tasks.supervised.answers import spans_of
from bertsmith.tasks.supervised.assessment import Assessment
from bertsmith.tasks.supervised.headline import headline
from bertsmith.tasks.supervised.presentation import ExplainHead, Presentation, Tables

TEMPLATES = Path(__file__).with_name("templates")


class JointPresentation:
    def __init__(self, assessments: Sequence[Assessment], train: Store | None) -> None:
        self._train = train
        self._assessments = {each.scorer.target.name: each for each in assessments}
        self._targets = {name: each.scorer.target for name, each in self._assessments.items()}
        self._parts = {
            name: Presentation(each, is_training=train is not None, head=head)
            for head, (name, each) in enumerate(self._assessments.items())
        }
        self._metric = MeanScore.of([each.scorer for each in assessments])
        self._weakest_first = sorted(self._parts, key=lambda name: _strength(self._parts[name]))

    def results(self, state: TrainState | None) -> Results:
        # All targets chose the epoch together, so none can explain that by its own scores.
        own_state = state and TrainState(precision=state.precision)
        by_target = {name: part.results(own_state) for name, part in self._parts.items()}
        lines = list(_epoch_lines(state)) if state else []
        lines += [line_about(name, line) for name in self._weakest_first for line in by_target[name].log_lines]
        rejections = [line_about(name, own.rejection) for name, own in by_target.items() if own.rejection]

        summaries = {
            name: {"task": self._targets[name].manifest.task, **own.summary} for name, own in by_target.items()
        }
        weakest = next((name for name in self._weakest_first if summaries[name]["verdict"]), None)
        summary = {
            **{split: self._overall(split) for split in (["val", "test"] if self._train else ["test"])},
            "verdict": weakest and {"target": weakest, **summaries[weakest]["verdict"]},
            "hierarchies": [{"child": child, "parent": parent} for child, parent in self._hierarchies()],
            "targets": summaries,
        }
        return Results(summary, lines, " ".join(rejections) or None)

    def _overall(self, split: str) -> Metrics:
        results = {name: each.scores.splits.get(split) for name, each in self._assessments.items()}
        present = {name: result for name, result in results.items() if result}
        if not any(result.metrics for result in present.values()):
            return {}
        tally = self._metric.tally(
            [each.store for each in present.values()], [each.tally() for each in present.values()]
        )
        own = {qualified(name, key): value for name, each in present.items() for key, value in each.metrics.items()}
        return {SCORE: self._metric.value(tally), **averages([each.metrics for each in present.values()]), **own}

    def _hierarchies(self) -> list[tuple[str, str]]:
        return [(child, parent) for child, own in self._targets.items() for parent in own.manifest.parents]

    def tables(self) -> Tables:
        files = {name: part.prediction_files() for name, part in self._parts.items()}
        joint: Tables = {
            file: tables.side_by_side({name: own[file] for name, own in files.items()})
            for file in next(iter(files.values()))
        }
        by_target = {name: part.tables() for name, part in self._parts.items()}

        def having(file: str) -> Tables:
            return {name: own[file] for name, own in by_target.items() if file in own}

        if changed := having(CHANGED_ROWS):
            joint[CHANGED_ROWS] = tables.stacked(changed)
        if unlabelled := having(TO_LABEL):
            budget = next(iter(self._targets.values())).settings.label_budget
            joint[TO_LABEL] = tables.rows_to_label(unlabelled, self._targets, budget)
        if self._train and (having(SUSPECT_LABELS) or self._hierarchies()):
            breaking = tables.rows_breaking_hierarchies(self._targets, list(self._labelled_stores(self._train)))
            joint[SUSPECT_LABELS] = tables.suspects(having(SUSPECT_LABELS), breaking)
        return joint

    def _labelled_stores(self, train: Store) -> Iterator[Mapping[str, Store]]:
        yield {name: train.of_target(name) for name in self._targets}
        splits = {name: each.scores.splits for name, each in self._assessments.items()}
        if all("val" in own for own in splits.values()):
            yield {name: own["val"].store for name, own in splits.items()}

    def card(self, report: ReportData) -> str:
        targets = list(self._targets.values())
        return render_page(
            TEMPLATES / "card.md",
            report,
            verdicts={name: self._assessments[name].scores.verdict for name in self._weakest_first},
            outputs=list(zip(targets, spans_of([each.answers for each in targets]), strict=True)),
            hierarchies=self._hierarchies(),
            manifest=targets[0].manifest,
        )

    def report(self, report: ReportData, explain: ExplainHead) -> str:
        own = {name: self._report_of(name, report) for name in self._weakest_first}
        return render_page(
            TEMPLATES / "report.html",
            report,
            frame_template="page.html",
            headline=self._headline(report, own),
            curves=learning_curves(report, "Validation", {SCORE: self._metric.title}, with_val_loss=False),
            metric=self._metric,
            verdict=None,
            against=None,
            sections={name: self._parts[name].report(each, explain, "section.html") for name, each in own.items()},
        )

    def _report_of(self, name: str, report: ReportData) -> ReportData:
        """What the job would say of itself if this were its only target."""
        whole = report.summary
        history = whole.get("history", ())
        summary: dict[str, Any] = {
            **whole,
            **whole["targets"][name],
            "start": unqualified(name, whole.get("start", {})),
            "history": [epoch | {"train_loss": None, "val": unqualified(name, epoch["val"])} for epoch in history],
            "candidates": [],
            "int8": whole.get("int8") and whole["int8"]["targets"][name],
        }
        rejection = report.rejection and self._parts[name].rejection
        return replace(report, summary=summary, losses=(), rejection=rejection)

    def _headline(self, report: ReportData, by_target: Mapping[str, ReportData]) -> Headline:
        """A line for each target. The title is that of the weakest, or else of one that has a concern."""
        headlines = {name: headline(own, self._assessments[name]) for name, own in by_target.items()}
        lines = [f"{name}: {_standing(self._assessments[name])}" for name in headlines]
        lines += [
            f"{quote(child)} determines {quote(parent)}, so no answer contradicts that hierarchy."
            for child, parent in self._hierarchies()
        ]
        leader = next((name for name, own in headlines.items() if own.tone != "good"), self._weakest_first[0])
        title = f"{leader}: {headlines[leader].title}"
        if headlines[leader].tone == "good":
            title = f"The weakest of {plural(len(headlines), 'target')} is {title}"
        tone = "bad" if any(own.tone == "bad" for own in headlines.values()) else headlines[leader].tone
        return Headline(tone, title, lines, headlines[leader].next_step)


def _strength(part: Presentation) -> tuple[bool, float]:
    """How far its score has come from that of a constant answer toward 1. One that is rejected is weaker than any."""
    verdict = part.assessment.scores.verdict
    if verdict is None:
        return not part.rejection, -1.0
    gate = verdict.metric.gate
    constant = next(iter(verdict.baselines.values())).figures[gate] or 0.0
    return not part.rejection, ((verdict.model.figures[gate] or 0.0) - constant) / max(1 - constant, 1e-9)


def _standing(assessment: Assessment) -> str:
    verdict = assessment.scores.verdict
    return f"{verdict.sentence} {verdict.standing}".strip() if verdict else "It has not been scored."


def _epoch_lines(state: TrainState) -> Iterator[str]:
    if state.history and state.best_epoch == 0:
        tuned, probes = state.history[-1].val[SCORE], state.start[SCORE]
        yield (
            f"Fine-tuning gave a mean score of {tuned:.3f}{state.scope}, and the linear probes {probes:.3f}, "
            "so the model is saved without fine-tuning."
        )
