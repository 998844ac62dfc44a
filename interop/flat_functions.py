"""A function from a list of one framework's arrays to another, and what that framework can do with it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dlbridge import registry
from dlbridge.calls import Spec

Arrays = Sequence[Any]
Flat = Callable[..., Arrays]

_CLASSES = {
    "torch": "dlbridge.interop.torch.callee:TorchFunction",
    "jax": "dlbridge.interop.jax.callee:JaxFunction",
    "tensorflow": "dlbridge.interop.tensorflow.callee:TensorFlowFunction",
}


class TraceLeftState(RuntimeError):
    """The function has kept something of a trace."""


class FlatFunction:
    """As it stands, for a framework that can neither trace nor differentiate.

    only_reads: whether the function is known not to write to its arguments.
    compiles: whether a trace is what runs from then on.
    is_compiled: whether that is so by now.
    has_new_results: whether nothing else refers to the memory of what `linearized` gives.
    can_map: whether a trace has shown no side effects, so that one `mapped` call may stand for a loop.
    """

    compiles = is_compiled = has_new_results = can_map = False

    def __init__(self, function: Flat, arguments: Sequence[Spec], framework: str) -> None:
        self.function, self.arguments, self.framework = function, tuple(arguments), framework
        self.only_reads = False

    def run(self, *arrays: Any, **keywords: Any) -> Arrays:
        """It may be called on any thread."""
        return self.function(*arrays, **keywords)

    def may_compile(self, source: object) -> bool:
        """For one that `compiles`: whether the user's own function looks fit for that."""
        return True

    def trace(self, source: object) -> None:
        """Call the function, which the user wrote as `source`, on arrays that have no values."""
        raise NotImplementedError(f"{self.framework} cannot run a function without values")

    def mapped(self, axes: tuple[int | None, ...]) -> Flat:
        """The function under its framework's vmap."""
        raise NotImplementedError

    def copier(self, results: Sequence[Spec]) -> Callable[..., Any]:
        """What stores such results, each by `copy(result, out=out)`."""
        return registry.ops.copy  # type: ignore[no-any-return]

    def constant(self, array: Any) -> Any:
        """The array, with no gradient."""
        return array

    def reached(self, seeded: tuple[bool, ...]) -> Sequence[bool]:
        """For each argument, False if no gradient can reach it from these results."""
        return [True] * len(self.arguments)

    def recording(self, needed: Sequence[bool]) -> Flat | None:
        """What takes the place of `run` before a `pullback`, if a function could tell the two apart."""
        return None

    def pullback(self, needed: Sequence[bool], seeded: Sequence[bool]) -> Flat:
        """From the seeds and then the arguments to the needed gradients, by running the function again.

        A keyword `sees` is called with the results of that run.
        """
        self.refuse_gradient()

    def linearized(self, arrays: Arrays, needed: Sequence[bool]) -> tuple[Arrays, Flat | None]:
        """The results, and a function from a seed or None for each to the needed gradients.

        That is None, or gives None, where `pullback` has to serve. An unused argument's gradient may be None.
        """
        self.refuse_gradient()

    def refuse_gradient(self) -> NoReturn:
        raise TypeError(
            f"{self.framework} cannot differentiate the wrapped function; pass backward= to wrap, "
            "or stop the gradient before the call"
        )


def ignore(*_: object) -> None:
    pass


def can_differentiate(framework: str) -> bool:
    return framework in _CLASSES


def flat_function(function: Flat, arguments: Sequence[Spec], framework: str) -> FlatFunction:
    kind: type[FlatFunction] = registry.load(_CLASSES[framework]) if framework in _CLASSES else FlatFunction
    return kind(function, arguments, framework)


def not_repeatable(cause: str) -> RuntimeError:
    return RuntimeError(
        f"the wrapped function {cause}, and its backward pass has to run it again; put the model in "
        "evaluation mode, pass the random numbers or the state as an argument, or pass backward= to wrap, "
        "with a result= that promises any values that the function saves for it"
    )
