"""Puts the course into the wheel, for `gradclinic init`. An editable install reads the clone's."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COURSE = ("course", "exercises", "solutions", "slides", "nbgrader_config.py")


class CarryCourse(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"] |= {part: f"gradclinic/_course/{part}" for part in COURSE}
