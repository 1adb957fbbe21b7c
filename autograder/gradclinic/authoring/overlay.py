"""Makes a whole program from a base program and the definitions that differ from it."""

from __future__ import annotations

import ast

_Definition = ast.FunctionDef | ast.ClassDef


def overlay(base: str, changes: str) -> str:
    """`base`, with each function and method in `changes` in the place of its namesake."""
    lines, new_lines = base.splitlines(), changes.splitlines()
    pairs = _pairs(ast.parse(base).body, ast.parse(changes).body)
    for old, new in sorted(pairs, key=lambda pair: -pair[0].lineno):
        lines[_span(old)] = new_lines[_span(new)]
    return "\n".join(lines)


def _pairs(base: list[ast.stmt], changes: list[ast.stmt]) -> list[tuple[_Definition, _Definition]]:
    known = {(type(s), s.name): s for s in base if isinstance(s, _Definition)}
    pairs: list[tuple[_Definition, _Definition]] = []
    for new in changes:
        if not isinstance(new, _Definition):
            raise ValueError(f"`{ast.unparse(new)}` is not a function, a class or a method")
        old = known.pop((type(new), new.name), None)
        if old is None:
            raise ValueError(f"the base has no `{new.name}` left to replace")
        pairs += _pairs(old.body, new.body) if isinstance(new, ast.ClassDef) else [(old, new)]
    return pairs


def _span(definition: _Definition) -> slice:
    first = min(node.lineno for node in (definition, *definition.decorator_list))
    return slice(first - 1, definition.end_lineno)
