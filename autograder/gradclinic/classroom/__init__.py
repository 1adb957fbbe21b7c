"""Grades a class, through nbgrader."""
