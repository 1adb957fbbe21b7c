"""What an autograd node saved for its backward pass, and whether that is still usable.

PyTorch exposes a saved tensor and its present version, but not the version it was saved at.
Unpacking it tells: success means that the two are equal, and the error's text gives both.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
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


@dataclass(frozen=True)
class SavedState:
    tensors: tuple[Saved, ...] = ()
    freed: bool = False


def read_saved(node: Any, names: NameBook) -> SavedState:
    found: list[Saved] = []
    for slot in _slots(type(node)):
        try:
            found += _read_slot(node, slot, names)
        except RuntimeError as error:
            if "second time" in str(error):
                return SavedState(freed=True)
            found.append(Saved(_slot_label(slot)))
    return SavedState(tuple(dict.fromkeys(found)))


@cache
def _slots(node_type: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(node_type) if name.startswith(_RAW)]


def _read_slot(node: Any, slot: str, names: NameBook) -> list[Saved]:
    held = getattr(node, _RAW + slot)
    entries = [raw for raw in (held if isinstance(held, tuple) else [held]) if raw is not None]
    found = []
    for raw in entries:
        if raw.unpack_hook is not None:
            found.append(_read_hooked(raw, slot, names))
        elif raw.data is not None:
            found.append(_read_plain(node, raw.data, slot, names, shared=len(entries) > 1))
        elif not isinstance(held, tuple):
            # Empty because it was never needed, or because it was freed: only the latter raises.
            _unpack(node, slot)
    return found


def _read_hooked(raw: Any, slot: str, names: NameBook) -> Saved:
    # Unpacking would run the hook, and checkpointing's hook runs the forward pass again.
    return Saved(_slot_label(slot))


def _read_plain(
    node: Any, tensor: torch.Tensor, slot: str, names: NameBook, *, shared: bool
) -> Saved:
    label, version = _label(tensor, slot, names), tensor._version
    if version == 0:
        return Saved(label, 0, 0)
    try:
        _unpack(node, slot)
    except RuntimeError as error:
        versions = _VERSIONS.search(str(error))
        if versions is None:
            # A view from chunk or unbind fails earlier, with no numbers, once its base changes.
            return Saved(label, None, version, "modified inplace" in str(error) and not shared)
        # A list of tensors is unpacked as one, and the error describes the first stale one.
        if shared and not _is_described(tensor, node, slot, str(error)):
            return Saved(label, None, version)
        return Saved(label, int(versions[2]), version, stale=True)
    return Saved(label, version, version)


def _is_described(tensor: torch.Tensor, node: Any, slot: str, message: str) -> bool:
    def fits(candidate: object) -> bool:
        return (
            isinstance(candidate, torch.Tensor)
            and f" {shape_text(candidate.shape)}]" in message
            and f"is at version {candidate._version};" in message
        )

    fitting = {id(t): t for raw in getattr(node, _RAW + slot) if raw and fits(t := raw.data)}
    return len(fitting) == 1 and fits(tensor)


def _unpack(node: Any, slot: str) -> None:
    is_custom_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    getattr(node, "saved_tensors" if is_custom_function else f"_saved_{slot}")


def _slot_label(slot: str) -> str:
    if slot.startswith(("result", "output")):
        return "output"
    return "input" if _OPERAND.fullmatch(slot) else "tensor" if slot == "tensors" else slot


def _label(tensor: torch.Tensor, slot: str, names: NameBook) -> str:
    name = names.name_of(tensor)
    if name is not None:
        return name
    label = _slot_label(slot)
    if tensor.is_nested or tensor.dim() == 0:
        return label
    return f"{label} {shape_text(tensor.shape)}"
