"""From files to tables, rows and the token store, and from there to batches."""
