"""Writes to nbgrader's gradebook through nbgrader's own steps."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import nbformat
from nbgrader.api import Gradebook, MissingEntry
from nbgrader.preprocessors import AssignLatePenalties, SaveAutoGrades, SaveCells
from sqlalchemy import URL
from sqlalchemy.exc import DatabaseError
from traitlets.config import Config

from .execution import Notebook
from .folders import DataFolder, remove_folder
from .intake.assignment import Assignment
from .intake.roster import Person

_MARKUP = '[<>"]'
_QUIET = logging.getLogger(__name__)
_QUIET.addHandler(logging.NullHandler())
_QUIET.propagate = False


class Book:
    """One assignment's part of an open gradebook."""

    def __init__(self, gradebook: Gradebook, data: DataFolder, module: str, config: Config) -> None:
        self.gradebook, self.data, self.module, self.config = gradebook, data, module, config

    def register(self, assignment: Assignment) -> None:
        """The gradebook's half of `generate_assignment`."""
        self.gradebook.update_or_create_assignment(self.module)
        try:
            SaveCells(log=_QUIET).preprocess(
                nbformat.from_dict(assignment.notebook), self._resources("")
            )
        except RuntimeError:
            raise ValueError(
                f"The exercises of {self.module} have changed since this gradebook was given "
                "submissions. Use a new data folder, or go back to the earlier course."
            ) from None
        self.gradebook.db.expire_all()

    def enrol(self, person: Person) -> None:
        first, last = person.first_name, person.last_name
        if not (first or last) and "," in person.name:
            last, _, first = person.name.partition(",")
        elif not (first or last):
            first, _, last = person.name.rpartition(" ")
        if re.search(_MARKUP, person.id):  # Formgrader shows the id of a student with no name
            first, last = first or "-", last or person.id
        details = {
            "first_name": first,
            "last_name": last,
            "email": person.email,
            "lms_user_id": person.lms_id,
        }
        # Formgrader puts names into its pages as they are.
        known = {
            field: re.sub(_MARKUP, "", value).strip() for field, value in details.items() if value
        }
        self.gradebook.update_or_create_student(person.id, **known)

    def submission(self, student: str) -> Any:
        with suppress(MissingEntry):
            return self.gradebook.find_submission(self.module, student)
        return None

    def has_scores(self, student: str) -> bool:
        submission = self.submission(student)
        return submission is not None and any(g.auto_score is not None for g in _grades(submission))

    def save_scores(self, student: str, executed: Notebook, timestamp: datetime | None) -> None:
        with self.gradebook.db.no_autoflush:  # or SQLAlchemy warns about nbgrader's half-made rows
            submission = self.gradebook.update_or_create_submission(
                self.module, student, timestamp=timestamp
            )
        notebook, resources = nbformat.from_dict(executed), self._resources(student)
        # `preprocess` would open the gradebook anew, which costs more than grading does.
        step = SaveAutoGrades(log=_QUIET)
        step.gradebook, step.student_id = self.gradebook, student
        step.assignment_id = step.notebook_id = self.module
        for index, cell in enumerate(notebook.cells):
            step.preprocess_cell(cell, resources, index)
        if submission.total_seconds_late or any(
            n.late_submission_penalty for n in submission.notebooks
        ):
            AssignLatePenalties(config=self.config, log=_QUIET).preprocess(notebook, resources)
            self.gradebook.db.expire_all()

    def withdraw(self, student: str) -> None:
        """Take back an earlier score. What a person has entered stays."""
        if (submission := self.submission(student)) and _has_manual_work(submission):
            for grade in _grades(submission):
                grade.auto_score, grade.needs_manual_grade = None, True
            self.gradebook.db.commit()
        elif submission:
            self.gradebook.remove_submission(self.module, student)
        for step in ("autograded", "feedback"):
            remove_folder(self.data.step(step, student, self.module))

    def hand_over(self, old: str, new: str) -> None:
        """A roster has given this student another id. Manual grades go with them."""
        if (submission := self.submission(old)) and not self.submission(new):
            submission.student = self.gradebook.find_student(new)
            self.gradebook.db.commit()
        self.withdraw(old)
        with suppress(MissingEntry):
            if not self.gradebook.find_student(old).submissions:
                self.gradebook.remove_student(old)

    def _resources(self, student: str) -> dict[str, Any]:
        names = {"student": student, "assignment": self.module, "notebook": self.module}
        return {"nbgrader": names | {"db_url": self.gradebook.engine.url}}


@contextmanager
def open_book(data: DataFolder, module: str, config: Config) -> Iterator[Book]:
    try:
        with Gradebook(
            URL.create("sqlite", database=str(data.gradebook)),
            config.CourseDirectory.get("course_id", "gradclinic"),
        ) as gradebook:
            yield Book(gradebook, data, module, config)
    except DatabaseError as error:
        raise ValueError(f"The gradebook in {data.root} cannot be used: {error.orig}.") from None


def _grades(submission: Any) -> list[Any]:
    return [grade for notebook in submission.notebooks for grade in notebook.grades]


def _has_manual_work(submission: Any) -> bool:
    comments = [comment for notebook in submission.notebooks for comment in notebook.comments]
    return (
        submission.extension is not None
        or any(notebook.flagged for notebook in submission.notebooks)
        or any(comment.manual_comment for comment in comments)
        or any(g.manual_score is not None or g.extra_credit for g in _grades(submission))
    )
