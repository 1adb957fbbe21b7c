"""Checks the answer in a file, in a process that can be ended whatever the answer does."""

from __future__ import annotations

import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

from gradclinic.checks import require_exercise
from gradclinic.runner.answer_file import Piece, read_pieces
from gradclinic.runner.result import Result

STARTUP_SECONDS = 300.0


@dataclass(frozen=True)
class Request:
    exercise: str
    file: Path
    pieces: list[Piece]
    device: str | None
    seed: int | None
    timeout: float | None


@dataclass(frozen=True)
class Stage:
    """The worker is about to run the student's code. These are the results if it never returns."""

    seconds: float
    if_stuck: Result
    if_dead: Result


def check_file(
    exercise: str,
    file: Path,
    device: str | None = None,
    seed: int | None = None,
    timeout: float | None = None,
) -> Result:
    """Raises ValueError for a wrong name or setting, or a file that cannot be read."""
    require_exercise(exercise)
    request = Request(exercise, file, read_pieces(file), device, seed, timeout)
    context = multiprocessing.get_context("spawn")
    messages, worker_end = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(request, worker_end))
    # multiprocessing's helper would warn of the locks, such as tqdm's, that an ended worker held.
    with patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
        worker.start()
    worker_end.close()
    try:
        return _await_result(messages)
    finally:
        if hasattr(os, "killpg") and worker.pid:
            with suppress(OSError):
                os.killpg(worker.pid, signal.SIGKILL)
        worker.kill()
        worker.join()


def _await_result(messages: Connection) -> Result:
    stage = None
    while messages.poll(stage.seconds if stage else STARTUP_SECONDS):
        try:
            message = messages.recv()
        except EOFError:
            if stage:
                return stage.if_dead
            break
        if isinstance(message, Result):
            return message
        if isinstance(message, ValueError):
            raise message
        stage = message
    if stage:
        return stage.if_stuck
    raise ValueError("The checker could not start. Does `python -c 'import torch'` work here?")


def _work(request: Request, parent: Connection) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that whatever the answer starts ends with it
    multiprocessing.set_start_method(None, force=True)  # the answer gets Python's own default
    from .worker import serve  # only the worker pays for importing torch

    serve(request, parent)
