"""Results go to standard output and all else to standard error. A reader that has gone stops no work."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO


def tell(line: str, stream: TextIO | None = None) -> bool:
    """Print a result. False where nobody read it."""
    stream = stream or sys.stdout
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def say(message: str) -> None:
    tell(message, sys.stderr)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """A bar that shows only on a terminal, and only for work that takes a moment."""
    from tqdm import tqdm

    return tqdm(items, description, leave=False, disable=None, delay=0.5, **options)
