"""`dlbridge info`: what is installed, and what to install for what is missing."""

from collections.abc import Iterator

from dlbridge import CudaError
from dlbridge.benchmarks import environment
from dlbridge.benchmarks.options import FRAMEWORKS
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import disk_cache, toolchains

BENCH_EXTRA = "pip install 'dlbridge[bench]'"


def _cuda() -> Iterator[tuple[str, str]]:
    try:
        yield "driver", environment.driver_version()
        for device_id in range(driver.device_count()):
            yield f"cuda:{device_id}", environment.gpu_name(device_id)
    except CudaError as error:
        yield "driver", f"missing: {error}"
    for nvrtc, headers in toolchains.installed():
        yield "compiler", f"{nvrtc}, with headers in {headers}"
    if not toolchains.installed():
        yield "compiler", "missing: CUDA kernels need a CUDA build of torch, or dlbridge's cuda13 extra"
    yield "kernel cache", str(disk_cache.folder())


def _facts() -> Iterator[tuple[str, str]]:
    versions = environment.versions()
    for name in ("dlbridge", "python", *FRAMEWORKS):
        yield name, versions[name] or f"missing: {environment.how_to_install(name)}"
    yield from _cuda()
    can_bench = all(map(environment.version_of, ("rich", "matplotlib")))
    yield "benchmark", "ready" if can_bench else f"missing: {BENCH_EXTRA}"


def main() -> int:
    for name, fact in _facts():
        print(f"{name:<14}{fact}")
    return 0
