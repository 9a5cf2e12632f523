"""All that is decided before training. `plan.py` has the steps in order. None of them loads weights."""
