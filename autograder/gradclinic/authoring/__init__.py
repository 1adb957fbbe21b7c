"""Turns sources into notebooks, and notebooks into a working copy."""
