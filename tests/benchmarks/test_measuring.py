import dataclasses
import functools
import itertools
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
from ops.ops_support import differentiate

from dlbridge.benchmarks import arrays, gpu, libraries, measuring, running, timing
from dlbridge.benchmarks.case import Case, Route, ours, stock
from dlbridge.benchmarks.options import DTYPES, LAYOUTS, SUITES, Effort, Options
from dlbridge.benchmarks.results import Work
from dlbridge.gpu import driver

BRIEF = Effort(rounds=2, sample_seconds=0)


def measure(*routes, operands="x", **keywords):
    work = Work("ops", "example", "cpu", "float32", "contiguous", 100)
    names = dict.fromkeys(operands.split(), arrays.matrix("numpy", "cpu", "float32", 100))
    return measuring.measure(Case(work, names, routes, **keywords), BRIEF)


def faults(cases):
    rows = [measuring.measure(case, BRIEF) for case in cases]
    assert rows and all(row.ours.status in ("ok", "failed", "wrong") for row in rows)
    routes = ((row.work, route) for row in rows for route in row.routes)
    return [f"{work}, {x.name}: {x.detail}" for work, x in routes if x.status in ("failed", "wrong")]


def ours_only(cases):
    return [dataclasses.replace(case, routes=case.routes[:1]) for case in cases]


def test_a_route_that_is_wrong_or_raises_is_reported_and_not_timed():
    calls = itertools.count()
    row = measure(
        ours("x"), stock("x + 1e-6"), stock("x.astype('f8')"), stock("x[1:]"), stock("1 / 0"),
        stock("x if next(calls) < 3 else [][0]"), stock("x.copy()"),
        helpers={"calls": calls}, shares=True,
    )  # fmt: skip
    assert [route.status for route in row.routes] == ["ok", *["wrong"] * 3, "failed", "failed", "ok"]
    assert all((route.timing is not None) == (route.status == "ok") for route in row.routes)
    assert row.others[3].detail == "ZeroDivisionError: division by zero"
    assert (row.ours.shared, row.others[-1].shared, row.is_broken) == (True, False, False)


@pytest.mark.parametrize(
    ("statement", "keywords"),
    [
        ("x.copy()", {"shares": True}),
        ("x", {"shares": False}),
        ("np.where(x == x.max(), np.nan, x)", {"exact": False}),
        ("np.where(x == x.max(), 0, x)", {"exact": False}),
        ("np.copyto(out[1:], x[1:])", {"exact": False, "operands": "x out"}),
        ("x", {"expected": "1 / 0"}),
    ],
)
def test_a_fault_of_ours_breaks_the_row(statement, keywords):
    assert measure(ours(statement), **keywords).is_broken


@pytest.mark.parametrize(
    ("statement", "status"),
    [("(x, y)", "ok"), ("(x, x)", "wrong"), ("(y, y)", "wrong"), ("x", "wrong"), ("(x, y, y)", "wrong")],
)
def test_each_of_several_results_is_checked(statement, status):
    assert measure(ours(statement), operands="x y", expected="(x, y)").ours.status == status


def test_an_update_must_land_in_its_operands():
    row = measure(
        ours("np.negative(x, out=x), np.negative(y, out=y)"), stock("(-x, -y)"),
        stock("np.negative(x, out=x)"), operands="x y", expected="(-x, -y)", updated=("x", "y"),
    )  # fmt: skip
    assert [route.status for route in row.routes] == ["ok", "wrong", "wrong"]


def test_masks_and_padded_labels_hold_both_kinds_of_value():
    mask = arrays.contents(arrays.matrix("numpy", "cpu", "bool", 64, "broadcast"), 1)
    labels = arrays.contents(arrays.Operand("numpy", "cpu", "int64", (3,), classes=24, padded=True), 1)
    assert set(mask) == set(labels == arrays.PADDING_LABEL) == {False, True}


def test_a_missing_library_is_absent(monkeypatch):
    monkeypatch.setitem(libraries.ALIASES, "rival", "no_such_package.module")
    imports = Route("importing", "x", setup="import no_such_package")
    row = measure(ours("x", imports.setup), stock("rival.take(x)"), imports)
    assert [route.status for route in row.routes] == ["failed", "absent", "absent"]


def test_a_threaded_route_waits_for_running_threads_and_warms_up(monkeypatch):
    log, states = [], iter([True, True])
    monkeypatch.setattr(timing, "_is_running", lambda _: next(states, False) and not log.append("running"))
    watch = timing.Stopwatch(
        "log.append(x)", {"log": log}, ["x"], itertools.repeat(("call",)), False, threaded=True
    )
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(watch.sample).result()
    assert log == ["running", "running", "call", "call"]


def test_a_thread_is_seen_to_run_or_to_have_ended():
    assert timing._is_running(Path("/proc/thread-self")) and not timing._is_running(Path("/proc/self/task/0"))


def test_half_types_join_only_a_full_run_that_names_no_dtype():
    def dtypes(**choices):
        return {case.work.dtype for case in running.wanted_cases(Options(("copies",), **choices), ["cpu"])}

    assert dtypes() == {"float32", "uint8", "float16", "bfloat16"}
    assert dtypes(quick=True) == {"float32", "uint8"}
    assert dtypes(dtypes=("float32",)) == {"float32"}


@pytest.mark.parametrize("fresh", [False, True])
def test_operands_are_reused_or_new_for_every_call(fresh):
    seen = []
    measure(ours("seen.append(x) or x"), helpers={"seen": seen}, fresh=fresh)
    assert len(set(map(id, seen))) == (len(seen) if fresh else 1) and len(seen) > 1


def test_routes_take_turns_and_release_each_result_at_once():
    log = []

    def note(name):
        log.append(name)
        result = np.empty(1)
        weakref.finalize(result, log.append, "released")
        return result

    watches = [
        timing.Stopwatch(f"note('{name}')", {"note": note}, ["x"], itertools.repeat((0,)), on_gpu=False)
        for name in "ab"
    ]
    timing.interleave(watches, BRIEF)
    assert "".join(log[::2]) == "aabb" + "ab" + "ba"
    assert set(log[1::2]) == {"released"}


def test_three_routes_run_in_every_order():
    log = []
    watches = [
        timing.Stopwatch(
            f"log.append('{name}')", {"log": log}, ["x"], itertools.repeat((0,)), False, max_calls=1
        )
        for name in "abc"
    ]
    timing.interleave(watches, Effort(rounds=6, sample_seconds=60))
    assert {tuple(log[start : start + 3]) for start in range(6, 24, 3)} == set(itertools.permutations("abc"))


def test_device_time_is_taken_behind_a_held_stream_with_inputs_rotated(monkeypatch):
    log, seen = [], set()

    def call(name, *arguments):
        log.append(name)
        if name == "cuEventElapsedTime":
            arguments[0]._obj.value = 2.0

    monkeypatch.setattr(driver, "call", call)
    monkeypatch.setattr(gpu.compiler, "load_kernel", lambda *_: 1)
    monkeypatch.setattr(gpu, "_events", lambda: ("start", "end"))
    monkeypatch.setattr(gpu, "l2_cache_bytes", lambda: 400)
    route = Route("logged", "log.append('work') or seen.add(id(x)) or x", "ours")
    row = measure(route, helpers={"log": log, "seen": seen}, clock="device")
    assert log[-6:] == [
        "cuLaunchKernel", "cuEventRecord", "work", "cuEventRecord",
        "cuStreamSynchronize", "cuEventElapsedTime",
    ]  # fmt: skip
    assert row.ours.timing.median == 0.002 and row.ours.host
    assert len(seen) == 4


def test_rows_have_distinct_names_and_code_that_compiles():
    options = Options(dtypes=DTYPES, layouts=LAYOUTS, matches=("",))
    cases = list(running.wanted_cases(options, ["cpu", "cuda"]))
    assert len({case.work for case in cases}) == len(cases)
    assert {case.work.suite for case in cases} == set(SUITES)
    for route in {route for case in cases for route in case.routes}:
        compile(route.setup, route.name, "exec")
        compile(route.statement, route.name, "eval")


def runnable(options, device):
    cases = running.wanted_cases(options, [device])
    return [case for case in cases if all(itertools.starmap(libraries.can_use, case.frameworks))]


@pytest.mark.filterwarnings("ignore:Exporting an unversioned DLPack capsule")
def test_every_route_on_the_cpu_is_right():
    assert faults(runnable(Options(sizes=(200,)), "cpu")) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_our_routes_are_right_in_other_dtypes_and_layouts(dtype):
    options = Options(frameworks=("numpy", "torch"), dtypes=(dtype,), layouts=LAYOUTS, sizes=(64,))
    assert faults(ours_only(runnable(options, "cpu"))) == []


@pytest.mark.parametrize(
    ("device", "name", "peers"),
    [
        ("cpu", "LayerNorm", {"eager numpy", "eager torch", "torch.layer_norm"}),
        ("cuda", "LayerNorm", {"eager torch", "eager cupy", "torch.layer_norm", "torch.compile"}),
        ("cuda", "RMSNorm", {"eager torch", "eager cupy", "torch.rms_norm", "torch.compile"}),
        ("cuda", "masked softmax", {"eager torch", "eager cupy", "torch.compile"}),
        ("cuda", "LayerNorm and its gradients", {"eager torch", "torch.layer_norm", "torch.compile"}),
        ("cpu", "Adam step in place", {"eager numpy", "eager torch", "torch's fused Adam"}),
        ("cpu", "logsumexp", {"numpy", "torch"}),
        ("cuda", "concat", {"torch", "cupy"}),
    ],
)
def test_rows_come_small_and_large_with_their_peers(device, name, peers):
    cases = [case for case in running.wanted_cases(Options(), [device]) if case.work.name == name]
    assert [{route.name for route in case.routes[1:]} for case in cases] == [peers, peers]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_peers_of_cuda_rows_are_right_when_moved_to_the_cpu(monkeypatch):
    """NumPy plays CuPy, and torch.compile traces without generating code."""

    def on_cpu(case):
        operands = {name: dataclasses.replace(x, device="cpu") for name, x in case.operands.items()}
        routes = [
            dataclasses.replace(route, operands_in="numpy") if route.operands_in == "cupy" else route
            for route in case.routes
        ]
        work = dataclasses.replace(case.work, device="cpu")
        return dataclasses.replace(case, work=work, operands=operands, routes=tuple(routes))

    played = {
        "cupy": np,
        "cupyx": types.SimpleNamespace(rsqrt=lambda x: x**-0.5),
        "cupyx.scipy.special": scipy.special,
    }
    matches = ("norm", "masked", "adam", "rsqrt", "erf", "concat", "stack", "logsumexp", "ignore_index")
    cases = list(running.wanted_cases(Options(sizes=(200,), matches=matches), ["cuda"]))
    monkeypatch.setattr(libraries, "load", lambda name, real=libraries.load: played.get(name) or real(name))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    assert faults(map(on_cpu, cases)) == []


@pytest.fixture
def simulated_operands(cuda, monkeypatch):
    def make(operand, values, real=arrays.make):
        if operand.device == "cuda" and operand.framework != "Tensor":
            return cuda.array(operand.framework, arrays.view(values, operand))
        return real(operand, values)

    def values_of(result, real=arrays.values_of):
        return real(result) if isinstance(result, np.ndarray) else cuda.read(result)

    monkeypatch.setattr(arrays, "make", make)
    monkeypatch.setattr(arrays, "values_of", values_of)


@pytest.mark.simulator_only
def test_our_cuda_gradients_of_layer_norm_are_right_on_the_simulator(simulated_operands):
    """torch's autograd cannot run there, so the row's function is differentiated without it."""
    (case,) = running.wanted_cases(Options(sizes=(200,), matches=("LayerNorm and its",)), ["cuda"])
    statement = "tuple(differentiate(function, [x, weight, bias], [True] * 3, lambda _: [g])[1])"
    route = dataclasses.replace(case.routes[0], statement=statement)
    helpers = {**case.helpers, "differentiate": differentiate}
    with driver.on_device(gpu.DEVICE_ID):
        assert faults([dataclasses.replace(case, routes=(route,), helpers=helpers)]) == []


@pytest.mark.simulator_only
def test_our_cuda_routes_are_right_on_the_simulator(simulated_operands):
    needs_real_frameworks = ("gradient", "matmul", "stream")
    options = Options(frameworks=("numpy", "torch", "cupy"), sizes=(200,), matches=("",))
    cases = running.wanted_cases(options, ["cuda"])
    cases = [case for case in cases if not any(word in case.work.name for word in needs_real_frameworks)]
    with driver.on_device(gpu.DEVICE_ID):
        assert faults(ours_only(cases)) == []


@pytest.mark.simulator_only
def test_transfers_are_right_and_the_link_is_measured(simulated_operands, monkeypatch):
    """The frameworks' own transfers need the real CUDA runtime."""

    def without_peers(cases):
        return [dataclasses.replace(x, routes=[y for y in x.routes if y.role != "peer"]) for x in cases]

    monkeypatch.setattr(libraries, "configure", lambda: None)
    monkeypatch.setattr(libraries, "can_use", lambda *_: True)
    monkeypatch.setattr(gpu, "_LINK_BYTES", 1 << 20)
    monkeypatch.setattr(Options, "effort", BRIEF)
    run = running.run(Options(("copies",), devices=("cuda",), sizes=(1_200_000,)), without_peers)
    assert {route.status for row in run.rows for route in row.routes} == {"ok"} and len(run.rows) == 8
    assert {row.direction for row in run.rows} == set(run.link_bandwidth) == {"upload", "download"}
    assert run.rows[0].bytes_moved == 4 * np.prod(arrays.matrix_shape(1_200_000))
    with driver.on_device(gpu.DEVICE_ID):
        pinned = arrays.make(arrays.Operand("numpy", "cpu", "float32", (4,), pinned=True), np.ones(4))
        assert driver.locate(pinned.ctypes.data) == "cuda_host"


@pytest.mark.device_only
def test_a_large_op_on_a_gpu_has_a_device_time_and_a_bandwidth(cuda, monkeypatch):
    monkeypatch.setattr(libraries, "configure", lambda: None)
    options = Options(frameworks=("torch",), sizes=(4_000_000,), matches=("ops cuda add, torch",), quick=True)
    run = running.run(options, iter)
    assert run.copy_bandwidth and run.hardware["gpu"]
    routes = [route for row in run.rows for route in row.routes]
    assert routes and all(route.device and route.host for route in routes)
