"""A wrapped function with its other arguments bound, as the `Call` that a framework's tracers take."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlbridge import registry
from dlbridge._adapter import Adapter
from dlbridge._casting import narrower_dtype
from dlbridge._convert import from_dlpack
from dlbridge._lookup import adapter_of
from dlbridge.calls import Call, Differentiated, Spec
from dlbridge.interop._forward import Forward, Promise
from dlbridge.interop.argument_gradients import match_gradients
from dlbridge.interop.flat_calls import FlatCall, Gradient, HandWritten
from dlbridge.interop.flat_functions import Arrays, Flat, TraceLeftState, ignore
from dlbridge.interop.promised import Body, allocated
from dlbridge.interop.reachable import Reachable
from dlbridge.interop.structures import Structure, taken_apart
from dlbridge.interop.wrapping import Wrapped, opens_results
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime._tracers import spec_of

_KEPT_CALLS = 256  # for each wrapped function
# A function whose captures keep changing is compiled again once for so many calls, after the first few times.
_CALLS_PER_COMPILE, _FREE_COMPILES = 100, 8


class FunctionCall(FlatCall):
    """The wrapped function itself."""

    def __init__(
        self,
        wrapped: "Wrapped[...]",
        structure: Structure,
        specs: Sequence[Spec],
        caller: Adapter | None,
        replaced: "FunctionCall | None" = None,
        may_compile: bool = True,
    ) -> None:
        body = wrapped.body if isinstance(wrapped.body, Body) else None
        self._saves = bool(body and body.saves)
        self._forward = Forward(
            structure, wrapped.function, body if body and (body.saves or body.fills_out) else None
        )
        super().__init__(wrapped, self._forward, specs, ())
        self.structure, self._caller = structure, caller
        self._is_32_bit = caller is not None and caller.is_32_bit()
        self._saved_specs: dict[str, Any] = {}
        self._captures: Reachable | None = None
        self._why_untraced: str | None = None
        self.on_trace: Callable[[], object] = ignore
        most = _CALLS_PER_COMPILE * _FREE_COMPILES
        self.credit: int = most if replaced is None else min(replaced.credit, most) - _CALLS_PER_COMPILE
        self.is_stopgap = self.flat.compiles and self.credit < 0
        # Objects may change unseen.
        self.flat.compiles &= may_compile and not (self.is_stopgap or structure.has_objects)
        self.is_unfit = self.flat.compiles and not self.flat.may_compile(wrapped.function)
        self.flat.compiles &= not self.is_unfit
        if body and body.result:
            promise, self._saved_specs = body.promise(structure, specs)
            self._forward.promise = promise
            is_narrowed = self._is_32_bit and any(
                narrower_dtype(each.dtype) is not each.dtype for each in promise.specs
            )
            self._lends_outs = body.fills_out and wrapped.device is None and not is_narrowed

    def is_current(self) -> bool:
        return not self._forward.has_broken_promise and (
            self._captures is None or self._captures.reads_hold()
        )

    def trace(self) -> bool:
        """Whether the function runs without values. Its framework may then run it faster."""
        if self._why_untraced is None and not self._captures:
            promise = self._forward.promise
            try:
                self.flat.trace(self.wrapped.function)
            except Exception as error:
                self._why_untraced, self._forward.promise = (
                    str(error).partition("\n")[0] or repr(error),
                    promise,
                )
                if isinstance(error, TraceLeftState):
                    raise
                return False
            # What a compiled function read from outside is fixed in it.
            watched = [self.wrapped.function, self.structure.filled([None] * self.structure.count)]
            self._captures = Reachable(*watched * self.flat.compiles, library=self.wrapped.framework)
            self.on_trace()
        return self._why_untraced is None

    @property
    def results(self) -> tuple[Spec, ...]:
        if self._forward.promise is None and not self.trace():
            raise TypeError(
                f"a tracer needs the shapes and dtypes of what {self.name} returns, and they cannot be "
                f"worked out ({self._why_untraced}); pass result= to wrap"
            )
        assert self._forward.promise
        return tuple(
            Spec(shape, narrower_dtype(dtype) if self._is_32_bit else dtype)
            for shape, dtype in self._forward.promise.specs
        )

    def packed(self, results: Arrays) -> Any:
        if self._forward.promise is None:  # a graph has run another Call in this one's place
            _ = self.results
        assert self._forward.promise
        return self._forward.promise.structure.filled_apart(results)

    def reached(self, seeded: tuple[bool, ...]) -> Sequence[bool]:
        # Only torch tells None from zeros: its optimizers leave a parameter with None alone.
        if self.wrapped.backward is None and (self._caller is None or self._caller.name == "torch"):
            return self.flat.reached(seeded)
        return super().reached(seeded)

    def _differentiate(self, needed: tuple[bool, ...]) -> Differentiated:
        wrapped = self.wrapped
        kept = Promise(self._saved_specs, "result= promised to save") if self._saved_specs else None

        def saving(*arrays: Any) -> Arrays:
            saved: dict[str, Any] = {}
            results = self._narrowed(self._forward(*arrays, saved=saved))
            return [*results, *(kept.leaves_in(saved) if kept else ())]

        function: Flat = saving
        if self._caller is wrapped.target and wrapped.framework == "torch":
            function = registry.load("dlbridge.interop.torch.callee:without_other_variables")(saving)
        forward: FlatCall = self
        if kept or function is not saving:
            outputs = (*self.results, *(kept.specs if kept else ()))
            forward = (HandWritten if wrapped.backward else FlatCall)(
                wrapped, function, self.arguments, outputs
            )
        elif wrapped.backward is None and (recording := self.flat.recording(needed)):
            forward = copy.copy(self)
            forward._recording = recording
        if wrapped.backward is None:
            return Gradient(self, forward, needed, self.flat.pullback, FlatCall, not self.flat.is_compiled)
        pullback = functools.partial(self._hand_written, kept)
        return Gradient(self, forward, needed, pullback, HandWritten, self._saves and not kept)

    def _hand_written(self, kept: Promise | None, needed: Sequence[bool], seeded: Sequence[bool]) -> Flat:
        backward, start, promise = self.wrapped.backward, sum(seeded), self._forward.promise
        stop = start + len(needed)
        assert promise

        def pull(*arrays: Any, sees: Callable[[Arrays], object] = ignore) -> Arrays:
            seeds, inputs = iter(arrays), arrays[start:stop]
            grads = [
                xp.copy(next(seeds), layout="C") if has else xp.zeros_like(allocated([spec], arrays)[0])
                for has, spec in zip(seeded, promise.specs, strict=True)
            ]
            saved = kept.structure.filled(arrays[stop:]) if kept else {}
            if self._saves and not kept:
                sees(self._forward(*inputs, saved=saved))
            args, kwargs = self.structure.filled(inputs)
            keywords = {**kwargs, "saved": saved} if self._saves else kwargs
            returned = backward(promise.structure.filled(grads), *args, **keywords)
            gradients = match_gradients(returned, backward, args, kwargs, needed, opens_results)
            return [
                xp.zeros_like(array)
                if gradient is None
                else xp.astype(from_dlpack(gradient, copy=None), array.dtype, copy=False)
                for gradient, array, need in zip(gradients, inputs, needed, strict=True)
                if need
            ]

        return pull


def bound(
    wrapped: "Wrapped[...]",
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    specs: Sequence[Spec] | None,
    caller: Adapter | None,
) -> FunctionCall:
    structure, arrays = taken_apart(
        (tuple(args), kwargs), wrapped.opens, fixes_numpy=wrapped.framework == "jax"
    )
    given = tuple([_spec(each, wrapped.target) for each in arrays] if specs is None else specs)
    key: Any = structure.key, given, caller, caller and caller.is_32_bit(), wrapped.target.is_32_bit()
    calls = wrapped.calls
    try:
        known = calls.get(key)
    except TypeError:  # a compiler's symbolic extents have no hash
        return FunctionCall(wrapped.twin, structure, given, caller)
    if known:
        known.credit += 1
        if known.is_current():
            return known  # type: ignore[no-any-return]
    was_untraceable = known is None and key in calls and not wrapped.result
    call = FunctionCall(wrapped.twin, structure, given, caller, known, not was_untraceable)
    if call.is_stopgap:
        return call

    def keep(value: FunctionCall | None = call) -> None:
        if len(calls) >= _KEPT_CALLS:
            calls.pop(next(iter(calls)), None)
        calls[key] = value

    # One whose shapes only a run has told serves once, as the next run may give others.
    if wrapped.result:
        keep()
    else:
        call.on_trace = keep
    if (call.is_unfit or (call.flat.compiles and not call.trace())) and not wrapped.result:
        keep(None)
    return call


def _spec(array: Any, target: Adapter) -> Spec:
    if type(array) is Spec:
        return array
    try:
        return spec_of(array)
    except BufferError:
        if adapter_of(array) is not target:
            raise
    return Spec(array.shape, array.dtype)  # such as a random key, which never crosses


def bound_call(
    function: "Op | Wrapped[...]",
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    specs: Sequence[Spec],
    caller: Adapter,
) -> Call:
    """What `Adapter.join_unbound` was given, with these Specs for its arrays."""
    if isinstance(function, Wrapped):
        return bound(function, args, kwargs, specs, caller)
    return function.traced(taken_apart(tuple(args))[0].filled(specs), kwargs, caller.is_32_bit())
