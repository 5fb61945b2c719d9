"""Progress and remarks go to standard error, so that standard output holds only results."""

import sys
from collections.abc import Iterable
from typing import Any


def say(message: str) -> None:
    print(message, file=sys.stderr)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """A bar that shows only on a terminal, and only for work that takes a moment."""
    from tqdm import tqdm

    return tqdm(items, description, leave=False, disable=None, delay=0.5, **options)
