"""Metrics, and the files that show a model's predictions."""
