"""The error that ends a command."""


class UsageError(Exception):
    """The command cannot go on. The message is one line for the user."""
