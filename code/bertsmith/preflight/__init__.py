"""All that `check` does and `train` starts with. Loads no weights."""
