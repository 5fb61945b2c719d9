"""Calls functions in long-lived other processes: several at once, and a library that crashes takes only its call."""

import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from types import ModuleType
from typing import Any

# One thread each. And glibc keeps small freed arrays, since faulting their pages in again takes a fifth of the time.
SETTINGS = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
SETTINGS |= {"MALLOC_TRIM_THRESHOLD_": str(2**26), "MALLOC_MMAP_THRESHOLD_": str(2**24)}
IDLE: dict[int, list[Any]] = defaultdict(list)  # by their parent, so that a fork gets its own


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """What the function returns or raises there, or None if the process died of it. Threads do not wait in line."""
    job, worker = pickle.dumps((function, arguments), protocol=5), _take()
    try:
        worker.stdin.write(job)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except BaseException as error:  # after an interruption too, or the next call would get this one's answer
        worker.kill()
        worker.communicate()
        if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
            return None
        raise
    IDLE[os.getpid()].append(worker)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _take() -> Any:
    """An idle worker, or this file as a script, since multiprocessing would run the user's own script again."""
    try:
        while (worker := IDLE[os.getpid()].pop()).poll() is not None:
            worker.communicate()
        return worker
    except IndexError:
        environment = os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        return Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)


if __name__ == "__main__":
    for package, depth in ("refine3d", 2), ("refine3d.harness.clouds", 0):  # empty, for the real ones import torch
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(Path(__file__).parents[depth])]
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among them
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error
        pickle.dump(answer, replies, protocol=5)
        replies.flush()
