"""Builds the course site: `python -m gradclinic.authoring.site`."""
