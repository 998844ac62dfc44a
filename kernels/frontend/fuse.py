"""@fuse: a Python function of ops, traced into one expression graph and planned like a single op."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlbridge._dtype import DType
from dlbridge.kernels.frontend.captures import Captures
from dlbridge.kernels.frontend.definition import bare_signature, call_by_name, positional_signature, with_out
from dlbridge.kernels.frontend.planner import plan_graph
from dlbridge.kernels.frontend.symbols import ArraySymbol, Formula, ScalarSymbol
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Load, Node, Scalar
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Operand, Plan, Request


class Fused:
    """The definition of a fused op."""

    def __init__(self, function: Callable[..., Any], static: Sequence[str]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "fused")
        self.signature = bare_signature(function)
        parameters = self.signature.parameters
        for parameter in parameters.values():
            if parameter.name == "out" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(
                    f"{self.name} cannot be fused with the parameter {parameter}; name each array and "
                    "scalar, and return the result (the fused function takes out= by itself)"
                )
        if next(iter(parameters), None) == "self" and "self" not in static:
            raise TypeError(
                f"fuse {self.name} once it is bound: self.fused = dlbridge.fuse(self.{self.name})"
            )
        if unknown := [name for name in static if name not in parameters]:
            raise ValueError(f"static names {unknown}, but {self.name} has the parameters {list(parameters)}")
        self.operands = tuple(name for name in parameters if name not in static)
        self.static = tuple(static)
        self.captures = Captures(function)
        self.taping: Op | None = None  # made by tapes.py, once a gradient is needed

    def op(self) -> Op:
        return Op(self.name).define(with_out(self.signature), self.operands, self.plan, self)

    def inline(self, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
        """Run the Python function itself."""
        arguments = dict(zip(self.operands, operands, strict=True))
        return call_by_name(self.function, self.signature, {**arguments, **parameters})

    def plan(self, request: Request) -> Plan:
        self.captures.add(tuple(request.parameters.values()))
        trace = Trace(self, request.operands, request.parameters)
        if not trace.derived:
            return trace.plan(request)

        # Python computes the derived scalars at each call, for an inner op that takes them as operands.
        def plan_inner(inner_request: Request) -> Plan:
            # They differ if `out` overlaps an operand, which is then copied.
            operands = inner_request.operands[: len(self.operands)]
            current = trace if operands == request.operands else Trace(self, operands, request.parameters)
            return current.plan(inner_request)

        formulas = [formula for formula, _ in trace.derived]
        names = [f"x{slot}" for slot in range(len(self.operands) + len(formulas))]
        inner = Op(self.name).define(with_out(positional_signature(names)), names, plan_inner)
        return Plan(
            composite=lambda *operands, out: inner(*operands, *[each(operands) for each in formulas], out)
        )


class Trace:
    """One run of a function on stand-ins."""

    def __init__(self, fused: Fused, operands: Sequence[Operand], parameters: Mapping[str, Any]) -> None:
        self._name, self._operand_count = fused.name, len(operands)
        self._scalars: dict[tuple[Formula, DType], Scalar] = {}
        self._unclaimed_slots: dict[Formula, int] = {}
        self._loads: set[Node] = set()
        # The scalars that need a slot beyond the operands: computed ones, and second dtypes of an argument.
        self.derived: list[tuple[Formula, Scalar]] = []
        self.arguments = [self._symbol(*each) for each in enumerate(operands)]
        reads_before = ArraySymbol.extent_reads
        self.returned = returned = fused.inline(self.arguments, parameters)
        self.read_extents = ArraySymbol.extent_reads != reads_before
        self.returns_tuple = isinstance(returned, tuple | list)
        self.results: list[Node] = []
        for value in (returned or [None]) if self.returns_tuple else [returned]:
            self.results.append(self._result(value))

    def plan(self, request: Request) -> Plan:
        for _, scalar in self.derived:
            actual = request.operands[scalar.slot]
            if isinstance(actual, type) and not promotion.holds(scalar.dtype, actual):
                raise TypeError(
                    f"a power of {self._name}'s scalar arguments came out as a {actual.__name__}, where "
                    f"it is used as {scalar.dtype}; pass the base as a {actual.__name__}"
                )
        return plan_graph(self._name, self.results, request, self.returns_tuple)

    def _symbol(self, slot: int, operand: Operand) -> ArraySymbol | ScalarSymbol | None:
        if isinstance(operand, type):
            formula = operator.itemgetter(slot)
            self._unclaimed_slots[formula] = slot
            return ScalarSymbol(operand, formula, self._store)
        if isinstance(load := graph.operand_value(slot, operand), Load):
            self._loads.add(load)
            return ArraySymbol(load)
        return None

    def _store(self, formula: Formula, dtype: DType) -> Scalar:
        if (formula, dtype) not in self._scalars:
            slot = self._unclaimed_slots.pop(formula, self._operand_count + len(self.derived))
            self._scalars[formula, dtype] = scalar = Scalar((), (), dtype, (), slot)
            if slot >= self._operand_count:
                self.derived.append((formula, scalar))
        return self._scalars[formula, dtype]

    def _result(self, value: object) -> Node:
        if not isinstance(value, ArraySymbol):
            found = "a scalar" if isinstance(value, ScalarSymbol) else f"a {type(value).__name__}"
            raise TypeError(
                f"{self._name} returned {found}; a fused function returns a tensor computed from its "
                "arguments, or a tuple of them"
            )
        own = self._loads | set(self._scalars.values())
        if any(isinstance(node, Load | Scalar) and node not in own for node in graph.walk([value.node])):
            raise TypeError(f"{self._name} used a value kept from another fused call; pass it as an argument")
        # Each result is written by a node of its own.
        if isinstance(value.node, Load):
            return cast(value.node, value.dtype)
        return dataclasses.replace(value.node) if value.node in self.results else value.node


def fused_op(function: Callable[..., Any], static: Sequence[str]) -> Op:
    fused = Fused(function, [static] if isinstance(static, str) else static)
    op = fused.op()
    functools.update_wrapper(op, function, updated=())
    op.watch(fused.captures)
    return op
