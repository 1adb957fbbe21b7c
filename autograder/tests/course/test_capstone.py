"""The capstone pays for each repair in a scenario of its own."""

import ast
import itertools
import os

import pytest
from support import COURSE, define, grade, source_of

import gradclinic
from gradclinic.authoring.overlay import overlay
from gradclinic.authoring.sources import read_cells
from gradclinic.runner.html import result_html

NAME = "multi_agent_critics"
SEEDS = range(100, 100 + int(os.environ.get("GRADCLINIC_TEST_SEEDS", "1")))
# The class that the solution changes for each scenario.
REPAIRED_IN = {"time_limit": "Trace", "spreading": "Radio", "recharging": "Memory"}
COMBINATIONS = [set(some) for n in range(4) for some in itertools.combinations(REPAIRED_IN, n)]


def starter_repaired_for(scenarios):
    cells = read_cells(COURSE.exercise_source("08_capstone", NAME))
    solution = next(cell.source for cell in cells if cell.metadata["tags"] == ["solution"])
    repairs = {c.name: ast.get_source_segment(solution, c) for c in ast.parse(solution).body}
    changes = "\n".join(repairs[REPAIRED_IN[scenario]] for scenario in scenarios)
    return overlay(source_of(NAME).starter.code, changes)


@pytest.mark.parametrize("repaired", COMBINATIONS, ids=lambda some: "+".join(sorted(some)))
def test_a_scenario_passes_exactly_when_its_fault_is_repaired(repaired):
    for seed in SEEDS:
        result = grade(NAME, starter_repaired_for(repaired), seed)
        failed = {check.name.split("/")[0] for check in result.failures}
        assert failed == REPAIRED_IN.keys() - repaired, f"seed {seed}\n{result}"
        assert result.score == 10 * len(repaired)


def test_a_result_says_which_scenario_each_check_belongs_to():
    result = grade(NAME, starter_repaired_for({"time_limit", "spreading"}))
    names = [check["name"] for check in result.to_json()["checks"]]
    assert len(set(names)) == len(names) and "recharging/runs_to_the_end" in names
    headline, first, _, third, account, *_ = str(result).splitlines()
    assert headline == f"{NAME}: not yet (2 of 3 scenarios pass)"
    assert first == "  Episodes that run out of time: passed, 10 of 10 points"
    assert third == "  Agents that stop to recharge: not yet, 0 of 10 points"
    assert account.startswith("    The loop runs")
    assert result_html(result).count("<details open") == 1


def test_the_example_fails_late_and_shrinks_to_two_episodes(capsys):
    train_team = define(NAME, source_of(NAME).starter.code)
    with pytest.raises(RuntimeError, match=r"inplace operation: \[torch.DoubleTensor \[\d, 1\]"):
        train_team(*gradclinic.example(NAME), verbose=True)
    assert len(capsys.readouterr().out.splitlines()) == 9
    with pytest.raises(RuntimeError, match="inplace operation"):
        train_team(*gradclinic.example(NAME)[:3], [8, 0])
