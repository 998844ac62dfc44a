"""Joins a tile's quick loops into chains, which make one pass and keep its values in registers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dlbridge._dtype import DType
from dlbridge.kernels.cpu._loops import Loop
from dlbridge.kernels.cpu.instructions import APPLY, BODY, CHAIN, FOLD, LINK, REGISTERS, Instruction, Value
from dlbridge.kernels.cpu.loops import loop_for, name_of
from dlbridge.kernels.cpu.tiling import BOTH, COLUMNS
from dlbridge.kernels.graph.nodes import Apply, Node
from dlbridge.kernels.graph.promotion import FLOAT32, FLOAT64

# The links' codes, as in include/chains.h. From LOAD on, the next code is for an operand that is one number.
FETCH, STORE, WHERE, NEGATE, SQRT = range(1, 6)
LOAD, ADD, MULTIPLY, SUBTRACT, SUBTRACT_FROM, DIVIDE, DIVIDE_INTO = range(6, 20, 2)
LESS, GREATER, LESS_EQUAL, GREATER_EQUAL = range(20, 28, 2)
MAXIMUM, MAXIMUM_FLIPPED, MINIMUM, MINIMUM_FLIPPED = range(28, 36, 2)  # the order decides between 0 and -0
_BLOCK_BYTES = 1024  # the most that the registers hold
# Following the links for so few elements, in a tile or in each row, takes longer than a loop for each op.
_SHORT_TILE, _SHORT_ROW = 128, 512
_LONGEST = 64  # ops; their links must fit MOST_LINKS in _steps.pyx

# By function: the link for when its first argument is held, and for when its second is.
_ARITHMETIC = {
    "add": (ADD, ADD),
    "multiply": (MULTIPLY, MULTIPLY),
    "square": (MULTIPLY, MULTIPLY),
    "subtract": (SUBTRACT, SUBTRACT_FROM),
    "divide": (DIVIDE, DIVIDE_INTO),
    "maximum": (MAXIMUM, MAXIMUM_FLIPPED),
    "minimum": (MINIMUM, MINIMUM_FLIPPED),
}
_COMPARISONS = {
    "less": (LESS, GREATER),
    "greater": (GREATER, LESS),
    "less_equal": (LESS_EQUAL, GREATER_EQUAL),
    "greater_equal": (GREATER_EQUAL, LESS_EQUAL),
}
_BINARY = _ARITHMETIC | _COMPARISONS
_UNARY = {"negative": NEGATE, "sqrt": SQRT}


class _Op(NamedTuple):
    """An instruction. A comparison that chooses is one op, whose last two arguments are the choices."""

    function: str
    arguments: Sequence[Value]
    result: Value
    alone: Instruction | None  # what runs it outside a chain


def is_one_chain(nodes: Sequence[Node]) -> bool:
    """Whether these look like one chain's work, with no buffer between them."""
    return len(nodes) <= _LONGEST and all(
        isinstance(node, Apply)
        and name_of(node.function.cpu) in (*_BINARY, *_UNARY, "where")
        and node.loop[1] in (FLOAT32, FLOAT64)
        and node.dtype is node.loop[-1]
        for node in nodes
    )


def chained(
    body: Sequence[Instruction], needed: Iterable[Value], elements: Sequence[int]
) -> list[Instruction]:
    """The same work, of which these values are needed afterward. `elements` counts a tile's, by sides."""
    uses = Counter(value for _, _, operands in body for value in operands[:-1])
    uses.update(needed)
    ops: dict[Value, _Op] = {}
    for instruction in body:
        *arguments, result = instruction[2]
        ops[result] = _Op(_function_of(instruction), arguments, result, instruction)
    _take_comparisons(ops, uses)
    _take_products(ops, uses)
    return [
        instruction for group in _groups(ops.values()) for instruction in _instructions(group, uses, elements)
    ]


def _function_of(instruction: Instruction) -> str:
    action, loop, _ = instruction
    return str(loop.name).rpartition("_")[0] if isinstance(loop, Loop) and action in (APPLY, FOLD) else ""


def _take_comparisons(ops: dict[Value, _Op], uses: Counter[Value]) -> None:
    """A condition that only ever chooses is found again for each choice, and never stored."""
    choices: dict[Value, list[_Op]] = {}
    for op in ops.values():
        if op.function == "where" and op.result.dtype in (FLOAT32, FLOAT64):
            choices.setdefault(op.arguments[0], []).append(op)
    for condition, users in choices.items():
        test = ops.get(condition)
        if test is None or test.function not in _COMPARISONS or uses[condition] != len(users):
            continue
        if all(
            op.result.dtype is test.arguments[0].dtype and op.result.sides == condition.sides for op in users
        ):
            uses.update([*test.arguments] * (len(users) - 1))
            for op in users:
                ops[op.result] = _Op(test.function, [*test.arguments, *op.arguments[1:]], op.result, None)
            del ops[condition]


def _take_products(ops: dict[Value, _Op], uses: Counter[Value]) -> None:
    """A sum along rows can multiply its terms by itself."""
    for total in [op for op in ops.values() if op.function == "fold_add"]:
        (terms,), product = total.arguments, ops.get(total.arguments[0])
        if not (product and product.function == "multiply" and uses[terms] == 1 and _kind_of(product)):
            continue
        if all(each.sides & COLUMNS for each in product.arguments):
            fold = FOLD, loop_for("dot", (terms.dtype,)), (*product.arguments, total.result)
            ops[total.result] = _Op("dot", product.arguments, total.result, fold)
            del ops[terms]


def _kind_of(op: _Op) -> tuple[DType, int] | None:
    """What the registers hold in a chain that can take this op, and along which sides."""
    is_link = op.alone is None or op.function in _ARITHMETIC or op.function in _UNARY
    return (op.result.dtype, op.result.sides) if is_link and op.result.dtype in (FLOAT32, FLOAT64) else None


def _groups(ops: Iterable[_Op]) -> Iterator[list[_Op]]:
    """A chain grows until something else needs one of its values. Other work goes ahead of it."""
    growing: dict[tuple[DType, int], dict[Value, _Op]] = {}
    for op in ops:
        own = _kind_of(op)
        for kind, chain in list(growing.items()):
            if len(chain) == _LONGEST or (kind != own and any(each in chain for each in op.arguments)):
                yield list(growing.pop(kind).values())
        if own:
            growing.setdefault(own, {})[op.result] = op
        else:
            yield [op]
    yield from (list(chain.values()) for chain in growing.values())


def _span(ops: list[_Op]) -> int:
    """The sides that one pass covers: a row at a time, where an operand is a row or a column."""
    sides = ops[0].result.sides
    by_row = sides == BOTH and any(each.pitch or 0 < each.sides < BOTH for op in ops for each in op.arguments)
    return COLUMNS if by_row else sides


def _instructions(ops: list[_Op], uses: Counter[Value], elements: Sequence[int]) -> list[Instruction]:
    alone = [op.alone for op in ops if op.alone]
    real, sides, span = ops[0].result.dtype, ops[0].result.sides, _span(ops)
    is_short = elements[span] < (_SHORT_TILE if span == sides else _SHORT_ROW)
    if len(alone) == len(ops) and (len(ops) == 1 or is_short):
        return alone
    inside = Counter(value for op in ops for value in op.arguments)
    links = list(_links(ops))
    read = {value for code, value in links if code != STORE}
    held = Value(real, sides, BODY, REGISTERS)
    instructions: list[Instruction] = [(CHAIN, loop_for("chain", (real,)), (held,))]
    blocks: dict[Value, Value] = {}  # a value that no later instruction needs is kept for one block only
    for code, value in links:
        if value is None:
            instructions.append((LINK, code, (held, held)))
        elif code != STORE:
            is_number = code >= LOAD and value.sides != sides and not value.sides & COLUMNS
            instructions.append((LINK, code + is_number, (blocks.get(value, value), held)))
        elif uses[value] > inside[value]:
            instructions.append((LINK, STORE, (held, value)))
        elif value in read:
            blocks[value] = Value(real, 0, BODY)
            blocks[value].itemsize = _BLOCK_BYTES
            instructions.append((LINK, STORE, (held, blocks[value])))
    return instructions


def _links(ops: list[_Op]) -> Iterator[tuple[int, Value | None]]:
    """With a store for every result, needed or not."""
    held = None
    for function, arguments, result, _ in ops:
        first, second = arguments[0], arguments[min(1, len(arguments) - 1)]
        if is_flipped := second is held:
            first, second = second, first
        if first is not held:
            yield LOAD, first
        yield (_UNARY[function], None) if function in _UNARY else (_BINARY[function][is_flipped], second)
        yield from ((WHERE, choice) for choice in arguments[2:])
        yield STORE, result
        held = result
