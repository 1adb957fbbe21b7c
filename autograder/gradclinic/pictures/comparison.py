"""How one parameter's gradient differs from another, in numbers and in words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

Gradients = Mapping[str, torch.Tensor | None]


@dataclass(frozen=True)
class Comparison:
    name: str
    shape: tuple[int, ...] | None
    yours: np.ndarray | None
    true: np.ndarray | None
    error: float  # |yours - true| / |true|; not finite where that has no meaning
    agrees: bool
    remark: str


def compare(yours: Gradients, true: Gradients, labels: tuple[str, str]) -> list[Comparison]:
    """One comparison a parameter. A name that one side lacks counts as None there."""
    _check(yours, true, labels)
    given = [g for side in (yours, true) for g in side.values() if g is not None]
    precision = max(
        (torch.finfo(g.dtype).eps for g in given if g.is_floating_point()), default=1e-7
    )
    flat = {name: (_flat(yours.get(name)), _flat(true.get(name))) for name in {**true, **yours}}
    norms = [norm(reference) for _, reference in flat.values()]
    # A gradient that cancels exactly, such as a bias before BatchNorm, is left as rounding noise.
    noise = min(8 * precision, 1e-6) * max(filter(math.isfinite, norms), default=0)
    tolerance = min(max(math.sqrt(precision), 1e-6), 1e-2)
    comparisons = []
    for name, (mine, reference) in flat.items():
        shapes = [tuple(g.shape) for g in (yours.get(name), true.get(name)) if g is not None]
        if len(set(shapes)) > 1:
            raise ValueError(
                f"{name} has shape {list(shapes[0])} in {labels[0]!r} "
                f"but {list(shapes[1])} in {labels[1]!r}"
            )
        error, remark = _judge(mine, reference, noise, tolerance)
        shape = shapes[0] if shapes else None
        comparisons.append(
            Comparison(str(name), shape, mine, reference, error, error <= tolerance, remark)
        )
    return comparisons


def norm(values: np.ndarray | None) -> float:
    if values is None:
        return 0.0
    largest = float(np.abs(values).max(initial=0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    # Scaled first, so that an exploded gradient's squares do not overflow.
    return largest * float(np.linalg.norm(values / largest))


def _check(yours: object, true: object, labels: tuple[str, str]) -> None:
    for label, side in zip(labels, (yours, true), strict=True):
        if not isinstance(side, Mapping):
            raise TypeError(
                f"{label!r} must map parameter names to gradients, as in "
                f"{{name: p.grad for name, p in model.named_parameters()}}; "
                f"got {type(side).__name__}"
            )
        for name, gradient in side.items():
            if gradient is not None and not isinstance(gradient, torch.Tensor):
                kind = type(gradient).__name__
                raise TypeError(f"{name} in {label!r} must be a tensor or None, not {kind}")
    if not yours and not true:
        raise ValueError("there are no gradients to draw: both mappings are empty")


def _flat(gradient: torch.Tensor | None) -> np.ndarray | None:
    if gradient is None:
        return None
    dense = gradient.detach().cpu().to_dense()
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    return dense.double().flatten().numpy()


def _judge(
    yours: np.ndarray | None, true: np.ndarray | None, noise: float, tolerance: float
) -> tuple[float, str]:
    size, true_size = norm(yours), norm(true)
    if not math.isfinite(size + true_size):
        return math.nan, "has NaN" if math.isnan(size + true_size) else "has inf"
    if yours is None and true is None:
        return 0, "both None"
    if size <= noise and true_size <= noise:
        if yours is None or true is None:
            return 0, "None and zero"
        return 0, "both zero" if size == true_size == 0 else "both about zero"
    if true is None or true_size == 0:
        return math.inf, "None expected" if true is None else "zero expected"
    if yours is None or size == 0:
        return 1, "no gradient" if yours is None else "all zero"
    error = norm(yours - true) / true_size
    if error <= tolerance:
        return error, "same"
    angle = math.degrees(math.acos(np.clip((yours / size) @ (true / true_size), -1, 1)))
    ratio = size / true_size
    remarks = []
    if angle >= 0.05:
        remarks.append("reversed" if angle > 179.95 else f"turned {angle:.{int(angle < 10)}f}°")
    if f"{ratio:.3g}" != "1":
        digits = 3 if 0.1 <= ratio < 1000 else 2
        remarks.append(f"size \N{MULTIPLICATION SIGN}{ratio:.{digits}g}")
    return error, ", ".join(remarks) or "slightly off"
