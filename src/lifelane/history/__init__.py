"""The dataset history: every increment that a project was given, as crops."""
