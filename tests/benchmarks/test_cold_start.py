import dataclasses

import pytest
from in_process import command

from dlbridge.benchmarks import arrays, cold_start, results, running
from dlbridge.benchmarks.case import Case, ours, stock
from dlbridge.benchmarks.options import Options
from dlbridge.benchmarks.results import Work


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(cold_start, "SAMPLES", 2)


def measure(*routes):
    work = Work("fused", "example", "cpu", "float32", "contiguous", 100)
    return cold_start.measure(Case(work, {"x": arrays.matrix("numpy", "cpu", "float32", 100)}, routes))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cold_rows_run_only_when_matched_and_never_in_a_quick_run(device):
    def cold_routes(options):
        cases = running.wanted_cases(options, [device])
        return [[route.name for route in case.routes] for case in cases if case.cold]

    matched = Options(matches=("first call",))
    assert cold_routes(matched) == [["dlbridge", "torch.compile"]]
    assert cold_routes(Options()) == cold_routes(dataclasses.replace(matched, quick=True)) == []


def test_each_sample_has_a_new_process_empty_caches_and_its_imports_done(tmp_path):
    log = tmp_path / "log"
    setup = f"""
import os, sys
for name in ("DLBRIDGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
    open(os.path.join(os.environ[name], "entry"), "x").close()
with open({str(log)!r}, "a") as log:
    print(os.getpid(), "colorsys" in sys.modules, file=log)
import colorsys
"""
    assert measure(ours("x", setup)).ours.timing
    processes, imported = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert (len(set(processes)), imported) == (3, ("False", "True", "True"))


def test_a_route_that_is_wrong_raises_or_ends_its_process_is_not_timed():
    row = measure(ours("x + 1"), stock("1 / 0"), stock("__import__('os')._exit(3)"))
    assert [(x.status, x.timing) for x in row.routes] == [("wrong", None), *[("failed", None)] * 2]
    assert "status 3" in row.others[1].detail


def test_the_command_times_and_saves_our_first_call(tmp_path):
    arguments = "--device", "cpu", "--frameworks", "numpy", "--match", "first call"
    assert command("bench", *arguments, "--json", tmp_path / "run.json")[0] == 0
    (row,) = results.load(tmp_path / "run.json").rows
    assert row.ours.timing and not row.others
