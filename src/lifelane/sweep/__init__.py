"""Sweeps for the compare stage: variants, trials, runners and result tables."""
