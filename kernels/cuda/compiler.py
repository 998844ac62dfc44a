"""CUDA C++ to loaded kernels, through NVRTC and the kernel cache."""

import functools
import re
from typing import Any, NamedTuple

from dlbridge.errors import CompileError
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import disk_cache

_OPTIONS = ("--std=c++17",)
_CACHED_BINARIES = 256
_INSTALL = "install dlbridge's cuda13 extra (cuda12 for a CUDA 12 driver)"


class Binary(NamedTuple):
    cubin: bytes
    lowered_names: tuple[str, ...]  # the symbol of each name expression


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ImportError(f"CUDA kernels are compiled by NVRTC, which is missing: {_INSTALL}") from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


@functools.cache
def include_folder() -> str:
    """The folder of cuda_fp16.h and its like."""
    _nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    folder: str | None = find_nvidia_header_directory("cudart")
    if folder is None:
        raise ImportError(f"CUDA kernels need the CUDA runtime's headers, which are missing: {_INSTALL}")
    return folder


def run_nvrtc(source: str, names: tuple[str, ...], options: tuple[str, ...]) -> tuple[Binary, str]:
    """Compile with no cache, and return the binary with the compiler's log."""
    nvrtc = _nvrtc()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        for name in names:
            _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        encoded = [option.encode() for option in (*_OPTIONS, f"-I{include_folder()}", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        raw_log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0\n")
        if status:
            raise CompileError(log or status.name)
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        lowered = (_checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode() for name in names)
        return Binary(bytes(cubin), tuple(lowered)), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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
    options = (f"--gpu-architecture=sm_{architecture}", *options)
    if reads_files(source, options):
        return run_nvrtc(source, names, options)[0]
    key = disk_cache.key(source, names, _OPTIONS + options, version())
    if stored := disk_cache.read(key):
        return Binary(*stored)
    binary, _ = run_nvrtc(source, names, options)
    disk_cache.write(key, *binary)
    return binary


_functions: dict[tuple[str, int], int] = {}


def load_kernel(source: str, name: str, device_id: int, options: tuple[str, ...] = ()) -> int:
    """The launchable handle of kernel `name` on one device."""
    key = disk_cache.key(source, name, options), device_id
    if key not in _functions:
        binary = compile_source(source, (name,), driver.properties(device_id).architecture, options)
        _functions[key] = driver.load_function(binary.cubin, binary.lowered_names[0], device_id)
    return _functions[key]
