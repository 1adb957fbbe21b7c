"""What an autograd node saved for its backward pass, and whether that is still usable.

PyTorch exposes a saved tensor and its present version, but not the version it was saved at.
Unpacking it tells: success means that the two are equal, and the error's text gives both.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradclinic.pictures.lettering import shape_text
from gradclinic.pictures.names import NameBook

_RAW = "_raw_saved_"
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_OPERAND = re.compile(r"self|other|input|mat\d?|vec\d?|batch\d|tensor\d?|exponent")


@dataclass(frozen=True)
class Saved:
    label: str
    saved_version: int | None = None
    version: int | None = None
    stale: bool = False
    named: bool = False


@dataclass(frozen=True)
class SavedState:
    tensors: tuple[Saved, ...] = ()
    freed: bool = False


def read_saved(node: Any, names: NameBook) -> SavedState:
    found: list[Saved] = []
    for slot in _slots(node):
        try:
            found += _read_slot(node, slot, names)
        except RuntimeError as error:
            if "second time" in str(error):
                return SavedState(freed=True)
            found.append(Saved(_slot_label(slot)))
    return SavedState(tuple(found))


def _slots(node: Any) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(type(node)) if name.startswith(_RAW)]


def _read_slot(node: Any, slot: str, names: NameBook) -> list[Saved]:
    """A slot holds one saved tensor, or a list of them that PyTorch unpacks all at once."""
    held = getattr(node, _RAW + slot)
    entries = [raw for raw in (held if isinstance(held, tuple) else [held]) if raw is not None]
    is_custom_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    unpack_all = partial(getattr, node, "saved_tensors" if is_custom_function else f"_saved_{slot}")
    label = _slot_label(slot)
    if any(raw.unpack_hook is not None for raw in entries):
        # Unpacking would run the hook, and checkpointing's hook runs the forward pass again.
        return [Saved(label) for _ in entries]
    filled = [raw for raw in entries if raw.data is not None]
    if not filled:
        # Empty because it was never needed, or because it was freed: only the latter raises.
        unpack_all()
        return []
    if len(filled) == 1:
        return [
            _labelled(_probe(unpack_all, label, filled[0].data._version), filled[0].data, names)
        ]
    whole = _probe(unpack_all, label, None)
    found = []
    for raw in filled:
        version = raw.data._version
        if not whole.stale or version == 0:
            saved = Saved(label, version, version)
        elif hasattr(raw, "unpack"):  # only in recent versions of PyTorch
            saved = _probe(raw.unpack, label, version)
        else:
            saved = Saved(label, None, version)
        found.append(_labelled(saved, raw.data, names))
    if whole.stale and not any(saved.stale for saved in found):
        found.append(replace(whole, label="one of these"))
    return found


def _probe(unpack: Callable[[], object], label: str, version: int | None) -> Saved:
    try:
        unpack()
    except RuntimeError as error:
        if versions := _VERSIONS.search(str(error)):
            return Saved(label, int(versions[2]), int(versions[1]), stale=True)
        # A view from chunk or unbind fails earlier, with no numbers, once its base changes.
        return Saved(label, None, version, stale="modified inplace" in str(error))
    return Saved(label, version, version)


def _slot_label(slot: str) -> str:
    if slot.startswith(("result", "output")):
        return "output"
    return "input" if _OPERAND.fullmatch(slot) else "tensor" if slot == "tensors" else slot


def _labelled(saved: Saved, tensor: torch.Tensor, names: NameBook) -> Saved:
    name = names.name_of(tensor)
    if name is not None:
        return replace(saved, label=name, named=True)
    if _is_python_number(tensor):
        return replace(saved, label=f"number {tensor.item():.3g}")
    if tensor.is_nested or tensor.dim() == 0:
        return saved
    return replace(saved, label=f"{saved.label} {shape_text(tensor.shape)}")


def _is_python_number(tensor: torch.Tensor) -> bool:
    """PyTorch wraps the 2 of `w * 2` in a tensor, which then yields to any other in promotion."""
    narrower = {torch.int64: torch.int8, torch.float64: torch.float16}.get(tensor.dtype)
    if narrower is None or tensor.dim() > 0:
        return False
    return torch.result_type(tensor, torch.empty((), dtype=narrower, device="cpu")) == narrower
