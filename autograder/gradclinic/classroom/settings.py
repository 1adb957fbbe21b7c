"""The settings that nbgrader_config.py can give as `c.Grading`."""

from __future__ import annotations

import os
from pathlib import Path

from traitlets import Bool, Float, Integer, Unicode, default
from traitlets.config import Configurable

from . import limits
from .folders import DataFolder


class Grading(Configurable):
    """Settings that `gradclinic grade` and `nbgrader autograde` share."""

    data = Unicode(help="The folder that holds everything about a class.").tag(config=True)
    device = Unicode(help="Where the checks run: cpu or cuda.").tag(config=True)
    timeout = Float(help="Seconds for one exercise, and for any other cell.").tag(config=True)
    memory_mb = Integer(limits.MEMORY_MB, min=64, help="Memory for one kernel.").tag(config=True)
    fork = Bool(True, help="Whether to fork kernels where that is safe.").tag(config=True)

    @default("device")
    def _default_device(self) -> str:
        return os.environ.get("GRADCLINIC_DEVICE") or "cpu"

    @default("timeout")
    def _default_timeout(self) -> float:
        return float(os.environ.get("GRADCLINIC_TIMEOUT") or limits.SECONDS)

    @property
    def folder(self) -> DataFolder:
        return DataFolder(Path(self.data))
