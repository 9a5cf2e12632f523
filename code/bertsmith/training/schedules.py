"""fast-bert's five learning-rate schedules, as a pure function of the step."""

import math

from bertsmith.settings.schema import Schedule


def rate_factor(schedule: Schedule, step: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate for an update; the first is step 0."""
    if schedule == "none":
        return 1.0
    if step < warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps) / max(1, steps - warmup_steps)
    if schedule == "warmup_constant":
        return 1.0
    if schedule == "warmup_linear":
        return 1.0 - progress
    # fast-bert runs the hard-restart schedule with one cycle, which is the plain cosine.
    return 0.5 * (1.0 + math.cos(math.pi * progress))
