"""Grad Clinic."""
