import json
import subprocess
import sys

import pytest
from in_process import command

from dlbridge.benchmarks import demo, gpu, results
from dlbridge.benchmarks.options import Effort

ONE_ROW = ("bench", "--quick", "--device", "cpu", "--sizes", "100", "--match", "torch -> numpy float32")
OPTIONAL = ("torch", "cupy", "jax", "tensorflow", "pyarrow", "cuda", "tvm_ffi", "rich", "matplotlib")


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
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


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


def test_info_lists_the_gpus(cuda):
    status, output, _ = command("info")
    assert status == 0
    assert f"cuda:{cuda.device_count - 1} " in output
    assert "NVRTC" in output


def test_with_numpy_alone_each_command_says_what_to_install():
    info = run_without(OPTIONAL, "info")
    assert (info.returncode, info.stderr) == (0, "")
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
