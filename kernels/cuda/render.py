"""Turns a program into CUDA C++. The text depends on the kernel's variant alone, never on a size or value."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from dlbridge._dtype import DType
from dlbridge.kernels.cuda import compiler
from dlbridge.kernels.cuda.index_space import Access, Space
from dlbridge.kernels.cuda.program import Program
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.nodes import Apply, Constant, Node, Reduce, Scalar
from dlbridge.kernels.runtime.plan import Slot

_HEADER_OF_DTYPE = {
    promotion.FLOAT16: "float16",
    promotion.BFLOAT16: "bfloat16",
    promotion.COMPLEX64: "complex",
    promotion.COMPLEX128: "complex",
    **dict.fromkeys(promotion.FLOAT8_DTYPES, "float8"),
}
# Those before the generated text, and those after it.
_HEADERS_OF_FAMILY = {
    "map": ((), ("program", "map")),
    "transpose": ((), ("program", "transpose")),
    "reduce": (("block", "reducers"), ("program", "reduce")),
    "rows": (("block", "reducers"), ("program", "rows")),
    "softmax": (("block",), ("softmax",)),
}
# A template, so that it can come before the types of its parameters.
_COMPUTE = """template <class Operands, class Inputs, class Results>
INLINE void compute(const Operands& operands, const Inputs& inputs, Results& results, int lane) {"""
_COMPUTE_UNIFORMS = """template <class Operands, class Inputs, class Row>
INLINE void compute_uniforms(const Operands& operands, const Inputs& inputs, Row& row) {
    [[maybe_unused]] constexpr int lane = 0;"""


class Rendered(NamedTuple):
    function: int
    operands: list[Slot | bytes]  # its first arguments


@functools.cache
def _header(name: str) -> str:
    return (resources.files(__package__) / "include" / f"{name}.cuh").read_text(encoding="utf-8")


def load_variant(
    family: str,
    space: Space,
    dtypes: Iterable[DType],
    constants: Mapping[str, int],
    text: str,
    device_id: int,
) -> int:
    """Load a family's kernel, given the constants and the generated text that its header expects."""
    dtype_headers = sorted({_HEADER_OF_DTYPE[dtype] for dtype in dtypes if dtype in _HEADER_OF_DTYPE})
    before, after = _HEADERS_OF_FAMILY[family]
    parts = [
        *map(_header, ("numbers", "real_math", *dtype_headers)),
        f"using Index = int{space.index_bits};\nusing Count = uint{space.index_bits};",
        f"constexpr int kArrays = {len(space.buffers)};",
        *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
        *map(_header, ("indexing", *before)),
        text,
        *map(_header, after),
    ]
    return compiler.load_kernel("\n".join(parts), f"dlbridge_{family}", device_id)


def load_program(
    family: str,
    program: Program,
    accesses: Sequence[Access],
    constants: Mapping[str, int],
    staged: Collection[int] = (),
) -> Rendered:
    """Load the kernel that runs `program`. The lists that it renders are described in program.cuh."""
    # In the order of the kernel's parameters.
    lists: dict[str, list[tuple[str, Slot | bytes]]] = {
        name: [] for name in ("INPUTS", "STAGED", "OUTPUTS", "REDUCTIONS", "SCALARS")
    }
    leaves: dict[Node, str] = {}
    for array, load in program.loads.items():
        entry = f"{array}, {load.dtype}, {accesses[array]}"
        lists["STAGED" if array in staged else "INPUTS"].append((entry, load.address))
    for array, node in {**program.loads, **program.positions}.items():
        leaves[node] = f"inputs.array{array}.lanes[lane]"
    for array, (node, memory) in enumerate(program.targets):
        is_last = isinstance(node, Reduce) and not program.totals
        name, how = ("REDUCTIONS", _reducer(node)) if is_last else ("OUTPUTS", accesses[array])
        lists[name].append((f"{array}, {node.dtype}, {how}", memory.address))
    # Equal constants share a parameter, or a loop in a fused function would soon run out of them.
    numbers: dict[tuple[DType, Slot | bytes], int] = {}
    for node in program.nodes:
        if isinstance(node, Scalar | Constant):
            argument = Slot(node.slot) if isinstance(node, Scalar) else node.value.tobytes()
            leaves[node] = f"operands.scalar{numbers.setdefault((node.dtype, argument), len(numbers))}"
    lists["SCALARS"] = [(f"{number}, {dtype}", argument) for (dtype, argument), number in numbers.items()]

    lines = [_macro(name, (entry for entry, _ in entries)) for name, entries in lists.items()]
    lines.append(_macro("POSITIONS", program.positions))
    if program.totals:
        lines += [*_phase_lists(program, accesses), *_uniforms(program, leaves)]
    lines += [_COMPUTE, *_statements(program, leaves), "}"]
    dtypes = (node.dtype for node in program.nodes)
    function = load_variant(family, program.space, dtypes, constants, "\n".join(lines), program.device_id)
    return Rendered(function, [argument for entries in lists.values() for _, argument in entries])


def _macro(name: str, entries: Iterable[object]) -> str:
    return f"#define {name}(X)" + "".join(f" X({entry})" for entry in entries)


def _reducer(node: Node) -> str:
    assert isinstance(node, Reduce)
    return f"{node.reducer.cuda}<{node.loop}>"


def _phase_lists(program: Program, accesses: Sequence[Access]) -> list[str]:
    """A reduction's phase is the number of reductions that must finish, one after another, before it."""
    known_after: dict[Node, int] = {}
    for node in program.nodes:
        before = max(map(known_after.__getitem__, node.arguments), default=0)
        known_after[node] = before + isinstance(node, Reduce)
    last = max(known_after.values())
    first_use = dict.fromkeys(program.nodes, last)
    for node in reversed(program.nodes):
        phase = known_after[node] - 1 if isinstance(node, Reduce) else first_use[node]
        for argument in node.arguments:
            first_use[argument] = min(first_use[argument], phase)
    totals = (
        f"{number}, {node.dtype}, {_reducer(node)}, {known_after[node] - 1}"
        for number, node in enumerate(program.totals)
    )
    phased = (f"{array}, {accesses[array]}, {first_use[node]}" for array, node in program.loads.items())
    return [_macro("TOTALS", totals), _macro("PHASED", phased), f"constexpr int kLastPhase = {last};"]


def _uniforms(program: Program, leaves: dict[Node, str]) -> list[str]:
    """Compute once what is the same along a row, and add it to `leaves`.

    The compiler would not see that by itself through a half type's conversions, which are assembly.
    """
    rank = len(program.space.shape)
    uniform: dict[Node, None] = {}
    for node in program.nodes:
        if isinstance(node, Apply):
            is_uniform = all(argument in uniform for argument in node.arguments)
        else:
            is_uniform = isinstance(node, Reduce) or not any(
                node.strides_at(rank)[each] for each in program.axes
            )
        if is_uniform:
            uniform[node] = None
    totals = {node: f"row.total{number}" for number, node in enumerate(program.totals)}
    computed = [node for node in uniform if isinstance(node, Apply)]
    values = _Values(uniform, leaves | totals)
    leaves |= {node: f"inputs.{text}" for node, text in totals.items()}
    leaves |= {node: f"inputs.row.uniform{number}" for number, node in enumerate(computed)}
    return [
        _macro("UNIFORMS", (f"{number}, {node.dtype}" for number, node in enumerate(computed))),
        _COMPUTE_UNIFORMS,
        *values.declarations(),
        *(f"    row.uniform{number} = {values.read(node)};" for number, node in enumerate(computed)),
        "}",
    ]


class _Values:
    """A C++ variable for each node. `leaves` gives the expressions of those that are not computed here."""

    def __init__(self, nodes: Iterable[Node], leaves: Mapping[Node, str]) -> None:
        self._names, self._leaves = {node: f"v{number}" for number, node in enumerate(nodes)}, leaves

    def read(self, node: Node, dtype: DType | None = None) -> str:
        return self._names[node] if dtype in (None, node.dtype) else f"convert<{dtype}>({self._names[node]})"

    def declarations(self) -> Iterable[str]:
        for node, name in self._names.items():
            if node in self._leaves:
                yield f"    [[maybe_unused]] const {node.dtype} {name} = {self._leaves[node]};"
            elif isinstance(node, Apply):
                expression = node.function.cuda.format(*map(self.read, node.arguments, node.loop))
                yield f"    const {node.dtype} {name} = convert<{node.dtype}>({expression});"


def _statements(program: Program, leaves: Mapping[Node, str]) -> Iterable[str]:
    values = _Values(program.nodes, leaves)
    yield from values.declarations()
    for number, total in enumerate(program.totals):
        yield f"    results.term{number}[lane] = {values.read(total.arguments[0], total.loop)};"
    for array, (node, _) in enumerate(program.targets):
        if isinstance(node, Reduce) and not program.totals:
            value, *rest = node.arguments
            terms = [
                values.read(value, node.loop),
                *(values.read(each) for each in (*rest, node.position) if each),
            ]
            yield f"    results.terms[lane].array{array} = {_reducer(node)}::term({', '.join(terms)});"
        else:
            yield f"    results.array{array}.lanes[lane] = {values.read(node)};"
