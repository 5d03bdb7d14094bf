"""Predictions on an evaluation set, their metrics, and the regression check."""
