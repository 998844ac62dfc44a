"""`dlbridge bench`: measure or load a run, then print, compare, save and plot it."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from dlbridge.benchmarks import results, running, tables
from dlbridge.benchmarks.case import Case
from dlbridge.benchmarks.errors import UsageError
from dlbridge.benchmarks.options import Options


def _with_progress(cases: list[Case]) -> Iterator[Case]:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Drawn between rows only: a thread that refreshed it would take the GIL from the routes.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=str(case.work), refresh=True)
            yield case


def _check_writable(path: Path) -> None:
    """Fail before the run, not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def _load(path: Path, options: Options) -> results.Run:
    if options.quick or options.frameworks:
        raise UsageError("--quick and --frameworks choose what to measure, and --load measures nothing")
    run = results.load(path)
    rows = [row for row in run.rows if options.picks(row.work)]
    if not rows:
        raise UsageError(f"no row of {path} fits these options")
    return dataclasses.replace(run, rows=rows)


def main(
    options: Options, load: Path | None, compare: Path | None, json: Path | None, plot: Path | None
) -> int:
    """The exit status: 1 if a route of ours failed or gave wrong values."""
    for path in filter(None, (json, plot)):
        _check_writable(path)
    if plot:
        from dlbridge.benchmarks import plots  # matplotlib is slow to import

        plots.check_format(plot)
    old = results.load(compare) if compare else None
    run = _load(load, options) if load else running.run(options, _with_progress)
    if json:
        results.save(run, json)
    console = Console(highlight=False)
    tables.print_run(console, run)
    if old:
        tables.print_comparison(console, run, old)
    if plot:
        plots.save(run, plot)
    return int(any(row.is_broken for row in run.rows))
