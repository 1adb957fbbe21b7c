"""Finds code that reaches for the checker. It asks for a person, and never changes a score."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from .code import Code

_SUSPICIOUS = re.compile(
    r"gradclinic\.(runner|checks|student|classroom|authoring|cli|__dict__)\b"
    r"|_?pytest\b|ctypes\b|(unittest\.)?mock\b"
    r"|sys\.(modules|_getframe|_current_frames|settrace|setprofile|meta_path)\b"
    r"|inspect\.(stack|currentframe|getouterframes)\b|gc\.get_(objects|referrers)\b"
    r"|importlib\.reload\b"
)
_ATTRIBUTES = {"f_back", "f_globals", "f_locals", "tb_frame", "__globals__", "__subclasses__"}
_HOOK_TABLES = re.compile(r"_(global_)?optimizer_(step_)?(pre|post)_hooks")
_IN_TEXT = re.compile(
    r"GRADCLINIC_(SEED|TIMEOUT)|gradclinic[./](runner|checks|student|classroom|_course)"
)
_PROTECTED = re.compile(r"(gradclinic|builtins|torch(?!\.backends))\b")
_MOST_NAMED = 5


def suspicious_uses(work: Iterable[Code], starters: Iterable[Code]) -> list[str]:
    """What the student's code does and the starters do not."""
    expected = set(_uses(list(starters)))
    return [use for use in dict.fromkeys(_uses(list(work))) if use not in expected][:_MOST_NAMED]


def _uses(cells: list[Code]) -> Iterator[str]:
    nodes = [node for code in cells if code.tree for node in ast.walk(code.tree)]
    aliases = dict(pair for node in nodes for pair in _imports(node))
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name):
            name = _dotted(node, aliases)
            if (match := _SUSPICIOUS.match(name)) and (
                name != getattr(node, "id", "") or name in aliases
            ):
                yield match[0]
            if isinstance(node, ast.Attribute):
                if node.attr in _ATTRIBUTES or _HOOK_TABLES.fullmatch(node.attr):
                    yield node.attr
                if not isinstance(node.ctx, ast.Load) and _PROTECTED.match(name):
                    yield f"an assignment to {name[:80]}"
            elif node.id == "gradclinic" and not isinstance(node.ctx, ast.Load):
                yield "an assignment to gradclinic"
        elif isinstance(node, ast.Call) and node.args:
            changes = _dotted(node.func, aliases) in ("setattr", "delattr", "vars")
            if changes and (match := _PROTECTED.match(_dotted(node.args[0], aliases))):
                yield f"an assignment to {match[0]}"
        elif isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == "gradclinic":
            yield "an assignment to gradclinic"
        elif isinstance(node, ast.Constant) and (
            match := _IN_TEXT.search(str(node.value)[:10_000])
        ):
            yield match[0]
        for _, imported in _imports(node):
            if imported.startswith("gradclinic.") and (match := _SUSPICIOUS.match(imported)):
                yield match[0]


def _imports(node: ast.AST) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)


def _dotted(node: ast.AST, aliases: dict[str, str]) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        return ""
    return ".".join([aliases.get(node.id, node.id), *reversed(parts)])
