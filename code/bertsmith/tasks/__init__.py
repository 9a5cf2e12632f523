"""One module a task: its loss sum and weight, its metrics, and its signs of health."""
