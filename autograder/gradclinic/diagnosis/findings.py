"""What a diagnosis says: plain data, with no reference to a tensor or a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from .events import Event

Kind = Literal[
    "stale-graph",
    "carried-state",
    "inplace-write",
    "second-backward",
    "leaf-or-view",
    "silent-mutation",
    "graph-leak",
    "stale-grad",
    "no-gradient",
]

_WIDEST_ALIGNED_SOURCE = 64


@dataclass(frozen=True)
class Frame:
    """One line of the user's code."""

    file: str
    line: int
    source: str
    label: str  # "train.py:32" or "cell 7, line 3"


Frames = tuple[Frame, ...]  # innermost first


@dataclass(frozen=True)
class Moment:
    """One numbered line of a finding's story."""

    verb: str  # "saved", "changed", "needed", ...
    at: Frames
    detail: str = ""


@dataclass(frozen=True)
class Finding:
    """One fault, however often it was repeated."""

    kind: Kind
    tensor: str | None
    message: str
    advice: str
    saved_at: Frames = ()
    culprit_at: Frames = ()
    needed_at: Frames = ()
    moments: tuple[Moment, ...] = ()
    remarks: tuple[str, ...] = ()  # further facts, never the fix
    updates_old: int | None = None  # optimizer steps between the save and the failing read
    saved_event: Event | None = None
    culprit_event: Event | None = None
    needed_event: Event | None = None

    def story(self) -> str:
        """What happened and where, without the fix."""
        lines = [f"{self.kind}: {self.message}", *_numbered(self.moments)]
        return "\n".join(lines + [f"  {remark}" for remark in self.remarks])

    def __str__(self) -> str:
        return "\n".join([self.story(), *(f"  {line}" for line in self.advice.splitlines())])

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "tensor": self.tensor,
            "saved_at": [{"file": f.file, "line": f.line} for f in self.saved_at],
            "culprit_at": [{"file": f.file, "line": f.line} for f in self.culprit_at],
            "message": " ".join([f"{self.message}.", *self.remarks]),
            "advice": self.advice,
        }


def story_rows(moments: tuple[Moment, ...]) -> list[tuple[str, str, str, str, str]]:
    """(number, verb, place, source, detail) for each moment, and for the lines that called it."""
    stacks = [moment.at for moment in moments if moment.at]
    shared = 0  # outer lines that every moment has in common tell nothing
    while len(stacks) > 1 and all(
        len(stack) > shared + 1 and stack[-shared - 1] == stacks[0][-shared - 1] for stack in stacks
    ):
        shared += 1
    rows = []
    for number, moment in enumerate(moments, 1):
        first, *callers = moment.at[: len(moment.at) - shared] or (Frame("", 0, "", "(not seen)"),)
        rows.append((str(number), moment.verb, first.label, first.source, moment.detail))
        rows += [("", "  from", caller.label, caller.source, "") for caller in callers[:3]]
    return rows


def _numbered(moments: tuple[Moment, ...]) -> list[str]:
    rows = story_rows(moments)
    if not rows:
        return []
    verbs, places, sources = (max(len(row[column]) for row in rows) for column in (1, 2, 3))
    sources = min(sources, _WIDEST_ALIGNED_SOURCE)
    return [
        f"  {number:1}  {verb:{verbs}}  {place:{places}}  {source:{sources}}   {detail}".rstrip()
        for number, verb, place, source, detail in rows
    ]
