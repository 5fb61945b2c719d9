"""The failures that a command turns into a message instead of a traceback."""

import errno
import re

NO_MEMORY = re.compile("allocate memory|not enough memory|bad.alloc")  # as torch, C++ and the system put it


class UserError(Exception):
    """A mistake in a file or a setting. The message names the cause and the remedy."""


def message(error: BaseException) -> str | None:
    """None for a failure that is a fault of ours."""
    on_gpu = isinstance(error, RuntimeError) and "out of memory" in str(error)
    on_host = isinstance(error, RuntimeError | OSError) and NO_MEMORY.search(str(error))
    if on_gpu or on_host or isinstance(error, MemoryError):
        where = "The GPU" if on_gpu else "This machine"
        return f"{where} ran out of memory. Stop other programs, or lower --batch-size, --views or --points."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk is full at {error.filename}. Free some room, and the same command carries on."
    of_a_loss = isinstance(error, ValueError) and str(error).startswith("extra_loss")  # the method has no UserError
    return str(error) if of_a_loss or isinstance(error, UserError | OSError) else None
