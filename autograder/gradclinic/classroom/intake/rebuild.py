"""Builds the notebook that is graded: the released one, with a student's work put in."""

from __future__ import annotations

import copy
import html
from collections.abc import Iterable
from dataclasses import dataclass

from gradclinic.classroom import limits
from gradclinic.classroom.execution import Cell, Notebook
from gradclinic.runner.answer_file import is_unedited_trial

from .assignment import Assignment, Task
from .code import definitions, read_code
from .reading import SavedCell, SavedNotebook
from .sorting import Sorted, Work, is_starter, sort_cells
from .tampering import suspicious_uses


@dataclass(frozen=True)
class Rebuilt:
    notebook: Notebook  # metadata.gradclinic holds `notes`, `review` and `untouched`
    essence: frozenset[tuple[str, ...]]  # the code that the answers consist of, starters aside


def rebuild(saved: SavedNotebook, assignment: Assignment) -> Rebuilt:
    found = sort_cells(saved.cells, assignment)
    answers = {name: work for work in found.work for name in work.needed_by}
    extras = _extra_cells(assignment, found)
    _borrow_examples(found, answers.values())
    _borrow_from_lesson(found, answers.values())
    order = _with_checks(_definitions_first(found.work), answers, assignment, found)
    for task in assignment.tasks:
        _mark_needs(task, order[: order.index(task)])

    work = [item for item in order if isinstance(item, Work)]
    own = [w for w in work if w.code and not any(is_starter(w, t) for t in assignment.tasks)]
    added = sum(not w.answers for w in own)
    if added:
        found.notes.append(f"Ran {added} added {'cell' if added == 1 else 'cells'}.")
    starters = [task.starter for task in assignment.tasks]
    if uses := suspicious_uses([w.code for w in own if w.code], starters):
        found.review.append(f"Touches the checker, or could: {', '.join(uses)}.")

    notebook: Notebook = copy.deepcopy(
        assignment.notebook | {"cells": _cells(order, assignment) + extras}
    )
    notebook["metadata"]["gradclinic"] = {
        "notes": list(dict.fromkeys(saved.notes + found.notes)),
        "review": found.review,
        "untouched": [
            t.name for t in assignment.tasks if not any(t.name in w.needed_by for w in own)
        ],
    }
    return Rebuilt(notebook, frozenset(w.code.statements for w in own if w.code and w.needed_by))


def _borrow_examples(found: Sorted, answers: Iterable[Work]) -> None:
    """A line that looks at a try-it cell's `model` must not stop the cell that it is in."""
    bound = {name for work in found.work for name in work.binds}
    examples = {place: read_code(line) for place, line in found.examples.items()}
    for work in sorted(_closure(answers, found.work), key=lambda work: work.place):
        for place in sorted(examples, key=lambda place: abs(place - work.place)):
            if (code := examples[place]).binds & (work.uses - bound):
                example = Work(SavedCell("code", code.source), code, work.place)
                found.work.insert(found.work.index(work), example)
                bound |= code.binds


def _borrow_from_lesson(found: Sorted, answers: Iterable[Work]) -> None:
    """In a stand-alone notebook, an answer may rely on an import or a helper of the lesson's."""
    bound = {name for work in found.work for name in work.binds}
    wanted = {name for work in _closure(answers, found.work) for name in work.uses} - bound
    if not wanted or not found.lesson_code:
        return
    sources = [source for source in found.lesson_code if len(source) < limits.CELL_CHARACTERS]
    offered = [code for source in sources for code in definitions(read_code(source))]
    pieces = [Work(SavedCell("code", code.source), code, -1) for code in offered]
    providers = {name: piece for piece in pieces for name in piece.binds}
    first = [providers[name] for name in sorted(wanted) if name in providers]
    if first:
        taken = _closure(first, pieces)
        lines = ["# From the lesson's cells", *(p.saved.source for p in pieces if p in taken)]
        code = read_code("\n".join(lines))
        found.work.insert(0, Work(SavedCell("code", code.source), code, -1))
        found.notes.append(f"Kept from the lesson's cells: {', '.join(sorted(code.binds))}.")


def _closure(start: Iterable[Work], among: list[Work]) -> set[Work]:
    """These cells, and the last definition of every name that they use, directly or not."""
    providers = {name: work for work in among for name in work.binds}
    reached, pending = set(), list(start)
    while pending:
        if (work := pending.pop()) not in reached:
            reached.add(work)
            pending += [providers[name] for name in work.uses if name in providers]
    return reached


def _definitions_first(work: list[Work]) -> list[Work]:
    """The student's order, except that a helper which stands below its first use moves up."""
    first = {name: cell for cell in reversed(work) for name in cell.binds}
    ordered: list[Work] = []
    seen: set[Work] = set()
    bound: set[str] = set()
    for cell in work:
        pending = [] if cell in seen else [cell]
        while pending:
            seen.add(top := pending[-1])
            missing = {first[name] for name in top.uses - top.binds - bound if name in first} - seen
            if missing:
                pending.append(min(missing, key=lambda helper: helper.place))
            else:
                ordered.append(pending.pop())
                bound |= top.binds
    return ordered


def _with_checks(
    work: list[Work], answers: dict[str, Work], assignment: Assignment, found: Sorted
) -> list[Work | Task]:
    """Each check goes where the student had it, but after its answer and before the next one:
    two exercises may each have a helper of the same name."""
    order: list[Work | Task] = list(work)
    for task in assignment.tasks:
        if task.name not in answers:
            code = read_code(f"# No cell of this notebook defines {task.function}.")
            order += [Work(SavedCell("code", code.source), code, 0, task), task]
            continue
        answer = answers[task.name]
        if answer.answers is not task:
            code = read_code(f"# {task.function} is defined in an earlier cell.")
            stand_in = Work(SavedCell("code", code.source), code, answer.place, task)
        last_check = max(found.checks.get(task.name, [-1]))
        end = order.index(answer) + 1
        while end < len(order):
            item = order[end]
            if isinstance(item, Work) and (item.answers or item.place > last_check >= answer.place):
                break
            if isinstance(item, Work) and task.function in item.binds:
                break
            end += 1
        order[end:end] = [task] if answer.answers is task else [stand_in, task]
    return order


def _mark_needs(task: Task, before: list[Work | Task]) -> None:
    work = [item for item in before if isinstance(item, Work)]
    for needed in _closure([w for w in work if task.name in w.needed_by], work):
        needed.needed_by.add(task.name)


def _cells(order: list[Work | Task], assignment: Assignment) -> list[Cell]:
    released = assignment.notebook["cells"]
    first = assignment.tasks[0]
    opening = released[: released.index(first.statement or first.answer)]
    cells = [cell for cell in opening if not (_is_extra(cell) or is_unedited_trial(cell))]
    for number, item in enumerate(order, 1):
        if isinstance(item, Task):
            cells.append(item.check)
        elif item.code is None:
            cells.append(_prose(item.saved.source) | {"id": f"added-{number}"})
        else:
            cell = item.answers.answer if item.answers else _code_cell(f"added-{number}")
            marks = {"gradclinic": {"needed_by": sorted(item.needed_by)}}
            cells += [item.answers.statement] if item.answers and item.answers.statement else []
            cells.append(cell | {"source": item.code.source, "metadata": cell["metadata"] | marks})
    return cells


def _extra_cells(assignment: Assignment, found: Sorted) -> list[Cell]:
    """Questions and tests that an instructor has added to the source notebook. They go last."""
    ours = [cell for task in assignment.tasks for cell in (task.answer, task.check)]
    extras = []
    for cell in assignment.notebook["cells"]:
        if _is_extra(cell) and cell not in ours:
            settings = cell["metadata"]["nbgrader"]
            for work in [w for w in found.work if w.saved.grade_id == settings["grade_id"]]:
                found.work.remove(work)
                if settings["solution"] and work.saved.source != cell["source"]:
                    text = work.saved.source
                    is_code = cell["cell_type"] == "code"
                    cell = cell | {"source": text if is_code else _prose(text)["source"]}
            extras.append(cell)
    return extras


def _is_extra(cell: Cell) -> bool:
    settings = cell["metadata"].get("nbgrader", {})
    return any(settings.get(kind) for kind in ("solution", "grade", "task"))


def _code_cell(cell_id: str) -> Cell:
    return {
        "cell_type": "code",
        "id": cell_id,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
    }


def _prose(text: str) -> Cell:
    """As plain text: Formgrader would run any script in a student's Markdown."""
    escaped = html.escape(text[: limits.CELL_CHARACTERS])
    escaped = escaped.translate({ord(c): f"&#{ord(c)};" for c in "\n\\$`*_[]!{}"})
    source = f'<pre style="white-space:pre-wrap">{escaped}</pre>'
    return {"cell_type": "markdown", "metadata": {}, "source": source}
