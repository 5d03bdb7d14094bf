"""The commands that create, configure, check and upgrade a project."""
