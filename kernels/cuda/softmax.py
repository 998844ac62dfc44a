"""Plans the launch of softmax.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from dlbridge.gpu import driver
from dlbridge.kernels.cuda import render
from dlbridge.kernels.cuda.index_space import (
    Access,
    Axis,
    Space,
    ceil_div,
    ceil_power_of_two,
    size,
)
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.runtime.plan import VECTOR_BYTES, Launch, Slot

_SOURCE, _RESULT = 0, 1
_WARP = 32
_MOST_THREADS = 1024
_THREADS = 256  # of a block whose rows need fewer
_HELD_BYTES = 128  # of registers per thread: half of what a block of _MOST_THREADS may use
_FEW_PACKS, _MANY_PACKS = 4, 8  # held per thread; short rows hold few, so that more threads are resident
_MOST_LOOPED_PACKS = 16  # per round of a long row; the addresses of more would spill
_SHORTEST_RAGGED_ROW = 32  # in packs; a shorter row is read in packs that divide it, or by elements
_SECTOR_BYTES, _LINE_BYTES = 32, 128
# When long rows are so few that they would leave two thirds of the GPU idle, several blocks share each.
_SPLIT_BLOCKS = 4  # per multiprocessor
_SPLIT_STRIP = 128  # neighboring rows to a block


class _Work(NamedTuple):
    """How the rows are shared out."""

    width: int  # of a pack
    held: int  # packs per thread and round
    members: int  # threads along a row
    groups: int  # of such threads in a block
    long_rows: bool  # whether they take several rounds


def softmax_launches(
    name: str, space: Space, axis: int, logarithm: bool, device_id: int, workspace: Slot
) -> tuple[list[Launch], int]:
    """The launches, and the bytes of workspace that they need. `space` holds the input and the result."""
    source, result = (buffer.dtype for buffer in space.buffers)
    real = promotion.compute_dtype(result)
    (row,) = space.merged([axis], _SOURCE) or [space.unit_axis()]
    kept = space.merged((each for each in range(len(space.shape)) if each != axis), _SOURCE)
    inner = not kept or row.closeness(_SOURCE) < kept[0].closeness(_SOURCE)
    kept = kept or [space.unit_axis()]

    multiprocessors = driver.properties(device_id).multiprocessors
    if inner:
        work = _inner_work(space, row, kept, real.itemsize)
    else:
        work = _outer_work(space, row, kept, real.itemsize, multiprocessors)
    along, across = (work.width, 1) if inner else (1, work.width)
    rows, part_length = size(kept), row.extent
    if work.long_rows and 3 * ceil_div(rows, work.groups * across) < multiprocessors:
        groups = 1 if inner else min(ceil_power_of_two(rows // across), _SPLIT_STRIP // across)
        work = work._replace(members=_THREADS // groups, groups=groups)
        wanted = max(multiprocessors * _SPLIT_BLOCKS // ceil_div(rows, groups * across), 1)
        step = work.members * along
        part_length = max(ceil_div(row.extent, wanted * step), work.held) * step
    parts = ceil_div(row.extent, part_length)

    constants = {
        "kThreads": _MOST_THREADS,
        "kInner": inner,
        "kRank": len(kept),
        "kWidth": work.width,
        "kHeld": work.held,
        "kLongRows": work.long_rows,
        "kSplit": parts > 1,
        "kLogarithm": logarithm,
    }
    types = f"using Source = {source};\nusing Result = {result};\nusing Real = {real};"
    function = render.load_variant("softmax", space, (source, result), constants, types, device_id)
    geometry = space.pack_axes(kept) + space.pack(row.extent, min(part_length, row.extent), *row.strides)
    grid = (ceil_div(rows, work.groups * across), parts, 1)
    block = (work.members, work.groups, 1) if inner else (work.groups, work.members, 1)

    def launch(partials: Slot | bytes, writing: bool) -> Launch:
        arguments = (Slot(_SOURCE), Slot(_RESULT), geometry, partials, space.pack(writing))
        return Launch(name, function, grid, block, arguments)

    if parts == 1:
        return [launch(bytes(8), True)], 0
    return [launch(workspace, False), launch(workspace, True)], parts * rows * 2 * real.itemsize


def _inner_work(space: Space, row: Axis, kept: Sequence[Axis], real_bytes: int) -> _Work:
    # Packs are aligned to the source, so the result's rows must shift alike.
    width = space.widest_pack([_SOURCE, _RESULT])
    accesses = space.accesses(width, [row], [each.relative_to(_SOURCE) for each in kept])
    ragged = any(length % width for length in (row.extent, *(each.strides[_SOURCE] for each in kept)))
    if set(accesses) != {Access.VECTOR} or (ragged and row.extent < _SHORTEST_RAGGED_ROW * width):
        narrow = space.buffers[_SOURCE].dtype.itemsize < 4  # wider elements are faster one by one
        width, ragged = _whole_width(space, width, row, kept) if narrow else 1, False

    packs = row.extent // width
    held = _FEW_PACKS if packs <= _FEW_PACKS * _WARP else _MANY_PACKS
    held = min(held, _HELD_BYTES // (real_bytes * width))
    wanted = ceil_div(packs, held)
    if ragged:
        wanted = max(wanted, 2 * width)  # the most loose elements, each of which needs a thread
    if width > 1:
        wanted = max(wanted, min(packs, _SECTOR_BYTES // VECTOR_BYTES))
    members = min(ceil_power_of_two(wanted), ceil_div(wanted, _WARP) * _WARP, _MOST_THREADS)
    return _Work(width, held, members, max(_THREADS // members, 1), members < wanted)


def _outer_work(
    space: Space, row: Axis, kept: Sequence[Axis], real_bytes: int, multiprocessors: int
) -> _Work:
    """A block takes a strip of neighboring rows, which is a cache line wide unless a narrower one gains."""
    width = min(space.widest_pack([_SOURCE, _RESULT]), VECTOR_BYTES // real_bytes)
    width = _whole_width(space, width, kept[0], [row, *kept[1:]])
    pack_bytes = width * space.buffers[_SOURCE].dtype.itemsize
    held = _HELD_BYTES // (real_bytes * width)
    if row.extent <= _MANY_PACKS:
        held = _MANY_PACKS
    elif row.extent > held * _WARP:
        held = min(held, _MOST_LOOPED_PACKS)
    wanted = ceil_div(row.extent, held)

    sector, line = (min(nbytes // pack_bytes, _WARP) for nbytes in (_SECTOR_BYTES, _LINE_BYTES))
    if pack_bytes == VECTOR_BYTES and 2 * wanted * sector <= 3 * _MOST_THREADS:
        narrowest = sector  # at least two thirds of the strip are then read once
    else:
        filling = ceil_power_of_two(4 * size(kept) // width // multiprocessors)
        narrowest = min(max(filling, sector), line)
    members = min(wanted, _MOST_THREADS // narrowest)
    spare = ceil_power_of_two(_MOST_THREADS // 2 // members + 1) // 2  # with two blocks still resident
    groups = max(narrowest, min(spare, _WARP), _THREADS // members // _WARP * _WARP)
    return _Work(width, held, members, groups, members < wanted)


def _whole_width(space: Space, width: int, along: Axis, others: Sequence[Axis]) -> int:
    """The widest pack, up to `width`, that cuts `along` into whole aligned packs."""
    while along.extent % width or set(space.accesses(width, [along], others)) != {Access.VECTOR}:
        width //= 2
    return width
