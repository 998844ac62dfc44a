"""Timing statements against each other."""

import statistics
import threading
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dlbridge.benchmarks import gpu
from dlbridge.benchmarks.options import Effort
from dlbridge.benchmarks.results import Clock, Timing

_MAX_CALLS = 20_000
# Few enough launches that the driver's queue never fills, which would make the host wait for the device.
_MAX_GPU_CALLS = {"host": 128, "device": 10}
_MIN_ROUNDS = 5
_SLOW_ROW_SAMPLES = 8  # a row whose rounds take this many samples' time for each route gets fewer rounds
_WARM_UP_SHARE = 8
_CLOCK_RESOLUTION = 1e-9
_LONGEST_SPIN_SECONDS = 0.05


class Stopwatch:
    """Runs an expression in a compiled loop. Each result is released on the clock, before the next call."""

    def __init__(
        self,
        statement: str,
        names: dict[str, Any],
        variables: Sequence[str],
        operands: Iterator[tuple[Any, ...]],
        on_gpu: bool,
        clock: Clock = "host",
        max_calls: int | None = None,
        threaded: bool = False,
    ) -> None:
        """Each call gets the next of `operands` as its `variables`."""
        # The collector is off, as always in timeit. Unpacking is left out where it can be.
        self._operands = operands if len(variables) > 1 else (only for (only,) in operands)
        self._names = dict(names)
        self._timer = timeit.Timer(f"for {', '.join(variables)} in _batch: {statement}", globals=self._names)
        self._on_gpu, self._clock, self._threaded = on_gpu, clock, threaded
        usual_max = _MAX_GPU_CALLS[clock] if on_gpu else _MAX_CALLS
        self._max_calls = min(usual_max, max_calls or usual_max)
        self._calls = 1
        self._host_samples: list[float] = []
        self._device_samples: list[float] = []
        self._enqueue_seconds = 0.0
        self.error: Exception | None = None

    def _prepare(self, calls: int) -> None:
        self._names["_batch"] = list(islice(self._operands, calls))
        if self._on_gpu:
            gpu.synchronize()

    def _run(self, calls: int) -> float:
        self._prepare(calls)
        return max(self._timer.timeit(1), _CLOCK_RESOLUTION) / calls

    def calibrate(self, sample_seconds: float) -> None:
        """Warm up, and choose how many calls make a sample."""
        for _ in range(2):
            per_call = self._run(self._calls)
            self._calls = max(1, min(int(sample_seconds / per_call), self._max_calls))
        self._enqueue_seconds = per_call * self._calls

    def sample(self) -> None:
        if self._threaded:
            _let_other_threads_sleep()
        # The route before this one has had the CPU's caches, which large arrays take several calls to refill.
        if warm_up := self._calls if self._threaded else self._calls // _WARM_UP_SHARE:
            self._run(warm_up)
        if self._clock == "host":
            self._host_samples.append(self._run(self._calls))
            return
        self._prepare(self._calls)
        seconds = gpu.device_seconds(
            lambda: self._host_samples.append(self._timer.timeit(1) / self._calls), 2 * self._enqueue_seconds
        )
        self._device_samples.append(max(seconds, _CLOCK_RESOLUTION) / self._calls)

    @property
    def host(self) -> Timing | None:
        return summarize(self._host_samples)

    @property
    def device(self) -> Timing | None:
        return summarize(self._device_samples)


def _is_running(thread: Path) -> bool:
    with suppress(OSError):  # it has ended
        return (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
    return False


def _let_other_threads_sleep() -> None:
    """Those of OpenMP and BLAS spin for milliseconds after their work, on cores that the next route needs."""
    own, deadline = str(threading.get_native_id()), time.perf_counter() + _LONGEST_SPIN_SECONDS
    for thread in Path("/proc/self/task").iterdir():
        while thread.name != own and _is_running(thread) and time.perf_counter() < deadline:
            time.sleep(0.0005)


def summarize(samples: Sequence[float]) -> Timing | None:
    if len(samples) < 2:
        return None
    lower, median, upper = statistics.quantiles(samples, method="inclusive")
    return Timing(median, lower, upper)


def interleave(watches: Sequence[Stopwatch], effort: Effort) -> None:
    """Sample each in turn, so that drift falls on all alike. One that raises drops out with its error."""

    def take_turns(done: int, calibrating: bool) -> None:
        first = done // 2 % len(watches)
        order = (*watches[first:], *watches[:first])
        # Rotation alone would let each route always inherit the same one's caches.
        for watch in reversed(order) if done % 2 else order:
            try:
                if watch.error is None:
                    watch.calibrate(effort.sample_seconds) if calibrating else watch.sample()
            except Exception as error:
                watch.error = error

    if not watches:
        return
    take_turns(0, calibrating=True)
    budget = effort.rounds * effort.sample_seconds * _SLOW_ROW_SAMPLES * len(watches)
    deadline = time.perf_counter() + budget
    for done in range(effort.rounds):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        take_turns(done, calibrating=False)
