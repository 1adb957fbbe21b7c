"""Records what autograd did, and turns it into findings.

Importing this package does not import torch; entering `watch()` does.
"""

from .findings import Finding, Frame
from .report import Report
from .watching import watch

__all__ = ["Finding", "Frame", "Report", "watch"]
