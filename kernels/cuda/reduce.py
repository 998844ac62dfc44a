"""Plans the launches of a program that ends in reductions (reduce.cuh)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dlbridge.gpu import driver
from dlbridge.kernels.cuda import render
from dlbridge.kernels.cuda.index_space import Access, Axis, Space, ceil_div, ceil_power_of_two, size
from dlbridge.kernels.cuda.program import Program
from dlbridge.kernels.graph.schedule import MOST_REDUCTIONS
from dlbridge.kernels.graph.shapes import Shape
from dlbridge.kernels.runtime.plan import Launch, Slot

_THREADS, _MOST_THREADS = 256, 1024
_STATE_BYTES = 24  # of the largest State in reducers.cuh
_NULL = bytes(8)
_VECTOR_LOADS, _SCALAR_LOADS = 4, 8  # in flight per thread
_MERGE_LOADS = 4
_VECTOR_BLOCKS, _SCALAR_BLOCKS = 6, 16  # per multiprocessor, when a reduction is split
_FEWEST_ROUNDS = 8  # of loads per thread, to pay for a second launch
_FILLING_THREADS = 8192  # per multiprocessor: a few waves
_MOST_PARTS = 65535  # CUDA's limit on gridDim.y
_LONGEST_SERIAL_SUM = 4096  # terms that one thread adds up, which bounds the rounding error
_WIDEST_OUTER_PACK = 8  # each lane has its own accumulator
_OUTER_COLUMNS = 32
_WARP = 32
_LINE_BYTES = 128
_RESIDENT_THREADS = 2048  # per multiprocessor
_SATURATING_SHARE = 0.45  # of the multiprocessors, which with _MOST_THREADS each use all the bandwidth
_COSTLY_PACKS = 16  # per thread, to pay for combining the states of argmax or cross_entropy


class _Work(NamedTuple):
    """How one pass is shared out."""

    block: tuple[int, int, int]
    blocks: int
    terms_per_thread: int


def reduce_launches(program: Program, axes: Shape, workspace: Slot) -> tuple[list[Launch], int]:
    """The launches, and the bytes of workspace that they need."""
    space = program.space
    lead = max(program.loads, key=program.footprint, default=0)
    reduced = space.merged(axes, lead) or [space.unit_axis()]
    kept = space.merged((axis for axis in range(len(space.shape)) if axis not in axes), lead)
    inner = not kept or reduced[0].closeness(lead) < kept[0].closeness(lead)
    kept = kept or [space.unit_axis()]

    width = space.widest_pack(program.full_size([*program.outputs, *program.loads]) or [lead])
    if inner:
        width, accesses = _inner_packing(space, lead, width, kept, reduced)
    else:
        width, accesses = _outer_packing(space, lead, min(width, _WIDEST_OUTER_PACK), kept, reduced)
    unroll = _SCALAR_LOADS if width == 1 else _VECTOR_LOADS

    results, terms = size(kept), size(reduced)
    reductions = len(program.targets) - len(program.outputs)
    multiprocessors = driver.properties(program.device_id).multiprocessors
    if inner:
        packs_wanted = _COSTLY_PACKS if program.positions else unroll
        work = _inner_work(results, ceil_div(terms, width), unroll, packs_wanted, multiprocessors)
    else:
        packs = results // width
        filling = multiprocessors * _FILLING_THREADS // packs
        rows = min(_THREADS // min(packs, _OUTER_COLUMNS), terms // unroll, filling)
        work = _outer_work(packs, terms, max(rows, 1))
    parts = _parts(work, unroll, multiprocessors * (_SCALAR_BLOCKS if width == 1 else _VECTOR_BLOCKS))
    threads = _THREADS
    states_fit = reductions * _MOST_THREADS <= MOST_REDUCTIONS * _THREADS
    if not inner and parts > 1 and states_fit:
        pack_bytes = width * space.buffers[lead].dtype.itemsize
        if unsplit := _unsplit_outer_work(results // width, terms, pack_bytes, multiprocessors):
            work, parts, threads = unsplit, 1, _MOST_THREADS
            if len(program.loads) == 1 and not program.positions and width in (1, _WIDEST_OUTER_PACK):
                unroll *= 2  # these cost the most instructions per byte, and registers are to spare

    constants = {
        "kThreads": threads,
        "kInner": inner,
        "kKeptRank": len(kept),
        "kReducedRank": len(reduced),
        "kLeadArray": lead,
        "kWidth": width,
        "kUnroll": unroll,
        "kMergeUnroll": _MERGE_LOADS,
        "kStateBytes": _STATE_BYTES,
    }
    function, operands = render.load_program("reduce", program, accesses, constants)
    geometry = space.pack_axes(kept) + space.pack_axes(reduced)

    def launch(work: _Work, parts: int, partials: Slot | bytes, parts_to_merge: int) -> Launch:
        arguments = [*operands, partials, geometry, space.pack(parts_to_merge)]
        return Launch(program.name, function, (work.blocks, parts, 1), work.block, arguments)

    if parts == 1:
        return [launch(work, 1, _NULL, 0)], 0
    merge = _outer_work(results, parts, min(ceil_div(parts, _MERGE_LOADS), _THREADS))
    launches = [launch(work, parts, workspace, 0), launch(merge, 1, workspace, parts)]
    return launches, parts * results * reductions * _STATE_BYTES


def _parts(work: _Work, unroll: int, blocks_wanted: int) -> int:
    """How many blocks share each result."""
    rounds = work.terms_per_thread // unroll
    for_speed = min(blocks_wanted // work.blocks, rounds) if rounds >= _FEWEST_ROUNDS else 1
    for_accuracy = ceil_div(work.terms_per_thread, _LONGEST_SERIAL_SUM)
    return min(max(for_speed, for_accuracy, 1), _MOST_PARTS)


def _inner_packing(
    space: Space, lead: int, width: int, kept: Sequence[Axis], reduced: Sequence[Axis]
) -> tuple[int, list[Access]]:
    row, *outer = reduced
    whole_packs = row.extent % width == 0
    others = [*outer, *kept] if outer else [axis.relative_to(lead) for axis in kept]
    accesses = space.accesses(width, [row], others)
    if accesses[lead] is Access.VECTOR and (whole_packs or (not outer and row.extent > 8 * width)):
        return width, accesses
    return 1, space.accesses(1, [row], others)


def _outer_packing(
    space: Space, lead: int, width: int, kept: Sequence[Axis], reduced: Sequence[Axis]
) -> tuple[int, list[Access]]:
    row, *others = *kept, *reduced
    accesses = space.accesses(width, [row], others)
    if accesses[lead] is Access.VECTOR and row.extent % width == 0:
        return width, accesses
    return 1, space.accesses(1, [row], others)


def _inner_work(results: int, packs: int, unroll: int, packs_wanted: int, multiprocessors: int) -> _Work:
    """A thread gets one round of loads, or up to `packs_wanted` if there are rows enough to fill the GPU."""
    filling = multiprocessors * _RESIDENT_THREADS // results
    enough = max(packs // packs_wanted, filling, _WARP)
    threads = min(ceil_power_of_two(min(packs // unroll, enough)), _THREADS)
    rows = _THREADS // threads
    return _Work((threads, rows, 1), ceil_div(results, rows), ceil_div(packs, threads))


def _outer_work(packs: int, terms: int, rows: int, threads: int = _THREADS) -> _Work:
    columns = min(packs, threads // rows)
    if columns > _OUTER_COLUMNS:
        columns -= columns % _OUTER_COLUMNS
    return _Work((columns, rows, 1), ceil_div(packs, columns), ceil_div(terms, rows))


def _unsplit_outer_work(packs: int, terms: int, pack_bytes: int, multiprocessors: int) -> _Work | None:
    """The largest blocks on narrow strips, which saves the second launch if there are strips enough."""
    widest = packs // math.ceil(multiprocessors * _SATURATING_SHARE)
    columns = min(ceil_power_of_two(widest + 1) // 2, _OUTER_COLUMNS)
    if columns * pack_bytes < _LINE_BYTES:
        return None
    work = _outer_work(packs, terms, _MOST_THREADS // columns, _MOST_THREADS)
    return work if work.terms_per_thread <= _LONGEST_SERIAL_SUM else None
