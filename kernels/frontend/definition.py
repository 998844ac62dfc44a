"""The record that states an op."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from dlbridge.kernels.graph.nodes import Node, Value
from dlbridge.kernels.runtime.plan import Plan, Request

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on demand, and may name a type that only a type checker imports.
    _UNEVALUATED = {"annotation_format": Format.STRING}
else:
    _UNEVALUATED: dict[str, Any] = {}

Gradient = Callable[..., Sequence[Callable[[], Any] | None]]
# Plans the op when it is all there is to run, given its node. None leaves that to the scheduler.
OwnPlanner = Callable[[str, Node, Request], Plan | None]


@dataclass(frozen=True)
class Definition:
    """One op.

    `gradient(grad, result, *operands, **parameters)` gets stand-ins, and returns one entry per operand: None,
    or a function of no arguments that computes that operand's gradient. That may still have the result's
    shape and dtype. If `gradient` is None the result carries no gradient.
    """

    name: str
    summary: str
    signature: Signature  # without `out`
    operands: tuple[str, ...]
    build: Callable[..., Node]  # takes the op's arguments, with graph values for operands
    gradient: Gradient | None = None
    planner: OwnPlanner | None = None
    variadic: bool = False  # its one operand is a sequence of operands
    is_view: bool = False
    makes_extents: bool = False  # its result may have an extent that no operand has

    def node(self, values: Sequence[Value | None], parameters: Mapping[str, Any]) -> Node:
        arguments: dict[str, Any] = dict(
            zip(self.operands, [values] if self.variadic else values, strict=True)
        )
        for name, value in arguments.items():
            if value is None and self.signature.parameters[name].default is not None:
                raise TypeError(f"{self.name}() needs an array or a number for {name}, not None")
        node: Node = call_by_name(self.build, self.signature, {**arguments, **parameters})
        return node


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
    parameters = inspect.signature(function, **_UNEVALUATED).parameters.values()
    return Signature([each.replace(annotation=Parameter.empty) for each in parameters])


def define(*operands: str, **fields: Any) -> Callable[[Callable[..., Node]], Definition]:
    """States an op by the function that builds its node, which also gives the name, signature and summary."""

    def definition(build: Callable[..., Node]) -> Definition:
        summary = " ".join((build.__doc__ or "").split())
        return Definition(
            build.__name__.strip("_"), summary, bare_signature(build), operands, build, **fields
        )

    return definition


def array_operand(value: Value | None, op_name: str) -> Node:
    if not isinstance(value, Node):
        raise TypeError(f"{op_name}() needs an array, not {value and f'a Python {value.type.__name__}'}")
    return value
