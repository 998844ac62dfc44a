"""Random programs over several streams and devices must give the values of running them in program order.

A program keeps to what dlbridge promises. Each array is used on the stream that it was made for, and of the
aliases of one buffer only the newest is used: an older one is safe again once the newer ones have gone.
"""

import contextlib
import random
from dataclasses import dataclass

import pytest
from races import full

import dlbridge as db

FRAMEWORKS = ("torch", "cupy")
STEPS, MOST_BUFFERS = 150, 6


@dataclass
class Place:
    framework: str
    device: int
    stream: object


@dataclass
class Alias:
    array: object
    place: Place


@dataclass(eq=False)
class Buffer:
    aliases: list
    value: int

    @property
    def newest(self):
        return self.aliases[-1]


class Program:
    def __init__(self, cuda, seed, convert=db.convert):
        self.cuda, self.random, self.convert = cuda, random.Random(seed), convert
        self.places = [
            Place(framework, device, stream)
            for framework in FRAMEWORKS
            for device in range(min(cuda.device_count, 2))
            for stream in (
                cuda.current_stream(framework, device),
                cuda.stream(framework, device),
                cuda.stream(framework, device),
                cuda.stream(framework, device, blocking=True),
            )
        ]
        self.places.append(Place("cupy", 0, cuda.per_thread_stream()))
        self.templates = {
            (place.framework, place.device): full(cuda, place.framework, 0, place.device)
            for place in self.places
        }
        self.step = 0
        self.buffers, self.snapshots, self.mistakes = [], [], []

    def run(self):
        """Returns the reads that gave a wrong value."""
        actions = self.write, self.hand_over, self.hand_over, self.operate, self.copy, self.observe, self.drop
        for step in range(STEPS):
            self.step = step
            if len(self.buffers) < 2 or (len(self.buffers) < MOST_BUFFERS and self.random.random() < 0.2):
                self.allocate()
            else:
                self.random.choice(actions)(self.random.choice(self.buffers))
        for buffer in self.buffers:
            self.observe(buffer)
        self.cuda.synchronize()
        for snapshot in self.snapshots:
            self.check(*snapshot)
        return self.mistakes

    @contextlib.contextmanager
    def at(self, *places):
        with contextlib.ExitStack() as stack:
            for place in places:
                stack.enter_context(self.cuda.using(place.stream))
            yield

    def pick_place(self, condition):
        return self.random.choice([place for place in self.places if condition(place)])

    def maybe_tensor(self, array):
        return db.from_dlpack(array) if self.random.random() < 0.3 else array

    def check(self, step, array, expected):
        if (values := set(self.cuda.read(array).tolist())) != {expected}:
            self.mistakes.append(f"step {step}: {values} instead of {expected}")

    def allocate(self):
        place = self.random.choice(self.places)
        with self.at(place):  # a snapshot, as an upload would wait for the stream
            array = self.cuda.snapshot(self.templates[place.framework, place.device])
        self.buffers.append(Buffer([Alias(array, place)], 0))
        self.write(self.buffers[-1])

    def write(self, buffer):
        buffer.value = self.step + 1
        with self.at(buffer.newest.place):
            self.cuda.fill(buffer.newest.array, buffer.value)

    def observe(self, buffer):
        with self.at(buffer.newest.place):
            if self.random.random() < 0.3:
                self.check(self.step, buffer.newest.array, buffer.value)
            else:
                self.snapshots.append((self.step, self.cuda.snapshot(buffer.newest.array), buffer.value))

    def converted(self, alias, place, **keywords):
        """The target's stream is its current one where it can be, and otherwise an argument."""
        implicit = place.framework != alias.place.framework and self.random.random() < 0.7
        with self.at(alias.place, *[place] * implicit):
            keywords |= {} if implicit else {"stream": place.stream}
            return Alias(self.convert(self.maybe_tensor(alias.array), place.framework, **keywords), place)

    def hand_over(self, buffer):
        place = self.pick_place(lambda place: place.device == buffer.newest.place.device)
        buffer.aliases.append(self.converted(buffer.newest, place))

    def copy(self, buffer):
        place = self.random.choice(self.places)
        alias = self.converted(buffer.newest, place, copy=True, device=f"cuda:{place.device}")
        self.buffers.append(Buffer([alias], buffer.value))

    def operate(self, first):
        place = first.newest.place
        second = self.random.choice(
            [buffer for buffer in self.buffers if self.can_meet(place, buffer.newest.place)]
        )
        value = first.value + second.value
        if value > 1 << 24:  # float32 is exact no further
            return
        out = self.random.choice([None, first, second])
        with self.at(place, second.newest.place):
            result = db.add(
                first.newest.array, self.maybe_tensor(second.newest.array), out=out and out.newest.array
            )
        if out:
            out.value = value
        else:
            self.buffers.append(Buffer([Alias(result, place)], value))

    @staticmethod
    def can_meet(first, second):
        return first is second or (first.device == second.device and first.framework != second.framework)

    def drop(self, buffer):
        """Any aliases may go, in any order, while any streams are current."""
        with self.at(self.random.choice(self.places)):
            for _ in range(self.random.randint(1, len(buffer.aliases))):
                del buffer.aliases[self.random.randrange(len(buffer.aliases))]
        if not buffer.aliases:
            self.buffers.remove(buffer)


@pytest.mark.parametrize("seed", range(40))
def test_random_program_runs_as_if_in_order(cuda, seed):
    assert Program(cuda, seed).run() == []


@pytest.mark.simulator_only
@pytest.mark.parametrize("missing", ["hand-over", "release"])
def test_the_programs_notice_a_missing_wait(cuda, missing):
    def convert(x, framework, **keywords):
        if "copy" in keywords:
            return db.convert(x, framework, **keywords)
        if missing == "release":
            db.convert(x, framework, **keywords)  # orders the hand-over, and is released before any use
        return db.convert(x, framework, stream=-1)

    assert any(Program(cuda, seed, convert).run() for seed in range(5))
