import json

import nbformat
import pytest
from support import COURSE, copy_course, source_of
from typer.testing import CliRunner

from gradclinic.authoring.build import outdated
from gradclinic.checks import all_exercises
from gradclinic.cli import app

MODULE = "04_optimizer_steps"


@pytest.fixture
def course(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_course(tmp_path)


def gradclinic(*arguments):
    return CliRunner().invoke(app, arguments)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_committed_notebooks_match_their_sources():
    assert not list(outdated(COURSE)), "run `gradclinic build`"


def test_no_solution_reaches_the_student():
    assert sorted(COURSE.root.glob("exercises/*/[!.]*")) == list(
        map(COURSE.exercises, COURSE.modules)
    )
    for exercise in all_exercises():
        source = source_of(exercise.name)
        text = COURSE.exercises(exercise.module).read_text()
        cells = {cell.id: cell for cell in nbformat.reads(text, as_version=4).cells}
        assert cells[exercise.name].source == source.starter.code
        assert set(cells[exercise.name].metadata) == {"nbgrader", "deletable"}
        for line in source.solution.code.splitlines():
            if line.strip().startswith("# ") and line not in source.starter.code:
                assert json.dumps(line.strip())[1:-1] not in text


def test_a_changed_source_is_reported_and_then_built(course):
    edit(course.lesson_source(MODULE), "## Summary", "## In short")
    before = course.lesson(MODULE).read_bytes()
    checked = gradclinic("build", "--check")
    assert checked.exit_code == 1 and f"{MODULE}.ipynb" in checked.output
    assert course.lesson(MODULE).read_bytes() == before
    assert gradclinic("build").exit_code == 0
    assert "## In short" in course.lesson(MODULE).read_text()


@pytest.mark.parametrize("kind", ["lesson", "solutions", "exercises"])
def test_an_edited_notebook_is_replaced_only_by_force(course, kind):
    path = getattr(course, kind)(MODULE)
    original = path.read_bytes()
    edit(path, "import torch", "import torch  # my notes")
    refused = gradclinic("build")
    assert refused.exit_code == 2 and "--force" in refused.output
    assert "my notes" in path.read_text()
    assert gradclinic("build", "--force").exit_code == 0
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('tags=["try-it"]', 'tags=["tryit"]', "tag cell 3 with one of"),
        ('tags=["solution"]', 'tags=["right"]', "0 cells tagged 'solution'"),
        ('diagnosis="old-weights"', 'diagnosis="oops"', "'old_gradients_applied_later'"),
    ],
)
def test_a_faulty_source_tells_its_author_what_to_do(course, old, new, message):
    edit(course.exercise_source(MODULE, "stored_outputs"), old, new)
    result = gradclinic("build")
    assert result.exit_code == 2 and message in result.output


def test_a_source_without_checks_is_refused(course):
    course.exercise_source(MODULE, "orphan").write_text("")
    assert "checks/orphan.py" in gradclinic("build").output


def test_init_adds_what_is_missing_and_overwrites_nothing(course):
    assert gradclinic("init", "my copy").exit_code == 0
    copy = type(course)(course.root / "my copy")
    copy.exercises(MODULE).write_text("my work")
    copy.lesson(MODULE).unlink()
    assert "1 files added" in gradclinic("init", "my copy").output
    assert copy.exercises(MODULE).read_text() == "my work"
    assert copy.lesson(MODULE).read_bytes() == course.lesson(MODULE).read_bytes()
    assert not (copy.root / "solutions").exists()


@pytest.mark.parametrize("folder", [".", "nbgrader_config.py"])
def test_init_refuses_what_cannot_be_a_copy(course, folder):
    assert gradclinic("init", folder).exit_code == 2
