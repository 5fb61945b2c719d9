"""Calls functions in one long-lived second process, so that a library that crashes takes only that call with it."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from types import ModuleType
from typing import Any

LOCK = threading.Lock()


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """What the function returns there, or None if the process died of it."""
    with LOCK:
        if _worker(os.getpid()).poll() is not None:
            _worker.cache_clear()
        worker = _worker(os.getpid())
        try:
            os.write(worker.stdin.fileno(), pickle.dumps((function, arguments)))
            return pickle.load(worker.stdout)
        except BaseException as error:  # after an interruption too, or the next call would get this one's answer
            worker.kill()
            worker.wait()
            if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise


@cache
def _worker(parent: int) -> Any:
    """This file as a script, since multiprocessing would run the user's own script again. A fork gets its own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)


if __name__ == "__main__":
    for package, depth in ("refine3d", 2), ("refine3d.harness.clouds", 0):  # empty, for the real ones import torch
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(Path(__file__).parents[depth])]
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among them
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), replies, protocol=5)
        replies.flush()
