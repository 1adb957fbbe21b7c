"""The spreadsheets, the table of lesson sections, and the command's refusals."""

import re

import pytest
from classroom import kit
from classroom.kit import MODULE
from support import COURSE
from typer.testing import CliRunner

from gradclinic.checks import all_exercises
from gradclinic.classroom.intake.roster import Person
from gradclinic.classroom.records import GRADED, Record
from gradclinic.classroom.results import exports
from gradclinic.classroom.results.rows import Marks, Row
from gradclinic.classroom.results.sections import SECTIONS
from gradclinic.cli import app
from gradclinic.runner.mistakes import Diagnosis


def row(name, origin="moodle"):
    record = Record(Person("s1", name, lms_id="21"), MODULE, GRADED, "", origin)
    return Row(record, Marks(scores={"a": 10, "b": 2.5}, penalty=1), 30, None)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ('Sample, "Zoë" 学生', 'Sample, "Zoë" 学生'),
        ("two\r\nlines", "two lines"),
        *((f"{sign}SUM(A1)", f"'{sign}SUM(A1)") for sign in "=+-@"),
        ("\t=1", "' =1"),
        ("a;=1", "a;'=1"),
    ],
)
def test_a_name_stays_text_in_every_spreadsheet(name, written, tmp_path):
    exports.write_grades(tmp_path / "grades", [row(name)])
    exports.write_canvas(tmp_path / "canvas", [row(name, "canvas")], MODULE, 30)
    exports.write_moodle(tmp_path / "moodle", [row(name)])
    for file, columns in {
        "grades": {"name": written, "score": "11.5", "raw_score": "12.5"},
        "canvas": {"Student": written, "ID": "21", MODULE: "11.5"},
        "moodle": {"Full name": written, "Identifier": "Participant 21", "Grade": "11.5"},
    }.items():
        assert kit.read_csv(tmp_path / file)[-1].items() >= columns.items()


@pytest.mark.parametrize("exercise", all_exercises(), ids=lambda exercise: exercise.name)
def test_every_exercise_names_sections_that_its_lesson_has(exercise):
    lesson = COURSE.lesson_source(exercise.module).read_text("utf-8")
    sections = SECTIONS[exercise.name]
    assert set(sections.values()) <= set(re.findall(r"^# #{2,3} (.+)$", lesson, re.M))
    assert {""} <= sections.keys() <= {"", *Diagnosis}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.zip"], "does not exist"),
        (["broken.zip"], "not a folder or a whole zip"),
        (["class/s1"], "holds no submissions"),
        (["class", "--assignment", "04"], f"{MODULE}, "),
        (["class", "--timeout", "0"], "positive number"),
        (["class", "--device", "tpu"], "cpu or cuda"),
        (["class", "--device", "cuda:99"], "no device cuda:99"),
        (["class", "--roster", "missing.csv"], "cannot be read"),
        (["class", "--data", "broken.zip"], "needs a folder"),
    ],
)
def test_misuse_is_named_and_grades_nobody(arguments, cause, tmp_path, monkeypatch):
    kit.write_files(tmp_path, {"broken.zip": b"PK", f"class/s1/{kit.FILE}": kit.solved()})
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, ["grade", "--assignment", MODULE, "--data", "data", *arguments])
    assert done.exit_code == 2 and cause in done.output
    assert not (tmp_path / "data" / "gradebook.db").exists()
