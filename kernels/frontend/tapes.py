"""The gradient of a fused function, as one more fused kernel.

A trace is frozen into a tape of op calls, so captured numbers stay as they were at the forward call. The
backward kernel replays the tape and then applies each op's rule in reverse, all on stand-ins.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlbridge._dtype import DType
from dlbridge.kernels.frontend.definition import Definition, positional_signature
from dlbridge.kernels.frontend.fuse import Fused, Trace
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.symbols import ArraySymbol, Call, ScalarSymbol
from dlbridge.kernels.graph.nodes import Reduce
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Plan, Request


def as_gradient_of(gradient: Any, dtype: DType) -> Any:
    """Undo an op's promotion."""
    if gradient.dtype.kind == "complex" and dtype.kind != "complex":
        gradient = xp.real(gradient)
    return gradient if gradient.dtype is dtype else xp.astype(gradient, dtype)


def _itself(value: Any) -> Any:
    return value


def _fused(name: str, function: Callable[..., Any], arity: int) -> Fused:
    named = functools.partial(function)
    signature = positional_signature([f"x{number}" for number in range(arity)])
    vars(named).update(__name__=name, __signature__=signature)
    return Fused(named, ())


class Tape:
    """The calls that led to one result, in order."""

    def __init__(self, name: str, arguments: Sequence[object], result: ArraySymbol) -> None:
        self._name, self._arguments, self._result = name, arguments, result
        made: dict[int, tuple[ArraySymbol, Call]] = {}
        pending: list[object] = [result]
        while pending:
            symbol = pending.pop()
            if isinstance(symbol, ArraySymbol) and symbol.call and symbol.call.number not in made:
                made[symbol.call.number] = symbol, symbol.call
                pending += symbol.call.operands
        self._steps = [made[number] for number in sorted(made)]
        self._reduction = result.call if isinstance(result.node, Reduce) else None
        self.op_for = functools.cache(self._op_for)

    @property
    def is_reversible(self) -> bool:
        """A reduction's rule runs before the kernel, so it must not need the values that were reduced."""
        return self._reduction is None or self._reduction.op.definition.gradient_reads == ((),)

    def _replay(self, arguments: Sequence[Any]) -> Callable[[Any], Any]:
        """Make the calls again on other stand-ins, and return what maps each old value to its new one."""
        values = {id(old): new for old, new in zip(self._arguments, arguments, strict=True)}

        def renewed(value: Any) -> Any:
            if isinstance(value, ScalarSymbol):
                return value.formula(arguments)
            return values[id(value)] if isinstance(value, ArraySymbol) else value

        for symbol, call in self._steps:
            values[id(symbol)] = call.op.invoke(
                [renewed(operand) for operand in call.operands], call.parameters
            )
        return renewed

    def _reverse(self, needed: Sequence[bool], seed: Any, *arguments: Any) -> tuple[Any, ...]:
        """Every gradient keeps the seed's shape; broadcasting is undone after the kernel."""
        renewed = self._replay(arguments)
        leaves = [argument for argument, wanted in zip(self._arguments, needed, strict=True) if wanted]
        steps = self._steps[:-1] if self._reduction else self._steps
        last = self._reduction.operands[0] if self._reduction else self._result
        wanted = set(map(id, leaves))
        for symbol, call in steps:
            is_smooth = symbol.dtype.kind in ("float", "complex") and call.op.definition.gradient
            if is_smooth and not wanted.isdisjoint(map(id, call.operands)):
                wanted.add(id(symbol))
        gradients = {id(last): as_gradient_of(seed, last.dtype)} if id(last) in wanted else {}
        for symbol, call in reversed(steps):
            if id(symbol) not in gradients:
                continue
            values = map(renewed, (symbol, *call.operands))
            rules = call.op.definition.gradient(gradients[id(symbol)], *values, **call.parameters)
            for operand, rule in zip(call.operands, rules, strict=True):
                if rule and id(operand) in wanted:
                    part = as_gradient_of(rule(), operand.dtype)
                    gradients[id(operand)] = (
                        gradients[id(operand)] + part if id(operand) in gradients else part
                    )
        return tuple(
            gradients[id(leaf)] if id(leaf) in gradients else xp.zeros_like(renewed(leaf)) for leaf in leaves
        )

    def _op_for(self, needed: tuple[bool, ...]) -> Op:
        """The function as an ordinary op, whose gradient rule answers for these operands."""
        arity = len(needed)
        forward = _fused(self._name, lambda *arguments: self._replay(arguments)(self._result), arity)
        backward = _fused(f"{self._name}_backward", functools.partial(self._reverse, needed), arity + 1).op()

        def gradient(grad: Any, result: Any, *operands: Any) -> tuple[Callable[[], Any] | None, ...]:
            if reduction := self._reduction:
                (spread,) = reduction.op.definition.gradient(
                    grad, result, *reduction.operands, **reduction.parameters
                )
                grad = spread()
            found = iter(backward(grad, *operands))
            return tuple(functools.partial(_itself, next(found)) if wanted else None for wanted in needed)

        return Definition(
            self._name,
            "",
            forward.signature,
            forward.operands,
            build=None,
            gradient=gradient,
            planner=lambda _, request: forward.plan(request),
            gradient_reads=(forward.operands,) * arity,
        ).op()


class Taping(Fused):
    """A fused function that, when called, answers with its Tape, or None if one kernel cannot reverse it."""

    def plan(self, request: Request) -> Plan:
        self.captures.add(tuple(request.parameters.values()))
        trace = Trace(self, request.operands, request.parameters)
        tape = (
            Tape(self.name, trace.arguments, trace.returned)
            if isinstance(trace.returned, ArraySymbol)
            else None
        )
        answer = tape if tape and tape.is_reversible else None
        return Plan(composite=lambda *_, out: answer)


def tape_of(fused: Fused, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Tape | None:
    if fused.taping is None:
        taping = Taping(fused.function, fused.static)
        fused.taping = taping.op()
        fused.taping.watch(taping.captures)
    tape: Tape | None = fused.taping.invoke(operands, parameters)
    return tape
