"""What an installed dlbridge must do with NumPy alone. Run by the packaging tests and by cibuildwheel."""

import importlib.util
import pickle
from pathlib import Path

import numpy as np

import dlbridge as db

images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
handle = db.from_dlpack(images)
assert np.from_dlpack(handle).ctypes.data == images.ctypes.data == handle.data_ptr
db.add(handle, np.ones(4, np.float32), out=images)
assert db.to_numpy(db.fuse(lambda x: db.sum(x * 2))(handle.T)) == 600
assert db.to_numpy(db.astype(pickle.loads(pickle.dumps(handle)), "bfloat16")).dtype.name == "bfloat16"
assert db.wrap(np.flip, "numpy")(handle)[0, 0, 0].item() == 24
assert Path(db.get_include(), "dlbridge.h").is_file()

needs = {name: lambda name=name: db.convert(images, name) for name in ("torch", "cupy", "jax", "tensorflow")}
needs["cuda"] = db.kernel("__global__ void k() {}", "k").compile
for package, call in needs.items():
    if importlib.util.find_spec(package) is None:
        try:
            call()
        except ImportError as error:
            assert "install" in str(error) and package in str(error), error
        else:
            raise AssertionError(f"{package} is missing, and nothing said so")
print("ok")
