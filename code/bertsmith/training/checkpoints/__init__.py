"""Saving a run, and carrying on from where it stopped."""
