"""Grades a small synthetic class with stock nbgrader commands: `make demo`."""

from __future__ import annotations

import csv
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import nbformat
from nbgrader.utils import rmtree

from gradclinic.authoring.layout import Course, find_course
from gradclinic.authoring.sources import Attempt, ExerciseSource, read_exercise
from gradclinic.checks import all_exercises
from gradclinic.runner.exercise import Exercise

MODULES = ("04_optimizer_steps", "05_recurrent_state")
DATA = Path("grading", "demo")


def _silenced(source: ExerciseSource) -> Attempt:
    return next((wrong for wrong in source.wrong if ".data" in wrong.code), source.starter)


STUDENTS: dict[str, Callable[[Exercise, ExerciseSource], Attempt]] = {
    "sample-solved": lambda exercise, source: source.solution,
    "sample-partly": lambda e, source: source.right[0] if e.number < 3 else source.wrong[0],
    "sample-untouched": lambda exercise, source: source.starter,
    "sample-silenced": lambda exercise, source: _silenced(source),
}


def answered(course: Course, module: str, answers: Mapping[str, str]) -> nbformat.NotebookNode:
    """The student's notebook, with this code in the named exercises' cells."""
    notebook: nbformat.NotebookNode = nbformat.read(course.exercises(module), as_version=4)
    for cell in notebook.cells:
        cell.source = answers.get(cell.id, cell.source)
    return notebook


def hand_in(course: Course, student: str, module: str) -> float:
    """Write this student's submission, and give the score that it deserves."""
    attempts = {
        e: STUDENTS[student](e, read_exercise(course.exercise_source(module, e.name)))
        for e in all_exercises()
        if e.module == module
    }
    folder = course.root / DATA / "submitted" / student / module
    folder.mkdir(parents=True)
    answers = {exercise.name: attempt.code for exercise, attempt in attempts.items()}
    nbformat.write(answered(course, module, answers), folder / f"{module}.ipynb")
    return sum(attempt.score(exercise.points) for exercise, attempt in attempts.items())


def nbgrader(course: Course, *arguments: str) -> None:
    print("nbgrader", *arguments, flush=True)
    done = subprocess.run(
        [sys.executable, "-m", "nbgrader", *arguments],
        cwd=course.root,
        env=os.environ | {"GRADCLINIC_DATA": str(DATA)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)


def main() -> int:
    course = find_course()
    if (course.root / DATA).exists():
        rmtree(course.root / DATA)
    deserved = {(s, m): hand_in(course, s, m) for m in MODULES for s in STUDENTS}
    for module in MODULES:
        elsewhere = f"--CourseDirectory.release_directory={DATA / 'release'}"
        nbgrader(course, "generate_assignment", module, elsewhere)
        nbgrader(course, "autograde", module)
        nbgrader(course, "generate_feedback", module)
    nbgrader(course, "export")
    with open(course.root / DATA / "grades.csv", newline="") as file:
        rows = {(row["student_id"], row["assignment"]): row for row in csv.DictReader(file)}

    print(f"\n{'student':20}{'assignment':22}{'score':>8}  expected")
    for (student, module), expected in deserved.items():
        score, most = (float(rows[student, module][column]) for column in ("score", "max_score"))
        print(f"{student:20}{module:22}{f'{score:g} / {most:g}':>8}  {expected:8g}")
    print(f"\nFeedback pages: {DATA / 'feedback' / '<student>' / '<assignment>'}")
    if any(float(rows[key]["score"]) != expected for key, expected in deserved.items()):
        print("Some scores are not the expected ones.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
