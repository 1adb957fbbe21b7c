"""Places where a new graph is built on a tensor from before the last backward pass or update.

That is often right (a GAN's fake batch), so it is no finding in itself. But the variable that
carried the tensor is usually rebound by the time anything fails, so its name is taken here.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .graph import Graph, Stamp, leading_to
from .names import named_tensors, with_alias
from .sites import Site

_MOST_SEARCHES = 300


@dataclass(frozen=True)
class Crossing:
    old: Stamp
    new: Stamp
    name: str | None

    @property
    def between_iterations(self) -> bool:
        """The line that made the tensor has run again since, or stands below the one using it."""
        made, used = self.old.act, self.new.act
        return made.site.last_forward_era > made.era or used.site.is_above(made.site)


class Crossings:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[tuple[Site, Site], str | None] = {}

    def is_unnamed(self, old: Stamp, new: Stamp) -> bool:
        return (old.act.site, new.act.site) not in self._names and len(self._names) < _MOST_SEARCHES

    def name(self, old: Stamp, new: Stamp, operands: list[Tensor]) -> None:
        stamps = [(tensor, self._graph.stamp_of_tensor(tensor)) for tensor in operands]
        # An in-place operation has already moved its operand on to the new node.
        carriers = {id(tensor) for tensor, stamp in stamps if stamp is old} or {
            id(tensor) for tensor, stamp in stamps if stamp is not None and stamp.act is new.act
        }
        found = named_tensors(lambda tensor: id(tensor) in carriers)
        self._names[old.act.site, new.act.site] = with_alias(found)

    def on_the_way(self, stamps: list[Stamp], goal: Stamp) -> Crossing | None:
        """The crossing by which a backward pass through `stamps` gets to `goal`."""
        path = leading_to(stamps, lambda stamp: stamp is goal)
        on_path = set(path)
        crossings = [
            Crossing(old, new, self._names.get((old.act.site, new.act.site)))
            for new in reversed(path)
            for old in new.parents
            if old in on_path and old.act.era < new.act.era
        ]
        return max(crossings, key=lambda c: (c.between_iterations, bool(c.name)), default=None)
