"""Errors, and their text as one plain line."""


class UsageError(Exception):
    """The command cannot go on. The message is one line for the user."""


def printable(text: str) -> str:
    """Text from a file or an exception, with no line breaks or terminal escapes."""
    return "".join(character if character.isprintable() else " " for character in text)


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {printable(first_line)}"
