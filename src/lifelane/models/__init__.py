"""Backbones, the classifier that every method produces, serialization and feature extraction."""
