"""Exchange, ops and release during graph capture: nothing ends the capture, and replays are right."""

import gc
import weakref

import numpy as np
import pytest
from races import DIRECTIONS, SIZE, DlpackOnly, full, holds, over

import dlbridge as db

both_ways = pytest.mark.parametrize(("capturing", "other"), DIRECTIONS)


def replays_give(cuda, graph, x, result, expected):
    """Replay with two values in the input `x`. `expected` maps each to the result's."""
    for value in (3, 5):
        cuda.fill(x, value)
        cuda.synchronize()
        graph.replay()
        if not holds(cuda, result, expected(value)):
            return False
    return True


@both_ways
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("capturing_first", [True, False])
def test_op_on_mixed_operands_is_captured(cuda, capturing, other, blocking, capturing_first):
    x, y = full(cuda, capturing, 0), full(cuda, other, 1)
    operands = (x, y) if capturing_first else (y, x)
    with cuda.capture(capturing, blocking) as graph:
        result = db.add(*operands)
    assert type(result) is type(operands[0])
    assert replays_give(cuda, graph, x, result, lambda value: value + 1)


@both_ways
def test_out_of_the_other_framework_is_written_by_the_replay(cuda, capturing, other):
    x, out = full(cuda, capturing, 1), full(cuda, other, 0)
    with cuda.capture(capturing) as graph:
        db.add(x, x, out=out)
    assert holds(cuda, out, 0)
    assert replays_give(cuda, graph, x, out, lambda value: 2 * value)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_kernel_may_first_be_loaded_inside_a_capture(cuda, framework):
    x, offset = full(cuda, framework, 0), float(len(framework))
    with cuda.capture(framework) as graph:
        result = db.fuse(lambda x: x * x + offset)(x)
    assert replays_give(cuda, graph, x, result, lambda value: value * value + offset)


def test_reduction_with_a_workspace_replays(cuda):
    x = cuda.torch(np.zeros(64 * SIZE, np.float32))
    with cuda.capture("torch") as graph:
        total = db.sum(x)
    assert replays_give(cuda, graph, x, total, lambda value: value * 64 * SIZE)


@both_ways
def test_operand_that_overlaps_out_is_copied_by_each_replay(cuda, capturing, other):
    x = full(cuda, capturing, 0)
    shifted, out = db.from_dlpack(db.convert(x, other))[:-1], db.from_dlpack(x)[1:]
    with cuda.capture(capturing) as graph:
        db.add(shifted, 1.0, out=out)
    assert replays_give(cuda, graph, x, out, lambda value: value + 1)


def test_cupy_work_inside_a_torch_capture(cuda):
    x = full(cuda, "torch", 0)
    with db.share_memory_pool(), cuda.capture("torch") as graph, db.shared_stream():
        doubled = db.to_cupy(db.add(x, x))
        result = db.to_torch(cuda.snapshot(doubled))
        del doubled
    assert replays_give(cuda, graph, x, result, lambda value: 2 * value)


@both_ways
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("copy", [False, True])
def test_hand_over_out_of_a_capture_is_refused_and_the_capture_goes_on(
    cuda, capturing, other, blocking, copy
):
    x = full(cuda, capturing, 0)
    with cuda.capture(capturing, blocking) as graph:
        with pytest.raises(BufferError, match=r"shared_stream\(\)"):
            db.convert(x, other, copy=copy)
        result = cuda.snapshot(x)
    assert replays_give(cuda, graph, x, result, lambda value: value)


@both_ways
@pytest.mark.parametrize("copy", [False, True])
def test_hand_over_into_a_capture(cuda, capturing, other, copy):
    x = full(cuda, other, 0)
    with cuda.capture(capturing) as graph:
        result = cuda.snapshot(db.convert(x, capturing, copy=copy))
    assert replays_give(cuda, graph, x, result, lambda value: value)


@pytest.mark.parametrize("wrap", [lambda x: x, DlpackOnly], ids=["array", "unknown"])
def test_release_across_the_boundary_is_put_off_until_the_capture_ends(cuda, wrap):
    x, y = full(cuda, "cupy", 1), full(cuda, "torch", 0)
    alive, stream = weakref.ref(x), cuda.stream("torch")
    with cuda.using(stream):
        shared = db.to_torch(wrap(over(x)))
    del x
    with cuda.capture("torch", stream=stream) as graph:
        result = cuda.snapshot(y)
        del shared
        gc.collect(1)
        assert alive() is not None
    for _ in range(2):  # an unknown producer is first given an event, and then let go
        cuda.synchronize()
        gc.collect(1)
    assert alive() is None
    assert replays_give(cuda, graph, y, result, lambda value: value)


@pytest.mark.parametrize("blocking", [False, True])
def test_unrelated_releases_leave_a_capture_alone(cuda, blocking):
    x = full(cuda, "torch", 0)
    with cuda.using(cuda.stream("cupy")):
        unrelated = [
            db.to_cupy(full(cuda, "torch", 1)),
            db.to_cupy(DlpackOnly(x)),
            db.from_dlpack(DlpackOnly(x), copy=True),
        ]
    with cuda.capture("torch", blocking) as graph:
        unrelated.clear()
        result = cuda.snapshot(x)
    assert replays_give(cuda, graph, x, result, lambda value: value)


def test_work_outside_a_capture_leaves_it_alone(cuda):
    x, outside = full(cuda, "torch", 0), full(cuda, "cupy", 7)
    standalone = db.from_dlpack(DlpackOnly(outside), copy=True)
    with cuda.using(cuda.stream("cupy")), cuda.capture("torch") as graph:
        on_host = db.to_numpy(outside, device="cpu", copy=None)
        copy = db.from_dlpack(standalone, copy=True)
        result = cuda.snapshot(x)
    assert (on_host == 7).all() and holds(cuda, copy, 7)
    assert replays_give(cuda, graph, x, result, lambda value: value)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_copies_with_the_host_are_refused_and_the_capture_goes_on(cuda, framework):
    x = full(cuda, framework, 0)
    with cuda.capture(framework) as graph:
        with pytest.raises(BufferError, match="captur"):
            db.to_numpy(x, device="cpu", copy=None)
        with pytest.raises(BufferError, match="captur"):
            db.convert(np.ones(3), framework, device="cuda:0", copy=None)
        result = cuda.snapshot(x)
    assert replays_give(cuda, graph, x, result, lambda value: value)
