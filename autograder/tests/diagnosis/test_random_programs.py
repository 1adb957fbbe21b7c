"""Random small programs: the watch changes nothing, and explains every in-place error.

The expected lines come from an oracle that shares nothing with the watch. It runs the program a
line at a time and asks PyTorch itself which saved tensors have gone stale.
"""

import re
from contextlib import suppress

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradclinic.diagnosis import watch

FILE = "<random program>"
SETUP = """\
torch.manual_seed(0)
w, v = (torch.nn.Parameter(torch.randn(2, 2)) for _ in range(2))
optimizer = torch.optim.SGD([w, v], lr=0.1)
a, b, c = w.tanh(), (v * w).sigmoid(), torch.randn(2, 2)"""
OPERATIONS = ["{x} * {y}", "{x} + {y}", "{x} @ {y}", "{x}.tanh()", "{x}.sin()", "{x}.clone()"]
VIEWS = ["{x}.t()", "{x}[:]", "{x}.view(2, 2)", "{x}.detach()", "{x}.chunk(1)[0]"]
NO_GRAD_VIEW = "with torch.no_grad(): {t} = {x}[:]"
WRITES = [
    "{t}.add_(1)",
    "{t}.mul_(0.5)",
    "{t} += {y}",
    "{t}[0] = {y}[1]",
    "{t}[0] = 0.5",
    "{t}.detach().zero_()",
    "{t}.data.mul_(2)",
    "torch.ones(2, 2, out={t}.detach())",
    "with torch.no_grad(): {x}.sub_(0.1)",
]
TRAINING = [
    "optimizer.step()",
    "optimizer.zero_grad()",
    "({t} * w).sum().backward()",
    "({t} + v).sum().backward(retain_graph=True)",
]
lines = st.builds(
    lambda form, t, x, y: form.format(t=t, x=x, y=y),
    st.one_of(
        st.sampled_from([f"{{t}} = {value}" for value in OPERATIONS + VIEWS] + [NO_GRAD_VIEW]),
        st.sampled_from(WRITES),
        st.sampled_from(TRAINING),
    ),
    t=st.sampled_from("abc"),
    x=st.sampled_from("abcwv"),
    y=st.sampled_from("abcwv"),
)


def run(program, after_each_line=lambda number, variables: None):
    """The final values, and the error with its line."""
    variables, error = {"torch": torch}, None
    for number, line in enumerate(program, 1):
        try:
            exec(compile("\n" * (number - 1) + line, FILE, "exec"), variables)
        except RuntimeError as raised:
            error = (number, str(raised))
            break
        after_each_line(number, variables)
    tensors = [variables[name] for name in "abcwv"] + [variables[name].grad for name in "wv"]
    return [t if t is None else t.detach().view(torch.int32).tolist() for t in tensors], error


class Oracle:
    """For each saved tensor: the line that saved it and the line after which it was stale."""

    def __init__(self):
        self.born, self.stale = {}, {}

    def __call__(self, number, variables):
        nodes = []
        for name in "abc":
            with suppress(RuntimeError):  # a view that was written to against the rules
                nodes.append(getattr(variables.get(name), "grad_fn", None))
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self.born:
                self.born[node] = number
                nodes += [parent for parent, _ in node.next_functions]
        for node in self.born:
            for slot in (name for name in dir(node) if name.startswith("_saved_")):
                try:
                    getattr(node, slot)
                except RuntimeError as error:
                    self.stale.setdefault((node, slot), (number, versions(str(error))))

    def lines_for(self, message):
        """(saved, changed) for every stale tensor that was saved at the version in the message."""
        return {
            (self.born[node], number)
            for (node, _), (number, stale) in self.stale.items()
            if stale and stale[1] == versions(message)[1]
        }


def versions(message):
    found = re.search(r"is at version (\d+); expected version (\d+)", message)
    return found and found.groups()


def test_watched_and_unwatched_runs_agree_and_errors_are_explained():
    explained = []

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.lists(lines, min_size=2, max_size=12))
    def check(body):
        program = [*SETUP.splitlines(), *body, "(a + b + c + w).sum().backward()"]
        values, error = run(program)
        with watch(show=False) as report:
            assert run(program) == (values, error)
        assert not report.notes
        if error is None:
            return
        failing_line, message = error
        if "Please clone() the tensor" in message:
            return  # `a += a.t()` overlaps with itself, which has nothing to do with autograd
        first = report.findings[0]
        assert first.needed_at[0].line == failing_line
        if versions(message):
            oracle = Oracle()
            run(program, oracle)
            assert first.kind in ("inplace-write", "stale-graph", "carried-state")
            assert (first.saved_at[0].line, first.culprit_at[0].line) in oracle.lines_for(message)
            explained.append(first.kind)
        elif "second time" in message:
            assert first.kind in ("second-backward", "carried-state")
            assert program[first.culprit_at[0].line - 1].endswith("backward()")
        else:
            assert first.kind == "leaf-or-view"

    check()
    assert {"inplace-write", "stale-graph"} <= set(explained)
    assert len(explained) > 50
