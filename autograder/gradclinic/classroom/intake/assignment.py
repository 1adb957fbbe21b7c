"""An assignment as it was released, and every cell of ours that a submission may carry."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbgrader.preprocessors import ClearOutput, ComputeChecksums, LockCells

from gradclinic.authoring.layout import Course
from gradclinic.authoring.release import ReleaseStarters
from gradclinic.classroom.execution import CHECK_CALL, Cell
from gradclinic.runner.answer_file import fingerprint

from .code import Code, read_code
from .reading import SavedCell, read_notebook

# How the cells begin that only a stand-alone notebook has.
_BUNDLE_CELLS = ("#@title Set up Grad Clinic", "<details><summary><b>A worked solution")
_NOTEBOOK_LINK = re.compile(r"\[([^\]]{1,200})\]\([^)\s]{1,200}\.ipynb\)")


@dataclass(frozen=True)
class Task:
    """One exercise's cells in the released notebook."""

    name: str
    function: str
    starter: Code
    statement: Cell | None
    answer: Cell
    check: Cell


class Assignment:
    def __init__(self, course: Course, module: str) -> None:
        self.module = module
        self.notebook = _released(course, module)
        cells: list[Cell] = self.notebook["cells"]
        self.tasks = _tasks(cells)
        lessons = [
            cell for path in sorted(course.root.glob("course/*.ipynb")) for cell in _cells(path)
        ]
        self._texts = {_wording(cell.source) for cell in lessons}
        self._lesson_code = [cell.source for cell in lessons if cell.kind == "code"]
        self._lesson_statements: set[tuple[str, ...]] | None = None
        fixed = [cell for cell in cells if not _nbgrader(cell).get("solution")]
        self._released_texts = {_wording(cell["source"]) for cell in fixed}
        self._released_statements = {
            read_code(cell["source"]).statements for cell in fixed if cell["cell_type"] == "code"
        }

    @property
    def points(self) -> float:
        return float(sum(_nbgrader(cell).get("points", 0) for cell in self.notebook["cells"]))

    def is_released(self, cell: SavedCell, code: Code | None) -> bool:
        """Whether this is a statement, set-up, try-it or check cell, as we wrote it."""
        if _wording(cell.source) in self._released_texts:
            return True
        return code is not None and code.statements in self._released_statements

    def has_lesson_text(self, cell: SavedCell) -> bool:
        if cell.stamp and cell.stamp == fingerprint(cell.source):  # even from an older course
            return True
        return _wording(cell.source) in self._texts or cell.source.lstrip().startswith(
            _BUNDLE_CELLS
        )

    def has_lesson_code(self, code: Code) -> bool:
        """Even after a formatter has been over it."""
        if self._lesson_statements is None:
            self._lesson_statements = {read_code(s).statements for s in self._lesson_code}
        return code.statements in self._lesson_statements


def is_course_assignment(course: Course, module: str) -> bool:
    path = course.solutions(module)
    return path.is_file() and any(CHECK_CALL.fullmatch(cell.source) for cell in _cells(path))


def _released(course: Course, module: str) -> dict[str, Any]:
    """Made from solutions/, since someone may have tried the exercises in exercises/."""
    if not is_course_assignment(course, module):
        names = [m for m in course.modules if course.solutions(m).is_file()]
        raise ValueError(f"There is no assignment {module!r}. There are: {', '.join(names)}.")
    notebook = nbformat.read(course.solutions(module), as_version=4)
    for step in (LockCells, ReleaseStarters, ClearOutput, ComputeChecksums):
        notebook, _ = step().preprocess(notebook, {})
    plain: dict[str, Any] = json.loads(json.dumps(notebook))
    return plain


def _tasks(cells: list[Cell]) -> list[Task]:
    by_id = {_nbgrader(cell).get("grade_id", cell.get("id")): cell for cell in cells}
    tasks = []
    for cell in cells:
        call = CHECK_CALL.fullmatch(cell["source"])
        if call and _nbgrader(cell).get("grade") and call[1] in by_id:
            name, function = call.groups()
            starter = read_code(by_id[name]["source"])
            statement = by_id.get(f"{name}-statement")
            tasks.append(Task(name, function, starter, statement, by_id[name], cell))
    return tasks


def _nbgrader(cell: Cell) -> dict[str, Any]:
    found: dict[str, Any] = cell["metadata"].get("nbgrader", {})
    return found


def _cells(path: Path) -> list[SavedCell]:
    try:
        return read_notebook(path.read_bytes()).cells
    except ValueError as error:
        raise ValueError(f"{path} {error}.") from None


def _wording(source: str) -> str:
    """A stand-alone notebook has no links to other notebooks."""
    return (_NOTEBOOK_LINK.sub(r"\1", source) if ".ipynb)" in source else source).strip()
