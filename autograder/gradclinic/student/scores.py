"""Remembers each exercise's latest score: in the working copy if there is one, else in memory."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

# `gradclinic init` makes this folder, which marks the top of a working copy.
PROGRESS_FOLDER = Path(".gradclinic", "progress")
FORMAT = 1

_in_memory: dict[str, float] = {}


def record(exercise: str, score: float) -> None:
    _in_memory[exercise] = score
    if file := _file(exercise):
        # One file an exercise, replaced whole: several kernels can record at once.
        draft = file.with_suffix(f".{os.getpid()}.draft")
        with suppress(OSError):  # a read-only folder must not fail a check
            draft.write_text(json.dumps({"format": FORMAT, "score": score}), encoding="utf-8")
            draft.replace(file)
            del _in_memory[exercise]


def latest(exercise: str) -> float | None:
    if exercise not in _in_memory and (file := _file(exercise)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(json.loads(file.read_bytes())["score"])
    return _in_memory.get(exercise)


def _file(exercise: str) -> Path | None:
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.isdir(folder / PROGRESS_FOLDER):
            return folder / PROGRESS_FOLDER / f"{exercise}.json"
    return None
