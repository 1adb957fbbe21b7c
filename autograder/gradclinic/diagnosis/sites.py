"""Where in the user's own code something happens."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from traceback import walk_tb
from types import FrameType, TracebackType

from .findings import Frame, Frames

_PACKAGE = Path(__file__).parent
_RUNNERS = (str(_PACKAGE / "script.py"), str(_PACKAGE / "magic.py"))  # where a user's stack begins
_LIBRARIES = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (_PACKAGE.parent, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
)
_GENERATED = ("<frozen", "<eval_with_key", "<decorator-gen", "<__array_function__")
_MOST_SITES = 20_000  # only recursion and generated code come near this

Position = tuple[str, int, int]  # file, first line of the function, line


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith(_GENERATED)
    path = os.path.realpath(filename)
    if path.startswith(_LIBRARIES) or {"site-packages", "dist-packages"} & set(Path(path).parts):
        return False
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)  # it may be a source build
    return not (torch_file and path.startswith(os.path.realpath(Path(torch_file).parent) + os.sep))


def is_from_a_signal_handler(error: BaseException) -> bool:
    """The watch calls none of the program's code, so an error raised there has interrupted it."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    in_gradclinic = file.startswith(str(_PACKAGE.parent)) and not file.startswith(str(_PACKAGE))
    return in_gradclinic or (is_users(file) and file != "<string>")


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The user's running frames, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if is_users(filename):
            yield frame
        elif filename in _RUNNERS:
            return
        frame = frame.f_back


class Site:
    """A stack of the user's lines. There is one object for each, so they compare by identity."""

    __slots__ = ("backpropagated", "frames", "last_forward_era", "positions")

    def __init__(self, positions: tuple[Position, ...] = ()) -> None:
        self.positions = positions
        # A comprehension is a frame of its own before Python 3.12, on the same line.
        lines = groupby((file, line) for file, _, line in positions)
        self.frames: Frames = tuple(_describe(*line) for line, _ in lines)
        self.last_forward_era = -1
        self.backpropagated = False

    @property
    def innermost(self) -> Frame | None:
        return self.frames[0] if self.frames else None

    def is_above(self, other: Site) -> bool:
        """Whether only a loop can lead from `other` to this site."""
        for mine, theirs in zip(self.positions[::-1], other.positions[::-1], strict=False):
            if mine != theirs:
                return mine[:2] == theirs[:2] and mine[2] < theirs[2]
        return False


class Sites:
    def __init__(self) -> None:
        self._known: dict[tuple[Position, ...], Site] = {}

    def here(self, frame: FrameType | None = None) -> Site:
        # The walk of user_frames, written out because it runs for every operation.
        frame, positions = frame or sys._getframe(1), []
        while frame is not None:
            filename = frame.f_code.co_filename
            if is_users(filename):
                positions.append(_position(frame, frame.f_lineno))
            elif filename in _RUNNERS:
                break
            frame = frame.f_back
        return self._intern(tuple(positions))

    def of_traceback(self, traceback: TracebackType | None) -> Site:
        positions = []
        while traceback is not None:
            if is_users(traceback.tb_frame.f_code.co_filename):
                positions.append(_position(traceback.tb_frame, traceback.tb_lineno))
            traceback = traceback.tb_next
        return self._intern(tuple(reversed(positions)))

    def _intern(self, positions: tuple[Position, ...]) -> Site:
        site = self._known.get(positions)
        if site is None:
            if len(self._known) >= _MOST_SITES:
                self._known.clear()
            site = self._known[positions] = Site(positions)
        return site


def _position(frame: FrameType, line: int | None) -> Position:
    code = frame.f_code
    return code.co_filename, code.co_firstlineno, line or code.co_firstlineno


def _describe(file: str, line: int) -> Frame:
    cell = _cell_name(file)
    label = f"{cell}, line {line}" if cell else f"{os.path.basename(file)}:{line}"
    return Frame(file, line, linecache.getline(file, line).strip(), label)


def running_shell() -> object | None:
    """The IPython shell, if one is running. Never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def _cell_name(file: str) -> str | None:
    if numbered := re.match(r"<ipython-input-(\d+)-", file):
        return f"cell {numbered[1]}"
    shell = running_shell()
    if shell is None:
        return None
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(file)
    if number is not None:
        return f"cell {number}"
    if not re.search(r"ipykernel_\d+|ipython-input-", file):
        return None
    # IPython 7 keeps no map from files to cells, so find the cell by its text. The first line
    # is left out because a cell magic replaces it.
    lines = "".join(linecache.getlines(file)).strip().splitlines()
    history = getattr(getattr(shell, "history_manager", None), "input_hist_raw", [])
    skip = 1 if lines and lines[0].startswith("#%%") else 0
    for number in range(len(history) - 1, 0, -1):
        if history[number].strip().splitlines()[skip:] == lines[skip:]:
            return f"cell {number}"
    return "cell"
