"""Where, on what data and for how long an answer is checked."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import TypeVar

import torch

DEFAULT_TIME_LIMIT = 10.0

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Settings:
    device: torch.device
    seed: int
    time_limit: float


def choose_settings(
    device: str | torch.device | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
) -> Settings:
    """Each value comes from its argument, else from the environment, else from its default."""
    if seed is None:
        seed = _from_environment("GRADCLINIC_SEED", int, 0)
    if time_limit is None:
        time_limit = _from_environment("GRADCLINIC_TIMEOUT", float, DEFAULT_TIME_LIMIT)
    if not 0 < time_limit < math.inf:
        raise ValueError(f"The time limit must be a positive number of seconds, not {time_limit}.")
    return Settings(_device(device or os.environ.get("GRADCLINIC_DEVICE")), seed, time_limit)


def _from_environment(name: str, kind: type[Number], default: Number) -> Number:
    text = os.environ.get(name)
    try:
        return kind(text) if text else default
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {wanted}, not {text!r}.") from None


def _device(name: str | torch.device | None) -> torch.device:
    if name is None or name in ("", "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"There is no device called {name!r}. Use cpu or cuda.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"The checks run in float64 on cpu or cuda, not on {device.type}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch finds no device {device} on this machine. Use cpu.")
    return device
