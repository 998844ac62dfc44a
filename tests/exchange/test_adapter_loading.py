"""When adapters load, and what they fall back on where a fast entry point is missing."""

import re
import sys

import ml_dtypes
import numpy as np
import pytest
from fresh_interpreter import run_script

import dlbridge as db
from dlbridge import registry


def test_a_framework_loads_only_when_its_array_or_name_appears():
    pytest.importorskip("pyarrow")
    run_script("""
        import sys
        import numpy as np, pytest
        import dlbridge as db

        assert db.to_numpy(db.from_dlpack(np.ones(3))[1:]).tolist() == [1, 1]
        assert db.to_numpy(b"a", copy=True).tolist() == [97]
        heavy = {"torch", "cupy", "jax", "tensorflow", "pyarrow", "cuda.bindings", "ml_dtypes"}
        assert not heavy & sys.modules.keys()

        import pyarrow
        db.from_dlpack(bytearray(1))
        assert "dlbridge.interop._pyarrow" not in sys.modules
        assert db.from_dlpack(pyarrow.array([1])).readonly
        assert "dlbridge.interop._pyarrow" in sys.modules

        class Uninstaller:
            def find_spec(self, module, *_):
                if module == name:
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Uninstaller())
        for name in ("torch", "cupy", "jax", "tensorflow"):
            with pytest.raises(ModuleNotFoundError, match=f"pip install {name}"):
                db.convert(np.ones(3), name)
    """)


@pytest.mark.parametrize(
    ("name", "too_old", "needed", "new_enough"),
    [
        ("torch", "2.5.1+cu124", "2.6", "2.10.0a0+git1"),
        ("cupy", "12.3.0", "13.0", "13.0.0rc1"),
        ("jax", "0.7.2", "0.8", "0.10.0"),
        ("numpy", "1.26.4", "2.0", "2.0.0"),
    ],
)
def test_an_old_library_is_refused_by_name(monkeypatch, name, too_old, needed, new_enough):
    pytest.importorskip(name)
    monkeypatch.delitem(registry.adapters, registry.load_adapter(name).name)
    monkeypatch.setattr(f"{name}.__version__", too_old)
    with pytest.raises(
        ImportError, match=re.escape(f"needs {name} {needed} or later, and this is {too_old}")
    ):
        db.convert(b"a", name)
    monkeypatch.setattr(f"{name}.__version__", new_enough)
    assert registry.load_adapter(name).name == name


def test_an_old_numpy_is_refused_at_import():
    run_script("""
        import numpy, pytest
        numpy.__version__ = "1.26.4"
        with pytest.raises(ImportError, match="needs numpy 2.0 or later"):
            import dlbridge
    """)


def test_a_bare_folder_is_no_framework():
    run_script("""
        import importlib.machinery, importlib.util, sys, pytest
        import dlbridge as db
        from dlbridge.benchmarks import libraries

        spec = importlib.machinery.ModuleSpec("cupy", None, is_package=True)
        sys.modules["cupy"] = importlib.util.module_from_spec(spec)
        assert not libraries.is_installed("cupy")
        with pytest.raises(ImportError, match="cupy is not installed"):
            db.to_cupy(b"a")
    """)


def test_torch_with_no_exchange_api_and_no_private_allocator():
    run_script("""
        import numpy as np, pytest, torch
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        del torch._C._dynamo.guards._empty_strided_cpu

        # The public function is built on the private one, and passes it a tuple.
        increment = torch._C._increment_version
        del torch._C._increment_version
        torch.autograd.graph.increment_version = lambda tensor: increment((tensor,))

        import dlbridge as db
        from dlpack_structs import HandBuilt

        x = torch.arange(6.0).reshape(2, 3).T[1:]
        for array in (db.to_numpy(x), db.to_numpy(x), np.asarray(db.from_dlpack(x))):
            assert (array.ctypes.data, array.tolist()) == (x.data_ptr(), x.tolist())
        with pytest.raises(RuntimeError, match="not resizable"):
            x.resize_(100)

        struct = HandBuilt((2, 2), (1, 2))
        assert (db.to_torch(struct).tolist(), struct.deleted) == ([[0, 2], [1, 3]], 1)

        result = db.add(torch.ones(2, 3).T, 1)
        assert (result.stride(), result.sum().item()) == ((1, 3), 12)
        version = result._version
        db.add(result, 1, out=result)
        assert result._version > version

        z = torch.tensor([1 + 2j])
        for refused in (z.conj(), z.conj().imag, z.to_sparse(), z.to("meta"), torch.nn.Parameter(z)):
            with pytest.raises(BufferError):
                db.to_numpy(refused)
    """)


def test_cupy_with_no_private_constructor():
    run_script("""
        import cupy

        # Stands in for a release whose base class has dropped _init.
        base = type("Base", (cupy.ndarray,), {"_init": None})
        cupy.ndarray = type("ndarray", (base,), {"_init": cupy.ndarray._init})
        import dlbridge as db
        from dlbridge.interop import _cupy
        from dlpack_structs import CUDA, HandBuilt

        assert _cupy.private_constructor() == (None, None)
        struct = HandBuilt((2, 3), (-1, 2), device=(CUDA, 0), byte_offset=4)
        array = db.to_cupy(struct.capsule(), stream=-1)
        assert (array.strides, array.data.ptr) == ((-4, 8), struct.data + 4)
        tensor = _cupy.CuPyAdapter().read(array, None)
        assert (tensor.shape, tensor.strides, tensor.data_ptr) == ((2, 3), (-1, 2), struct.data + 4)
    """)


def test_jax_with_no_private_entry_points(jax, monkeypatch):
    from dlbridge.interop.jax import _adapter as adapter_module

    assert adapter_module._entry_points()[0] is not adapter_module._public_export
    with monkeypatch.context() as patch:
        patch.delattr("jaxlib._jax.buffer_to_dlpack_managed_tensor")
        adapter = adapter_module.JaxAdapter()
    source = db.from_dlpack(np.arange(6).astype(ml_dtypes.bfloat16), copy=True).reshape(2, 3).T
    array = adapter.build(source)
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]
    tensor = adapter.read(array, None)
    assert (tensor.data_ptr, tensor.strides, tensor.readonly) == (source.data_ptr, (1, 3), True)


def test_tensorflow_with_no_private_entry_points(tf, monkeypatch):
    from dlbridge.interop.tensorflow import _adapter as adapter_module

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorflow.python.eager", None)
        assert adapter_module._entry_points()[1] is tf.experimental.dlpack.to_dlpack
        adapter = adapter_module.TensorFlowAdapter()
    assert adapter_module._entry_points()[1] is not tf.experimental.dlpack.to_dlpack
    assert adapter.build(db.from_dlpack(np.arange(3), copy=True)).numpy().tolist() == [0, 1, 2]
    assert adapter.read(tf.ones(2), None).shape == (2,)
    with pytest.raises(BufferError, match="string"):
        adapter.read(tf.constant("a"), None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strides": "compact"}, "strides must be"),
        ({"alignment": 48}, "power of two"),
        ({"devices": {"disk": "cpu"}}, "not a device"),
    ],
)
def test_accepts_checks_its_fields(fields, message):
    with pytest.raises(ValueError, match=message):
        db.Accepts(**fields)
