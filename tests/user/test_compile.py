"""Ops inside torch.compile(fullgraph=True). This leans on how Dynamo finds `__call__`, which these pin."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import dlbridge as db


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@db.fuse
def scale_and_total(x, y, scale=2.0):
    z = db.relu(x * scale - y)
    return z, db.sum(z, axis=1)


def mixed(x, y):
    z, total = scale_and_total(x.sin(), y, scale=3)
    narrow = db.astype(db.softmax(db.matmul(z, y), axis=0), torch.float64)
    return db.add(db.max(z, axis=[1], keepdims=True), 0.5) * total[:, None], narrow


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_values_and_layouts_match_eager(backend):
    x, y = random(5, 3).T, random(5, seed=1)
    torch.testing.assert_close(compiled(mixed, backend)(x, y), mixed(x, y), check_stride=True)


def test_gradients_match_eager():
    def gradients(function):
        x, y = random(3, 5).requires_grad_(), random(5, seed=1).requires_grad_()
        return torch.autograd.grad(sum(each.square().sum() for each in function(x, y)), (x, y))

    torch.testing.assert_close(gradients(compiled(mixed)), gradients(mixed))


def test_a_new_shape_needs_no_new_graph():
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    function = compiled(mixed, counting, dynamic=True)
    for rows, columns in [(3, 5), (7, 4), (9, 11)]:
        x, y = random(rows, columns), random(columns)
        torch.testing.assert_close(function(x, y), mixed(x, y))
    assert len(graphs) == 1


def test_changing_numbers_are_not_stale():
    function = compiled(lambda x, scale, axis: db.sum(db.multiply(x, scale), axis=axis))
    x = random(3, 4)
    for scale, axis in [(2, 0), (3, 1), (4, -1), (0.5, 0), (1.5, 1), (True, 0), (1j, 1)]:
        torch.testing.assert_close(function(x, scale, axis), (x * scale).sum(axis))


def test_out_and_numpy_operands():
    def function(x, out, host):
        db.multiply(x, host, out=out)
        return db.add(host, x)

    x, out, host = random(4), torch.zeros(4), np.arange(4, dtype=np.float32)
    result = compiled(function)(x, out, host)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, host + x.numpy())
    np.testing.assert_array_equal(out, host * x.numpy())


def test_a_fused_function_may_ask_for_its_dtype():
    @db.fuse
    def widened(x):
        return db.astype(x * 2, x.dtype) if x.dtype == "float32" and x.dtype.kind == "float" else x

    x = random(3).requires_grad_()
    compiled(lambda x: widened(x))(x).sum().backward()
    assert x.grad.tolist() == [2] * 3


@pytest.mark.parametrize("setting", [torch.float32, float("inf"), db.exp, (1, "a")])
def test_a_static_argument_arrives_as_it_is(setting):
    fused = db.fuse(lambda x, given: x + 1 if given == setting else x - 1, static="given")
    assert compiled(lambda x: fused(x, setting))(torch.ones(2)).tolist() == [2, 2]


def test_a_fused_function_may_branch_on_its_shape():
    fused = db.fuse(lambda x: x * 1 if x.shape[-1] < 6 else db.sum(x, axis=-1))

    def function(x):
        result = fused(x)
        return result / result.numel()

    compiled_function = compiled(function, dynamic=True)
    for columns in (8, 4, 9):
        torch.testing.assert_close(
            compiled_function(torch.ones(3, columns)), function(torch.ones(3, columns))
        )


@pytest.mark.parametrize("operand", [np.float64(2), db.from_dlpack(np.full(2, 2, "f"))])
def test_an_operand_that_a_graph_cannot_hold_is_used_eagerly(operand):
    result = torch.compile(lambda x: db.multiply(x, operand), backend="eager")(torch.ones(2))
    torch.testing.assert_close(result, torch.full((2,), 2.0))


def test_wrong_shapes_are_named():
    with pytest.raises(Exception, match=r"shapes \(30,\) and \(40,\) do not broadcast"):
        compiled(lambda x, y: db.add(x, y))(random(30), random(40))


def test_no_set_up_is_needed_and_eager_calls_leave_dynamo_alone():
    program = """
import dlbridge as db, sys, torch
assert db.add.__call__(torch.ones(2), 1).tolist() == [2, 2]
assert "torch._dynamo" not in sys.modules
assert torch.compile(lambda x: db.exp(x), fullgraph=True, backend="eager")(torch.zeros(1)).item() == 1
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.device_only
def test_inductor_on_the_gpu(cuda):
    x, y = random(33, 65).cuda().requires_grad_(), random(65).cuda()
    results, expected = compiled(mixed, "inductor")(x, y), mixed(x, y)
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), x) for each in (results, expected)))
