"""`dlbridge demo`: a batch of torch images is normalised in another framework, and comes back."""

import itertools
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import dlbridge as db
from dlbridge.benchmarks import environment, gpu, libraries, timing, wording
from dlbridge.benchmarks.errors import UsageError
from dlbridge.benchmarks.options import FULL, Effort
from dlbridge.gpu import driver

_SHAPE = (8, 3, 32, 32)
# ImageNet's channel statistics, as a shift and a scale.
_SHIFT = -np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_SCALE = 1 / np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


class _Step(NamedTuple):
    result: str
    ours: str
    stock: str


def _steps(partner: str) -> list[_Step]:
    xp = "np" if partner == "numpy" else partner
    return [
        _Step("shared", f"db.to_{partner}(images)", f"{xp}.from_dlpack(images)"),
        _Step(
            "", "db.add(shared, shift, out=shared)", f"{xp}.add(shared, {xp}.from_dlpack(shift), out=shared)"
        ),
        _Step(
            "",
            "db.multiply(shared, scale, out=shared)",
            f"{xp}.multiply(shared, {xp}.from_dlpack(scale), out=shared)",
        ),
        _Step("back", "db.to_torch(shared)", "torch.from_dlpack(shared)"),
    ]


def _cost(step: _Step, names: dict[str, Any], on_gpu: bool, effort: Effort) -> str:
    ours, stock = watches = [
        timing.Stopwatch(statement, names, ["_"], itertools.repeat((None,)), on_gpu)
        for statement in (step.ours, step.stock)
    ]
    with np.errstate(over="ignore"):  # repeated in place, the values grow without bound
        timing.interleave(watches, effort)
    if ours.error:
        raise ours.error
    assert ours.host
    if stock.error or not stock.host:
        return f"{wording.duration(ours.host.median)}; the stock route failed"
    return (
        f"{wording.duration(ours.host.median)}, against {wording.duration(stock.host.median)} "
        f"({wording.ratio(stock.host.median / ours.host.median)}) for {step.stock}"
    )


def run(device: str, effort: Effort = FULL) -> int:
    """The exit status: 1 unless the memory stayed in place and the values are right."""
    partner = "cupy" if device == "cuda" else "numpy"
    steps = _steps(partner)
    pixels = np.random.default_rng(0).random(_SHAPE, np.float32)
    names = libraries.modules_named_in(*(code for step in steps for code in (step.ours, step.stock)))
    for name, values in {"images": pixels, "shift": _SHIFT, "scale": _SCALE}.items():
        names[name] = db.to_torch(values, device=device, copy=True)
    print(
        f"images: a float32 torch tensor of shape {_SHAPE} on {device}; shift and scale: one value a channel"
    )

    lines = [f"{step.result} = {step.ours}" if step.result else step.ours for step in steps]
    with db.trace() as events:
        exec("\n".join(lines), names)
    shared = names["shared"]
    pointers = {
        "torch": names["images"].data_ptr(),
        partner: shared.data.ptr if device == "cuda" else shared.ctypes.data,
        "torch again": names["back"].data_ptr(),
    }
    result = db.to_numpy(names["images"], device="cpu", copy=True)
    is_right = np.allclose(result, (pixels + _SHIFT) * _SCALE, atol=1e-5)
    in_place = len(set(pointers.values())) == 1

    print("\nEach step, and the host's time for it beside the stock route:")
    with driver.on_device(gpu.DEVICE_ID) if device == "cuda" else nullcontext():
        for line, step in zip(lines, steps, strict=True):
            print(f"  {line}\n      {_cost(step, names, device == 'cuda', effort)}")
    print()
    for name, pointer in pointers.items():
        print(f"  {name:<12} {pointer:#x}")
    copied = sum(event.nbytes for event in events if event.kind == "copy")
    print(
        f"The pointer {'is the same throughout' if in_place else 'CHANGED'}, and {copied} bytes were copied."
    )
    print(f"The original tensor holds {'the right' if is_right else 'WRONG'} values, checked against NumPy.")
    return int(not (in_place and is_right))


def _why_not_on_gpu() -> str | None:
    if not gpu.is_present():
        return "No CUDA GPU was found"
    if not libraries.can_use("torch", "cuda"):
        return "This build of torch cannot use the GPU"
    if not libraries.can_use("cupy", "cuda"):
        return f"CuPy is missing or cannot use the GPU ({environment.how_to_install('cupy')})"
    return None


def main() -> int:
    if not libraries.can_use("torch", "cpu"):
        raise UsageError(f"the demo needs PyTorch: {environment.how_to_install('torch')}")
    if reason := _why_not_on_gpu():
        print(f"{reason}, so this runs between torch and NumPy on the CPU.")
        return run("cpu")
    print(f"Between torch and CuPy on {environment.gpu_name(gpu.DEVICE_ID)}.")
    return run("cuda")
