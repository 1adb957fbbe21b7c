"""The student's version of a notebook, made by nbgrader with the starter in each answer cell."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import ClearSolutions
from traitlets.config import Config

from .stamp import stamp


class ReleaseStarters(ClearSolutions):
    """Puts the broken starter where nbgrader would put `raise NotImplementedError()`."""

    def preprocess(self, nb: NotebookNode, resources: Any) -> tuple[NotebookNode, Any]:
        nb, resources = super().preprocess(nb, resources)
        return stamp(nb), resources

    def preprocess_cell(
        self, cell: NotebookNode, resources: Any, cell_index: int
    ) -> tuple[NotebookNode, Any]:
        cell, resources = super().preprocess_cell(cell, resources, cell_index)
        if "starter" in cell.metadata.get("gradclinic", {}):
            cell.source = cell.metadata.pop("gradclinic")["starter"]
        return cell, resources


def release_preprocessors() -> list[type]:
    """nbgrader's own list for `generate_assignment`, with ours in place of ClearSolutions."""
    stock = GenerateAssignment.preprocessors.default()
    return [ReleaseStarters if step is ClearSolutions else step for step in stock]


def release(sources: Mapping[str, str]) -> dict[str, str]:
    """For each module's source notebook, what `nbgrader generate_assignment` writes."""
    config = Config()
    config.GenerateAssignment.preprocessors = release_preprocessors()
    with tempfile.TemporaryDirectory() as root:

        def path(step: str, module: str) -> Path:
            return Path(root, step, module, f"{module}.ipynb")

        for module, text in sources.items():
            path("source", module).parent.mkdir(parents=True)
            path("source", module).write_text(text, encoding="utf-8")
        course = CourseDirectory(root=root, assignment_id="*", db_url="sqlite://")
        converter = GenerateAssignment(coursedir=course, config=config, no_database=True)
        converter.log = logging.getLogger(__name__)
        converter.preprocessors = [s for s in converter.preprocessors if s.__name__ != "SaveCells"]
        converter.start()
        return {module: path("release", module).read_text(encoding="utf-8") for module in sources}
