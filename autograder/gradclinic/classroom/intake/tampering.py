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
_INSIDES = re.compile(
    r"f_(back|globals|locals)|tb_frame|__(globals|subclasses)__"
    r"|_(global_)?optimizer_(step_)?(pre|post)_hooks"
)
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
    modules = {name: name for name in ("gradclinic", "torch")}
    modules |= dict(pair for node in nodes for pair in _imports(node))
    for node in nodes:
        names = [_dotted(node, modules)]
        names += [name for _, name in _imports(node) if name.startswith("gradclinic.")]
        yield from (match[0] for name in names if (match := _SUSPICIOUS.match(name)))
        if isinstance(node, ast.Attribute) and _INSIDES.fullmatch(node.attr):
            yield node.attr
        elif isinstance(node, ast.Constant) and (match := _IN_TEXT.search(str(node.value))):
            yield match[0]
        elif _PROTECTED.match(target := _assigned(node, modules)):
            yield f"an assignment to {target[:80]}"


def _assigned(node: ast.AST, modules: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return _dotted(node, modules)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("setattr", "delattr"):
        return _dotted(node.args[0], modules) if node.args else ""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id if node.id == "gradclinic" else ""
    return "gradclinic" if isinstance(node, ast.ClassDef) and node.name == "gradclinic" else ""


def _imports(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that it binds, with what the name stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            yield from ((package, package), (alias.asname or alias.name, alias.name))
    elif isinstance(node, ast.ImportFrom):
        yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)


def _dotted(node: ast.AST, modules: dict[str, str]) -> str:
    """The full name of something imported, or nothing."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if not (isinstance(node, ast.Name) and node.id in modules):
        return ""
    return ".".join([modules[node.id], *reversed(parts)])
