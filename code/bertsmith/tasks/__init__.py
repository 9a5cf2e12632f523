"""The registry of tasks. The rest of the code reaches a task only through its TaskSpec. Imports no torch."""

from typing import NoReturn

from bertsmith.errors import Findings, UserError, quote
from bertsmith.files import Inputs
from bertsmith.settings.resolve import Resolved
from bertsmith.tasks import classification, lm, multi_target, ner, regression
from bertsmith.tasks.base import TaskSpec
from bertsmith.tasks.multi_target.settings import checked_by_target as checked_by_target
from bertsmith.tasks.multi_target.settings import with_targets


class Registry(dict[str, TaskSpec]):
    def __missing__(self, name: str) -> NoReturn:
        """Only a saved model gets this far with an unknown name."""
        raise UserError(f"The model's task is {quote(name)}, which this bertsmith does not have. Upgrade it.")


TASKS = Registry(
    classification=classification.SPEC,
    regression=regression.SPEC,
    ner=ner.SPEC,
    multi_target=multi_target.SPEC,
    masked_lm=lm.MASKED_SPEC,
    causal_lm=lm.CAUSAL_SPEC,
)


def imply_task(resolved: Resolved, inputs: Inputs, findings: Findings) -> Resolved:
    """fast-bert had a container for each kind of model, so its jobs name no task."""
    resolved = with_targets(resolved, findings)
    resolved = ner.as_fast_bert_job(resolved, inputs)
    for key in lm.SETTINGS:
        if key in resolved.origins:
            return resolved.with_defaults({"task": lm.implied_task(resolved.settings)}, f"follows from {key}")
    return resolved
