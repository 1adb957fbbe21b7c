"""What nbgrader's gradebook has no place for: each submission's status, notes and diagnoses."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .folders import DataFolder, write_whole
from .intake.roster import Person

GRADED, UNGRADED = "graded", "ungraded"
UNFINISHED = "Grading was stopped before it reached this submission. Run it again."


@dataclass
class Record:
    person: Person
    assignment: str
    status: str = UNGRADED
    cause: str = UNFINISHED  # why it is ungraded
    origin: str = ""  # canvas, moodle or folder; empty if nothing was handed in
    upload_id: str = ""  # the student's id there
    key: str = ""  # of all that the scores depend on
    notes: list[str] = field(default_factory=list)
    review: list[str] = field(default_factory=list)  # why a person should look at it
    untouched: list[str] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    run_notes: list[str] = field(default_factory=list)
    run_review: list[str] = field(default_factory=list)

    @property
    def student(self) -> str:
        return self.person.id


class Records:
    """One small file for each submission, so that a kill can spoil none."""

    def __init__(self, data: DataFolder) -> None:
        self._data = data

    def find(self, module: str, student: str) -> Record | None:
        return _read(self._path(module, student))

    def of(self, module: str) -> Iterator[Record]:
        for student in self.students(module):
            if record := self.find(module, student):
                yield record

    def students(self, module: str) -> list[str]:
        return sorted(path.stem for path in self._data.records(module).glob("*.json"))

    def save(self, record: Record) -> None:
        write_whole(self._path(record.assignment, record.student), json.dumps(asdict(record)))

    def remove(self, record: Record) -> None:
        self._path(record.assignment, record.student).unlink(missing_ok=True)

    def _path(self, module: str, student: str) -> Path:
        return self._data.records(module) / f"{student}.json"


def _read(path: Path) -> Record | None:
    try:
        fields = json.loads(path.read_bytes())
        return Record(**fields | {"person": Person(**fields["person"])})
    except (OSError, ValueError, TypeError, KeyError):
        return None  # the submission is then graded again
