"""Writes every result file anew, from the gradebook and the records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradclinic.classroom.gradebook import Book
from gradclinic.classroom.intake.assignment import Assignment
from gradclinic.classroom.records import Records

from .exports import write_canvas, write_grades, write_moodle
from .pages import Summary, write_feedback, write_report
from .rows import Row, read_rows

REPORT, CANVAS_FILE, MOODLE_FILE = "report.html", "canvas.csv", "moodle.csv"


def publish(book: Book, assignment: Assignment, warnings: Iterable[str]) -> Summary:
    data, module, records = book.data, assignment.module, Records(book.data)

    def rows(name: str = module) -> Iterator[Row]:
        return read_rows(book.gradebook, records, name)

    modules = sorted(each.name for each in book.gradebook.assignments)
    write_grades(data.grades, (row for name in modules for row in rows(name)))
    write_canvas(data.reports(module) / CANVAS_FILE, rows(), module, assignment.points)
    write_moodle(data.reports(module) / MOODLE_FILE, rows())
    summary = Summary.of(assignment)
    for row in rows():
        summary.add(row)
        if not summary.students[-1]["absent"]:
            write_feedback(data, assignment, row)
    write_report(data.reports(module) / REPORT, data, summary, warnings)
    return summary
