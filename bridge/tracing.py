"""`trace()`: a record of every share, copy, stream wait and launch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

Kind = Literal["share", "copy", "wait", "launch", "trace"]


class Event(NamedTuple):
    kind: Kind
    what: str
    nbytes: int = 0
    reason: str = ""

    def __str__(self) -> str:
        size = f", {self.nbytes:,} bytes" if self.nbytes else ""
        return f"{self.kind:<6} {self.what}{size}" + (f" ({self.reason})" if self.reason else "")


class Trace(list[Event]):
    """A list of events that prints one to a line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


# Compiled code tests this list before it builds an event, so tracing costs one branch when off.
listeners: list[Callable[[Event], None]] = []


def emit(kind: Kind, what: str, nbytes: int = 0, reason: str = "") -> None:
    event = Event(kind, what, nbytes, reason)
    for listener in tuple(listeners):
        listener(event)


@contextmanager
def trace() -> Iterator[Trace]:
    """Collect what dlbridge does inside the block, on every thread."""
    events = Trace()
    listeners.append(events.append)
    try:
        yield events
    finally:
        listeners.remove(events.append)


if os.environ.get("DLBRIDGE_TRACE", "").lower() not in ("", "0", "false", "no", "off"):
    import logging

    _logger = logging.getLogger("dlbridge")
    _logger.setLevel(logging.INFO)
    # With no logging set up, the events would go nowhere.
    _to_stderr = logging.StreamHandler()
    _to_stderr.addFilter(lambda _: not logging.getLogger().handlers)
    _logger.addHandler(_to_stderr)
    listeners.append(lambda event: _logger.info("%s", event))
