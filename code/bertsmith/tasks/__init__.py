"""One module a task: its model, its loss sum and weight, its metrics and its outputs."""
