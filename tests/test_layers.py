"""Imports run one way."""

import ast

import pytest

from tests.commands import ROOT

ROOMS = ["clouds", "backbones", "data", "runs", "experiments", "cli"]  # each may use those before it, and loose files


def imported(path, root=ROOT):
    """The modules of ours that a file imports, as parts of their names."""
    here = path.relative_to(root).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = ["refine3d", *here][: len(here) + 2 - node.level] if node.level else []
            names = [[*package, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
        else:
            continue
        yield from (parts[1:] or ["refine3d"] for parts in names if parts[0] == "refine3d")


@pytest.mark.parametrize(
    "line",
    [
        "import refine3d.harness.cli",
        "import os, refine3d.harness.cli as commands",
        "from refine3d.harness import cli",
        "from ..harness import cli",
        "def late():\n    from ..harness.cli import main",
    ],
)
def test_every_form_of_import_is_seen(line, tmp_path):
    (tmp_path / "kernels").mkdir()
    (path := tmp_path / "kernels/fps.py").write_text(line)
    assert [parts[:2] for parts in imported(path, tmp_path)] == [["harness", "cli"]]


def floor(parts):
    name = parts[1].removesuffix(".py")
    return ROOMS.index(name) if name in ROOMS else -1


@pytest.mark.parametrize("folder", ["harness", "kernels"])
def test_a_room_uses_only_those_below_it(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for parts in imported(path):
            assert parts[0] in (folder, "kernels"), (path, parts)
            assert parts[0] == "kernels" or floor(parts) <= floor(path.relative_to(ROOT).parts), (path, parts)
