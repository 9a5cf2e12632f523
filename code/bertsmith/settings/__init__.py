"""The schema of settings, and reading their values in every encoding."""
