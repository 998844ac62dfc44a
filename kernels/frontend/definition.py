"""The record that states an op, and the Op that is made from it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from dlbridge.kernels.frontend.planner import plan_graph
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph.nodes import Node, Value
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Plan, Request

Gradient = Callable[..., tuple[Callable[[], Any] | None, ...]]
Reads = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Definition:
    """One op.

    `gradient(grad, result, *operands, **parameters)` takes Tensors and Python scalars, and returns one entry
    per operand: None, or a function of no arguments that computes that operand's gradient. Call only those
    that are needed. The gradient may still have the result's shape and dtype, and may be `grad` itself or a
    broadcast view of it. If `gradient` is None the result carries no gradient.
    """

    name: str
    summary: str
    signature: Signature  # without `out`
    operands: tuple[str, ...]
    # Takes the op's arguments with graph values for operands. None if the op cannot be part of a graph.
    build: Callable[..., Node] | None
    gradient: Gradient | None = None
    planner: Callable[["Definition", Request], Plan] | None = None  # by default, the graph is planned
    # For each operand, whose values its gradient reads, by name: "result" and operands. Only those are kept
    # for the backward pass. By default, all of them.
    gradient_reads: Reads | None = None

    def node(self, values: Sequence[Value | None], parameters: Mapping[str, Any]) -> Node:
        if self.build is None:
            raise TypeError(f"{self.name} cannot be fused; call it before or after the fused function")
        arguments = dict(zip(self.operands, values, strict=True))
        for name, value in arguments.items():
            if value is None and self.signature.parameters[name].default is not None:
                raise TypeError(f"{self.name}() needs an array or a number for {name}, not None")
        node: Node = call_by_name(self.build, self.signature, {**arguments, **parameters})
        return node

    def node_for(self, request: Request) -> Node:
        values = [graph.operand_value(slot, operand) for slot, operand in enumerate(request.operands)]
        return self.node(values, request.parameters)

    def plan(self, request: Request) -> Plan:
        if self.planner:
            return self.planner(self, request)
        return plan_graph(self.name, [self.node_for(request)], request)

    def op(self, declared: Op | None = None) -> Op:
        op = declared or Op(self.name)
        return op.define(with_out(self.signature), self.operands, self.plan, self, self.summary)


def call_by_name(function: Callable[..., Any], signature: Signature, arguments: Mapping[str, Any]) -> Any:
    bound = BoundArguments(signature, dict(arguments))
    return function(*bound.args, **bound.kwargs)


def positional_signature(names: Sequence[str]) -> Signature:
    return Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])


def with_out(signature: Signature) -> Signature:
    """`out` may be passed by position only where every other argument is required and positional."""
    parameters = list(signature.parameters.values())
    plain = all(each.kind is each.POSITIONAL_ONLY for each in parameters)
    kind = Parameter.POSITIONAL_OR_KEYWORD if plain else Parameter.KEYWORD_ONLY
    return Signature([*parameters, Parameter("out", kind, default=None)])


def bare_signature(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    return Signature([each.replace(annotation=Parameter.empty) for each in parameters])


def define(
    *operands: str,
    gradient: Gradient | None = None,
    planner: Callable[[Definition, Request], Plan] | None = None,
    reads: Reads | None = None,
) -> Callable[[Callable[..., Node]], Definition]:
    """States an op by the function that builds its node, which also gives the name, signature and summary."""

    def definition(build: Callable[..., Node]) -> Definition:
        summary = " ".join((build.__doc__ or "").split())
        name = build.__name__.lstrip("_")
        return Definition(name, summary, bare_signature(build), operands, build, gradient, planner, reads)

    return definition


def array_operand(value: Value | None, op_name: str) -> Node:
    if not isinstance(value, Node):
        raise TypeError(f"{op_name}() needs an array, not {value and f'a Python {value.type.__name__}'}")
    return value
