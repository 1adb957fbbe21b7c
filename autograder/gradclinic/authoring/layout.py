"""Where the course keeps its files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

WELCOME = "welcome"


@dataclass(frozen=True)
class Course:
    root: Path

    @property
    def modules(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("course/src/[0-9][0-9]_*.py"))

    def lesson_source(self, name: str) -> Path:
        return self.root / "course" / "src" / f"{name}.py"

    def lesson(self, name: str) -> Path:
        return self.root / "course" / f"{name}.ipynb"

    def exercise_source(self, module: str, exercise: str) -> Path:
        return self.root / "solutions" / module / f"{exercise}.py"

    def solutions(self, module: str) -> Path:
        return self.root / "solutions" / module / f"{module}.ipynb"

    def exercises(self, module: str) -> Path:
        return self.root / "exercises" / module / f"{module}.ipynb"

    def student_notebooks(self) -> list[Path]:
        lessons = [self.lesson(name) for name in (WELCOME, *self.modules)]
        return lessons + [self.exercises(module) for module in self.modules]


def find_course() -> Course:
    """The repository that holds the working folder, or else the one that holds this package."""
    for folder in (Path.cwd(), *Path.cwd().parents, *Path(__file__).resolve().parents):
        if Course(folder).lesson_source(WELCOME).is_file():
            return Course(folder)
    raise ValueError("The course's files were not found. Run this in a clone of the repository.")
