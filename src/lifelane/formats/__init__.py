"""Readers for the supported dataset formats, with shared path and box validation."""
