"""Runs an exercise's pytest checks on an answer."""
