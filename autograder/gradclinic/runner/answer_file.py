"""Reads the code that a `.py` or `.ipynb` file holds. Importing it needs no torch."""

from __future__ import annotations

import ast
import codecs
import hashlib
import io
import json
import re
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LARGEST_FILE_MB = 50

# Cell magics whose body is Python that runs in the notebook's own namespace.
_PYTHON_CELL_MAGIC = re.compile(r"\A\s*%%(time|watch|capture|prun)\b.*")
_IPYTHON_LINE = re.compile(r"^([ \t]*)(?:(?:[\w, ]+=\s*)?[%!](?![=\s]).*|[\w.]+\?\??\s*)$", re.M)


class UnreadableFile(ValueError):
    """The file holds no answer that could be checked, for a reason that the message gives."""


@dataclass(frozen=True)
class Piece:
    """A script, or one cell of a notebook."""

    label: str
    source: str


def read_pieces(path: Path) -> list[Piece]:
    if path.suffix.lower() not in (".py", ".ipynb"):
        raise UnreadableFile(f"{path} is neither a .py nor a .ipynb file.")
    try:
        if path.stat().st_size > LARGEST_FILE_MB * 1024**2:
            raise UnreadableFile(f"{path} is larger than the limit of {LARGEST_FILE_MB} MB.")
        text = decode(path.read_bytes())
    except OSError as error:
        raise UnreadableFile(f"{path} cannot be read: {error.strerror}.") from None
    if not is_notebook(path):
        return [Piece(str(path.absolute()), text)]
    try:
        return [
            Piece(f"{path.name}, cell {number}", plain_python(source_of(cell)))
            for number, cell in enumerate(json.loads(text)["cells"], 1)
            if cell["cell_type"] == "code" and not _is_check(cell) and not is_unedited_trial(cell)
        ]
    except json.JSONDecodeError as error:
        raise UnreadableFile(f"{path} is not a notebook: its JSON is broken ({error}).") from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise UnreadableFile(f"{path} is not a notebook: it has no list of cells.") from None


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def source_of(cell: Mapping[str, Any]) -> str:
    return "".join(cell["source"]).replace("\r\n", "\n")


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:16]


def is_unedited_trial(cell: Mapping[str, Any]) -> bool:
    """Whether this is one of our try-it cells. They call the answer with no time limit."""
    ours = cell.get("metadata", {}).get("gradclinic", {})
    return bool(ours.get("try_it") == fingerprint(source_of(cell)))


def _is_check(cell: Mapping[str, Any]) -> bool:
    return re.fullmatch(r"\s*gradclinic\.check\(.*\)\s*", source_of(cell)) is not None


def decode(raw: bytes) -> str:
    """UTF-8, and what Windows editors and PowerShell write instead."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode(tokenize.detect_encoding(io.BytesIO(raw).readline)[0])
        except (SyntaxError, UnicodeDecodeError):
            text = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def plain_python(source: str) -> str:
    """The cell without its magics and shell commands, line for line."""
    source = _PYTHON_CELL_MAGIC.sub(lambda magic: "\n" * magic[0].count("\n"), source)
    if source.lstrip().startswith("%%"):
        return ""
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):
        return _IPYTHON_LINE.sub(r"\1pass", source)
    return source
