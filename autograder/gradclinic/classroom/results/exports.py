"""grades.csv, and the files that Canvas and Moodle import."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradclinic.classroom.folders import write_whole
from gradclinic.classroom.intake.uploads import CANVAS, MOODLE

from .rows import Row

Values = list[str | float | None]

_FORMULA_SIGNS = r"=+\-@\uff1d\uff0b\uff0d\uff20"
_GRADES_HEADER = (
    *("student", "assignment", "status", "score", "max_score", "note", "review", "name"),
    # The rest of what `nbgrader export` writes.
    *("student_id", "last_name", "first_name", "email", "duedate", "timestamp"),
    *("raw_score", "late_submission_penalty"),
)


def write_grades(path: Path, rows: Iterable[Row]) -> None:
    _write(path, _GRADES_HEADER, map(_grade_values, rows))


def write_canvas(path: Path, rows: Iterable[Row], module: str, points: float) -> None:
    """For Grades > Import. A student with no score is left out, so that Canvas keeps its own."""

    def values() -> Iterator[Values]:
        yield ["Points Possible", "", "", "", "", points]
        for row in rows:
            person, origin = row.record.person, row.record.origin
            canvas_id = "" if origin == MOODLE else person.lms_id
            sis_id = person.sis_user_id or ("" if canvas_id or person.sis_login_id else person.id)
            if row.graded:
                name = person.name or person.id
                yield [name, canvas_id, sis_id, person.sis_login_id, person.section, row.score]

    _write(path, ("Student", "ID", "SIS User ID", "SIS Login ID", "Section", module), values())


def write_moodle(path: Path, rows: Iterable[Row]) -> None:
    """An offline grading worksheet. Moodle refuses one without the "Last modified" column."""

    def values() -> Iterator[Values]:
        for row in rows:
            person = row.record.person
            known = person.lms_id and row.record.origin != CANVAS
            identifier = f"Participant {person.lms_id}" if known else ""
            if row.graded:
                yield [
                    identifier,
                    person.name,
                    person.id,
                    person.email,
                    row.score,
                    row.max_score,
                    "",
                ]

    header = ("Identifier", "Full name", "ID number", "Email address", "Grade", "Maximum Grade")
    _write(path, (*header, "Last modified (grade)"), values())


def _grade_values(row: Row) -> Values:
    record, person = row.record, row.record.person
    return [
        *(record.student, record.assignment, record.status, row.score, row.max_score, row.note),
        *("yes" if row.review else "", person.name, record.student),
        *(person.last_name, person.first_name, person.email),
        *(str(row.duedate or ""), str(row.marks.timestamp or "")),
        *(row.raw_score, row.marks.penalty if row.graded else None),
    ]


def _write(path: Path, header: Iterable[str], rows: Iterable[Values]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([_inert(value) for value in row] for row in rows)
    write_whole(path, text.getvalue())


def _inert(value: str | float | None) -> str:
    """A spreadsheet runs text that begins like a formula, quoted or not."""
    if not isinstance(value, str):
        return "" if value is None else str(round(float(value), 4))
    value = " ".join(value.replace("\t", " ").splitlines())
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
    return re.sub(rf"(^|;)(?=[\s\"]*[{_FORMULA_SIGNS}])", r"\1'", value)
