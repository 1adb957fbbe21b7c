"""Tells a student's own cells from ours, and finds each exercise's answer among them."""

from __future__ import annotations

import ast
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from gradclinic.classroom import limits
from gradclinic.classroom.execution import Ungradable

from .assignment import Assignment, Task
from .code import Code, read_code
from .reading import SavedCell

_INSTALL = re.compile(
    r"^([ \t]*)([!%]\s*(?:(?:\S*python\S*|\{sys\.executable\}) -m |uv |sudo )?"
    r"(?:pip3?|conda|mamba|apt|apt-get)\b.*)$",
    re.M,
)
_EXAMPLE = re.compile(r"^[\w, ()]+ = gradclinic\.example\(.*\)$", re.M)
_VERB = re.compile(r"gradclinic\.(check|hint|progress)")
_CHECKED = re.compile(r"""gradclinic\.check\(\s*["'](\w+)["'](?:,\s*(\w+)\s*[,)])?""")


@dataclass(eq=False)
class Work:
    """A cell that is the student's own. Prose has no code."""

    saved: SavedCell
    code: Code | None
    place: float  # where it stood in their notebook
    answers: Task | None = None
    needed_by: set[str] = field(default_factory=set)

    @property
    def binds(self) -> frozenset[str]:
        return self.code.binds if self.code else frozenset()

    @property
    def uses(self) -> frozenset[str]:
        return self.code.uses if self.code else frozenset()


@dataclass
class Sorted:
    work: list[Work] = field(default_factory=list)
    lesson_code: list[str] = field(default_factory=list)
    examples: dict[int, str] = field(default_factory=dict)  # of try-it cells, by their place
    checks: dict[str, list[int]] = field(default_factory=dict)  # where each exercise's stood
    notes: list[str] = field(default_factory=list)
    review: list[str] = field(default_factory=list)


def checked_exercises(cell: SavedCell) -> dict[str, str]:
    """Each with the name of the function that the cell checks."""
    return dict(_CHECKED.findall(cell.source)) if cell.kind == "code" else {}


def sort_cells(cells: list[SavedCell], assignment: Assignment) -> Sorted:
    found = Sorted()
    tasks = {task.name: task for task in assignment.tasks}
    has_lesson = any(assignment.has_lesson_text(c) for c in cells if c.kind == "markdown")
    size, prose, in_exercises = 0, 0, False
    for place, cell in enumerate(cells):
        task = tasks.get(cell.grade_id) or tasks.get(cell.id)
        if task and _is_code_as_text(cell, task):
            found.notes.append(f"{task.name}: its cell had become text, and was run as code.")
            cell = replace(cell, kind="code")
        for name, function in checked_exercises(cell).items():
            if name in tasks and function not in ("", tasks[name].function):
                graded = tasks[name].function
                found.review.append(
                    f"{name}: they checked {function[:80]}, and {graded} was graded."
                )
            else:
                found.checks.setdefault(name, []).append(place)
        # A student may answer with a function from the lesson, word for word.
        defines = any(f"def {each.function}(" in cell.source for each in assignment.tasks)
        may_answer = cell.kind == "code" and bool(task or (in_exercises and defines))
        if assignment.is_released(cell, None):
            in_exercises |= cell.kind != "code" or "gradclinic." in cell.source
            if cell.kind == "code" and (example := _EXAMPLE.search(cell.source)):
                found.examples[place] = example[0]
        elif not cell.source.strip():
            pass
        elif assignment.has_lesson_text(cell) and not may_answer:
            found.lesson_code += [cell.source] if cell.kind == "code" else []
        elif cell.kind != "code":
            prose += len(cell.source)
            found.work += [Work(cell, None, place)] if prose <= limits.CODE_CHARACTERS else []
        else:
            if (size := size + len(cell.source)) > limits.CODE_CHARACTERS:
                most = limits.CODE_CHARACTERS
                raise Ungradable(f"has more than the limit of {most:,} characters of code")
            code = _without_installs(cell.source, found)
            if has_lesson and not may_answer and assignment.has_lesson_code(code):
                found.lesson_code.append(code.source)
            elif task or not (assignment.is_released(cell, code) or _only_calls_verbs(code)):
                found.work.append(Work(cell, code, place))
    if found.lesson_code:
        found.notes.append(f"Left out the lesson's cells ({len(found.lesson_code)} with code).")
    _note_damage(cells, assignment, found)
    for task in assignment.tasks:
        _find_answer(task, found)
    return found


def _is_code_as_text(cell: SavedCell, task: Task) -> bool:
    """One stray key turns a cell into Markdown."""
    return (
        cell.kind != "code" and f"def {task.function}" in cell.source and "```" not in cell.source
    )


def _without_installs(source: str, found: Sorted) -> Code:
    """With no network, pip would wait until its cell was stopped."""
    source, installs = _INSTALL.subn(r"\1pass  # not run: \2", source)
    if installs:
        found.notes.append("Left out a line that installs packages.")
    return read_code(source)


def is_starter(work: Work, task: Task) -> bool:
    return work.code is not None and work.code.statements == task.starter.statements


def _holds_starter(work: Work, task: Task) -> bool:
    """The starter unchanged, perhaps with an import or a trial beside it."""
    if work.code is None or work.code.tree is None:
        return False
    own = set(task.starter.statements)
    if not own <= set(work.code.statements):
        return False
    added = [
        s
        for s, key in zip(work.code.tree.body, work.code.statements, strict=True)
        if key not in own
    ]
    return not any(read_code(ast.unparse(s)).binds & task.starter.binds for s in added)


def _find_answer(task: Task, found: Sorted) -> None:
    """The last definition above the check, as in "Run All". But a starter never hides work."""
    defining = [work for work in found.work if task.function in work.binds]
    edited = [work for work in defining if not _holds_starter(work, task)]
    marked = [w for w in found.work if w.code and task.name in (w.saved.grade_id, w.saved.id)]
    candidates = edited or defining or [work for work in marked if not work.answers]
    if not candidates:
        found.notes.append(f"{task.name}: no cell defines {task.function}.")
        return
    last_check = max(found.checks.get(task.name, [-1]))
    answer = ([work for work in candidates if work.place <= last_check] or candidates)[-1]
    answer.needed_by.add(task.name)
    if answer.answers is None:  # one cell may hold two exercises' functions
        answer.answers = task
    if len({work.code.statements for work in edited if work.code}) > 1:
        found.review.append(
            f"{task.name}: {len(edited)} cells define {task.function} differently. The one in "
            f"force at the check was graded (cell {int(answer.place) + 1} of the upload)."
        )
    elif len(defining) > 1:
        kind = "the untouched starter" if len(edited) == 1 else "a duplicated cell"
        found.notes.append(f"{task.name}: set aside {kind}.")
    elif marked and answer not in marked:
        found.notes.append(f"{task.name}: the answer was in an added cell.")
    for work in defining:
        if work is answer or work.answers:
            continue
        if (work.code and answer.code and work.code.statements == answer.code.statements) or (
            is_starter(work, task) and work.binds <= answer.binds
        ):
            found.work.remove(work)
        elif edited and work not in edited and work.place > edited[0].place:
            work.place = edited[0].place - 0.5  # it has helpers to give, and nothing to replace
    found.work.sort(key=lambda work: work.place)


def _only_calls_verbs(code: Code) -> bool:
    """An extra check or hint would only cost time."""
    return bool(code.tree and code.tree.body) and all(
        isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Call)
        and _VERB.fullmatch(ast.unparse(statement.value.func))
        for statement in (code.tree.body if code.tree else ())
    )


def _note_damage(cells: list[SavedCell], assignment: Assignment, found: Sorted) -> None:
    ids = Counter(cell.grade_id for cell in cells if cell.grade_id)
    sources = {cell.source.strip() for cell in cells}
    if not ids:
        found.notes.append("Its cell metadata was stripped: answers were found by their names.")
    if any(count > 1 for count in ids.values()):
        found.notes.append("Some of its graded cells were duplicated.")
    if any("skip-execution" in c.tags and not assignment.has_lesson_text(c) for c in cells):
        found.notes.append("Ignored a skip-execution tag.")
    locked = [
        c for c in assignment.notebook["cells"] if c["metadata"].get("nbgrader", {}).get("locked")
    ]
    changed = [
        c["metadata"]["nbgrader"]["grade_id"] for c in locked if c["source"].strip() not in sources
    ]
    if changed:
        found.notes.append(f"Restored deleted or edited cells: {', '.join(changed)}.")
    order = [
        c["metadata"].get("nbgrader", {}).get("grade_id") for c in assignment.notebook["cells"]
    ]
    theirs = [name for name in ids if name in order]
    if theirs != sorted(theirs, key=order.index):
        found.notes.append("Its cells were reordered.")
