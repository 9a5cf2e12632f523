"""The schema of settings, and reading their values from every source."""
