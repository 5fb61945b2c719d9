"""Imports run one way."""

import ast

import pytest

from tests.commands import ROOT

ROOMS = ["clouds", "backbones", "data", "runs", "experiments", "cli"]  # each may use those before it, and loose files


def imported(path):
    """The modules of ours that a file imports, as parts of their names."""
    here = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("refine3d")):
            parts = (node.module or "").removeprefix("refine3d").strip(".").split(".")
            base = [*here[: len(here) + 1 - node.level] * bool(node.level), *filter(None, parts)]
            yield from ([*base, alias.name] for alias in node.names)


def floor(parts):
    name = parts[1].removesuffix(".py")
    return ROOMS.index(name) if name in ROOMS else -1


@pytest.mark.parametrize("folder", ["harness", "kernels"])
def test_a_room_uses_only_those_below_it(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for parts in imported(path):
            assert parts[0] in (folder, "kernels"), (path, parts)
            assert parts[0] == "kernels" or floor(parts) <= floor(path.relative_to(ROOT).parts), (path, parts)
