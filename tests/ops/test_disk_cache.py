import os
import subprocess
import sys

import pytest

from dlbridge.kernels.cuda import compiler

SOURCE = "__global__ void k(int* x) { *x = 1; }"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Compile as a new process would, and say whether NVRTC had to run."""
    monkeypatch.setenv("DLBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    run_nvrtc, runs = compiler.run_nvrtc, []
    monkeypatch.setattr(compiler, "run_nvrtc", lambda *arguments: runs.append(1) or run_nvrtc(*arguments))

    def compile_anew(source=SOURCE, architecture=80, options=()):
        compiler.compile_source.cache_clear()
        runs.clear()
        binary = compiler.compile_source(source, ("k",), architecture, options)
        assert (binary.image[:4], binary.lowered_names) == (b"\x7fELF", ("_Z1kPi",))
        return bool(runs)

    return compile_anew


def test_the_key_covers_source_options_architecture_and_compiler(compiles, monkeypatch):
    for variant in [{}, {"source": SOURCE + " "}, {"architecture": 90}, {"options": ("-DX",)}]:
        assert [compiles(**variant), compiles(**variant)] == [True, False]
    monkeypatch.setattr(compiler.target_for(80).toolchain.nvrtc, "version", (99, 0))
    assert compiles()


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:99] + b"\xff" + old[100:]]
)
def test_a_damaged_entry_costs_one_recompile(compiles, tmp_path, damage):
    compiles()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_unusable_folder_costs_only_recompiles(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert [compiles(), compiles()] == [True, True]


def test_a_reader_never_sees_half_of_a_concurrent_write(tmp_path):
    program = """
from dlbridge.kernels.cuda import disk_cache
import sys
for _ in range(150):
    disk_cache.write("entry", sys.argv[1].encode() * 200_000, ("k",))
    cubin, symbols = disk_cache.read("entry")
    assert len(cubin) == 200_000 and len(set(cubin[::999])) == 1
"""
    environment = {**os.environ, "DLBRIDGE_CACHE_DIR": str(tmp_path)}
    workers = [subprocess.Popen([sys.executable, "-c", program, letter], env=environment) for letter in "abc"]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert [entry.name for entry in tmp_path.iterdir()] == ["entry"]
