"""The gradients that stale graphs give once their error is silenced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .gradients import Suspect
from .mistakes import Diagnosis
from .recording import Run, Step, Weights


def stale_graph(
    run: Run, step: Step, loss: Callable[[Any], Tensor], then: Weights, when: str
) -> Iterator[Suspect]:
    """`loss(model)` was built at the weights `then`, described by `when`, and used at `step`."""
    yield Suspect(
        Diagnosis.OLD_WEIGHTS,
        f"It matches the gradient at the weights from {when}: this loss was computed too early.",
        run.gradient_of(loss(run.load(then))),
    )
    yield mixed_weights(run, loss, then, step.weights, when)


def mixed_weights(
    run: Run, loss: Callable[[Any], Tensor], forward: Weights, backward: Weights, when: str
) -> Suspect:
    stale = loss(run.load(forward))
    run.load(backward)
    return Suspect(
        Diagnosis.MIXED_WEIGHTS,
        f"It matches a forward pass from {when} whose backward pass then read the new weights. "
        "That mixture is the gradient at neither. PyTorch's error was there to stop it, and "
        "something in your loop keeps the error from being raised.",
        run.gradient_of(stale),
    )


def stale_since_any_update(
    run: Run, step: Step, loss: Callable[[Any], Tensor]
) -> Iterator[Suspect]:
    """For a loop with one optimizer."""
    for earlier in run.steps[: step.number - 1]:
        yield from stale_graph(run, step, loss, earlier.weights, f"before update {earlier.number}")
