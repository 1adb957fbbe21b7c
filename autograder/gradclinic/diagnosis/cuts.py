"""Whether a parameter with no gradient still shapes the loss, and where its graph was cut.

That is what tells a cut graph from a head that is simply not used. Following values costs time,
so it starts only once a step has met such a parameter, and stops after a few more.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .history import Act, History
from .leaves import Leaf
from .tensors import is_plain, storage_of, tensors_in

_MOST_OPERATIONS = 30_000
_MOST_TRACKED = 4_096
_ESCAPES = ("item", "tolist", "numpy", "__array__", "__float__")

Influence = dict[Leaf, Act | None]  # the parameters behind a value, and where each was cut off


class Cuts:
    def __init__(self, history: History) -> None:
        self._history = history
        self._budget = _MOST_OPERATIONS
        self._memory: dict[int, tuple[weakref.ref[torch.UntypedStorage], Influence]] = {}
        self._numbers: dict[float, Influence] = {}  # values that left PyTorch, and may come back
        self.following: set[Leaf] = set()
        self.used: set[Leaf] = set()
        self.reached_loss: dict[Leaf, tuple[Act | None, Act]] = {}

    def follow(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if self._budget > 0 and (tensor := leaf.tensor()) is not None:
                self.following.add(leaf)
                self._mark(tensor, {leaf: None})

    def follow_values(self, tensors: Iterable[Tensor]) -> Leaf:
        """Follow tensors that are not parameters, under a stand-in."""
        stand_in = Leaf(None, 0, is_parameter=False, copied=False)
        if self._budget > 0:
            self.following.add(stand_in)
            for tensor in tensors:
                self._mark(tensor, self._of(tensor) | {stand_in: None})
        return stand_in

    def drop(self, leaves: Iterable[Leaf]) -> None:
        self.following.difference_update(leaves)
        if not self.following:
            self._memory.clear()
            self._numbers.clear()

    def operation(self, name: str, operands: Any, results: list[Tensor]) -> None:
        self._budget -= 1
        if self._budget <= 0:
            self.drop(list(self.following))
        if name.endswith("_like") or name.startswith("new_"):
            return  # these take only a shape
        if name in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            operands = operands[0][:1]
        influence = self._influence(operands)
        if not influence:
            return
        self.used.update(influence)
        if None in influence.values() and not any(result.requires_grad for result in results):
            cut = self._history.act(name if torch.is_grad_enabled() else "torch.no_grad()")
            influence = {leaf: earlier or cut for leaf, earlier in influence.items()}
        for result in results:
            # A view or an alias of a parameter must not mark the parameter itself as cut.
            if not self._is_parameter_memory(result):
                self._mark(result, influence)
        if name in _ESCAPES:
            for value in _telling_values(operands):
                self._numbers[value] = influence
            _trim(self._numbers)

    def backward(self, roots: list[Tensor], backward: Act) -> None:
        for leaf, cut in self._influence(roots).items():
            self.reached_loss.setdefault(leaf, (cut, backward))

    def _influence(self, operands: Any) -> Influence:
        sources = [self._of(tensor) for tensor in tensors_in(operands, depth=4)]
        if self._numbers:
            sources += [self._numbers.get(value, {}) for value in _telling_values(operands)]
        influence: Influence = {}
        for source in sources:
            for leaf, cut in source.items():
                if leaf in self.following:
                    influence[leaf] = max(cut, influence.get(leaf, cut), key=_recency)
        return influence

    def _of(self, tensor: Tensor) -> Influence:
        storage = storage_of(tensor)
        known = None if storage is None else self._memory.get(storage._cdata)
        return known[1] if known and known[0]() is storage else {}

    def _is_parameter_memory(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is not None and any(leaf.key == storage._cdata for leaf in self._of(tensor))

    def _mark(self, tensor: Tensor, influence: Influence) -> None:
        storage = storage_of(tensor)
        if storage is not None:
            self._memory[storage._cdata] = (weakref.ref(storage), influence)
            if len(self._memory) > _MOST_TRACKED and self._budget % 256 == 0:
                self._memory = {k: v for k, v in self._memory.items() if v[0]() is not None}


def _recency(cut: Act | None) -> float:
    """Of two paths from a parameter, the one that kept its graph for longer is the one to mend."""
    return math.inf if cut is None else cut.clock


def _telling_values(value: Any, depth: int = 4) -> Iterator[float]:
    """The first number in each operand, unless it is so round that it could be anybody's."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.numel() and is_plain(value):
            yield from _telling_values(value.detach()[(0,) * value.dim()].item())
    elif isinstance(value, float):
        if not (value * 1024).is_integer():
            yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for item in list(value.values() if isinstance(value, dict) else value)[:8]:
            yield from _telling_values(item, depth - 1)


def _trim(numbers: dict[float, Influence]) -> None:
    while len(numbers) > _MOST_TRACKED:
        del numbers[next(iter(numbers))]
