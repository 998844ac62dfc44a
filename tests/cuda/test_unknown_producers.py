"""A producer with no adapter is asked for a stream in a way that leaves its graph capture alone."""

import numpy as np
import pytest
from races import full, holds

import dlbridge as db


class Producer:
    """An array of a framework that works on `stream`, and does just what the protocol asks of it."""

    def __init__(self, cuda, x, stream):
        self._cuda, self._tensor, self._stream = cuda, db.from_dlpack(x), stream

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if stream != -1 and (stream or 1) != (self._cuda.handle(self._stream) or 1):
            self._cuda.order(self._stream, stream or 1)
        return self._tensor.__dlpack__(stream=-1, max_version=max_version)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("use", [lambda x, out: db.add(x, 1.0, out=out), lambda x, out: db.to_cupy(x)])
def test_its_own_capture_goes_on_and_the_advice_works(cuda, blocking, use):
    x, out = full(cuda, "cupy", 1), full(cuda, "torch", 0)
    db.add(x, 1.0, out=out)
    with cuda.capture("torch", blocking) as graph:
        array = Producer(cuda, x, graph.stream)
        with pytest.raises(BufferError, match=r"from_dlpack\(x, stream=s\)"):
            use(array, out)
        db.add(db.from_dlpack(array, stream=graph.stream), 1.0, out=out)
    cuda.fill(x, 5)
    graph.replay()
    assert holds(cuda, out, 6)
    assert holds(cuda, db.add(Producer(cuda, x, cuda.stream("cupy")), 1.0), 6)


def test_it_may_enter_another_frameworks_capture(cuda):
    x, y, own = full(cuda, "cupy", 1), full(cuda, "torch", 2), cuda.stream("cupy")
    db.add(y, x)
    with cuda.capture("torch") as graph:
        result = db.add(y, Producer(cuda, x, own))
    graph.replay()
    assert holds(cuda, result, 3)


def test_op_waits_for_its_queued_write(cuda):
    x, y, own = full(cuda, "cupy", 0), full(cuda, "torch", 2), cuda.stream("cupy")
    db.add(y, x)
    with cuda.hold(own):
        with cuda.using(own):
            cuda.fill(x, 1)
        result = db.add(y, Producer(cuda, x, own))
    assert holds(cuda, result, 3)


@pytest.mark.parametrize("error", [BufferError, ValueError, NotImplementedError, AssertionError])
def test_producer_that_knows_only_the_default_stream(cuda, error):
    class DefaultOnly(Producer):
        def __dlpack__(self, *, stream=None, max_version=None, copy=None):
            if stream is not None:
                raise error("only stream=None is supported")
            return super().__dlpack__(max_version=max_version)

    read_only = db.broadcast_to(db.from_dlpack(cuda.cupy(np.ones(1, np.float32))), (4,))
    tensor = db.from_dlpack(DefaultOnly(cuda, read_only, 0))
    assert read_only.readonly and tensor.readonly and holds(cuda, tensor, 1)


@pytest.mark.simulator_only
def test_one_stream_serves_every_call(cuda):
    array = Producer(cuda, full(cuda, "cupy", 1), cuda.stream("cupy"))
    with cuda.driver_calls() as calls:
        for _ in range(20):
            db.from_dlpack(array)
    assert calls.count("cuStreamCreate") <= 1
