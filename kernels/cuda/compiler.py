"""CUDA C++ to loaded kernels, through NVRTC and the kernel cache."""

import functools
import re

from dlbridge.errors import CompileError, CudaError
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import disk_cache, toolchains
from dlbridge.kernels.cuda.nvrtc import Binary
from dlbridge.kernels.cuda.toolchains import Target

_OPTIONS = ("--std=c++17",)
_CACHED_BINARIES = 256


@functools.cache
def target_for(architecture: int) -> Target:
    try:
        driver_version = toolchains.as_version(driver.version())
    except CudaError:  # compiling alone needs no driver
        driver_version = None
    return toolchains.choose(toolchains.installed(), architecture, driver_version)


def run_nvrtc(
    source: str, names: tuple[str, ...], target: Target, options: tuple[str, ...] = ()
) -> tuple[Binary, str]:
    """Compile with no cache, and return the binary with the compiler's log."""
    toolchain, architecture, as_ptx = target
    machine = f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{architecture}"
    includes = (f"-I{folder}" for folder in toolchain.include_folders())
    try:
        return toolchain.nvrtc.compile(source, names, (*_OPTIONS, machine, *includes, *options), as_ptx)
    except CompileError as error:
        raise CompileError(f"{error}{toolchains.advice_on_headers(toolchain, str(error))}") from None


def reads_files(source: str, options: tuple[str, ...]) -> bool:
    """Whether a compile may read a file other than CUDA's own headers, which no cache key would cover."""
    other_include = r"#\s*include\b(?!\s*<\w+(?:/\w+)*(?:\.\w+)?>)"
    return bool(re.search(other_include, source)) or any(
        re.match(r"\s*-I|.*include", each) for each in options
    )


@functools.lru_cache(_CACHED_BINARIES)
def compile_source(
    source: str, names: tuple[str, ...], architecture: int, options: tuple[str, ...] = ()
) -> Binary:
    """Compile for one architecture (90 for sm_90). `names` are C++ name expressions."""
    target = target_for(architecture)
    if reads_files(source, options):
        return run_nvrtc(source, names, target, options)[0]
    key = disk_cache.key(source, names, _OPTIONS + options, str(target), str(target.toolchain.headers))
    if stored := disk_cache.read(key):
        return Binary(*stored)
    binary, _ = run_nvrtc(source, names, target, options)
    disk_cache.write(key, *binary)
    return binary


_functions: dict[tuple[str, int], int] = {}


def load_kernel(source: str, name: str, device_id: int, options: tuple[str, ...] = ()) -> int:
    """The launchable handle of kernel `name` on one device."""
    key = disk_cache.key(source, name, options), device_id
    if key not in _functions:
        binary = compile_source(source, (name,), driver.properties(device_id).architecture, options)
        _functions[key] = driver.load_function(binary.image, binary.lowered_names[0], device_id)
    return _functions[key]
