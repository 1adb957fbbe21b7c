"""Keeps an answer away from the console: nbgrader scores any stderr output as a failure."""

from __future__ import annotations

import builtins
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn
from unittest.mock import patch

from gradclinic.diagnosis.sites import running_shell

KEPT_CHARACTERS = 1500


class Printed(io.TextIOBase):
    """A stream that keeps the beginning of what it is sent."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._text = ""

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if len(self._text) <= KEPT_CHARACTERS:
            self._text += text[: KEPT_CHARACTERS + 1]
        return len(text)

    def text(self) -> str:
        cut = "\n(and more)" if len(self._text) > KEPT_CHARACTERS else ""
        return (self._text[:KEPT_CHARACTERS].rstrip() + cut).encode(errors="replace").decode()


@contextmanager
def private_console(stdout: Printed) -> Iterator[None]:
    """Send prints to `stdout` and drop stderr. `input()` and IPython's `exit()` raise."""
    stderr = Printed()
    with ExitStack() as stack:
        # Log handlers and progress bars made earlier hold the stream itself, not its name.
        with suppress(AttributeError, TypeError):
            stack.enter_context(patch.object(sys.stderr, "write", stderr.write))
        stack.enter_context(patch.multiple(sys, stdout=stdout, stderr=stderr, stdin=io.StringIO()))
        stack.enter_context(patch.object(builtins, "input", _no_input))
        if shell := running_shell():
            stack.enter_context(patch.object(shell, "ask_exit", sys.exit, create=True))
        yield


def _no_input(_prompt: object = "") -> NoReturn:
    raise EOFError("nobody can type an answer to input() during a check")
