"""Imports run one way."""

import ast
import sys

import pytest

from tests.commands import ROOT, run

# Each may use those before it, and loose files.
ROOMS = ["clouds", "backbones", "data", "recipes", "runs", "model", "api", "experiments", "cli"]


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


def test_the_kernels_use_nothing_else_of_ours():
    assert {parts[0] for path in (ROOT / "kernels").rglob("*.py") for parts in imported(path)} == {"kernels"}


def test_a_room_uses_only_those_below_it():
    for path in (ROOT / "harness").rglob("*.py"):
        here = path.relative_to(ROOT).parts
        for parts in imported(path):
            assert parts[0] not in ("demo", "prompts"), (path, parts)
            assert parts[0] != "renders" or floor(here) >= ROOMS.index("model"), (path, parts)
            assert parts[0] != "harness" or floor(parts) <= floor(here), (path, parts)
            assert parts[0] == "harness" or here[1] != "clouds", (path, parts)


def loaded(program):
    """The modules that a fresh process holds after it."""
    return run(sys.executable, "-c", f"import sys\n{program}\nprint(*sys.modules)", cwd=ROOT).split()


def test_the_method_imports_only_the_kernels():
    assert {name.split(".")[1] for name in loaded("import refine3d") if name.startswith("refine3d.")} == {"kernels"}


def test_the_readers_of_clouds_never_import_torch():
    names = [f"harness.clouds.{path.stem}" for path in (ROOT / "harness/clouds").glob("[!_]*.py")]
    assert {*loaded(f"import {', '.join(names)}")} & {*names, "torch", "refine3d"} == {*names}
