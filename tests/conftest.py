"""One CUDA suite: the `cuda` fixture drives a real GPU where there is one, and the simulator elsewhere."""

import os
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("DLBRIDGE_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernel-cache"))
# JAX would otherwise take most of the GPU's memory when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Streams that share a hardware queue would hold each other up behind a gate.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

_HARNESS = pytest.StashKey()
_MARKERS = (
    "cuda: uses the cuda fixture (added automatically)",
    "simulator_only: needs a probe that only the simulator has",
    "device_only: needs a real GPU",
    "two_devices: needs two GPUs, real or simulated",
    "needs_numpy_2_1: uses NumPy's own DLPack 1.0, or its reshape(copy=)",
)


def make_harness():
    import torch

    if torch.cuda.is_available():
        from device_harness import DeviceHarness

        return DeviceHarness()
    from simulator.harness import SimulatedHarness

    harness = SimulatedHarness()
    harness.install()
    return harness


def pytest_configure(config):
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    # Before collection, because adapters look up their framework's functions once.
    config.stash[_HARNESS] = make_harness()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    harness = config.stash[_HARNESS]
    unmet = {
        "simulator_only": not harness.simulated,
        "device_only": harness.simulated,
        "two_devices": harness.device_count < 2,
        "needs_numpy_2_1": np.lib.NumpyVersion(np.__version__) < "2.1.0",
    }
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("cuda")
        for marker, is_unmet in unmet.items():
            if is_unmet and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=marker.replace("_", " ")))


@pytest.fixture
def cuda(request):
    """See cuda_harness.Harness, and simulator.harness for what simulator_only tests can add."""
    harness = request.config.stash[_HARNESS]
    yield harness
    harness.finish()


@pytest.fixture
def cublas(cuda, monkeypatch):
    """`cuda`, with matmul. The simulator has no cuBLAS, so NumPy plays CuPy's, on CuPy's stream."""

    def matmul(first, second, out=None):
        product = np.asarray(np.matmul(cuda.read(first), cuda.read(second)), order="C")
        return cuda.cupy(product) if out is None else cuda.write(out, product)

    if cuda.simulated:
        monkeypatch.setattr("cupy.matmul", matmul)
    return cuda
