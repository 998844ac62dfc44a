"""Makes an elementwise op's gradient rule from its derivatives, each of which runs as one fused kernel."""

import dis
import functools
from collections.abc import Callable, Sequence
from typing import Any

from dlbridge._dtype import DType
from dlbridge.kernels.frontend.definition import Definition, Gradient, positional_signature
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.symbols import ArraySymbol
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Node, Value
from dlbridge.kernels.runtime._dispatch import Op

# derivative(g, y, *operands) is one operand's gradient, given the result y and its gradient g.
Derivative = Callable[..., Any]


def unchanged(g: Any, *_: Any) -> Any:
    """The derivative that needs no kernel."""
    return g


def conj(x: Any) -> Any:
    """torch's convention: a holomorphic function's gradient is g times the conjugate of its derivative."""
    return xp.conj(x) if x.dtype.kind == "complex" else x


def traced_op(name: str, function: Callable[..., Any], arity: int) -> Op:
    """An op that runs `function` on operands widened to the first one's compute dtype, and rounds once."""

    def build(first: Node, *others: Value) -> Node:
        wide = promotion.compute_dtype(first.dtype)
        nodes = [_widened(value, graph.common_dtype([value, first])) for value in (first, *others)]
        result: Node = function(*map(ArraySymbol, nodes)).node
        if isinstance(result, graph.Apply) and first.dtype is wide:
            return result
        return cast(result, first.dtype if result.dtype is wide else result.dtype)

    operands = tuple(f"x{number}" for number in range(arity))
    return Definition(name, "", positional_signature(operands), operands, build).op()


def _widened(value: Value, dtype: DType) -> Node:
    dtype = promotion.compute_dtype(dtype)
    return value if isinstance(value, Node) and value.dtype is dtype else cast(value, dtype)


def values_read(derivative: Derivative | None, operands: Sequence[str]) -> tuple[str, ...]:
    """Which of the result and the operands a derivative mentions, so that an entry need not say it twice."""
    if derivative is None:
        return ()
    code = derivative.__code__
    loads = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname)
    mentioned = {name for load in loads for name in (load if isinstance(load, tuple) else [load])}
    mentioned.update(code.co_cellvars)
    # Arguments past the named parameters are reached through *args, whose name comes next.
    return tuple(
        value
        for position, value in enumerate(("result", *operands), 1)
        if code.co_varnames[min(position, code.co_argcount)] in mentioned
    )


def gradient_rule(name: str, *derivatives: Derivative | None) -> Gradient:
    @functools.cache
    def kernel(derivative: Derivative) -> Derivative:
        if derivative is unchanged:
            return derivative
        return traced_op(f"{name}_backward", derivative, len(derivatives) + 2)

    def gradient(*arguments: Any, **_: Any) -> tuple[Callable[[], Any] | None, ...]:
        return tuple(each and functools.partial(kernel(each), *arguments) for each in derivatives)

    return gradient
