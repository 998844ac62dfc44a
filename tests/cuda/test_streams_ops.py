"""An op runs on its result's stream, behind the other operands' streams and ahead of their later work."""

import pytest
from races import DIRECTIONS, DlpackOnly, full, holds
from simulator.driver import HOST_WAIT

import dlbridge as db

pytestmark = pytest.mark.parametrize(("lead", "other"), DIRECTIONS)


@pytest.fixture
def streams(cuda, lead, other):
    """A new current stream for each framework, with the kernel already loaded."""
    streams = {lead: cuda.stream(lead), other: cuda.stream(other)}
    with cuda.using(streams[lead]), cuda.using(streams[other]):
        warm = full(cuda, lead, 0)
        db.add(warm, warm)
        db.add(warm, warm, out=warm)
        cuda.synchronize()
        yield streams


@pytest.mark.parametrize("late", ["lead", "other"])
def test_op_waits_for_queued_writes(cuda, streams, lead, other, late):
    operands = {lead: full(cuda, lead, 1), other: full(cuda, other, 1)}
    writer = lead if late == "lead" else other
    with cuda.hold(streams[writer]):
        cuda.fill(operands[writer], 2)
        seen = cuda.snapshot(db.add(operands[lead], operands[other]))
    assert holds(cuda, seen, 3)


def test_later_write_to_an_operand_waits_for_the_op(cuda, streams, lead, other):
    a, b = full(cuda, lead, 1), full(cuda, other, 2)
    with cuda.hold(streams[lead]):
        result = db.add(a, b)
        cuda.fill(b, 10)
    assert holds(cuda, result, 3)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, db.from_dlpack, DlpackOnly], ids=["array", "Tensor", "unknown"]
)
def test_dropped_operand_survives_pool_reuse(cuda, streams, lead, other, wrap):
    a, b, tens = full(cuda, lead, 1), wrap(full(cuda, other, 2)), full(cuda, other, 10)
    with cuda.hold(streams[lead]):
        result = db.add(a, b)
        del b
        reuses = [cuda.snapshot(tens) for _ in range(8)]
    assert holds(cuda, result, 3)
    assert holds(cuda, reuses[0], 10)


def test_out_decides_the_stream(cuda, streams, lead, other):
    a, out = full(cuda, other, 1), full(cuda, lead, 0)
    with db.trace() as events, cuda.hold(streams[lead]):
        cuda.fill(out, 10)
        db.add(a, a, out=out)
    assert holds(cuda, out, 2)
    (launch,) = (event for event in events if event.kind == "launch")
    assert launch.what.endswith(f"stream {cuda.handle(streams[lead]):#x}")


def test_tensor_with_its_own_stream_leads_on_it(cuda, streams, lead, other):
    own, a, b = cuda.stream(other), full(cuda, lead, 0), full(cuda, other, 2)
    with cuda.hold(streams[lead]):
        cuda.fill(a, 1)
        result = db.add(db.from_dlpack(a, stream=own), b)
        seen = cuda.snapshot(db.convert(result, other))
    assert result.stream == cuda.handle(own)
    assert holds(cuda, seen, 3)


@pytest.mark.simulator_only
def test_op_never_blocks_the_host(cuda, streams, lead, other):
    a, b = full(cuda, lead, 1), full(cuda, other, 2)
    with cuda.driver_calls() as calls:
        db.add(a, b)
    assert calls.count("cuStreamWaitEvent") == 2
    assert HOST_WAIT not in calls


@pytest.mark.simulator_only
def test_op_on_one_stream_only_launches(cuda, lead, other):
    a, b = full(cuda, lead, 1), full(cuda, other, 2)
    db.add(a, b)
    with cuda.driver_calls() as calls:
        db.add(a, b)
    assert [call for call in calls if not call.startswith("cuCtx")] == ["cuLaunchKernel"]
