import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dlbridge as db

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_trainable_kernel_and_its_gradients(cuda):
    layer = example("trainable_kernel")
    values, weights = np.linspace(-1, 1, 301, dtype="f"), np.linspace(1, 2, 301, dtype="f")
    x, slope = cuda.torch(values), cuda.torch(np.array([0.25], "f"))
    y = layer["leaky_relu"](x, slope)
    np.testing.assert_allclose(cuda.read(y), np.where(values > 0, values, values / 4))
    dx, dslope = layer["backward"](cuda.torch(weights), x, slope)  # torch's own engine needs a real GPU
    np.testing.assert_allclose(cuda.read(dx), np.where(values > 0, weights, weights / 4))
    np.testing.assert_allclose(cuda.read(dslope), np.minimum(values, 0) @ weights, rtol=1e-5)


@pytest.mark.device_only
def test_trainable_kernel_learns(cuda, capsys):
    example("trainable_kernel")["main"]()
    assert "learned slope: 0.300" in capsys.readouterr().out


def test_ndimage_filter(capsys):
    example("ndimage_filter")["main"]()
    assert "1536 before, 0 after" in capsys.readouterr().out


def test_preprocessing_is_one_kernel(cuda, capsys):
    module = example("preprocess_frames")
    surface = np.random.default_rng(0).integers(0, 256, (2, 19, 128), dtype=np.uint8)
    arguments = cuda.cupy(surface), 37, cuda.torch(module["MEAN"]), cuda.torch(module["STD"])
    with db.trace() as events:
        batch = module["preprocess"](*arguments)
    pixels = surface[:, :, :111].reshape(2, 19, 37, 3).transpose(0, 3, 1, 2)
    assert [event.kind for event in events if event.kind != "share"] == ["launch"]
    assert (batch.dtype, batch.is_contiguous()) == (torch.float16, True)
    np.testing.assert_allclose(cuda.read(batch), (pixels / 255 - module["MEAN"]) / module["STD"], atol=2e-3)
    module["main"]()
    assert "(4, 3, 270, 480)" in capsys.readouterr().out


def test_the_classifiers_loss_follows_torchs():
    module = example("train_classifier")
    ours, theirs = module["train"](module["loss_by_dlbridge"]), module["train"](module["loss_by_torch"])
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < ours[0] / 3


def test_collectives():
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, EXAMPLES / "collectives.py"]
    lines = subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout.splitlines()
    for rank in range(2):
        assert f"rank {rank}: totals [0.0, 3.0, 6.0, 9.0], settings [7, 7]" in lines
