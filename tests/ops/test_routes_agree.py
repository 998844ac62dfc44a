"""Generated programs give torch's values and gradients on every route."""

import functools
import os

import numpy as np
import pytest
import torch
from ops_support import differentiate
from programs import FOR_TORCH, IN_TORCH, generate, reshape_a_copy

import dlbridge as db

SCALE = int(os.environ.get("DLBRIDGE_TEST_SCALE", "1"))  # more programs, for a longer search


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * SCALE))


def weights_for(results):
    """The second result, if there is one, gets no gradient."""
    return [
        None if number == 1 else np.random.default_rng(number).normal(size=tuple(result.shape))
        for number, result in enumerate(results)
    ]


def needed_by(seed):
    return [True, seed % 2 == 0, seed % 3 != 0, seed % 5 != 0, False]


def through_autograd(function, program, needed, device="cpu", order=1):
    """Results and gradients. With order 2, the gradients are those of the squares of the first."""
    leaves = [
        torch.from_numpy(x.copy("K")).to(device).requires_grad_(need)
        for x, need in zip(program.arrays, needed, strict=True)
    ]
    # Saving copies lets a program change in place what an earlier op needs for its gradient.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        results = function(*leaves, *program.numbers)
    terms = [
        (result * torch.as_tensor(weight, device=device)).sum()
        for result, weight in zip(results, weights_for(results), strict=True)
        if weight is not None
    ]
    variables = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = [None] * len(variables)
    for left in reversed(range(order)):
        loss = sum(terms, torch.zeros((), device=device))
        if not loss.requires_grad:
            gradients = [None] * len(variables)
            break
        gradients = torch.autograd.grad(loss, variables, allow_unused=True, create_graph=left > 0)
        terms = [(each * each).sum() for each in gradients if each is not None]
    return [
        [None if each is None else each.detach().cpu().numpy() for each in group]
        for group in (results, gradients)
    ]


@functools.cache
def reference(seed, order=1, in_place=True):
    program = generate(seed, in_place)
    return program, *through_autograd(program.function(IN_TORCH), program, needed_by(seed), order=order)


def assert_same(actual, expected, program):
    assert len(actual) == len(expected), program
    for one, other in zip(actual, expected, strict=True):
        if one is None or other is None:  # no gradient is as good as zeros
            assert not np.any(other if one is None else one), program
        else:
            np.testing.assert_allclose(one, other, 1e-8, 1e-9, err_msg=program.source, strict=True)


@seeds(150)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_on_the_cpu(seed, fused):
    program, results, gradients = reference(seed)
    function = db.fuse(program.function()) if fused else program.function(reshape=reshape_a_copy)
    values = function(*map(db.from_dlpack, program.arrays), *program.numbers)
    assert_same([db.to_numpy(each) for each in values], results, program)
    recorded = through_autograd(function if fused else program.function(FOR_TORCH), program, needed_by(seed))
    assert_same(recorded[0], results, program)
    assert_same(recorded[1], gradients, program)


@seeds(60)
def test_second_derivatives(seed):
    program, _, gradients = reference(seed, order=2)
    assert_same(
        through_autograd(db.fuse(program.function()), program, needed_by(seed), order=2)[1],
        gradients,
        program,
    )


@seeds(60)
def test_results_written_over_the_arguments(seed):
    program, results, _ = reference(seed)
    arrays = [each.copy("K") for each in program.arrays]
    free, outs = arrays[:4], []
    for result in results:
        fitting = [number for number, each in enumerate(free) if each.shape == result.shape]
        outs.append(free.pop(fitting[0]) if fitting else np.empty(result.shape[::-1]).T)
    assert_same(db.fuse(program.function())(*arrays, *program.numbers, out=tuple(outs)), results, program)


@seeds(12)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("records", [False, True], ids=["no grad", "grad"])
def test_compiled(seed, fused, records):
    torch._dynamo.reset()
    # Compiled, torch's own operators cannot change in place what a gradient needs, hooks or not.
    program, results, gradients = reference(seed, in_place=fused or not records)
    function = db.fuse(program.function()) if fused else program.function(FOR_TORCH)
    has_views = any(f"xp.{name}(" in program.source for name in ("split", "permute_dims", "broadcast_to"))
    compiled = torch.compile(
        lambda *each: function(*each), backend="aot_eager", fullgraph=fused or not has_views
    )
    actual = through_autograd(compiled, program, needed_by(seed) if records else [False] * 5)
    assert_same(actual[0], results, program)
    assert_same(actual[1], gradients if records else [], program)


@seeds(16)
def test_on_cuda(cublas, seed):
    program, results, gradients = reference(seed)
    arrays = [cublas.cupy(each) for each in program.arrays]
    plain = program.function(reshape=reshape_a_copy)(*map(db.from_dlpack, arrays), *program.numbers)
    assert_same(list(map(cublas.read, plain)), results, program)
    fused, operands = db.fuse(program.function()), [*arrays, *program.numbers]
    assert_same(list(map(cublas.read, fused(*operands))), results, program)

    def on_gpu(results):
        return [None if each is None else cublas.cupy(each) for each in weights_for(results)]

    values, found = differentiate(fused, operands, [*needed_by(seed), False, False], on_gpu)
    assert_same(list(map(cublas.read, values)), results, program)
    found = [each for each, need in zip(found, needed_by(seed), strict=False) if need]
    assert_same([None if each is None else cublas.read(each) for each in found], gradients, program)


@pytest.mark.device_only
@seeds(40)
@pytest.mark.parametrize("route", ["plain", "fused", "compiled"])
def test_torchs_autograd_on_cuda(cuda, seed, route):
    torch._dynamo.reset()
    program, *expected = reference(seed)
    function = program.function(FOR_TORCH) if route == "plain" else db.fuse(program.function())
    compiled = torch.compile(lambda *each: function(*each), backend="aot_eager", fullgraph=True)
    actual = through_autograd(compiled if route == "compiled" else function, program, needed_by(seed), "cuda")
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other, program)
