"""The code that is released with a user's own model."""

from __future__ import annotations

import ast
import inspect
import re
import symtable
from collections.abc import Callable
from pathlib import Path

from mixmin.errors import PrivacyRefusal
from mixmin.progress import log

_RUNS = (ast.For, ast.While, ast.With, ast.Expr)
_PATH = re.compile(r"(~?/|[A-Za-z]:\\)[\w.]")


def model_code(factory: Callable[..., object], name: str) -> str:
    """A file that holds the model alone.

    Guarantee: of the user's file it has only the definition of `name` and the top-level imports, functions,
    classes and constants that this refers to, directly or not. It has no comment.
    """
    if factory.__module__ == "__main__":
        raise _refusal("the script that is running", "is not a model's file")
    file = Path(inspect.getfile(inspect.unwrap(factory)))
    statements = [
        (node, symtable.symtable(ast.unparse(node), file.name, "exec"))
        for node in ast.parse(file.read_bytes()).body
        if not _does_nothing_on_import(node)
    ]
    # What such a line does to the model cannot be told, so it can be neither shipped nor left out.
    if running := [node for node, scope in statements if isinstance(node, _RUNS) or not _defined(scope)]:
        raise _refusal(file, f"does more than define things, in line {running[0].lineno}")
    defined = {one for _, scope in statements for one in _defined(scope)}
    if name not in defined:
        raise _refusal(file, f"does not define {name} under that name")
    needed = {name, "annotations"}
    while (
        more := {one for _, scope in statements if _defined(scope) & needed for one in _used(scope)} - needed
    ):
        needed |= more
    kept = ast.Module([node for node, scope in statements if _defined(scope) & needed], [])
    for node in ast.walk(kept):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _PATH.match(node.value):
            raise _refusal(file, f"gives the model a path, in line {node.lineno}")
    log.info("The release ships this code from %s: %s", file, ", ".join(sorted(needed & defined)))
    return ast.unparse(kept) + "\n"


def _does_nothing_on_import(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    return is_docstring or (is_main and not getattr(node, "orelse", None))


def _defined(scope: symtable.SymbolTable) -> set[str]:
    return {one.get_name() for one in scope.get_symbols() if one.is_assigned() or one.is_imported()}


def _used(scope: symtable.SymbolTable) -> set[str]:
    """The top-level names that a statement reads, and does not set itself."""
    read = {one.get_name() for one in scope.get_symbols() if one.is_global() and one.is_referenced()}
    return (read - _defined(scope)).union(*map(_used, scope.get_children()))


def _refusal(file: Path | str, why: str) -> PrivacyRefusal:
    return PrivacyRefusal(
        f"model.name: a model's code is published with it, and {file} {why}; put the model in a file of its "
        "own, with only imports, functions, classes and constants, and name it as FILE.py:factory"
    )
