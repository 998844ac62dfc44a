"""torch.distributed collectives on NumPy or CuPy arrays, in place: two gloo ranks on this machine."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import dlbridge as db

RANKS = 2
all_reduce = db.wrap(dist.all_reduce, "torch")
broadcast = db.wrap(dist.broadcast, "torch")


def worker(rank, meeting_point):
    dist.init_process_group("gloo", init_method=meeting_point, rank=rank, world_size=RANKS)
    xp = np
    if torch.cuda.is_available():
        import cupy as xp

    totals, settings = xp.arange(4.0) * (rank + 1), xp.full(2, rank + 7)
    all_reduce(totals)
    broadcast(settings, src=0)
    print(f"rank {rank}: totals {totals.tolist()}, settings {settings.tolist()}\n", end="", flush=True)
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (Path(folder, "store").as_uri(),), RANKS)


if __name__ == "__main__":
    main()
