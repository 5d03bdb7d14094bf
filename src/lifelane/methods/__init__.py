"""The built-in continual learning methods, one per module, and their registry."""
