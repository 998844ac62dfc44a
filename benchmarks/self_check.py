"""The end of `dlbridge info`: one exchange for each pair of installed frameworks, and one kernel a GPU."""

import itertools
import os
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dlbridge as db
from dlbridge import registry
from dlbridge.benchmarks import arrays, environment, gpu, libraries
from dlbridge.benchmarks.errors import describe, printable
from dlbridge.benchmarks.options import FRAMEWORKS
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import compiler

_VALUES = np.arange(24, dtype=np.float32)
_PRODUCER_ONLY = "pyarrow"
_GENERAL_REMEDY = "use the versions in docs/support.md; if these are among them, report this output as a bug"


class Outcome(NamedTuple):
    subject: str
    passed: bool
    text: str


class WrongResult(Exception):
    pass


def _attempt(subject: str, check: Callable[..., str], *arguments: object) -> Outcome:
    try:
        return Outcome(subject, True, check(*arguments))
    except ImportError as error:  # dlbridge's own say what to install
        return Outcome(subject, False, printable(str(error)))
    except Exception as error:  # whatever a framework raises, the other checks still run
        return Outcome(subject, False, f"{describe(error)}; {_GENERAL_REMEDY}")


def _devices(framework: str) -> list[str]:
    """Where it has arrays, the GPU first."""
    if framework in ("numpy", _PRODUCER_ONLY):
        return ["cpu"]
    present = ("cuda", "cpu") if gpu.is_present() else ("cpu",)
    return [device for device in present if libraries.can_use(framework, device)]


def _why_cupy_has_no_gpu() -> str:
    cause = "it finds no GPU"
    try:
        libraries.load("cupy").cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        cause = f"it cannot use the GPU ({error})"
    if any(metadata.distributions(name=f"cupy-cuda{environment.cuda_major()}x")):
        return f"{cause}, though it is the right build; upgrade the driver, or remove any other CuPy build"
    return f"{cause}; uninstall it, and {environment.how_to_install('cupy')}"


def _load(framework: str) -> str:
    if framework not in registry.adapters:
        registry.load_adapter(framework)
    if devices := _devices(framework):
        return f"has arrays on {' and '.join(devices)}"
    if gpu.is_present():
        raise ImportError(_why_cupy_has_no_gpu())
    return "loads, and has no arrays without a GPU"


def _expect(array: Any, expected: NDArray[Any]) -> None:
    if not np.array_equal(db.to_numpy(array, device="cpu", copy=True), expected):
        raise WrongResult("the values are wrong")


def _array(framework: str, device: str) -> Any:
    if device == "cuda":
        return db.convert(_VALUES, framework, device=device, copy=True)
    return arrays.make(arrays.Operand(framework, device, _VALUES.dtype.name, _VALUES.shape), _VALUES)


def _exchange(consumer: str, producer: str) -> str:
    device = next((each for each in _devices(producer) if each in _devices(consumer)), None)
    if device is None:
        source, target = _devices(producer)[0], _devices(consumer)[0]
        _expect(db.convert(_array(producer, source), consumer, device=target, copy=True), _VALUES)
        return f"copied from {source} to {target}"
    original = array = _array(producer, device)
    for framework in (consumer,) if producer == _PRODUCER_ONLY else (consumer, producer):
        array = db.convert(array, framework, allow_readonly=True)
        _expect(array, _VALUES)
        if arrays.address(array) != arrays.address(original):
            raise WrongResult(f"{framework} got a copy")
    return f"shared on {device}"


def _kernel(device_id: int) -> str:
    target = compiler.target_for(driver.properties(device_id).architecture)
    halves = _VALUES.astype(np.float16)  # float16 needs CUDA's headers
    on_gpu = db.from_dlpack(halves, device=f"cuda:{device_id}", copy=True)
    _expect(db.fuse(lambda x: x * x + 1)(on_gpu), halves * halves + 1)
    return f"ran a kernel from {target}"


def run() -> Iterator[Outcome]:
    libraries.configure()
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or TensorFlow announces it among the rows
    usable = []
    for framework in filter(libraries.is_installed, FRAMEWORKS):
        yield (outcome := _attempt(framework, _load, framework))
        if outcome.passed and _devices(framework):
            usable.append(framework)
    for pair in itertools.combinations(usable, 2):
        yield _attempt(" and ".join(pair), _exchange, *pair)
    for device_id in range(driver.device_count() if gpu.is_present() else 0):
        yield _attempt(f"cuda:{device_id}", _kernel, device_id)
