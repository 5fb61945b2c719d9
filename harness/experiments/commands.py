"""A command and its flags, which are the fields of a dataclass."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from ..data.datasets import is_own_folder
from ..runs import Results, inference
from ..settings import Source


class Command(NamedTuple):
    function: Callable[[Any], Results | None]
    recipes: dict[str, type[Source]]  # its settings under each --recipe; the first is the default

    def parse(self, name: str, argv: Sequence[str]) -> Any:
        import tyro

        early = argparse.ArgumentParser(f"refine3d {name}", add_help=False, allow_abbrev=False)
        early.add_argument("--recipe", choices=list(self.recipes))
        early.add_argument("--data", default="")
        known = early.parse_known_args(argv)[0]
        recipe = known.recipe or ("plus" if is_own_folder(known.data) else "")
        kind = self.recipes.get(recipe, next(iter(self.recipes.values())))
        markers = [tyro.conf.PositionalRequiredArgs] if issubclass(kind, inference.Files) else []
        parsed = tyro.cli(kind, args=argv, prog=f"refine3d {name}", config=markers)

        # tyro passes every field, but a run's or a backbone's defaults must give way only to what the user wrote.
        flags = {word.partition("=")[0][2:].replace("-", "_") for word in argv if word.startswith("--")}
        stated = [
            field.name for field in fields(kind) if {field.name, f"no_{field.name}"} & flags or field.name == "files"
        ]
        return kind(**{name: getattr(parsed, name) for name in stated})
