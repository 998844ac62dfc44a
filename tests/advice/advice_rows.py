"""A row of the advice tables: a mistake, what its error advises, and each way to do as it says."""

import re
from functools import partial

import numpy as np
import pytest
import torch

import dlbridge as db


class Row:
    def __init__(self, mistake, error, advice, *ways_out, gives):
        assert ways_out
        self.mistake, self.error, self.advice = mistake, error, advice
        self.ways_out, self.gives = ways_out, gives

    def check(self, *arguments, cuda=None):
        """Every call gets `arguments`. Results on the GPU are read through `cuda`."""
        with pytest.raises(self.error, match=re.escape(self.advice)):
            self.mistake(*arguments)
        for number, way_out in enumerate(self.ways_out):
            assert values(way_out(*arguments), cuda) == self.gives, f"way out {number}"

    def through(self, run, error=None):
        """The same row, with each call handed to `run`."""
        mistake, *ways_out = (partial(run, call) for call in (self.mistake, *self.ways_out))
        return Row(mistake, error or self.error, self.advice, *ways_out, gives=self.gives)


def values(x, cuda=None):
    if isinstance(x, tuple | list):
        return [values(each, cuda) for each in x]
    if "cuda" in str(getattr(x, "device", "")).lower():
        return cuda.read(x).tolist()
    return (x if torch.is_tensor(x) else np.asarray(x)).tolist()


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


def floats(*numbers):
    return np.array(numbers, np.float32)


def read_only(x):
    x.flags.writeable = False
    return x


def compiled(function, fullgraph=False):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def assigned(x):
    target = db.from_dlpack(np.zeros(2))
    target[...] = x
    return target


# Each gives back the values of an array of two elements.
CONVERSIONS = {
    "from_dlpack": db.from_dlpack,
    "convert": partial(db.convert, like=db.from_dlpack(np.ones(1))),
    "require": db.require,
    "to_numpy": db.to_numpy,
    "to_torch": partial(db.to_torch, allow_readonly=True),
}
OPERATIONS = {
    "op": lambda x: db.multiply(x, 1),
    "second operand": lambda x: db.add(np.zeros(2), x),
    "concat": lambda x: db.concat([x]),
    "fused": db.fuse(lambda x: x * 1),
    "assignment": assigned,
    "view": lambda x: db.broadcast_to(x, (2,)),
}
