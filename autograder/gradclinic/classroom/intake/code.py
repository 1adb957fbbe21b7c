"""What a cell's code defines and uses, read without running it."""

from __future__ import annotations

import ast
import builtins
import hashlib
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from gradclinic.runner.answer_file import plain_python

_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_DEFINITION = re.compile(r"^(?:def|class)\s+(\w+)", re.M)
_LONG_GAP = re.compile(r"\s{1000,}")  # the search for magics would take hours on one
_ALWAYS_THERE = frozenset({*dir(builtins), "torch", "gradclinic", "display", "get_ipython"})


@dataclass(frozen=True)
class Code:
    source: str
    tree: ast.Module | None
    statements: tuple[str, ...]  # equal for code that differs only in comments and layout
    binds: frozenset[str]
    uses: frozenset[str]  # global names, even its own, but none that it imports


def read_code(source: str) -> Code:
    try:
        with warnings.catch_warnings(action="ignore"):
            python = plain_python(_LONG_GAP.sub(" ", source))
            tree = ast.parse(python)
            table = symtable.symtable(python, "cell", "exec")
        statements = tuple(_digest(ast.dump(statement)) for statement in tree.body)
        symbols = table.get_symbols()
        imported = {s.get_name() for s in symbols if s.is_imported()}
        binds = imported | {s.get_name() for s in symbols if s.is_assigned()}
        uses = set(_global_references(table)) - imported - _ALWAYS_THERE
    except _UNPARSABLE:
        defined = frozenset(_DEFINITION.findall(source))
        return Code(source, None, (_digest(source.strip()),), defined, frozenset())
    return Code(source, tree, statements, frozenset(binds), frozenset(uses))


def definitions(code: Code) -> Iterator[Code]:
    """Its top-level imports, functions, classes and assignments, one by one."""
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)
    for statement in code.tree.body if code.tree else ():
        if isinstance(statement, kinds):
            yield read_code(ast.unparse(statement))


def _global_references(table: symtable.SymbolTable) -> Iterator[str]:
    at_top = table.get_name() == "top" and table.get_lineno() == 0
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (at_top or symbol.is_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_references(child)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
