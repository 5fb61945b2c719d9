"""A hash of what code does, which comments, docstrings, annotations and layout do not change."""

import ast
import sys
import types
from collections.abc import Iterable
from dataclasses import is_dataclass
from functools import cache

from .storage import digest

IGNORED = {"annotation", "returns", "type_comment", "kind", "ctx"}
PLAIN = (int, float, str, tuple)


@cache
def fingerprint(source: str) -> str:
    """The declarations of fields are left out too: a setting counts by its value, and only once code reads it."""
    return digest(_meaning(ast.parse(source)))


@cache
def attributes_in(source: str) -> frozenset[str]:
    return frozenset(node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))


def _meaning(node: object, parent: object = None) -> object:
    if isinstance(node, list):
        return [_meaning(child, parent) for child in node if not _is_idle(child, parent)]
    if not isinstance(node, ast.AST):
        return repr(node)
    parts = {name: _meaning(value, node) for name, value in ast.iter_fields(node) if name not in IGNORED}
    return [type(node).__name__, {name: part for name, part in parts.items() if part not in ([], "None")}]


def _is_idle(node: object, parent: object) -> bool:
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    settings = isinstance(parent, ast.ClassDef) and any(
        "kw_only" in ast.unparse(each) for each in parent.decorator_list
    )
    return docstring or (settings and isinstance(node, ast.AnnAssign))


def foreign(things: Iterable[object], ours: dict[str, object]) -> tuple[list[object], set[str]]:
    """What a user's program has put among these functions and classes, and the names that it reads.

    `ours` is the method's namespace. Such code may have no file, so its bytecode stands for it, together with
    whatever it uses of its own module.
    """
    described: list[object] = []
    names: set[str] = set()
    seen: set[int] = set()

    def describe(code: types.CodeType, function: types.FunctionType) -> None:
        constants = [each for each in code.co_consts if each != function.__doc__]
        described.append([code.co_code.hex(), code.co_names, [_plain(each) for each in constants]])
        names.update(code.co_names)
        for inner in constants:
            if isinstance(inner, types.CodeType):
                describe(inner, function)
        for used in map(function.__globals__.get, code.co_names):
            described.append(_plain(used))
            if getattr(used, "__module__", None) == function.__module__:
                visit(used)

    def visit(thing: object) -> None:
        if id(thing) in seen:
            return
        seen.add(id(thing))
        if isinstance(thing, type) and not _is_library(thing.__module__):
            for name, member in vars(thing).items():
                if not (name.startswith("__") and is_dataclass(thing)):  # those are written by `dataclass`
                    visit(member)
        elif isinstance(thing, types.FunctionType):
            home = thing.__globals__
            if not (home is ours or _is_library(home.get("__name__", ""))):
                describe(thing.__code__, thing)

    for thing in things:
        visit(thing)
    return described, names


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    return module.startswith("refine3d.") or top in sys.stdlib_module_names or top == "torch" or "namedtuple" in top


def _plain(value: object) -> str:
    return repr(value) if isinstance(value, PLAIN) else ""
