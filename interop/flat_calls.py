"""A function of a wrapped one's framework as a `Call`, and the Calls of its gradient."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from dlbridge._casting import narrow_integers
from dlbridge.calls import Backward, Call, Differentiated, Spec
from dlbridge.interop._forward import Writing
from dlbridge.interop.flat_functions import Arrays, Flat, FlatFunction, flat_function
from dlbridge.interop.looping import Looped, with_axis
from dlbridge.interop.rerunning import verified
from dlbridge.interop.wrapping import Wrapped

NO_SECOND_DERIVATIVE = "a hand-written backward is not differentiable in turn"
_KEPT_BATCHES = 64  # for each Call


class FlatCall(Call):
    """A function of the wrapped one's framework, whose results are known: a backward pass, for one."""

    _is_32_bit = False  # whether its caller has no 64-bit integers
    _lends_outs = False  # whether the function writes the results itself
    _recording: Flat | None = None

    def __init__(
        self, wrapped: "Wrapped[...]", function: Flat, arguments: Sequence[Spec], results: Sequence[Spec]
    ) -> None:
        self.wrapped, self.arguments, self._results = wrapped, tuple(arguments), tuple(results)
        self.name = getattr(wrapped.function, "__name__", type(wrapped.function).__name__)
        self.flat: FlatFunction = flat_function(function, arguments, wrapped.framework)
        self._differentiated: dict[tuple[bool, ...], Differentiated] = {}
        self._mapped: dict[tuple[tuple[bool, ...], int], Call | None] = {}

    @property
    def results(self) -> tuple[Spec, ...]:
        return self._results

    @functools.cached_property
    def _copy(self) -> Callable[..., Any]:
        return self.flat.copier(self.results)

    def run(self, arrays: Arrays, outs: Arrays | None = None) -> Arrays:
        wrapped, flat = self.wrapped, self.flat
        function: Callable[..., Any] = self._recording or flat.run
        keywords = {}
        if outs is not None and self._lends_outs:
            function, keywords = self._fill, {"out": list(outs)}
        elif outs is not None:
            function = Writing(function, outs, self._copy, wrapped.device is not None)
        results = wrapped.run(
            function, tuple(arrays), keywords, arrays[0], None, False, True, flat.only_reads
        )
        return self._narrowed(results) if outs is None else outs

    def _fill(self, *arrays: Any, out: Arrays) -> None:
        self.flat.run(*arrays, outs=out)

    def _narrowed(self, results: Arrays) -> Arrays:
        return [narrow_integers(each) for each in results] if self._is_32_bit else results

    def differentiated(self, needed: Sequence[bool]) -> Differentiated:
        key = tuple(needed)
        if key not in self._differentiated:
            self._differentiated[key] = self._differentiate(key)
        return self._differentiated[key]

    def _differentiate(self, needed: tuple[bool, ...]) -> Differentiated:
        return Gradient(self, self, needed, self.flat.pullback, FlatCall)

    def reached(self, seeded: tuple[bool, ...]) -> Sequence[bool]:
        """For each argument, False if it gets no gradient from these results, not even zeros."""
        return [True] * len(self.arguments)

    def batched(self, has_axis: Sequence[bool], size: int) -> Call:
        return Looped(self, has_axis, size)

    def mapped(self, has_axis: tuple[bool, ...], size: int) -> Call | None:
        if not (self.flat.can_map and size and self.wrapped.backward is None):
            return None
        if (has_axis, size) not in self._mapped:
            call = _Mapped(self, has_axis, size)
            try:
                call.flat.trace(self.wrapped.function)
            except Exception:  # it has an op with no rule
                call.flat.can_map = False
            if len(self._mapped) >= _KEPT_BATCHES:
                self._mapped.clear()
            self._mapped[has_axis, size] = call if call.flat.can_map else None
        return self._mapped.get((has_axis, size))


class _Mapped(FlatCall):
    def __init__(self, entry: FlatCall, has_axis: tuple[bool, ...], size: int) -> None:
        super().__init__(
            entry.wrapped,
            entry.flat.mapped(tuple(0 if has else None for has in has_axis)),
            with_axis(entry.arguments, has_axis, size),
            with_axis(entry.results, [True] * len(entry.results), size),
        )
        self.name, self._entry, self._is_32_bit = entry.name, entry, entry._is_32_bit

    def reached(self, seeded: tuple[bool, ...]) -> Sequence[bool]:
        return self._entry.reached(seeded)


class HandWritten(FlatCall):
    """Part of a user's own gradient, which has none in turn."""

    def _differentiate(self, needed: tuple[bool, ...]) -> Differentiated:
        def refuse(needed: Sequence[bool], seeded: Sequence[bool]) -> Flat:
            raise RuntimeError(NO_SECOND_DERIVATIVE)

        return Gradient(self, self, needed, refuse, HandWritten)


class Gradient(Differentiated):
    """`pullback(needed, seeded)` takes the seeds, the arguments and the outputs past the results.

    kind: the class of the backward Call.
    reruns: it runs the function again, so the results are saved too, to be compared with that run's.
    """

    def __init__(
        self,
        call: FlatCall,
        forward: FlatCall,
        needed: tuple[bool, ...],
        pullback: Callable[[Sequence[bool], Sequence[bool]], Flat],
        kind: type[FlatCall],
        reruns: bool = False,
    ) -> None:
        self._call, self.forward, self._needed = call, forward, needed
        self._pullback, self._kind, self._reruns = pullback, kind, reruns
        self.backward = functools.cache(self._backward)  # type: ignore[method-assign]

    @functools.cached_property
    def result_count(self) -> int:  # type: ignore[override]
        return len(self._call.results)

    @functools.cached_property
    def saved(self) -> tuple[int, ...]:  # type: ignore[override]
        count = len(self._needed)
        outputs = range(count, count + len(self.forward.results))
        compared = itertools.compress(outputs, self.differentiable if self._reruns else ())
        return (*range(count), *outputs[self.result_count :], *compared)

    @functools.cached_property
    def differentiable(self) -> tuple[bool, ...]:  # type: ignore[override]
        return tuple(
            number < self.result_count and spec.dtype.kind in ("float", "complex")
            for number, spec in enumerate(self.forward.results)
        )

    def _backward(self, seeded: tuple[bool, ...]) -> Backward:
        call, outputs = self._call, self.forward.results
        needed = tuple(map(operator.and_, self._needed, call.reached(seeded[: self.result_count])))
        if not any(needed):
            return Backward(None, (None,) * len(needed))
        saved = [(*call.arguments, *outputs)[position] for position in self.saved]
        seeds = list(itertools.compress(outputs, seeded))
        pull = self._pullback(needed, seeded[: self.result_count])
        if self._reruns:
            pull = verified(pull, self.differentiable[: self.result_count], call.flat.constant)
        gradients = list(itertools.compress(call.arguments, needed))
        backward = self._kind(call.wrapped, pull, [*seeds, *saved], gradients)
        backward.name = f"{call.name}_backward"
        backward.flat.only_reads |= call.flat.only_reads and self._kind is FlatCall
        backward.flat.can_map = call.flat.can_map and self._kind is FlatCall and not self._reruns
        positions = itertools.count(len(seeds))
        return Backward(backward, tuple(next(positions) if need else None for need in needed))
