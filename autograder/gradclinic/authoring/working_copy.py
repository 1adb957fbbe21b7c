"""Copies the student's notebooks to a folder of their own."""

from __future__ import annotations

from pathlib import Path

from gradclinic.student.scores import PROGRESS_FOLDER

from .layout import WELCOME, Course


def make_working_copy(course: Course, folder: Path) -> str:
    """Add the notebooks that `folder` lacks, and say what was done."""
    if folder.resolve() == course.root.resolve():
        raise ValueError(f"{folder} is the repository itself. Name a new folder, like my-course.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder for the working copy.")
    notebooks = {
        folder / path.relative_to(course.root): path for path in course.student_notebooks()
    }
    missing = {copy: path.read_bytes() for copy, path in notebooks.items() if not copy.exists()}
    (folder / PROGRESS_FOLDER).mkdir(parents=True, exist_ok=True)
    for copy, content in missing.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("xb") as file:
            file.write(content)
    kept = len(notebooks) - len(missing)
    return (
        f"{folder}: {len(missing)} notebooks added, {kept} already there and left as they are.\n"
        f"Start with {Course(folder).lesson(WELCOME)}"
    )
