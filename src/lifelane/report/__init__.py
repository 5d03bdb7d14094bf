"""The page and the table that people read after a run."""
