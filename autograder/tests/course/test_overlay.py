"""A cell can state only what it changes in the starter or the solution."""

import pytest
from support import COURSE

from gradclinic.authoring.overlay import overlay
from gradclinic.authoring.sources import read_exercise

BASE = """\
LIMIT = 1

@cache
def first():
    return 1

class Box:
    def kept(self):
        return 2  # stays

    def changed(self):
        return 3"""


def test_functions_and_methods_are_replaced_where_they_stand():
    changes = (
        "class Box:\n    def changed(self):\n        # why\n        return 4\ndef first(): ..."
    )
    expected = BASE.replace("@cache\ndef first():\n    return 1", "def first(): ...")
    assert overlay(BASE, changes) == expected.replace("return 3", "# why\n        return 4")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ("def frist(): ...", "no `frist`"),
        ("class Box:\n    def first(self): ...", "no `first`"),
        ("def first(): ...\ndef first(): ...", "no `first` left"),
        ("LIMIT = 2", "`LIMIT = 2` is not a function"),
    ],
)
def test_a_change_that_replaces_nothing_is_refused(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        overlay(BASE, changes)


def test_an_unknown_base_is_reported_with_its_cell(tmp_path):
    text = COURSE.exercise_source("08_capstone", "multi_agent_critics").read_text()
    path = tmp_path / "exercise.py"
    path.write_text(text.replace('["solution"] base="starter"', '["solution"] base="solution"'))
    with pytest.raises(ValueError, match="'solution' has base='solution', but it can build on sta"):
        read_exercise(path)
