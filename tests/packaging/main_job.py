"""What an installed dlbridge must do with NumPy alone. Run on every wheel that is built."""

import importlib.util
import pickle
from pathlib import Path

import numpy as np

import dlbridge as db
from dlbridge.kernels.cuda import toolchains

images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
handle = db.from_dlpack(images)
assert np.from_dlpack(handle).ctypes.data == images.ctypes.data == handle.data_ptr
db.add(handle, np.ones(4, np.float32), out=images)
assert db.to_numpy(db.fuse(lambda x: db.sum(x * 2))(handle.T)) == 600
assert db.to_numpy(db.astype(pickle.loads(pickle.dumps(handle)), "bfloat16")).dtype.name == "bfloat16"
assert db.wrap(np.flip, "numpy")(handle)[0, 0, 0].item() == 24
assert Path(db.get_include(), "dlbridge.h").is_file()


def says_what_to_install(package, function, *arguments):
    try:
        function(*arguments)
    except ImportError as error:
        return "install" in str(error) and package in str(error)
    return False


for name in ("torch", "cupy", "jax", "tensorflow"):
    assert importlib.util.find_spec(name) or says_what_to_install(name, db.convert, images, name), name
kernel = db.kernel("__global__ void k() {}", "k")
if toolchains.installed():  # a CUDA toolkit outside the environment
    kernel.compile()
else:
    assert says_what_to_install("nvrtc", kernel.compile)
print("ok")
