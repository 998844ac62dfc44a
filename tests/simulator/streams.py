"""Streams, events and graph capture: the rules that decide what a task depends on."""

import enum
import itertools
import threading

from simulator import tasks
from simulator.errors import Fault, Status
from simulator.tasks import Task


class CaptureMode(enum.IntEnum):
    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


class Context:
    """One device's primary context."""

    def __init__(self, device):
        self.device = device
        self.busy_streams = set()
        self.captures = []
        self.legacy_stream = Stream(self, blocking=True)

    def frontier(self):
        return set().union(*(stream.frontier for stream in self.busy_streams))

    def synchronize(self):
        tasks.run(self.frontier())
        self.busy_streams.clear()


class Event:
    def __init__(self, context):
        self.context = context
        self.frontier = set()
        self.capture = None


class Stream:
    def __init__(self, context, blocking):
        self.context = context
        self.blocking = blocking
        self.frontier = set()  # what the next task waits for
        self.capture = None

    @property
    def conflicting_captures(self):
        """The legacy stream cannot be used while a stream that it synchronises with is capturing."""
        if self is not self.context.legacy_stream:
            return []
        return [each for each in self.context.captures if any(stream.blocking for stream in each.frontiers)]

    def ordered_frontier(self):
        """The frontier, with the implicit ordering between the legacy stream and blocking streams."""
        context = self.context
        if self is context.legacy_stream:
            self.frontier.update(*[stream.frontier for stream in context.busy_streams if stream.blocking])
        elif self.blocking:
            self.frontier |= context.legacy_stream.frontier
        self.frontier = tasks.pending(self.frontier)
        context.busy_streams.add(self)
        return self.frontier

    def check_usable(self):
        for capture in self.conflicting_captures:
            capture.fail(Status.STREAM_CAPTURE_IMPLICIT, "legacy stream used while a blocking one captures")

    def _next_dependencies(self):
        self.check_usable()
        if not self.capture:
            return self.ordered_frontier()
        self.capture.check_valid()
        return self.capture.frontiers[self]

    def enqueue(self, action, eager=False):
        task = Task(action, self._next_dependencies(), eager)
        if self.capture:
            self.capture.nodes.append(task)
            self.capture.frontiers[self] = {task}
        else:
            self.frontier = {task.submit()}
        return task

    def enqueue_outside_capture(self, action):
        """Eager work that stands for whatever the stream will be given next, and is never an error."""
        self.frontier = {Task(action, self.ordered_frontier(), eager=True).submit()}

    def record(self, event):
        if event.context is not self.context:
            raise Fault(Status.INVALID_HANDLE, "an event was recorded on another device's stream")
        event.frontier, event.capture = set(self._next_dependencies()), self.capture

    def wait(self, event):
        if event.capture and event.capture is not self.capture:
            event.capture.admit(self)
        elif self.capture and not event.capture:
            self.capture.fail(Status.STREAM_CAPTURE_ISOLATION, "a capturing stream waited for outside work")
        self._next_dependencies().update(event.frontier)

    def synchronize(self):
        if self.capture:
            self.capture.fail(Status.STREAM_CAPTURE_UNSUPPORTED, "the host waited for a capturing stream")
        tasks.run(self._next_dependencies())


class Capture:
    _ids = itertools.count(1)

    def __init__(self, origin, mode):
        self.id = next(self._ids)
        self.origin = origin
        self.mode = mode
        self.thread = threading.get_ident()
        self.nodes = []
        self.frontiers = {}  # of each stream that has joined
        self.valid = True
        self.ended = False
        self.admit(origin)
        origin.context.captures.append(self)

    def fail(self, status, message):
        self.valid = False
        raise Fault(status, message)

    def check_valid(self):
        if not self.valid:
            raise Fault(Status.STREAM_CAPTURE_INVALIDATED, "an earlier error ended the capture")

    def admit(self, stream):
        if self.ended:
            raise Fault(Status.CAPTURED_EVENT, "a stream waited for an event of a capture that has ended")
        if stream is stream.context.legacy_stream:
            self.fail(Status.STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture")
        if stream.capture:
            self.fail(Status.STREAM_CAPTURE_MERGE, "a stream waited for an event of another capture")
        stream.capture = self
        self.frontiers[stream] = set()

    def forbids_unsafe_calls(self, thread_mode):
        if CaptureMode.RELAXED in (thread_mode, self.mode):
            return False
        return self.thread == threading.get_ident() or thread_mode == self.mode == CaptureMode.GLOBAL

    def end(self):
        self.ended = True
        self.origin.context.captures.remove(self)
        for stream in self.frontiers:
            stream.capture = None
        self.check_valid()
        joined = set(tasks.with_dependencies(self.frontiers[self.origin]))
        if any(node not in joined and not node.eager for node in self.nodes):
            raise Fault(Status.STREAM_CAPTURE_UNJOINED, "a forked stream did not rejoin the capture")

    def replay(self, stream):
        start = stream.enqueue(lambda: None)
        copies = {}
        for node in self.nodes:
            dependencies = {start, *(copies[dependency] for dependency in node.dependencies)}
            copies[node] = Task(node.action, dependencies, node.eager).submit()
        stream.frontier.update(copies.values())
