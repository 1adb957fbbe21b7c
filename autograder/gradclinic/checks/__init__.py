"""One module an exercise: what is given, its pytest checks, its hints and its debrief.

Modules are found by name. Those that start with an underscore hold what exercises share.
"""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradclinic.runner.exercise import Exercise


def exercise_names() -> list[str]:
    return [info.name for info in pkgutil.iter_modules(__path__) if not info.name.startswith("_")]


def require_exercise(name: str) -> None:
    """Raise a ValueError that helps with a wrong name. Needs no torch."""
    names = exercise_names()
    if name not in names:
        close = difflib.get_close_matches(str(name), names, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(names)}."
        raise ValueError(f"There is no exercise called {name!r}. {advice}")


def find_exercise(name: str) -> Exercise:
    require_exercise(name)
    exercise: Exercise = importlib.import_module(f"{__name__}.{name}").EXERCISE
    return exercise


def all_exercises() -> list[Exercise]:
    """In the order of the course."""
    return sorted(map(find_exercise, exercise_names()), key=lambda e: (e.module, e.number))
