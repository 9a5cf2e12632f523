"""The one flow of every task that learns from labelled rows. spec.py says what a task gives it."""
