"""Ending a fit whose validation score has levelled, where the plan chose many epochs only to be safe.

The rule waits for a run of epochs with no gain, so it does not stop at a lucky one.
"""

from collections.abc import Collection, Sequence

from bertsmith.settings.schema import DEFAULT_EPOCHS, Settings

LEVEL_EPOCHS = 4
MIN_GAIN = 0.01  # in F1


def stops_when_level(settings: Settings, given: Collection[str]) -> bool:
    """Never if the user has said how long to train."""
    is_given = any(key in given for key in ("epochs", "max_steps", "early_stopping_patience"))
    return settings.conventions.saves_effort and not is_given and (settings.epochs or 0) > DEFAULT_EPOCHS


def has_levelled(scores: Sequence[float], losses: Sequence[float], planned_epochs: int) -> bool:
    """From the validation score and loss of each epoch so far."""
    if len(scores) <= LEVEL_EPOCHS or len(scores) < planned_epochs / 2:  # at a high rate, scores also dip by chance
        return False
    best_before = max(scores[:-LEVEL_EPOCHS])
    has_gained = max(scores[-LEVEL_EPOCHS:]) > best_before + MIN_GAIN
    # On a few rows the score moves in steps, and only the loss shows that the model still learns.
    loss_falls = min(losses[-LEVEL_EPOCHS:]) < min(losses[:-LEVEL_EPOCHS])
    return best_before > 0 and not has_gained and not loss_falls
