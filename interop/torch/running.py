"""Running a graph's step on real tensors."""

import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlbridge._convert import from_dlpack, may_overlap
from dlbridge._lookup import adapter_of
from dlbridge.calls import Call
from dlbridge.interop._forward import spec_of
from dlbridge.interop.flat_calls import FlatCall
from dlbridge.interop.promised import allocated
from dlbridge.interop.structures import taken_apart
from dlbridge.interop.torch._step_arrays import adopt, arrays_to_read, read_only
from dlbridge.interop.torch.autograd import Tensors
from dlbridge.interop.torch.forms import kept_in
from dlbridge.interop.torch.lost_writes import could_lose_writes, run_on_copies, wrote
from dlbridge.interop.torch.naming import entry_of, function_named
from dlbridge.interop.torch.recipes import Origin, Reals, Step, arguments_of, follow, parsed
from dlbridge.interop.wrapping import opens_results
from dlbridge.kernels.frontend.traced import GraphCall, Program
from dlbridge.kernels.runtime._dispatch import Op

# A backward pass finds its forward call's Program, or a wrapped function's Call, by a ticket, so that
# captured numbers and settings count as of that call.
_KEPT_PROGRAMS = 4096
_programs: OrderedDict[int, Program | Call] = OrderedDict()
_tickets = itertools.count(1)
_spec_of = operator.attrgetter("shape", "dtype")
_KEPT_STEPS = 1024  # for each function
# A CUDA graph would replay another framework's kernels on memory that its pool has since given away.
CAN_LEAVE_CUDA_GRAPHS = hasattr(torch.Tag, "cudagraph_unsafe")


def has_ticket(origin: Origin, steps: Sequence[Step]) -> bool:
    """Whether a step that is given no ticket has one as its last output."""
    if not any(kind == "forward" for kind, _ in steps):
        return False
    if isinstance(origin.function, Op):
        return not entry_of(origin.function).is_in_table
    return bool(_settings_of(origin))


def _settings_of(origin: Origin) -> list[object]:
    """Dynamo guards on these objects, but not on what they hold."""
    return [each for each in kept_in(origin.function, origin.text.form).values() if not callable(each)]


def new_ticket(number: int = 0) -> torch.Tensor:
    return torch.full((), number, dtype=torch.int64, device="cpu")


def kinds_of(function: Any, tensors: Tensors) -> tuple[object, ...]:
    """What a graph was built on: ranks, or the very shapes where it cannot follow the sizes."""
    if type(function) is Op or function.result is not None:
        return tuple([(each.dtype, each.ndim) for each in tensors])
    return tuple([(each.dtype, tuple(map(int, each.shape))) for each in tensors])


def run(call: Call, tensors: Tensors) -> list[torch.Tensor]:
    """The results share no memory with the arguments, or with each other."""
    if type(call) is GraphCall:
        return list(call.run(tensors))
    before = _versions(tensors)
    results = list(call.run(tensors))
    if _versions(tensors) != before:
        raise wrote(call.name)
    for position, each in enumerate(results):
        if any(may_overlap(each, other) for other in (*tensors, *results[:position])):
            results[position] = each.clone()
    return results


def _versions(tensors: Tensors) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


def run_text(
    text: str, tensors: Tensors, integers: list[int], reals: Reals, ticket: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """A compiler may overwrite the outputs, so they are nobody else's."""
    found = parsed(text)
    function = function_named(found.name)
    entry = entry_of(function)
    is_plain = not found.steps and (type(function) is Op or function.result is None)
    if is_plain:
        args, kwargs = arguments_of(function, found.form, tensors, integers, reals or ())
        outputs = (_call_op if type(function) is Op else _call_wrapped)(function, args, kwargs, tensors[0])
    else:
        number = None if ticket is None else int(ticket)
        key = text, number, reals and repr(reals), tensors[0].device, *integers, *map(_spec_of, tensors)
        step = entry.steps.get(key)
        if step is not None and step.is_current():
            return step.run(tensors)  # type: ignore[no-any-return]
        step = _Step(Origin(found, tensors, integers, reals), tensors, number)
        outputs = step.run(tensors)
    expected = not entry.is_in_table and entry.expected.get((text, kinds_of(function, tensors)))
    if expected and kinds_of(function, outputs) not in expected:
        raise RuntimeError(
            f"{entry.title} now gives other dtypes or shapes than when it was traced, through a value that "
            "dlbridge cannot watch; pass that value as an argument"
        )
    if not is_plain:
        if len(entry.steps) >= _KEPT_STEPS:
            entry.steps.clear()
        entry.steps[key] = step
    return outputs


def _call_op(op: Op, args: Any, kwargs: Any, first: torch.Tensor) -> list[torch.Tensor]:
    returned = op(*args, **kwargs)
    if type(returned) is tuple:
        return list(returned)
    return [returned.clone() if returned is first else returned]


def _call_wrapped(wrapped: Any, args: Any, kwargs: Any, first: torch.Tensor) -> list[torch.Tensor]:
    """As outside a graph. An immutable framework's arrays come back as copies, but others would not."""

    def flat(*args: Any, **kwargs: Any) -> list[Any]:
        results = taken_apart(wrapped.body(*args, **kwargs), opens_results)[1]
        return [each if adapter_of(each).immutable else from_dlpack(each, copy=True) for each in results]

    return [each.contiguous() for each in wrapped.run(flat, args, kwargs, first)]


class _Step:
    """A text, followed for tensors of certain shapes. `number` is that of a ticket."""

    def __init__(self, origin: Origin, tensors: Tensors, number: int | None) -> None:
        function = origin.function
        first: Any = origin.call() if number is None else _program_of(number)
        if isinstance(first, Program):
            first = first.bound(*origin.operands(origin.specs)[0])
        self._first, self._call = first, follow(origin, first)[-1].call
        if tuple(map(spec_of, tensors)) != self._call.arguments:
            raise ValueError(f"this graph was traced for other shapes or dtypes of {first.name}'s arguments")
        self.is_current: Callable[[], bool]
        self.run: Callable[[Tensors], list[torch.Tensor]]
        if isinstance(first, GraphCall):
            captures = first.program.graph.captures
            self.is_current = captures.unchanged if captures and number is None else lambda: True
            self._own_layouts = len(first.results) if origin.has_own_layouts else 0
            self.run = self._run_op
        else:
            is_numpys = function.framework == "numpy" and all(each.is_cpu for each in tensors)
            self._allocates = isinstance(self._call, FlatCall) and not getattr(
                function.body, "fills_out", False
            )
            self.is_current, self.run = first.is_current, self._run_numpy if is_numpys else self._run_into
            if number is None and (settings := _settings_of(origin)):
                state = functools.partial(taken_apart, settings, fixes_numpy=function.framework == "jax")
                key = state()[0].key
                self.is_current = lambda: first.is_current() and state()[0].key == key
        if number is None and has_ticket(origin, origin.text.steps):
            run, version = self.run, first.program if isinstance(first, GraphCall) else first
            self.run = lambda tensors: [*run(tensors), _ticket_for(version)]

    def _run_op(self, tensors: Tensors) -> list[torch.Tensor]:
        outputs = list(self._call.run(tensors))
        outputs[self._own_layouts :] = [each.contiguous() for each in outputs[self._own_layouts :]]
        return outputs

    def _run_into(self, tensors: Tensors) -> list[torch.Tensor]:
        if (
            not CAN_LEAVE_CUDA_GRAPHS
            and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            and torch.cuda.is_current_stream_capturing()
        ):
            raise RuntimeError(f"a CUDA graph cannot hold {self._call.name}; drop mode=, or upgrade torch")
        outs = allocated(self._call.results, tensors)
        if could_lose_writes(self._first):
            return list(run_on_copies(self._call, tensors, outs))
        return list(self._call.run(list(map(read_only, tensors)), outs))

    def _run_numpy(self, tensors: Tensors) -> list[torch.Tensor]:
        """Read-only arguments show a write at no cost."""
        arrays = arrays_to_read(tensors)
        try:
            if self._allocates:
                return adopt(self._call.run(arrays))
            return list(self._call.run(arrays, allocated(self._call.results, tensors)))
        except ValueError as error:
            if "read-only" in str(error):
                raise wrote(self._call.name) from error
            raise


def _ticket_for(program: Program | Call) -> torch.Tensor:
    number: int = vars(program).setdefault("ticket", next(_tickets))
    _programs[number] = program
    _programs.move_to_end(number)
    if len(_programs) > _KEPT_PROGRAMS:
        _programs.popitem(last=False)
    return new_ticket(number)


def _program_of(number: int) -> Program | Call:
    program = _programs.get(number)
    if program is None:
        raise RuntimeError(
            f"more than {_KEPT_PROGRAMS} other calls were recorded since this one; call backward sooner"
        )
    return program
