"""The one exception that a command turns into a message instead of a traceback."""


class UserError(Exception):
    """A mistake in a file or a setting. The message names the cause and the remedy."""
