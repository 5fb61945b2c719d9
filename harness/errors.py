"""The failures that a command turns into a message instead of a traceback."""

import errno


class UserError(Exception):
    """A mistake in a file or a setting. The message names the cause and the remedy."""


def message(error: BaseException) -> str | None:
    """None for a failure that is a fault of ours."""
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "out of memory" in str(error)):
        where = "The GPU" if isinstance(error, RuntimeError) else "This machine"
        return f"{where} ran out of memory. Stop other programs, or lower --batch-size, --views or --points."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk is full at {error.filename}. Free some room, and the same command carries on."
    return str(error) if isinstance(error, UserError | OSError) else None
