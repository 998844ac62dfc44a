"""After a graph break, Dynamo compiles neither dlbridge's own Python nor a wrapped function."""

import pickle
import re

import numpy as np
import pytest
import torch

import dlbridge as db


def wrapped(function, **keywords):
    function = db.wrap(function, "numpy", **keywords)
    return lambda x: function(x * 2).clone()


def assigned(x):
    y = x * 2
    db.from_dlpack(y)[0] = 9
    return y * 1


def in_a_loop(x):
    for extent in (1, 3):  # a break in a loop leaves the whole frame to the interpreter
        x = db.to_torch(db.subtract(db.from_dlpack(x), np.ones((extent, 1, 1), "f")))
    return x


FUSED = db.fuse(lambda a: a * a + 1)
CASES = {
    "is not compiled": wrapped(lambda a: np.float64(torch.compiler.is_compiling())),
    "NumPy's sum of bytes": wrapped(lambda a: (a.astype("u1") * 100).sum()),
    "NumPy's median": wrapped(lambda a: np.median(a)),
    "NumPy's random numbers": wrapped(lambda a: a + np.random.RandomState(0).rand(4)),
    "assignment": assigned,
    "operator": lambda x: db.to_torch(db.from_dlpack(x * 2)[1:] * 3),
    "method": lambda x: db.to_torch(db.from_dlpack(x * 2).sum()),
    "op": in_a_loop,
    "fused": lambda x: db.to_torch(FUSED(db.from_dlpack(x * 2))),
    "copy": lambda x: db.to_torch(db.from_dlpack(x * 2)[::-1], copy=None) + 1,
    "require": lambda x: db.to_torch(db.require((x * 2)[::2], layout="C", copy=None)) + 1,
    "torch function": lambda x: torch.sin(db.from_dlpack(x * 2)),
    "pickle": lambda x: db.to_torch(pickle.loads(pickle.dumps(db.from_dlpack(x * 2)[::-1]))),
}
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_the_plain_calls(case):
    found = compiled(CASES[case])(torch.arange(4.0))  # first, so that the planning is under Dynamo
    torch.testing.assert_close(found, CASES[case](torch.arange(4.0)), rtol=0, atol=0)


def test_a_wrapped_gradient():
    x = torch.arange(4.0, requires_grad=True)
    sine = wrapped(np.sin, backward=lambda grad, a: grad * np.cos(a))
    compiled(lambda x: sine(x).sum().backward())(x)
    torch.testing.assert_close(x.grad, 2 * torch.cos(2 * x.detach()))


def test_an_ops_gradient():
    x = torch.arange(4.0, requires_grad=True)
    loss = db.sum(FUSED(x))
    compiled(lambda loss: loss.backward())(loss)
    assert x.grad.tolist() == [0, 2, 4, 6]


def test_no_frame_of_dlbridges_is_compiled():
    files = set()

    def backend(graph, _):
        files.update(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph

    for case in CASES.values():
        torch.compiler.reset()
        torch.compile(case, backend=backend)(torch.arange(4.0))
    assert set(re.findall(r'File "(.*?)"', "".join(files))) == {__file__}


def test_compiling_goes_on_after_a_call_that_raises():
    def fail(a):
        raise KeyError

    def compiling(x):
        return x + torch.compiler.is_compiling()

    @torch.compiler.disable(recursive=False)
    def call(x):
        with pytest.raises(KeyError):
            db.wrap(fail, "numpy")(x)
        return compiling(x)

    assert compiled(lambda x: call(x))(torch.zeros(())) == 1
