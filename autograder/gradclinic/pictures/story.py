"""Chooses the events that a timeline shows, and ties a finding's moments to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradclinic.diagnosis.events import Event
    from gradclinic.diagnosis.findings import Finding, Frame, Moment

MOST_EVENTS = 16


@dataclass(frozen=True)
class Row:
    event: Event | None  # None for a moment that no recorded event matches
    moment: Moment | None = None
    number: int = 0

    @property
    def frames(self) -> list[Frame]:
        """The line that did it, and the outermost line that called it if that is another."""
        if self.moment and self.moment.at:
            return list(dict.fromkeys([self.moment.at[0], self.moment.at[-1]]))
        return [self.event.frame] if self.event and self.event.frame else []


@dataclass(frozen=True)
class Gap:
    events: int


def tell(events: Sequence[Event], finding: Finding | None) -> list[Row | Gap]:
    """The rows of a timeline, in the order of time."""
    marked = _marked_rows(finding) if finding else []
    known = {event.index: event for event in events}
    known |= {row.event.index: row.event for row in marked if row.event}
    last = max(known, default=-1)
    centres = [row.event.index for row in marked if row.event] or [last]
    nearest = sorted(known, key=lambda index: min(abs(index - centre) for centre in centres))
    rows: list[Row | Gap] = []
    expected = 0
    for index in sorted(nearest[: MOST_EVENTS if len(known) <= MOST_EVENTS else MOST_EVENTS - 4]):
        if index > expected:
            rows.append(Gap(index - expected))
        here = [row for row in marked if row.event and row.event.index == index]
        rows += here or [Row(known[index])]
        expected = index + 1
    if expected <= last:
        rows.append(Gap(last + 1 - expected))
    return rows + [row for row in marked if row.event is None]


def _marked_rows(finding: Finding) -> list[Row]:
    roles = [
        (finding.saved_at, finding.saved_event),
        (finding.culprit_at, finding.culprit_event),
        (finding.needed_at, finding.needed_event),
    ]
    rows = []
    for number, moment in enumerate(finding.moments, 1):
        # One line can play two parts, as in a loop that calls backward twice.
        role = next((role for role in roles if role[1] and role[0] == moment.at), None)
        if role:
            roles.remove(role)
        rows.append(Row(role[1] if role else None, moment, number))
    return rows
