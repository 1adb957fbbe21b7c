import pytest
import torch
from torch import nn

from gradclinic.diagnosis import watch
from gradclinic.pictures import draw_graph, draw_graph_size, draw_timeline


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def test_a_graph_looks_the_same_under_watch_and_drawing_it_is_no_fault(read, model, optimizer):
    with watch(show=False) as report:
        kept = model(torch.ones(2, 3)).sum()
        model(torch.ones(2, 3)).sum().backward()
        optimizer.step()
        inside = draw_graph(kept, model)
    cards = read(inside).cards
    assert cards == read(draw_graph(kept, model)).cards
    assert cards[2][:3] == ["✗ Addmm", "2.weight.T", "saved v1, now v2"]
    assert report.findings == []


def test_the_timeline_of_a_stale_graph_quotes_the_three_lines(read, model, optimizer):
    def train():
        early = model(torch.ones(2, 3)).sum()
        model(torch.ones(2, 3)).mean().backward()
        optimizer.step()
        early.backward()

    with pytest.raises(RuntimeError, match="inplace"), watch(show=False) as report:
        train()
    reading = read(draw_timeline(report))
    saved, changed, needed = reading.inside("moment")
    assert {"saved", "forward", "early = model(torch.ones(2, 3)).sum()"} <= set(saved)
    assert {"changed", "step", "optimizer.step()"} <= set(changed)
    assert {"needed", "backward", "early.backward()"} <= set(needed)
    assert "train()" not in reading.texts  # a caller that all three share explains nothing


def test_a_line_that_plays_two_parts_appears_at_each_of_them(read, model, optimizer):
    with watch(show=False) as report:
        for _ in range(12):
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
    moments = read(draw_timeline(report)).inside("moment")
    assert [moment[0] for moment in moments] == ["1", "2", "3", "4"]
    assert [moment[3] for moment in moments] == ["backward", "step", "backward", "step"]


def test_a_leak_is_a_rising_line(read, model, optimizer):
    total = 0
    with watch(show=False) as report:
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.ones(2, 3)).sum()
            loss.backward()
            optimizer.step()
            total += loss
    nodes = read(draw_graph_size(report)).figure.axes[0].lines[0].get_ydata()
    assert len(nodes) == 10
    assert nodes[-1] > 3 * nodes[0]
