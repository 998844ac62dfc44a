"""The races of a hand-over, staged behind a gate. Each returns whether the consumer saw the right values.

`route(x)` hands `x` over, and runs with the producer's and the consumer's streams both current.
"""

import cupy
import numpy as np

import dlbridge as db

SIZE = 1024
DIRECTIONS = (("torch", "cupy"), ("cupy", "torch"))
_REUSES = 8  # a real pool may prefer other free blocks
_ATTEMPTS = 5


def full(cuda, framework, value, device=0):
    return cuda.array(framework, np.full(SIZE, value, np.float32), device)


def over(x):
    """A CuPy array whose allocation keeps the CuPy array `x` alive, so that a weak reference can watch it."""
    memory = cupy.cuda.UnownedMemory(x.data.ptr, x.nbytes, [x], x.data.device_id)
    return cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, 0))


def holds(cuda, x, value):
    cuda.synchronize()
    return bool((cuda.read(x) == value).all())


def sees_late_write(cuda, source, producer, consumer, route):
    """The producer's write is still queued when the consumer starts to read."""
    with cuda.using(producer), cuda.using(consumer):
        x = full(cuda, source, 0)
        with cuda.hold(producer):
            cuda.fill(x, 1)
            shared = route(x)
            seen = cuda.snapshot(shared)
        return holds(cuda, seen, 1)


def survives_pool_reuse(cuda, source, producer, consumer, route, drop=list.clear):
    """The consumer's read is still queued when `drop` lets go of the memory and its pool reuses it."""
    with cuda.using(producer), cuda.using(consumer):
        other = full(cuda, source, 2)
        references = [route(full(cuda, source, 1))]
        with cuda.hold(consumer):
            seen = cuda.snapshot(references[0])
            drop(references)
            reuses = [cuda.snapshot(other) for _ in range(_REUSES)]
        return holds(cuda, seen, 1) and holds(cuda, reuses[0], 2)


def allocated_aside(cuda, source, *values):
    """Arrays allocated on a stream of their own, and a function that reuses what is free there."""
    side = cuda.stream(source)
    with cuda.using(side):
        other, arrays = full(cuda, source, -1), [full(cuda, source, value) for value in values]

    def reuse():
        with cuda.using(side):
            return [cuda.snapshot(other) for _ in range(_REUSES)]

    return arrays, reuse


def survives_reuse_aside(cuda, source, producer, consumer, route):
    """survives_pool_reuse, for a block that neither of the two streams allocated."""
    references, reuse = allocated_aside(cuda, source, 1)
    with cuda.using(producer), cuda.using(consumer):
        references.append(route(references.pop()))
        with cuda.hold(consumer):
            seen = cuda.snapshot(references.pop())
            reuses = reuse()
        return holds(cuda, seen, 1) and holds(cuda, reuses[0], -1)


def on_new_streams(race, cuda, source, target, route, **keywords):
    return race(cuda, source, cuda.stream(source), cuda.stream(target), route, **keywords)


def is_lost(race, cuda, source, target, route):
    """Two real streams may share a hardware queue, which orders them by luck; hence several attempts."""
    return not all(on_new_streams(race, cuda, source, target, route) for _ in range(_ATTEMPTS))


class DlpackOnly:
    """`x` as an array of a framework that dlbridge has no adapter for, and so knows no stream of.

    It orders the stream that it is asked for, unless told otherwise, and never orders a release.
    """

    def __init__(self, x, stream=None):
        self._tensor = db.from_dlpack(x)
        self._stream = stream

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        self._tensor.__dlpack__(stream=self._stream or stream)
        return self._tensor.__dlpack__(stream=-1, max_version=max_version)
