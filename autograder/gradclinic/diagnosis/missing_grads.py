"""Parameters that an optimizer holds but no gradient reaches, and the other way round.

A later step can clear any suspicion, so the verdicts wait until the watch ends. The names are
taken earlier, while the variables still exist.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass, field

from torch.optim import Optimizer

from . import advice
from .cuts import Cuts
from .findings import Finding, Moment
from .history import Act, History
from .leaves import Leaf, Updater
from .names import listing, named_tensors, names_of_parameters
from .tensors import is_nonzero

_STEPS_FOLLOWED = 4
_HABIT = 3  # updates in a row before something counts as the program's way


@dataclass
class _Record:
    """What one optimizer's steps have met."""

    step: Act
    names: dict[Leaf, str] = field(default_factory=dict)
    hungry: list[Leaf] = field(default_factory=list)  # no gradient at any step so far
    idle: list[Leaf] = field(default_factory=list)  # no gradient at the latest step
    flat: dict[Leaf, Act] = field(default_factory=dict)  # only zeros, behind a step function
    dry_since: Act | None = None  # no gradient at all from this step on
    dry_steps: int = 0


@dataclass
class _Orphan:
    name: str
    backward: Act
    step: Act
    beside_a_model: bool  # the step trained parameters, not just an input
    replaces: bool  # the optimizer holds parameters that no variable leads to any more


class MissingGrads:
    def __init__(self, history: History, cuts: Cuts) -> None:
        self._history = history
        self._cuts = cuts
        self._records: dict[Updater, _Record] = {}
        self._unclaimed: dict[Leaf, Act] = {}  # given a gradient since the last step
        self._passed_over: dict[Leaf, int] = {}
        self._orphans: dict[Leaf, _Orphan] = {}
        self._last_fed = 0
        self._saw_backward = False
        self._step_function: Act | None = None

    def deposited(self, leaves: list[Leaf], backward: Act, step_function: Act | None) -> None:
        self._saw_backward = True
        self._step_function = step_function or self._step_function
        for leaf in leaves:
            if leaf.is_parameter and not leaf.in_optimizer and leaf not in self._orphans:
                self._unclaimed[leaf] = backward
        if len(self._unclaimed) > 4096:
            self._unclaimed = {k: v for k, v in self._unclaimed.items() if k.tensor() is not None}

    def step(self, updater: Updater, leaves: list[Leaf], fed: list[Leaf], step: Act) -> None:
        record = self._records.get(updater)
        have = set(fed)
        idle = [leaf for leaf in leaves if leaf not in have and _trainable(leaf)]
        if record is None:
            record = self._records[updater] = _Record(step)
            record.hungry = [leaf for leaf in idle if not leaf.gradients]
            self._cuts.follow(record.hungry)
            if self._step_function is not None:
                record.flat = dict.fromkeys(fed, self._step_function)
        elif record.hungry:
            served = [leaf for leaf in record.hungry if leaf in have or leaf.gradients]
            record.hungry = [leaf for leaf in record.hungry if leaf not in served]
            self._cuts.drop(served if updater.steps <= _STEPS_FOLLOWED else served + record.hungry)
        record.flat = {leaf: act for leaf, act in record.flat.items() if _has_zero_gradient(leaf)}
        record.idle = idle
        if fed:
            self._last_fed, record.dry_since, record.dry_steps = step.clock, None, 0
        else:
            record.dry_since, record.dry_steps = record.dry_since or step, record.dry_steps + 1
        suspects = [*record.hungry, *record.flat, *([] if fed else leaves)]
        record.names |= _names([leaf for leaf in suspects if leaf not in record.names])
        self._look_for_orphans(step, fed)
        self._forget_healthy_optimizers()

    def finish(self, completed: bool) -> None:
        if any(finding.kind == "no-gradient" for finding in self._history.findings()):
            return
        wiped = any(finding.kind == "stale-grad" for finding in self._history.findings())
        replaced = self._report_orphans()
        for updater, record in self._records.items():
            if not (replaced and record.idle):
                self._report_hungry(updater, record, completed and not wiped)
            if record.flat and updater.steps >= _HABIT:
                cut = next(iter(record.flat.values()))
                message = "the gradient of {} is exactly zero at every step"
                remark = f"The loss passes through {cut.label}, whose derivative is zero."
                names = [record.names[leaf] for leaf in record.flat]
                self._report(names, message, advice.SMOOTH_THE_STEP, record.step, cut, remark)

    def _report_hungry(self, updater: Updater, record: _Record, judge_silence: bool) -> None:
        # A target network inside the optimizer gets its values from somewhere else.
        hungry = [leaf for leaf in record.hungry if not leaf.written_in_training]
        hungry = [leaf for leaf in hungry if not leaf.gradients]
        cut_off = [leaf for leaf in hungry if self._is_cut_off(leaf)]
        message = "no gradient ever reaches {}"
        if cut_off:
            cut, backward = self._cuts.reached_loss[cut_off[0]]
            remark = "The loss does depend on those values, but not through the graph."
            names = [record.names[leaf] for leaf in cut_off]
            self._report(names, message, advice.KEEP_THE_GRAPH, record.step, cut, remark, backward)
            return
        if record.dry_since is None or not judge_silence or updater.wiped_steps:
            return
        in_use = not updater.fed_steps and any(leaf in self._cuts.used for leaf in hungry)
        nobody_learns = self._last_fed < record.dry_since.clock and (
            record.dry_steps >= _HABIT or (self._saw_backward and not updater.fed_steps)
        )
        if nobody_learns or (in_use and record.dry_steps >= _HABIT):
            message = "this step finds no new gradient in {}"
            remark = "No backward pass reaches these parameters; why not is uncertain."
            names = list(record.names.values())
            self._report(
                names, message, advice.REACH_THE_PARAMETERS, record.dry_since, None, remark
            )

    def _is_cut_off(self, leaf: Leaf) -> bool:
        if leaf not in self._cuts.reached_loss:
            return False
        cut, _ = self._cuts.reached_loss[leaf]
        # Loaded weights that run under no_grad are frozen on purpose.
        return not (leaf.copied and cut is not None and cut.label == "torch.no_grad()")

    def _look_for_orphans(self, step: Act, fed: list[Leaf]) -> None:
        ripe = []
        for leaf in self._unclaimed:
            if _unattended(leaf):
                self._passed_over[leaf] = self._passed_over.get(leaf, 0) + 1
                if self._passed_over[leaf] == _HABIT:
                    ripe.append(leaf)
        if ripe:
            held = _held_by_any_optimizer()
            ripe = [leaf for leaf in ripe if id(leaf.tensor()) not in held]
        if ripe:
            named = {id(found.value) for found in named_tensors(lambda tensor: True)}
            idle = [leaf for record in self._records.values() for leaf in record.idle]
            replaces = any(id(leaf.tensor()) not in named for leaf in idle if _trainable(leaf))
            beside_a_model = any(leaf.is_parameter for leaf in fed)
            for leaf, name in _names(ripe).items():
                backward = self._unclaimed[leaf]
                self._orphans[leaf] = _Orphan(name, backward, step, beside_a_model, replaces)
        self._unclaimed.clear()
        self._passed_over = {k: n for k, n in self._passed_over.items() if k.tensor() is not None}

    def _report_orphans(self) -> bool:
        """Returns whether they seem to have replaced parameters that an optimizer still holds."""
        orphans = {leaf: orphan for leaf, orphan in self._orphans.items() if _unattended(leaf)}
        replaced = any(orphan.replaces for orphan in orphans.values()) or any(
            record.dry_steps >= _HABIT and record.idle for record in self._records.values()
        )
        if not replaced:
            # Weights that came from elsewhere are a teacher, a target or a fixed loss network,
            # and so is every network in a program that optimizes only its input.
            orphans = {
                leaf: orphan
                for leaf, orphan in orphans.items()
                if not leaf.copied and orphan.backward.consumers and orphan.beside_a_model
            }
        if not orphans:
            return False
        first = next(iter(orphans.values()))
        names = [orphan.name for orphan in orphans.values()]
        message = "gradients reach {}, which no optimizer holds"
        if replaced:
            fix = advice.REBUILD_OPTIMIZER
            remark = "The optimizer holds other tensors, which the model no longer uses."
        else:
            fix = advice.ADD_TO_OPTIMIZER
            remark = "The initial values never change. Whether that is intended is uncertain."
        self._report(names, message, fix, first.step, None, remark, first.backward)
        return replaced

    def _forget_healthy_optimizers(self) -> None:
        """Some programs make an optimizer for every task or batch."""
        if len(self._records) > 64:
            for updater in list(self._records)[:32]:
                del self._records[updater]

    def _report(
        self,
        names: list[str],
        message: str,
        fix: str,
        step: Act,
        cut: Act | None,
        remark: str,
        backward: Act | None = None,
    ) -> None:
        moments: list[Moment] = [cut.moment("cut", f"by {cut.label}")] if cut else []
        moments += [backward.moment("backward")] if backward else []
        finding = Finding(
            "no-gradient",
            listing(names, limit=12),
            message.format(listing(names)),
            fix,
            culprit_at=cut.frames if cut else (),
            needed_at=step.frames,
            moments=(*moments, step.moment("step")),
            remarks=(remark,),
            needed_event=step.event,
        )
        self._history.report((message, step.site.innermost), finding)


def _trainable(leaf: Leaf) -> bool:
    tensor = leaf.tensor()
    return tensor is not None and tensor.requires_grad


def _has_zero_gradient(leaf: Leaf) -> bool:
    tensor = leaf.tensor()
    return tensor is not None and not is_nonzero(tensor.grad)


def _unattended(leaf: Leaf) -> bool:
    """Nothing updates it, and nobody makes a habit of reading its gradient."""
    tended = leaf.in_optimizer or leaf.updated_by or leaf.written_in_training
    return not tended and 2 * leaf.gradients_read < leaf.gradients


def _names(leaves: list[Leaf]) -> dict[Leaf, str]:
    alive = {leaf: tensor for leaf in leaves if (tensor := leaf.tensor()) is not None}
    return dict(zip(alive, names_of_parameters(alive.values()), strict=True)) if alive else {}


def _held_by_any_optimizer() -> set[int]:
    """An optimizer that has not stepped yet has shown itself to no hook."""
    return {
        id(parameter)
        for candidate in gc.get_objects()
        if issubclass(type(candidate), Optimizer)
        for group in vars(candidate).get("param_groups", ())
        for parameter in group["params"]
    }
