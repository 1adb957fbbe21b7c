"""Joins each submission's record with its scores, as the gradebook has them now."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from nbgrader import api

from gradclinic.classroom.intake.choosing import NOTHING
from gradclinic.classroom.intake.roster import Person
from gradclinic.classroom.records import GRADED, UNFINISHED, UNGRADED, Record, Records


@dataclass
class Marks:
    """One submission in the gradebook."""

    timestamp: datetime | None = None
    penalty: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)  # by grade_id
    manual: set[str] = field(default_factory=set)
    awaiting: set[str] = field(default_factory=set)
    comments: dict[str, str] = field(default_factory=dict)
    autograded: bool = False
    flagged: bool = False


@dataclass(frozen=True)
class Row:
    record: Record
    marks: Marks
    max_score: float
    duedate: datetime | None

    @property
    def graded(self) -> bool:
        return self.record.status == GRADED

    @property
    def raw_score(self) -> float | None:
        return sum(self.marks.scores.values()) if self.graded else None

    @property
    def score(self) -> float | None:
        return None if self.raw_score is None else max(0.0, self.raw_score - self.marks.penalty)

    @property
    def review(self) -> list[str]:
        reasons = self.record.review + self.record.run_review
        if self.marks.flagged:
            reasons.append("Flagged in Formgrader.")
        if changed := sorted(self.marks.awaiting & self.marks.manual):
            reasons.append(
                f"Graded again after a manual grade, which stands: {', '.join(changed)}."
            )
        if self.graded and (waiting := sorted(self.marks.awaiting - self.marks.manual)):
            reasons.append(f"Awaits a manual grade: {', '.join(waiting)}.")
        return reasons

    @property
    def note(self) -> str:
        review = [f"Review: {reason}" for reason in self.review]
        return " ".join(
            filter(None, [self.record.cause, *review, *self.record.notes, *self.record.run_notes])
        )


def read_rows(
    gradebook: api.Gradebook, records: Records, module: str, everyone: bool = False
) -> Iterator[Row]:
    """`everyone` adds the gradebook's other students, as `nbgrader export` does."""
    try:
        assignment = gradebook.find_assignment(module)
    except api.MissingEntry:
        return
    most, duedate = float(assignment.max_score), assignment.duedate
    all_marks = _read_marks(gradebook, assignment)
    students = {student.id: student for student in gradebook.students}
    ids = {*all_marks, *records.students(module), *(students if everyone else ())}
    for student in sorted(ids):
        marks = all_marks.get(student, Marks())
        record = records.find(module, student)
        if record is None:
            cause = "" if marks.autograded else UNFINISHED if student in all_marks else NOTHING
            record = Record(Person(student), module, UNGRADED if cause else GRADED, cause)
        elif record.status == GRADED and not marks.autograded:
            record = replace(
                record, status=UNGRADED, cause="Its scores are no longer in the gradebook."
            )
        if known := students.get(student):
            record.person = _completed(record.person, known)
        yield Row(record, marks, most, duedate)


def _completed(person: Person, student: Any) -> Person:
    first, last = (
        person.first_name or student.first_name or "",
        person.last_name or student.last_name or "",
    )
    return replace(
        person,
        name=person.name or f"{first} {last}".strip(),
        first_name=first,
        last_name=last,
        email=person.email or student.email or "",
    )


def _read_marks(gradebook: api.Gradebook, assignment: Any) -> dict[str, Marks]:
    """Three queries in all: nbgrader's own totals take one for each student."""
    submission, notebook = api.SubmittedAssignment, api.SubmittedNotebook
    grade, comment = api.Grade, api.Comment

    def query(*columns: Any) -> Any:
        return (
            gradebook.db.query(submission.student_id, *columns)
            .select_from(submission)
            .join(notebook, notebook.assignment_id == submission.id)
            .filter(submission.assignment_id == assignment.id)
        )

    def by_cell(table: Any, *columns: Any) -> Any:
        joined = query(api.BaseCell.name, *columns).join(table, table.notebook_id == notebook.id)
        return joined.join(api.BaseCell, api.BaseCell.id == table.cell_id)

    found: dict[str, Marks] = {}
    for student, timestamp, penalty, flagged in query(
        submission.timestamp, notebook.late_submission_penalty, notebook.flagged
    ):
        marks = found.setdefault(student, Marks(timestamp))
        marks.penalty += penalty or 0.0
        marks.flagged |= bool(flagged)
    for student, name, score, auto, manual, awaiting in by_cell(
        grade, grade.score, grade.auto_score, grade.manual_score, grade.needs_manual_grade
    ):
        marks = found[student]
        marks.scores[name] = marks.scores.get(name, 0.0) + score
        marks.autograded |= auto is not None
        marks.manual |= {name} if manual is not None else set()
        marks.awaiting |= {name} if awaiting else set()
    for student, name, text in by_cell(comment, comment.manual_comment):
        if text:
            found[student].comments[name] = text
    return found
