"""Stock nbgrader commands and real kernels, on a fresh copy of the course."""

import csv
import os
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_output
from nbgrader.api import Gradebook
from nbgrader.utils import determine_grade
from support import batch_loop, copy_course, source_of

from gradclinic.classroom.demo import answered
from gradclinic.classroom.execution import course_secret, scorable_outputs, submission_seed

MODULE = "04_optimizer_steps"


@pytest.fixture
def course(tmp_path):
    return copy_course(tmp_path / "a course")


def nbgrader(course, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "nbgrader", *arguments],
        cwd=course.root,
        env=os.environ | {"GRADCLINIC_TIMEOUT": "3", "GRADCLINIC_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def scores(course, student):
    with Gradebook(f"sqlite:///{course.root}/grading/gradebook.db") as book:
        grades = book.find_submission_notebook(MODULE, MODULE, student).grades
        return {grade.name.removesuffix("_check"): grade.score for grade in grades}


def test_from_release_to_export(course):
    committed = course.exercises(MODULE).read_bytes()
    nbgrader(course, "generate_assignment", MODULE, "--force")
    assert course.exercises(MODULE).read_bytes() == committed
    nbgrader(course, "release_assignment", MODULE)
    nbgrader(course, "fetch_assignment", MODULE)
    [fetched] = (course.root / MODULE).iterdir()
    assert fetched.read_bytes() == committed

    noisy = batch_loop(inside="warnings.warn('w'); logging.warning('l'); os.write(2, b'raw')")
    answers = {"stored_outputs": noisy, "gan_turns": source_of("gan_turns").right[0].code}
    nbformat.write(answered(course, MODULE, answers), fetched)
    validation = nbgrader(course, "validate", str(fetched))
    assert "episode_update: not yet" in validation and "gan_turns" not in validation

    nbgrader(course, "submit", MODULE)
    nbgrader(course, "collect", MODULE)
    nbgrader(course, "autograde", MODULE)
    nbgrader(course, "generate_feedback", MODULE)
    nbgrader(course, "export")
    with open(course.root / "grading" / "grades.csv", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row["score"], row["max_score"]) == ("20.0", "30.0")
    expected = {"stored_outputs": 10, "episode_update": 0, "gan_turns": 10}
    assert scores(course, row["student_id"]) == expected
    [page] = course.root.glob("grading/feedback/*/*/*.html")
    assert "episode_update: not yet" in page.read_text()
    assert not list(course.root.glob("grading/**/*.py"))


def test_endless_exiting_and_skipped_answers_earn_nothing(course):
    nbgrader(course, "generate_assignment", MODULE, "--force")
    answers = {
        "stored_outputs": batch_loop(inside="while True: pass"),
        "episode_update": "def train_on_episodes(*arguments): exit()",
        "gan_turns": source_of("gan_turns").solution.code,
    }
    hanging, skipping = answered(course, MODULE, answers), answered(course, MODULE, {})
    for cell in skipping.cells:
        if cell.id.endswith("_check"):
            cell.metadata["tags"] = ["skip-execution"]
    for student, notebook in {"sample-hangs": hanging, "sample-skips": skipping}.items():
        folder = course.root / "grading" / "submitted" / student / MODULE
        folder.mkdir(parents=True)
        nbformat.write(notebook, folder / f"{MODULE}.ipynb")
    nbgrader(course, "autograde", MODULE)
    nothing = dict.fromkeys(answers, 0)
    assert scores(course, "sample-hangs") == nothing | {"gan_turns": 10}
    assert scores(course, "sample-skips") == nothing


def result(text):
    return new_output("execute_result", data={"text/plain": text}, execution_count=1)


@pytest.mark.parametrize(
    ("outputs", "score"),
    [
        ([], 0),
        ([result("False")], 0),
        ([result("nan")], 0),
        ([result("tensor(0.)")], 0),
        ([result("0.0")], 0),
        ([new_output("stream", name="stderr", text="a warning"), result("10.0")], 10),
    ],
)
def test_only_a_number_from_the_check_scores(outputs, score):
    cell = new_code_cell(metadata={"nbgrader": {"grade": True, "points": 10}})
    cell.outputs = scorable_outputs(outputs)
    assert determine_grade(cell) == (score, 10)


def test_the_seed_depends_on_the_secret_and_the_code(course, tmp_path):
    secret = course_secret(tmp_path / "secret")
    untouched, edited = (answered(course, MODULE, a) for a in ({}, {"gan_turns": "pass"}))
    seed = submission_seed(secret, untouched)
    assert seed == submission_seed(course_secret(tmp_path / "secret"), untouched)
    assert seed != submission_seed(secret, edited)
    assert seed != submission_seed(course_secret(tmp_path / "other"), untouched)
