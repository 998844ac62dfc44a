"""A wrapped torch function: its shapes from fake tensors, and its gradient from autograd."""

# mypy: allow-untyped-calls
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from dlbridge.calls import Spec
from dlbridge.interop._shortcuts import to_torch
from dlbridge.interop.flat_functions import Arrays, Flat, FlatFunction, TraceLeftState, ignore, not_repeatable
from dlbridge.interop.torch._modes import run_in_place_of, run_plainly, set_grad_enabled
from dlbridge.interop.torch.autograd import CAPTURED_VARIABLE
from dlbridge.interop.torch.effects import Repeatable, Tracing, random_state
from dlbridge.interop.torch.module_state import ModuleState, storages
from dlbridge.kernels.frontend.namespace import xp

_THREADED = 1 << 16  # elements


class TorchFunction(FlatFunction):
    # Not `mapped`: torch.vmap drops backward hooks, and draws NumPy's random numbers once for all entries.
    run = run_plainly

    def trace(self, source: object) -> None:
        devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        floats = [each.dtype.kind == "float" for each in self.arguments]
        refusals = []
        # A Transformer's path for inference makes nested tensors, which cannot be faked.
        for run, device in itertools.product((self.run, self.recording(floats)), devices):
            seen = Tracing()
            run_on_fakes = functools.partial(self._run_on_fakes, run, source, device)
            try:
                is_unwritten = run_on_fakes(seen)
            except Exception as refusal:
                refusals.append(refusal)
            else:
                seen.check_nothing_kept()
                self.only_reads = is_unwritten and not seen.has_kept_tensors
                return
            finally:
                if seen.changes:
                    _check_undone(seen, run_on_fakes)
        raise refusals[len(devices) - 1]

    def _run_on_fakes(self, run: Flat, source: object, device: str, seen: Tracing) -> bool:
        """It runs outside their mode, so what it makes without its arguments, and may keep, is real."""
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [
                torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
                for shape, dtype in self.arguments
            ]
        seen.follow(fakes)
        with seen.restoring(source), seen:
            run(*fakes)
        return seen.written.isdisjoint(storages(fakes))

    def copier(self, results: Sequence[Spec]) -> Callable[..., Any]:
        is_large = any(each.size >= _THREADED for each in results)
        return _copy_on_torchs_threads if is_large else super().copier(results)

    def constant(self, array: Any) -> Any:
        return array.detach()

    def _inputs(self, arrays: Arrays, needed: Sequence[bool], is_nested: bool) -> tuple[list[Any], list[Any]]:
        """The function's arguments, and those of them to differentiate by."""
        leaves = [
            each.view_as(each) if is_nested and each.requires_grad else _leaf(each, need)
            for each, need in zip(arrays, needed, strict=True)
        ]
        inputs = leaves if self.only_reads else [each.clone() for each in leaves]
        return inputs, list(itertools.compress(leaves, needed))

    def recording(self, needed: Sequence[bool]) -> Flat:
        """With no gradient to record, torch's Transformer layers take a path that treats masks otherwise."""

        def record(*arrays: Any) -> Arrays:
            with torch.inference_mode(False):  # which turns grad mode on
                return self.function(*self._inputs(arrays, needed, False)[0])

        return lambda *arrays: run_in_place_of(self, record, arrays, {})

    def pullback(self, needed: Sequence[bool], seeded: Sequence[bool]) -> Flat:
        count, was_watched = sum(seeded), False

        def pull(*arrays: Any, sees: Callable[[Arrays], object] = ignore) -> Arrays:
            nonlocal was_watched
            is_nested = torch.is_grad_enabled()  # `run` turns it off, and an outer pullback on
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.no_grad():
                    return pull(*arrays, sees=sees)
            set_grad_enabled(True)
            try:
                before = random_state(arrays[0]) if was_watched else None
                if before is not None:
                    inputs, leaves = self._inputs(arrays[count:], needed, is_nested)
                    results = self.function(*inputs)
                if before is None or random_state(arrays[0]) != before:  # or it was another thread
                    state = ModuleState()
                    with state.noting(None), Repeatable():
                        inputs, leaves = self._inputs(arrays[count:], needed, is_nested)
                        results = self.function(*inputs)
                    if state.has_new_buffers():
                        state.put_back()
                        raise not_repeatable("replaces a module's buffer")
                    was_watched = True
                sees(results)
                outputs, seeds = list(itertools.compress(results, seeded)), list(arrays[:count])
                if count > 1 and not is_nested and seeds[0].is_cpu:
                    # A graph seeds an unused result with zeros, which an infinite derivative would make NaN.
                    seeds = [each if each.any() else None for each in seeds]
                pairs = zip(_gradients(outputs, leaves, seeds, is_nested), leaves, strict=True)
                return [torch.zeros_like(of) if each is None else each for each, of in pairs]
            finally:
                set_grad_enabled(is_nested)

        return pull

    def linearized(self, arrays: Arrays, needed: Sequence[bool]) -> tuple[Arrays, Flat | None]:
        with torch.enable_grad():
            inputs, leaves = self._inputs(arrays, needed, False)
            results = self.function(*inputs)
        _check_no_other_leaves(results, leaves)
        return [each.detach() for each in results], lambda *seeds: _gradients(results, leaves, seeds, False)


def _check_undone(seen: Tracing, run_on_fakes: Callable[[Tracing], object]) -> None:
    """If all of its state was put back, another trace changes the same."""
    again = Tracing()
    with contextlib.suppress(Exception):
        run_on_fakes(again)
    if seen.has_lazy_modules and not again.has_lazy_modules:
        _check_undone(again, run_on_fakes)
    elif again.changes != seen.changes:
        raise TraceLeftState(
            "the wrapped function sets itself up once, and keeps a flag outside its modules; it was "
            "traced for its shapes, so reset that flag, and call it once first or pass result= to wrap"
        )


def _copy_on_torchs_threads(result: Any, out: Any) -> None:
    """They are still spinning after the function's last op, and ours would have to compete with them."""
    if isinstance(result, torch.Tensor) and result.is_cpu and out.dtype == result.dtype:
        to_torch(out).copy_(result)
    else:
        xp.copy(result, out=out)


def _leaf(array: torch.Tensor, need: bool) -> torch.Tensor:
    return (array.clone() if array.is_inference() else array.detach()).requires_grad_(need)


def _gradients(results: Arrays, leaves: Arrays, seeds: Arrays, is_nested: bool) -> Arrays:
    pairs = [
        pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad and pair[1] is not None
    ]
    if not pairs:
        return [None] * len(leaves)
    outputs, weights = zip(*pairs, strict=True)
    for node in _nodes_behind(outputs) if is_nested else ():
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_hook(functools.partial(_check_differentiable, type(node).__name__))
    gradients = torch.autograd.grad(outputs, leaves, weights, create_graph=is_nested, allow_unused=True)
    return [each.to_dense() if each is not None and each.is_sparse else each for each in gradients]


def _check_differentiable(name: str, gradients: Arrays, seeds: Arrays) -> None:
    """autograd would take a backward pass that it cannot follow for a constant."""
    if any(each is not None and each.requires_grad for each in seeds):
        found = [
            each.grad_fn.name() if each.grad_fn else each.requires_grad
            for each in gradients
            if each is not None
        ]
        if "torch::autograd::Error" in found or (found and not any(found)):
            raise RuntimeError(
                f"{name} is not differentiable in turn, as forward mode and second derivatives need"
            )


def _nodes_behind(results: Arrays) -> Iterator[Any]:
    seen = set()
    pending: list[Any] = [
        torch.autograd.graph.get_gradient_edge(each).node for each in results if each.requires_grad
    ]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            yield node


def _check_no_other_leaves(results: Arrays, leaves: Arrays) -> None:
    """For a caller that is torch too, and so expects their gradients."""
    known = set(map(id, leaves))
    if any(hasattr(node, "variable") and id(node.variable) not in known for node in _nodes_behind(results)):
        raise RuntimeError(CAPTURED_VARIABLE)


def without_other_variables(function: Flat) -> Flat:
    def checked(*arrays: Any) -> Arrays:
        with torch.enable_grad():
            results = function(*(each.detach() for each in arrays))
        _check_no_other_leaves(results, ())
        return results

    return checked
