"""A command's flags, which are the fields of a dataclass."""

import argparse
from collections.abc import Sequence
from typing import Any

from .. import recipes
from ..data.datasets import is_own


def parse(kind: Any, name: str, argv: Sequence[str]) -> Any:
    import tyro

    return tyro.cli(kind, args=argv, prog=f"refine3d {name}")


def parse_training(argv: Sequence[str]) -> recipes.Recipe:
    """Each recipe has flags of its own. A user's own data defaults to `plus`."""
    early = argparse.ArgumentParser("refine3d train", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe")
    early.add_argument("--data", default="")
    known = early.parse_known_args(argv)[0]
    return parse(recipes.named(known.recipe or ("plus" if is_own(known.data) else "paper")), "train", argv)
