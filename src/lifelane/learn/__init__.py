"""The trainer, its two engines, saved learners, and the base classes and components of methods."""
