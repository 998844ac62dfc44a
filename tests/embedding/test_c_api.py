import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

import dlbridge as db

HERE = Path(__file__).parent
WRITABLE, COMPACT, ALLOW_COPY = 1, 2, 4
INCLUDES = [f"-I{db.get_include()}", f"-I{sysconfig.get_path('include')}"]


def load(path):
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def running_total(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embed")
    source = shutil.copytree(HERE.parents[1] / "examples" / "embed", folder / "source")
    options = ["--quiet", "--no-build-isolation", "--no-deps", "--no-index", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return load(next((folder / "site").glob("*.so"))).running_total


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    (folder / "dlbridge").symlink_to(Path(db.__file__).parent)  # where an installed package's .pxd files are
    source, library = folder / "api_client.c", folder / "api_client.so"
    subprocess.run(
        [sys.executable, "-m", "cython", "-3", "-I", folder, "-o", source, HERE / "api_client.pyx"],
        check=True,
    )
    subprocess.run(["gcc", "-shared", "-fPIC", *INCLUDES, source, "-o", library], check=True)
    return load(library)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_the_example_answers_in_the_callers_type(running_total, framework):
    pytest.importorskip(framework)
    x = db.convert(np.arange(5, dtype=np.float32), framework, copy=True)
    result = running_total(x)
    assert type(result) is type(x)
    assert result.tolist() == [0, 1, 3, 6, 10]


def test_the_example_takes_views_and_refuses_the_rest(running_total):
    x = np.arange(4, dtype=np.float32)[::-1]
    references = sys.getrefcount(x)
    assert running_total(x).tolist() == [3, 5, 6, 6]
    with pytest.raises(TypeError, match="float32 vector"):
        running_total(x[None])
    with pytest.raises(TypeError, match="expected an array"):
        running_total("text")
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize("headers", [("dlbridge.h", "ATen/dlpack.h"), ("ATen/dlpack.h", "dlbridge.h")])
def test_the_header_sits_beside_the_upstream_one(language, headers):
    source = "".join(f"#include <{header}>\n" for header in ("Python.h", *headers))
    source += "DLBridgeView view; DLManagedTensor managed;"
    source += "int last = kDLFloat4_e2m1fn | DLPACK_FLAG_BITMASK_IS_COPIED;"
    options = [
        "-fsyntax-only",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{Path(torch.__file__).with_name('include')}",
    ]
    subprocess.run(["gcc", *options, *INCLUDES, "-x", language, "-"], input=source, text=True, check=True)


def test_flags(client):
    x = torch.arange(6.0)
    assert client.acquire(x[::2]).fields == (x.data_ptr(), (3,), 0, 0)
    assert client.acquire(b"abc").fields[1:] == ((3,), 0, 1)
    with pytest.raises(BufferError, match="layout"):
        client.acquire(x[::2], COMPACT)
    with pytest.raises(ValueError, match="writable"):
        client.acquire(b"abc", WRITABLE)
    assert client.acquire(x[::2], COMPACT | ALLOW_COPY).as_array(np.empty(0)).tolist() == [0, 2, 4]
    version = x._version
    client.acquire(x, WRITABLE)
    assert x._version == version + 1


def test_a_released_view_is_refused(client):
    view = client.acquire(np.ones(2))
    view.release()
    view.release()
    with pytest.raises(ValueError, match="released"):
        view.as_array(np.ones(2))


def test_adopted_memory_is_deleted_once(client):
    array = client.adopt(32).as_array(torch.empty(0))
    assert (array.tolist(), len(client.deletions)) == ([4, 5, 6], 0)
    del array
    assert len(client.deletions) == 1
    with pytest.raises(BufferError, match="dtype"):
        client.adopt(0)
    assert len(client.deletions) == 2


def test_views_share_one_stream(client, cuda):
    x, y, side = cuda.torch(np.zeros(64, "f")), cuda.cupy(np.zeros(64, "f")), cuda.stream("torch")
    with cuda.using(side), cuda.using(cuda.stream("cupy")):
        cuda.fill(y, 3)
        first = client.acquire(x)
        second, new = client.acquire(y, 0, first), first.allocate(5)
        assert {view.fields[2] for view in (first, second, new)} == {cuda.handle(side)}
        assert set(cuda.read(y, side)) == {3}
        assert new.as_array(x).data_ptr() == new.as_array(y).data.ptr == new.fields[0]
        with pytest.raises(ValueError, match="expected device cuda:0"):
            client.acquire(np.ones(2), 0, first)
