"""A wrapped JAX function, jitted once for its shapes, and its gradient from jax.vjp."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from dlbridge._dtype import DType
from dlbridge.calls import Spec
from dlbridge.containers import arrays_in, is_record
from dlbridge.interop.flat_functions import Arrays, Flat, FlatFunction, TraceLeftState, ignore
from dlbridge.interop.reachable import Reachable

# A function made of anything else is quicker to run again than to store the values in between.
_COSTLY = frozenset(("dot_general", "conv_general_dilated", "scan", "fft", "sort", "custom_linear_solve"))


class JaxFunction(FlatFunction):
    compiles = True

    def __init__(self, function: Flat, arguments: Sequence[Spec], framework: str) -> None:
        super().__init__(function, arguments, framework)
        self.only_reads = True
        self._jaxpr: Any = None
        self._linearize = functools.cache(lambda needed: jax.jit(functools.partial(self._vjp, needed, None)))
        self._used = functools.cache(lambda seeded: _used(self._jaxpr, seeded))

    def may_compile(self, source: object) -> bool:
        """Two traces could agree by chance on a branch that is drawn at random."""
        return Reachable(source, library="jax").can_be_fixed

    def trace(self, source: object) -> None:
        jitted = jax.jit(self.function)
        shapes = [
            jax.ShapeDtypeStruct(
                shape, jax.dtypes.canonicalize_dtype(dtype.numpy) if type(dtype) is DType else dtype
            )
            for shape, dtype in self.arguments
        ]
        state, keeps_changes = Reachable(source, library="jax"), False
        try:
            drawn = _torchs_random_state()
            closed = jitted.trace(*shapes).jaxpr
            self.compiles &= _torchs_random_state() == drawn
            changed = [value for _, value in state.changes()]
            if state.take_back_appended(_holds_a_tracer) or any(map(_holds_a_tracer, changed)):
                raise TypeError("it stores a value that it computes, such as a random key")
            # What only a first call changes is a cache.
            settled = Reachable(source, library="jax")
            keeps_changes = self.compiles = (
                self.compiles and self._repeats(closed, shapes) and settled.reads_hold()
            )
        finally:
            if not keeps_changes:
                state.take_back_appended(_holds_a_tracer)
                state.put_back()
        self._jaxpr = closed.jaxpr
        if self.compiles:
            self.function = self.run = jitted  # type: ignore[method-assign]
            self.is_compiled, self.can_map = True, not self._jaxpr.effects
            computed = {id(each) for equation in self._jaxpr.eqns for each in equation.outvars}
            # A costly function's results may be among the values that it keeps for the backward pass.
            self.has_new_results = not self._is_costly and computed.issuperset(map(id, self._jaxpr.outvars))

    def _repeats(self, first: Any, shapes: Sequence[Any]) -> bool:
        """Whether a second trace has the same constants. jit would keep the first noise for good."""
        second = jax.make_jaxpr(lambda *arrays: self.function(*arrays))(*shapes)  # past JAX's cache
        ones, others = _constants(first), _constants(second)
        if {id(each) for each in others if isinstance(each, jax.core.Tracer)} - set(map(id, ones)):
            raise TraceLeftState(
                "the wrapped function stores a value that it computes, as in a cache or a random key, so "
                "what it stored while it was traced has no values; reset that state, and then fill a cache "
                "by a call with no gradient, or pass each call its own key"
            )
        return len(ones) == len(others) and all(map(_are_equal, ones, others))

    def mapped(self, axes: tuple[int | None, ...]) -> Flat:
        return jax.vmap(self.function, axes)  # type: ignore[no-any-return]

    def constant(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

    def reached(self, seeded: tuple[bool, ...]) -> Sequence[bool]:
        return self._used(seeded) if self.is_compiled else super().reached(seeded)

    def _vjp(self, needed: Sequence[bool], seeded: Sequence[bool] | None, *arrays: Any) -> Any:
        """Of the seeded results alone, as zero times an infinite derivative is NaN. None is all floats."""

        def of_the_needed(*varied: Any) -> tuple[Arrays, Arrays]:
            given = iter(varied)
            results = self.function(
                *(next(given) if need else x for x, need in zip(arrays, needed, strict=True))
            )
            return list(itertools.compress(results, seeded or map(_is_inexact, results))), results

        return jax.vjp(of_the_needed, *itertools.compress(arrays, needed), has_aux=True)[1:]

    def pullback(self, needed: Sequence[bool], seeded: Sequence[bool]) -> Flat:
        def pull(*arrays: Any, sees: Callable[[Arrays], object] = ignore) -> Arrays:
            transpose, results = self._vjp(needed, seeded, *arrays[sum(seeded) :])
            sees(results)
            return _pulled(transpose, arrays[: sum(seeded)])

        return jax.jit(pull) if self.is_compiled else pull

    def linearized(self, arrays: Arrays, needed: Sequence[bool]) -> tuple[Arrays, Flat | None]:
        if self.is_compiled and not self._is_costly:
            return self.function(*arrays), None
        vjp = (
            self._linearize(tuple(needed)) if self.is_compiled else functools.partial(self._vjp, needed, None)
        )
        transpose, results = vjp(*arrays)
        count, pulled = sum(map(_is_inexact, results)), _pulled_in_jit if self.is_compiled else _pulled

        def pull(*seeds: Any) -> Any:
            given = [each for each in seeds if each is not None]
            return pulled(transpose, given) if len(given) == count else None

        return results, pull

    @functools.cached_property
    def _is_costly(self) -> bool:
        """To run again. That would also repeat any side effect."""
        if self._jaxpr.effects:
            return True
        pending = [self._jaxpr]
        while pending:
            for equation in pending.pop().eqns:
                if equation.primitive.name in _COSTLY:
                    return True
                pending += (each for each in equation.params.values() if hasattr(each, "eqns"))
        return False


def _torchs_random_state() -> bytes:
    torch = sys.modules.get("torch")
    if torch is None:
        return b""
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # with no op, which a tracer of torch's would see


def _constants(closed: Any) -> list[Any]:
    operands = (each for equation in closed.eqns for each in equation.invars)
    literals = [each.val for each in (*operands, *closed.jaxpr.outvars) if isinstance(each, Literal)]
    return [*closed.consts, *literals]


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or any(isinstance(each, jax.core.Tracer) for each in (first, second)):
        return first is second
    with jax.ensure_compile_time_eval():
        are_keys = jnp.issubdtype(getattr(first, "dtype", float), jax.dtypes.prng_key)
        one, other = (np.asarray(jax.random.key_data(each) if are_keys else each) for each in (first, second))
    return one.tobytes() == other.tobytes()


def _holds_a_tracer(value: object) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in arrays_in(value, is_record))


def _used(jaxpr: Any, seeded: Sequence[bool]) -> list[bool]:
    """Which inputs the marked outputs are computed from, other than through integers or stop_gradient."""
    if jaxpr.effects:  # a value may pass through a mutable array
        return [True] * len(jaxpr.invars)
    live = {id(each) for each in itertools.compress(jaxpr.outvars, seeded)}
    for equation in reversed(jaxpr.eqns):
        wanted = [id(each) in live and _is_inexact(each.aval) for each in equation.outvars]
        if any(wanted) and equation.primitive.name != "stop_gradient":
            inputs = equation.invars
            if equation.primitive.name in ("jit", "pjit"):
                inputs = itertools.compress(inputs, _used(equation.params["jaxpr"].jaxpr, wanted))
            live.update(map(id, inputs))
    return [id(each) in live for each in jaxpr.invars]


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _pulled(transpose: Any, seeds: Arrays) -> Arrays:
    """JAX's complex gradients are the conjugates of ours."""
    return list(map(jnp.conj, transpose(list(map(jnp.conj, seeds)))))


_pulled_in_jit = jax.jit(_pulled)
