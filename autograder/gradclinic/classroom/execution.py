"""nbgrader's execution step, set up so that a test cell's score is the checker's score."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output
from nbgrader import utils
from nbgrader.converters import Autograde
from nbgrader.preprocessors import Execute
from traitlets import Unicode

from gradclinic.runner.answer_file import is_unedited_trial


class ExecuteChecks(Execute):
    secret_file = Unicode(help="Holds the secret that seeds are derived from.").tag(config=True)

    def preprocess(self, nb: NotebookNode, resources: Any) -> tuple[NotebookNode, Any]:
        # nbgrader gives a test cell that was skipped full marks.
        self.skip_cells_with_tag = secrets.token_hex()
        seed = submission_seed(course_secret(Path(self.secret_file)), nb)
        with utils.setenv(GRADCLINIC_SEED=str(seed)):
            executed: tuple[NotebookNode, Any] = super().preprocess(nb, resources)
        return executed

    def preprocess_cell(
        self, cell: NotebookNode, resources: Any, index: int
    ) -> tuple[NotebookNode, Any]:
        if not utils.is_grade(cell) and is_unedited_trial(cell):
            return cell, resources
        cell, resources = super().preprocess_cell(cell, resources, index)
        if utils.is_grade(cell) and cell.source.startswith("gradclinic.check("):
            cell.outputs = scorable_outputs(cell.outputs)
        return cell, resources


def autograde_preprocessors() -> list[type]:
    """nbgrader's own list for `autograde`, with ours in place of Execute."""
    stock = Autograde.autograde_preprocessors.default()
    return [ExecuteChecks if step is Execute else step for step in stock]


def scorable_outputs(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """nbgrader reads any stderr as zero, and anything but an error or a number as full marks."""
    kept = [o for o in outputs if o.output_type != "stream" or o.name != "stderr"]
    verdicts = [o for o in kept if o.output_type in ("error", "execute_result")]
    if verdicts and (verdicts[0].output_type == "error" or _is_score(verdicts[0])):
        return kept
    message = "The check gave no score. Does the notebook change how results are displayed?"
    return [new_output("error", ename="NoScore", evalue=message, traceback=[message]), *kept]


def course_secret(file: Path) -> bytes:
    if not file.exists():
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
            new.write(secrets.token_hex())
    return file.read_bytes()


def submission_seed(secret: bytes, notebook: NotebookNode) -> int:
    """The same for the same code, so a regrade repeats itself, and unknown without the secret."""
    code = "\0".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    return int.from_bytes(hmac.digest(secret, code.encode(errors="replace"), hashlib.sha256)[:4])


def _is_score(output: NotebookNode) -> bool:
    try:
        return float(output.data["text/plain"]) >= 0
    except (KeyError, ValueError):
        return False
