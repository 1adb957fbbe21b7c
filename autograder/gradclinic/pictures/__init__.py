"""Draws graphs, timelines and gradient comparisons."""
