"""dlbridge as the first thing in a process to touch a framework's CUDA side."""

import subprocess
import sys

import pytest

FIRST_ARRAYS = [
    "db.to_torch(cupy.ones(4))",
    "db.to_torch(np.ones(4), device='cuda', copy=None)",
    "db.to_torch(db.from_dlpack(np.ones(4), device='cuda', copy=None))",
]


@pytest.mark.device_only
@pytest.mark.parametrize("first", FIRST_ARRAYS)
def test_torch_gets_its_first_cuda_tensor_from_us(cuda, first):
    program = f"""
import cupy, numpy as np, torch, dlbridge as db
x = {first}
assert db.add(x, x).tolist() == [2] * 4
(x.requires_grad_() * 3).sum().backward()
assert x.grad.tolist() == [3] * 4
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
