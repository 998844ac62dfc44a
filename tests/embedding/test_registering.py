"""A framework with no built-in adapter, added from outside: array-api-strict."""

import os
import subprocess
import sys
import textwrap

import pytest

pytest.importorskip("array_api_strict")

ADAPTER = """
import array_api_strict as xp
import dlbridge as db

class StrictAdapter(db.Adapter):
    def __init__(self):
        dtypes = xp.__array_namespace_info__().dtypes()
        super().__init__("array_api_strict", db.Accepts(dtypes=dtypes, strides="any", read_only=True))

    def owns(self, cls):
        return cls is type(xp.empty(0))

    def build(self, tensor):
        return xp.from_dlpack(tensor)
"""
CHECKS = """
import array_api_strict as xp, numpy as np, dlbridge as db

x, host = xp.asarray([1.0, 2.0]), np.arange(4.0)
for result in (db.add(x, host[:2]), db.convert(host[1::2], like=x), db.wrap(np.cumsum, "numpy")(x)):
    assert type(result) is type(x) and np.from_dlpack(result).tolist() == [1, 3], result
assert np.shares_memory(np.from_dlpack(db.convert(host, "array_api_strict")), host)
assert db.wrap(xp.flip, "array_api_strict")(host).tolist() == [3, 2, 1, 0]
try:
    db.convert(host.astype("f2"), "array_api_strict")
except BufferError as error:
    print(error)
"""


def run(program, folder):
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(program)]
    finished = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_register_takes_over_a_type_that_was_already_seen(tmp_path):
    before = "assert isinstance(db.add(xp.ones(1), 1), db.Tensor)\ndb.register(StrictAdapter())\n"
    assert "array_api_strict has no float16" in run(ADAPTER + before + CHECKS, tmp_path)


def test_an_entry_point_needs_no_call(tmp_path):
    (tmp_path / "strict_bridge.py").write_text(ADAPTER)
    information = tmp_path / "strict_bridge-1.dist-info"
    information.mkdir()
    (information / "METADATA").write_text("Name: strict-bridge\nVersion: 1\n")
    (information / "entry_points.txt").write_text(
        "[dlbridge.adapters]\narray_api_strict = strict_bridge:StrictAdapter\n"
    )
    assert "array_api_strict has no float16" in run(CHECKS, tmp_path)


def test_an_adapter_may_cache_its_tensors_weakly(tmp_path):
    program = """
    import weakref, numpy as np, dlbridge as db

    class Box:
        inner = np.arange(3.0)

    class BoxAdapter(db.Adapter):
        cache = weakref.WeakValueDictionary()
        owns = lambda self, cls: cls is Box
        read = lambda self, array, consumer: self.cache.setdefault(id(array), db.from_dlpack(array.inner))

    db.register(BoxAdapter("box"))
    box = Box()
    db.to_numpy(box)
    other = db.from_dlpack(np.full(2, 9.0))
    print(db.to_numpy(box).tolist())
    """
    assert run(program, tmp_path) == "[0.0, 1.0, 2.0]\n"


def test_an_adapter_may_allocate_and_delegate_its_reads(tmp_path):
    program = """
    import numpy as np, dlbridge as db

    class Box:
        def __init__(self, inner):
            self.inner = inner

    class BoxAdapter(db.Adapter):
        owns = lambda self, cls: cls is Box
        read = lambda self, array, consumer: self.from_buffer(array.inner)
        build = lambda self, tensor: Box(db.to_numpy(tensor))

        def allocate(self, layout, device):
            made.append(Box(np.empty(layout.shape, layout.dtype.numpy)))
            return made[-1]

    made = []
    db.register(BoxAdapter("box", db.Accepts()))
    result = db.negative(Box(np.arange(3.0)))
    print(made == [result], result.inner.tolist())
    """
    assert run(program, tmp_path) == "True [-0.0, -1.0, -2.0]\n"
