"""CPU-specific layers and thread management."""
