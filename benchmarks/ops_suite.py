"""Eager ops: each family beside the frameworks' own, and the cost of a call in each way that it is made."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dlbridge.benchmarks import bare_launch, composed_ops, compute, libraries
from dlbridge.benchmarks.arrays import PADDING_LABEL, Operand, matrix, matrix_shape, odd_shape
from dlbridge.benchmarks.case import Case, Route, ours, stock
from dlbridge.benchmarks.options import HALF_TYPES, LAYOUTS, SMALL, Options, is_large
from dlbridge.benchmarks.results import Work

_PLAIN, _BOTH_ORDERS = ("contiguous",), ("contiguous", "transposed")
_MATMUL_COLUMNS = 200
_CHAIN_PAIRS = 25  # enough that the cost of each node outweighs that of starting autograd
_CHANNELS = (3, 48)  # of an image, and of a feature map


class _Op(NamedTuple):
    name: str
    ours: str
    torch: str
    numpy: str  # {xp} is NumPy or CuPy
    layouts: tuple[str, ...] = _PLAIN  # of the last matrix operand
    exact: bool = False
    quick: bool = False
    odd: bool = False  # when large, it also runs on an odd shape, and there in the half types too
    positive: bool = False  # x must be
    cupy: str = ""  # where it is not NumPy's code
    expected: str = ""  # likewise


_TRANSPOSING_COPY = _Op(
    "copy to C order", "db.copy(x, layout='C')", "x.contiguous()", "{xp}.ascontiguousarray(x)",
    ("transposed", "sliced"), exact=True, quick=True,
)  # fmt: skip
_MATMUL = _Op("matmul", "db.matmul(x, weights)", "torch.matmul(x, weights)", "{xp}.matmul(x, weights)")
_OPS = (
    _Op("add", "db.add(x, y)", "torch.add(x, y)", "{xp}.add(x, y)", LAYOUTS, quick=True, odd=True),
    _Op("multiply by a number", "db.multiply(x, 1.5)", "torch.mul(x, 1.5)", "{xp}.multiply(x, 1.5)"),
    _Op("exp", "db.exp(x)", "torch.exp(x)", "{xp}.exp(x)"),
    _Op(
        "rsqrt", "db.rsqrt(x)", "torch.rsqrt(x)", "1 / np.sqrt(x)", cupy="cupyx.rsqrt(x)",
        positive=True,
    ),
    _Op(
        "erf", "db.erf(x)", "torch.erf(x)", "scipy_special.erf(x)", cupy="cupyx_special.erf(x)",
        expected="erf(x)",
    ),
    _Op(
        "astype", "db.astype(x, '{other}')", "x.to(torch.{other})", "x.astype('{other}')",
        exact=True, odd=True,
    ),
    _Op("copy", "db.copy(x)", "x.clone()", "x.copy('K')", exact=True),
    _TRANSPOSING_COPY,
    _Op(
        "concat", "db.concat((x, y), axis=1)", "torch.cat((x, y), 1)", "{xp}.concatenate((x, y), 1)",
        exact=True,
    ),
    _Op(
        "stack", "db.stack((x, y))", "torch.stack((x, y))", "{xp}.stack((x, y))", exact=True,
    ),
    _Op("sum, inner axis", "db.sum(x, axis=1)", "x.sum(1)", "x.sum(1)", (*_BOTH_ORDERS, "sliced")),
    _Op("sum, outer axis", "db.sum(x, axis=0)", "x.sum(0)", "x.sum(0)", odd=True),
    _Op("sum, whole", "db.sum(x)", "x.sum()", "x.sum()", quick=True),
    _Op("max, inner axis", "db.max(x, axis=1)", "x.amax(1)", "x.max(1)", exact=True),
    _Op("var, inner axis", "db.var(x, axis=1)", "x.var(1, correction=0)", "x.var(1)"),
    _Op("std, outer axis", "db.std(x, axis=0)", "x.std(0, correction=0)", "x.std(0)"),
    _Op("logsumexp", "db.logsumexp(x, axis=1)", "x.logsumexp(1)", "logsumexp({xp}, x)"),
    _Op(
        "softmax", "db.softmax(x, axis=1)", "torch.softmax(x, 1)", "softmax({xp}, x)", _BOTH_ORDERS, odd=True,
    ),
    _Op(
        "cross_entropy", "db.cross_entropy(x, labels)", "torch.nn.functional.cross_entropy(x, labels)",
        "cross_entropy({xp}, x, labels)",
    ),
    _Op(
        "cross_entropy with ignore_index", f"db.cross_entropy(x, padded, ignore_index={PADDING_LABEL})",
        f"torch.nn.functional.cross_entropy(x, padded, ignore_index={PADDING_LABEL})",
        "padded_cross_entropy({xp}, x, padded)",
    ),
    _MATMUL,
)  # fmt: skip
_COMPOSED = {
    name: getattr(composed_ops, name)
    for name in ("softmax", "logsumexp", "cross_entropy", "padded_cross_entropy", "erf")
}


def cases(options: Options, device: str, dtype: str) -> Iterator[Case]:
    frameworks = compute.frameworks(options, device)
    if not frameworks:
        return
    for size in options.sizes_or(SMALL):
        yield from _ways_to_call(frameworks, device, dtype, size)
        yield _chain_with_gradient(device, dtype, size)
    for size in options.small_and_large(device):
        for op in _OPS:
            for layout in _layouts(op, options):
                work = Work("ops", op.name, device, dtype, layout, size)
                yield _family_case(op, work, _operands(op, work, frameworks[0]), options)
            if op.odd and is_large(size):
                yield _on_odd_shape(op, options, frameworks[0], device, dtype, size)
        yield from _channel_moves(options, frameworks[0], device, dtype, size)
        yield _gradient(device, dtype, size)
        if device == "cpu" and dtype == "float32":  # it has a dtype of its own, and comes once
            yield _integer_matmul(options, frameworks[0], size)


def _layouts(op: _Op, options: Options) -> list[str]:
    """Any op can be asked for on a strided operand."""
    possible = (*op.layouts, "transposed", "sliced")
    return [layout for layout in options.layouts or op.layouts if layout in possible]


def _operands(op: _Op, work: Work, holder: str) -> dict[str, Operand]:
    plain = matrix(holder, work.device, work.dtype, work.size)
    laid_out = matrix(holder, work.device, work.dtype, work.size, work.layout)
    rows, columns = matrix_shape(work.size)
    second_operands = {
        "y": laid_out,
        "labels": Operand(holder, work.device, "int64", (rows,), classes=columns),
        "padded": Operand(holder, work.device, "int64", (rows,), classes=columns, padded=True),
        "weights": dataclasses.replace(plain, shape=(columns, min(columns, _MATMUL_COLUMNS))),
    }
    used = {name: operand for name, operand in second_operands.items() if re.search(rf"\b{name}\b", op.ours)}
    return {"x": dataclasses.replace(plain if "y" in used else laid_out, positive=op.positive), **used}


def _family_case(op: _Op, work: Work, operands: dict[str, Operand], options: Options) -> Case:
    def written_for(framework: str, template: str) -> str:
        other = "float32" if work.dtype == "float16" else "float16"
        return template.format(xp="np" if framework == "numpy" else framework, other=other)

    templates = {"torch": op.torch, "numpy": op.numpy, "cupy": op.cupy or op.numpy}
    peers = (
        Route(peer, written_for(peer, templates[peer]), operands_in=peer)
        for peer in compute.frameworks(options, work.device)
    )
    return compute.case(
        work,
        operands,
        (ours(written_for("dlbridge", op.ours)), *peers),
        written_for("numpy", op.expected or op.numpy),
        exact=op.exact,
        memory_bound="weights" not in operands,
        quick=op.quick and work.layout == op.layouts[0],
        helpers=_COMPOSED,
    )


def _on_odd_shape(op: _Op, options: Options, holder: str, device: str, dtype: str, size: int) -> Case:
    work = Work("ops", f"{op.name}, odd shape", device, dtype, "contiguous", size)
    operands = dict.fromkeys(_operands(op, work, holder), Operand(holder, device, dtype, odd_shape(size)))
    case = _family_case(op._replace(quick=False), work, operands, options)
    # NumPy has no quick loops for the half types, and adds in them.
    routes = tuple(route for route in case.routes if route.name != "numpy" or dtype not in HALF_TYPES)
    return dataclasses.replace(case, routes=routes, in_half_types=True)


def _channel_moves(options: Options, holder: str, device: str, dtype: str, size: int) -> Iterator[Case]:
    for channels in _CHANNELS:
        side = min(max(math.isqrt(size // channels // 2), 2), 224 if channels == 3 else 56)
        batch = max(size // (channels * side * side), 1)
        moves = {
            "NCHW to NHWC": ((batch, channels, side, side), (0, 2, 3, 1)),
            "NHWC to NCHW": ((batch, side, side, channels), (0, 3, 1, 2)),
        }
        for name, (shape, axes) in moves.items():
            work = Work("ops", f"{name}, C={channels}", device, dtype, "transposed", size)
            operands = {"x": Operand(holder, device, dtype, shape, axes)}
            yield _family_case(_TRANSPOSING_COPY._replace(quick=False), work, operands, options)


def _integer_matmul(options: Options, holder: str, size: int) -> Case:
    """With a tenth of the rows, as NumPy's own loop is slow."""
    rows, columns = matrix_shape(size)
    shapes = {"x": (rows // 10 + 3, columns), "weights": (columns, min(columns, _MATMUL_COLUMNS))}
    operands = {name: Operand(holder, "cpu", "int64", shape, classes=100) for name, shape in shapes.items()}
    work = Work("ops", "matmul", "cpu", "int64", "contiguous", size)
    return _family_case(_MATMUL._replace(exact=True), work, operands, options)


def _gradient(device: str, dtype: str, size: int) -> Case:
    plain = matrix("torch", device, dtype, size)
    both_passes = "torch.autograd.grad({}(x, y), x, g)[0]"
    return compute.case(
        Work("ops", "multiply and its gradient", device, dtype, "contiguous", size),
        {"x": dataclasses.replace(plain, requires_grad=True), "y": plain, "g": plain},
        (ours(both_passes.format("db.multiply")), Route("torch", both_passes.format("torch.mul"))),
        "g * y",
        memory_bound=False,
    )


def _chain(xp: Any, x: Any, y: Any, z: Any) -> Any:
    for _ in range(_CHAIN_PAIRS):
        x = xp.add(xp.multiply(x, y), z)
    return x


def _chain_with_gradient(device: str, dtype: str, size: int) -> Case:
    plain = matrix("torch", device, dtype, size)
    factor = dataclasses.replace(plain, positive=True)  # powers of values around 0 would be slow subnormals
    both_passes = "torch.autograd.grad(chain({}, x, y, z), x, g)[0]"
    return compute.case(
        Work("ops", f"chain of {2 * _CHAIN_PAIRS} ops and its gradient", device, dtype, "contiguous", size),
        {"x": dataclasses.replace(plain, requires_grad=True), "y": factor, "z": plain, "g": plain},
        (ours(both_passes.format("db")), Route("torch", both_passes.format("torch"))),
        f"g * y**{_CHAIN_PAIRS}",
        memory_bound=False,
        helpers={"chain": _chain},
    )


def _ways_to_call(frameworks: list[str], device: str, dtype: str, size: int) -> Iterator[Case]:
    def add(name: str, holders: dict[str, str], *routes: Route) -> Case:
        return compute.case(
            Work("ops", name, device, dtype, "contiguous", size),
            {variable: matrix(holder, device, dtype, size) for variable, holder in holders.items()},
            routes,
            "x + y",
            quick=True,
        )

    for holder in frameworks:
        xp, pair = libraries.alias_of(holder), dict.fromkeys("xy", holder)
        floor = bare_launch.routes(device, dtype, size)
        yield add(f"add, {holder}", pair, ours("db.add(x, y)"), stock(f"{xp}.add(x, y)"))
        yield add(
            f"add with out=, {holder}", {**pair, "out": holder},
            ours("db.add(x, y, out=out)"), stock(f"{xp}.add(x, y, out=out)"), *floor,
        )  # fmt: skip
    for first, second in itertools.permutations(frameworks, 2):
        xp = libraries.alias_of(first)
        yield add(
            f"add, {first} and {second}", {"x": first, "y": second},
            ours("db.add(x, y)"), stock(f"{xp}.add(x, {xp}.from_dlpack(y))"),
        )  # fmt: skip
    peer = Route(frameworks[0], "x + y", operands_in=frameworks[0])
    yield add("Tensor + Tensor", dict.fromkeys("xy", "Tensor"), ours("x + y"), peer)
