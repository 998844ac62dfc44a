"""Rows that time a first call: each sample is a new process whose compilers' caches are empty."""

import dataclasses
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from dlbridge.benchmarks import gpu, measuring, timing
from dlbridge.benchmarks.case import Case, Route
from dlbridge.benchmarks.errors import describe
from dlbridge.benchmarks.results import Measurement, Row
from dlbridge.gpu import driver

SAMPLES = 3
_TIME_LIMIT_SECONDS = 600
# Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
_CACHE_VARIABLES = (
    "DLBRIDGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR",
)  # fmt: skip


class _Trial(NamedTuple):
    measurement: Measurement
    modules: list[str]  # what the process had imported by the end


def measure(case: Case) -> Row:
    """Never raises: a fault is reported in the row."""
    # An uncounted trial checks the values and finds what the route imports, for the rest to load beforehand.
    scouts = [_in_new_process(case, route, []) for route in case.routes]
    measurements = [scout.measurement for scout in scouts]
    samples: list[list[float]] = [[] for _ in scouts]
    for _ in range(SAMPLES):
        for index, (route, scout) in enumerate(zip(case.routes, scouts, strict=True)):
            if measurements[index].status == "ok":
                measurements[index] = _in_new_process(case, route, scout.modules).measurement
                if seconds := measurements[index].first_call:
                    samples[index].append(seconds)
    ours, *others = (
        dataclasses.replace(last, host=timing.summarize(seconds), first_call=scout.measurement.first_call)
        if last.status == "ok"
        else last
        for last, seconds, scout in zip(measurements, samples, scouts, strict=True)
    )
    return Row(case.work, ours, others)


def _in_new_process(case: Case, route: Route, modules: list[str]) -> _Trial:
    try:
        with tempfile.TemporaryDirectory(prefix="dlbridge-cold-") as folder:
            caches = {name: tempfile.mkdtemp(dir=folder) for name in _CACHE_VARIABLES}
            mailbox = Path(folder, "trial.pickle")  # a compiler may write to the standard streams
            mailbox.write_bytes(pickle.dumps((case, route, modules)))
            process = subprocess.run(
                [sys.executable, "-P", "-m", __name__, mailbox], env=os.environ | caches,
                capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT_SECONDS,
            )  # fmt: skip
            if process.returncode:
                last_line = process.stderr.strip().rpartition("\n")[2]
                raise RuntimeError(f"the process ended with status {process.returncode}. {last_line}")
            return _Trial(*pickle.loads(mailbox.read_bytes()))
    except Exception as error:
        return _Trial(measuring.untimed(route, "failed", describe(error)), [])


def _serve(mailbox: Path) -> None:
    case, route, modules = pickle.loads(mailbox.read_bytes())
    for module in modules:
        with suppress(Exception):  # generated code has no name to be imported by
            importlib.import_module(module)
    with driver.on_device(gpu.DEVICE_ID) if case.work.device == "cuda" else nullcontext():
        measurement = measuring.call_once(case, route)
    mailbox.write_bytes(pickle.dumps((measurement, list(sys.modules))))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
