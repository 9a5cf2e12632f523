"""Finding, loading, running and saving a transformers model."""
