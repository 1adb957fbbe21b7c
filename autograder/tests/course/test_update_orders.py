"""Three gradients and three steps can come in 90 valid orders, and each of them is right."""

import itertools

import pytest
import torch

from gradclinic.checks import quantile_critics
from gradclinic.runner.answer import Answer
from gradclinic.runner.recording import record

PLAYERS = ("critic", "actor", "temperature")
# A player's first turn takes its gradient, and its second its step.
ORDERS = sorted(set(itertools.permutations(PLAYERS * 2)))
CPU = torch.device("cpu")


def update_in(order):
    def update_agent(agent, batch):
        for turn, player in enumerate(order):
            optimizer = getattr(agent, f"{player}_optimizer")
            if player in order[:turn]:
                optimizer.step()
            else:
                optimizer.zero_grad()
                loss = getattr(agent, f"{player}_loss")(batch)
                loss.backward(inputs=optimizer.param_groups[0]["params"])
        agent.update_targets()

    return update_agent


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


def test_there_are_ninety_orders():
    assert len(ORDERS) == 90


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_order_passes_every_check(order):
    # The checks are called directly, on one variant each: 90 whole gradings take far longer.
    seed = ORDERS.index(order)
    problem, reference = (quantile_critics.EXERCISE.problem(seed, seed % 2, CPU) for _ in range(2))
    run = record(Answer(update_in(order), "update_agent", CPU, time_limit=60), problem, reference)
    assert len(run.steps) == len(PLAYERS) * len(problem.calls)
    checks = quantile_critics.TestQuantileCritics()
    for name in dir(checks):
        if name.startswith("test_"):
            getattr(checks, name)(run)
