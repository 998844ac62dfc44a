"""Users' own code on another framework's arrays: CUDA kernels, and functions under `wrap`."""

from collections.abc import Iterator
from typing import Any

from dlbridge.benchmarks import bare_launch, compute, libraries
from dlbridge.benchmarks.arrays import matrix
from dlbridge.benchmarks.case import Case, Route, ours
from dlbridge.benchmarks.options import SMALL, Options
from dlbridge.benchmarks.results import Work


def cases(options: Options, device: str, dtype: str) -> Iterator[Case]:
    for size in options.sizes_or(SMALL):
        if device == "cuda" and dtype == "float32":
            yield from _user_kernels(size)
        yield _wrapped(device, dtype, size)


def _user_kernels(size: int) -> Iterator[Case]:
    count, blocks = bare_launch.geometry(size)
    threads = bare_launch.THREADS
    for holder in libraries.COMPUTE_FRAMEWORKS["cuda"]:
        name, convert = (
            ("RawKernel", "{}") if holder == "cupy" else ("from_dlpack, RawKernel", "cupy.from_dlpack({})")
        )
        arguments = ", ".join(map(convert.format, ("x", "y", "out")))
        yield compute.case(
            Work("kernels", f"user kernel, {holder}", "cuda", "float32", "contiguous", size),
            dict.fromkeys(("x", "y", "out"), matrix(holder, "cuda", "float32", size)),
            (
                ours(f"kernel[{blocks}, {threads}](x, y, out, {count})", "kernel = db.kernel(source, name)"),
                Route(
                    name,
                    f"kernel(({blocks},), ({threads},), ({arguments}, count))",
                    setup=f"kernel, count = cupy.RawKernel(source, name), np.int32({count})",
                ),
                *bare_launch.routes("cuda", "float32", size),
            ),
            "x + y",
            quick=True,
            helpers={"source": bare_launch.SOURCE, "name": bare_launch.NAME},
        )


def _nearly_free(x: Any, y: Any) -> Any:
    """Makes a new array and launches nothing, which leaves the conversions as the cost."""
    return x.T


def _wrapped(device: str, dtype: str, size: int) -> Case:
    framework, xp = ("numpy", "np") if device == "cpu" else ("cupy", "cupy")
    shortcuts = {
        "cpu": Route("numpy(), from_numpy", "torch.from_numpy(function(x.numpy(), y.numpy()))"),
        "cuda": Route(
            "asarray, as_tensor", "torch.as_tensor(function(cupy.asarray(x), cupy.asarray(y)), device='cuda')"
        ),
    }
    return Case(
        Work("kernels", f"wrap, {framework} on torch", device, dtype, "contiguous", size),
        dict.fromkeys("xy", matrix("torch", device, dtype, size)),
        (
            ours("wrapped(x, y)", f"wrapped = db.wrap(function, '{framework}')"),
            Route("from_dlpack", f"torch.from_dlpack(function({xp}.from_dlpack(x), {xp}.from_dlpack(y)))"),
            shortcuts[device],
        ),
        "x.T",
        shares=True,
        quick=True,
        also_needs=(framework,),
        helpers={"function": _nearly_free},
    )
