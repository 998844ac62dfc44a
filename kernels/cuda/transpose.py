"""Plans the launch of an elementwise program that reads across its result's memory order (transpose.cuh)."""

from collections.abc import Sequence

from dlbridge.kernels.cuda import render
from dlbridge.kernels.cuda.index_space import Access, Axis, Space, ceil_div, ceil_power_of_two, size
from dlbridge.kernels.cuda.program import Program
from dlbridge.kernels.runtime.plan import Launch

_THREADS = 256
_TILE_BYTES = 16384
_MOST_TILE_ELEMENTS = 8192
_FEWEST_TILE_ELEMENTS = 256  # a smaller matrix is gathered through the cache instead
_MOST_CHANNELS = 4  # a tile spans an axis this short exactly
# For unaligned result rows. Each row of a tile ends in partly written memory sectors, so it should be long,
# as far as the tile's columns still read whole sectors.
_RAGGED_TILE = (128, 16)


def transpose_launch(program: Program, axes: Sequence[Axis]) -> Launch | None:
    """None if no input gains from tiling. `axes` are in the result's order, so the first is the columns."""
    space, columns = program.space, axes[0]
    innermost = {array: min(axes, key=lambda axis: axis.closeness(array)) for array in program.loads}
    crossing = [array for array, axis in innermost.items() if axis is not columns and columns.strides[array]]
    if not crossing:
        return None
    rows = innermost[max(crossing, key=program.footprint)]
    staged = [array for array in crossing if innermost[array] is rows]
    capacity = _TILE_BYTES // ceil_power_of_two(sum(space.buffers[array].dtype.itemsize for array in staged))
    if min(capacity, size([columns, rows])) < _FEWEST_TILE_ELEMENTS:
        return None

    elements = min(capacity, _MOST_TILE_ELEMENTS)
    if columns.extent < rows.extent:
        tile_columns, tile_rows = _tile_sides(columns.extent, rows.extent, elements)
    else:
        tile_rows, tile_columns = _tile_sides(rows.extent, columns.extent, elements)
    batch = [axis for axis in axes if axis is not columns and axis is not rows] or [space.unit_axis()]
    width = space.widest_pack([*program.outputs, *staged, *program.full_size(list(program.loads))])
    width, accesses = _packing(space, program.outputs, width, (columns, rows, *batch), tile_columns)
    staged_width = space.widest_pack(staged)
    wide, low = _RAGGED_TILE
    fits = capacity >= wide * low and min(columns.extent, rows.extent) >= 2 * wide
    if width == 1 and fits and staged_width < low:
        tile_columns, tile_rows = wide, low
    staged_width, staged_accesses = _packing(space, staged, staged_width, (rows, columns, *batch), tile_rows)
    for array in staged:
        accesses[array] = staged_accesses[array]

    threads = _THREADS
    if tile_rows <= _MOST_CHANNELS and width > 1 and staged_width > 1:
        # One pack of pixels to a thread, which then separates their channels in registers.
        tile_columns = min(threads * width, capacity // _MOST_CHANNELS, ceil_power_of_two(columns.extent))
        threads = tile_columns // width

    constants = {
        "kThreads": threads,
        "kRank": len(batch),
        "kWidth": width,
        "kStagedWidth": staged_width,
        "kTileColumns": tile_columns,
        "kTileRows": tile_rows,
    }
    function, operands = render.load_program("transpose", program, accesses, constants, staged)
    across, down = ceil_div(columns.extent, tile_columns), ceil_div(rows.extent, tile_rows)
    tiling = (
        space.pack_divisor(across)
        + space.pack_divisor(down)
        + space.pack(columns.extent, rows.extent, *columns.strides, *rows.strides)
        + space.pack_axes(batch)
    )
    grid = (across * down * size(batch), 1, 1)
    return Launch(program.name, function, grid, (threads, 1, 1), [*operands, tiling])


def _tile_sides(shorter: int, longer: int, elements: int) -> tuple[int, int]:
    """A tile of about `elements` for a matrix with these sides, from a small set so that variants are few."""
    square = 1 << (elements.bit_length() - 1) // 2
    short_side = shorter if shorter <= _MOST_CHANNELS else min(ceil_power_of_two(shorter), square)
    long_side = elements // ceil_power_of_two(short_side)
    while long_side > max(square, 2 * longer):
        long_side //= 2
    return short_side, long_side


def _packing(
    space: Space, arrays: Sequence[int], width: int, axes: Sequence[Axis], tile_side: int
) -> tuple[int, list[Access]]:
    """For a walk along the first of `axes`: `width` if `arrays` allow it, else 1, and all accesses."""
    fast, slow, *batch = axes
    if fast.extent % width == 0 and tile_side % width == 0:
        along, others = [fast], [slow, *batch]
    else:
        along, others = [fast, slow], batch
    accesses = space.accesses(width, along, others)
    whole_packs = len(along) == 1 or (tile_side == fast.extent and size(along) % width == 0)
    if whole_packs and all(accesses[array] is Access.VECTOR for array in arrays):
        return width, accesses
    return 1, space.accesses(1, along, others)
