"""Where a class's data is kept. It follows nbgrader's layout, so that nbgrader finds it too."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

DATA_VARIABLE, DEFAULT_DATA = "GRADCLINIC_DATA", "grading"
# What `nbgrader submit` adds to a submission. `release_feedback` needs it beside the page.
TIMESTAMP = "timestamp.txt"
RECEIPT = (TIMESTAMP, "submission_secret.txt")


@dataclass(frozen=True)
class DataFolder:
    root: Path

    @property
    def grades(self) -> Path:
        return self.root / "grades.csv"

    @property
    def gradebook(self) -> Path:
        return self.root / "gradebook.db"

    def step(self, step: str, student: str, module: str) -> Path:
        """`step` is submitted, autograded or feedback."""
        return self.root / step / student / module

    def notebook(self, student: str, module: str) -> Path:
        return self.step("autograded", student, module) / f"{module}.ipynb"

    def feedback(self, student: str, module: str) -> Path:
        return self.step("feedback", student, module) / f"{module}.html"

    def records(self, module: str) -> Path:
        return self.root / "records" / module

    def reports(self, module: str) -> Path:
        return self.root / "reports" / module

    def copy_receipt(self, step: str, student: str, module: str) -> None:
        for name in RECEIPT:
            source, copy = (self.step(s, student, module) / name for s in ("submitted", step))
            if source.is_file() and not source.is_symlink():
                with open(source, "rb") as file:
                    write_whole(copy, file.read(256))
            else:
                copy.unlink(missing_ok=True)

    def secret(self) -> bytes:
        """What the seeds are derived from. Made on first use, readable only by its owner."""
        file = self.root / "secret"
        if not file.exists() or not file.stat().st_size:
            write_whole(file, secrets.token_hex(), mode=0o600)
        return file.read_bytes()


def folder_name(student: str) -> str:
    """The id itself, unless no folder can be called that."""
    safe = re.sub(r"[/\\\0-\x1f]|^\.", "_", student)
    if safe == student and 0 < len(student.encode()) <= 200:
        return student
    return f"{safe[:40]}-{hashlib.sha256(student.encode()).hexdigest()[:8]}"


def write_whole(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """A reader, or a run after a kill, finds the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.unlink(missing_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    with open(os.open(draft, flags, mode), "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    if os.name == "nt" and path.exists():
        path.chmod(stat.S_IWRITE)  # nbgrader leaves its files read-only
    draft.replace(path)


def remove_folder(folder: Path) -> None:
    if folder.exists():
        for path in folder.rglob("*") if os.name == "nt" else ():
            path.chmod(stat.S_IWRITE)
        shutil.rmtree(folder)
