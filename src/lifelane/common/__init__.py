"""Errors, configuration, file I/O and the project layout, shared by all stages."""
