import itertools
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from in_process import command
from simulator.errors import Status

from dlbridge import registry
from dlbridge.benchmarks import demo, gpu, libraries, results, self_check
from dlbridge.benchmarks.options import FRAMEWORKS, Effort
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import compiler, toolchains

ONE_ROW = ("bench", "--quick", "--device", "cpu", "--sizes", "100", "--match", "torch -> numpy float32")
OPTIONAL = ("torch", "cupy", "jax", "tensorflow", "pyarrow", "cuda", "tvm_ffi", "rich", "matplotlib")
NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # a GPU with no compiler fails the self-check


def run_without(modules, *arguments):
    script = f"""
import runpy, sys
from importlib import metadata
sys.modules.update(dict.fromkeys({modules!r}))
real_version = metadata.version
metadata.version = lambda name: real_version("no-such" if any(m in name for m in {modules!r}) else name)
import dlbridge.kernels.cuda.toolchains
dlbridge.kernels.cuda.toolchains.roots = list
runpy.run_module("dlbridge", run_name="__main__")
"""
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=NO_GPU
    )


def test_a_run_is_printed_saved_plotted_and_compared(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    status, output, errors = command(*ONE_ROW, "--json", saved, "--plot", plot)
    assert (status, errors) == (0, "")
    assert "np.from_dlpack" in output
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert json.loads(saved.read_text())["version"] == 1
    run = results.load(saved)
    assert run.versions["torch"] and run.hardware["cpu"]
    (row,) = run.rows
    assert [route.shared for route in row.routes] == [True, True, True, False]

    assert command("bench", "--load", saved) == (0, output, "")
    status, output, _ = command(*ONE_ROW, "--compare", saved)
    assert status == 0
    assert "cpu torch -> numpy [100]" in output.partition("Against the run of")[2]


def test_matches_add_up_and_ignore_case(tmp_path):
    command(*ONE_ROW, "--match", "SUM, WHOLE", "--json", tmp_path / "run.json")
    assert [row.work.name for row in results.load(tmp_path / "run.json").rows] == [
        "torch -> numpy",
        "sum, whole",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "required"),
        (("bench", "--sizes", "many"), "'many'"),
        (("bench", "--sizes", "0"), "'0'"),
        (("bench", "--sizes", "nan"), "'nan'"),
        (("bench", "--sizes", ""), "''"),
        (("bench", "--sizes", "3G"), "'3G'"),
        (("bench", "--dtype", "int3"), "int3"),
        (("bench", "--device", "cpu", "--match", "[/nothing"), "no row"),
        (("bench", "--device", "cuda"), "no CUDA device"),
        (("bench", "--json", "missing/run.json"), "no folder missing"),
        (("bench", "--json", "."), "is a folder"),
        (("bench", "--plot", "run.txt"), "run.txt"),
        (("bench", "--compare", "missing.json"), "missing.json"),
        (("bench", "--load", "missing.json", "--quick"), "--load measures nothing"),
    ],
)
def test_bad_input_gets_one_line(monkeypatch, tmp_path, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu, "is_present", lambda: False)
    status, output, errors = command(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_the_demo_says_when_it_has_no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "is_present", lambda: False)
    status, output, _ = command("demo")
    assert status == 0
    for claim in ("No CUDA GPU", "same throughout", "the right values", "np.from_dlpack(images)"):
        assert claim in output


def test_the_demo_on_cuda(cuda, capsys):
    assert demo.run("cuda", Effort(rounds=2, sample_seconds=0)) == 0
    assert "same throughout, and 0 bytes were copied" in capsys.readouterr().out


@pytest.fixture
def info(cuda, monkeypatch):
    """Runs `dlbridge info`, for its status, the self-check's passes and failures by subject, and its text."""
    if cuda.simulated:  # torch and CuPy would ask the real CUDA runtime
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr("cupy.cuda.runtime.getDeviceCount", lambda: cuda.device_count)
    monkeypatch.setattr(libraries, "can_use", libraries.can_use.__wrapped__)

    def run():
        status, output, _ = command("info")
        rows = (dict(re.findall(rf"(?m)^{mark} +(.+?)  +(.*)", output)) for mark in ("ok", "FAILED"))
        return status, *rows, output

    return run


def test_info_checks_every_pair_and_every_gpu(cuda, info):
    status, passed, failed, output = info()
    assert (status, failed) == (0, {})
    assert f"\ncuda:{cuda.device_count - 1} " in output
    for pair in itertools.combinations(filter(libraries.is_installed, FRAMEWORKS), 2):
        assert " and ".join(pair) in passed
    assert passed["numpy and torch"] == "shared on cpu"
    assert passed["torch and cupy"] == "shared on cuda"
    assert passed["numpy and cupy"] == "copied from cuda to cpu"
    for device_id in range(cuda.device_count):
        assert (
            str(compiler.target_for(driver.properties(device_id).architecture)) in passed[f"cuda:{device_id}"]
        )


def test_no_gpu_is_no_failure(info, monkeypatch):
    monkeypatch.setattr(gpu, "is_present", lambda: False)
    status, passed, failed, _ = info()
    assert (status, failed) == (0, {})
    assert [subject for subject in passed if re.search("cupy|cuda", subject)] == ["cupy"]


@pytest.mark.simulator_only
def test_info_runs_ptx_on_a_gpu_newer_than_nvrtc(cuda, info):
    with cuda.other_machine(190, (13, 99)):
        status, passed, _, _ = info()
    assert status == 0
    assert "PTX for compute_" in passed["cuda:0"]


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    ("architecture", "version", "remedy"),
    [(90, (12, 8), "pip install nvidia-cuda-nvrtc-cu12 "), (80, (11, 8), "upgrade the driver")],
)
def test_a_gpu_with_no_compiler_fails_with_the_remedy(cuda, info, monkeypatch, architecture, version, remedy):
    monkeypatch.setattr(toolchains, "installed", tuple)
    with cuda.other_machine(architecture, version):
        status, passed, failed, output = info()
    assert (status, list(failed)) == (1, ["cuda:0", "cuda:1"])
    assert remedy in failed["cuda:0"]
    assert "cuda12 extra" in output.partition("Self-check")[0]
    assert "torch and cupy" in passed


@pytest.mark.simulator_only
def test_a_driver_error_fails_only_its_own_gpu(cuda, info):
    cuda.fail_next("cuLaunchKernel", Status.OUT_OF_MEMORY)
    status, passed, failed, _ = info()
    assert (status, list(failed)) == (1, ["cuda:0"])
    assert "OUT_OF_MEMORY" in failed["cuda:0"]
    assert "cuda:1" in passed


@pytest.mark.simulator_only
def test_cupy_for_a_newer_driver_fails_with_the_build_that_fits(cuda, info, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.getDeviceCount", mock.Mock(side_effect=RuntimeError))
    with cuda.other_machine(90, (12, 8)):
        status, _, failed, _ = info()
    assert status == 1
    assert "pip install cupy-cuda12x" in failed["cupy"]


def test_a_framework_that_is_too_old_fails_once_with_its_own_message(info, monkeypatch):
    message = "dlbridge needs torch 2.6 or later"
    monkeypatch.setattr(registry, "adapters", {"numpy": mock.sentinel.loaded})
    monkeypatch.setattr(self_check, "FRAMEWORKS", ("numpy", "torch"))
    monkeypatch.setattr(registry, "load_adapter", mock.Mock(side_effect=ImportError(message)))
    monkeypatch.setattr(gpu, "is_present", lambda: False)
    status, passed, failed, _ = info()
    assert (status, list(passed), failed) == (1, ["numpy"], {"torch": message})


@pytest.mark.parametrize(("offset", "cause"), [(0, "numpy got a copy"), (1, "values are wrong")])
def test_a_faulty_exchange_is_noticed(info, monkeypatch, offset, cause):
    monkeypatch.setattr(self_check, "FRAMEWORKS", ("numpy", "torch"))
    monkeypatch.setattr("dlbridge.convert", lambda x, *_, **__: x.numpy() + offset)
    status, _, failed, _ = info()
    assert (status, list(failed)) == (1, ["numpy and torch"])
    assert cause in failed["numpy and torch"]


def test_with_numpy_alone_each_command_says_what_to_install():
    info = run_without(OPTIONAL, "info")
    assert (info.returncode, info.stderr) == (0, "")
    assert info.stdout.endswith("All passed.\n")
    for advice in ("pip install torch", "pip install cupy", "cuda13 extra", "dlbridge[bench]"):
        assert advice in info.stdout
    for name, advice in {"demo": "pip install torch", "bench": "dlbridge[bench]"}.items():
        refusal = run_without(OPTIONAL, name)
        assert (refusal.returncode, refusal.stderr.count("\n")) == (2, 1)
        assert advice in refusal.stderr


def test_the_benchmark_lists_missing_peers_as_absent():
    run = run_without(OPTIONAL[:-2], "bench", "--quick", "--device", "cpu", "--sizes", "100")
    assert (run.returncode, run.stderr) == (0, "")
    assert "Absent: torch" in run.stdout
    assert any("tvm_ffi" in line and "absent" in line for line in run.stdout.splitlines())
