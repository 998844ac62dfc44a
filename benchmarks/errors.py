"""Errors, and their text as one plain line."""

import textwrap

_MAX_CHARACTERS = 400  # some frameworks put a C++ backtrace in the message


class UsageError(Exception):
    """The command cannot go on. The message is one line for the user."""


def printable(text: str) -> str:
    """Text from a file or an exception, with no line breaks or terminal escapes."""
    return "".join(character if character.isprintable() else " " for character in text)


def describe(error: BaseException) -> str:
    return textwrap.shorten(printable(f"{type(error).__name__}: {error}"), _MAX_CHARACTERS)
