"""Plans the launch of softmax.cuh."""

from dlbridge import driver
from dlbridge.kernels import promotion, render
from dlbridge.kernels.iteration import Access, Space, ceil_div, ceil_power_of_two, size
from dlbridge.kernels.plan import Launch, Slot

_SOURCE, _RESULT = 0, 1
_WARP = 32
_MOST_THREADS = 1024
_THREADS = 256  # of a block whose rows need fewer
_HELD_BYTES = 128  # of registers per thread: half of what a block of _MOST_THREADS may use
_MOST_HELD_PACKS = 8
_REST_VECTOR_LOADS, _REST_SCALAR_LOADS = 2, 8  # in flight per thread, past the packs that are held
_SHORTEST_RAGGED_ROW = 32  # in packs; a shorter row that is not whole aligned packs is read by elements
_PACKS_PER_LINE = 8  # threads that together access one 128-byte cache line
_FEWEST_COLUMNS = 8  # one memory sector of float32


def softmax_launch(name: str, space: Space, axis: int, logarithm: bool, device_id: int) -> Launch:
    """`space` holds the input and the result."""
    source, result = (buffer.dtype for buffer in space.buffers)
    real = promotion.compute_dtype(result)
    (row,) = space.merged([axis], _SOURCE) or [space.unit_axis()]
    kept = space.merged((each for each in range(len(space.shape)) if each != axis), _SOURCE)
    inner = not kept or row.closeness(_SOURCE) < kept[0].closeness(_SOURCE)
    kept = kept or [space.unit_axis()]

    # Packs are aligned to the source, so the result's rows must shift alike.
    width = space.widest_pack([_SOURCE, _RESULT])
    accesses = space.accesses(width, [row], [each.relative_to(_SOURCE) for each in kept])
    ragged = any(length % width for length in (row.extent, *(each.strides[_SOURCE] for each in kept)))
    if (
        not inner
        or set(accesses) != {Access.VECTOR}
        or (ragged and row.extent < _SHORTEST_RAGGED_ROW * width)
    ):
        width, ragged = 1, False
    held = min(_HELD_BYTES // (real.itemsize * width), _MOST_HELD_PACKS)

    rows, packs = size(kept), row.extent // width
    wanted = ceil_div(packs, held)
    if ragged:
        wanted = max(wanted, 2 * width)  # the most loose elements, each of which needs a thread
    if width > 1:
        wanted = max(wanted, min(packs, _PACKS_PER_LINE))
    if inner:
        members = min(ceil_power_of_two(wanted), ceil_div(wanted, _WARP) * _WARP, _MOST_THREADS)
        rows_per_block = max(_THREADS // members, 1)
        block = (members, rows_per_block, 1)
    else:
        filling = rows // driver.properties(device_id).multiprocessors
        members = min(wanted, _MOST_THREADS // min(max(ceil_power_of_two(filling), _FEWEST_COLUMNS), _WARP))
        rows_per_block = min(max(_THREADS // members // _WARP, 1) * _WARP, _MOST_THREADS // members)
        block = (rows_per_block, members, 1)

    constants = {
        "kThreads": _MOST_THREADS,
        "kInner": inner,
        "kRank": len(kept),
        "kWidth": width,
        "kHeld": held,
        "kRestUnroll": _REST_SCALAR_LOADS if width == 1 else _REST_VECTOR_LOADS,
        "kLongRows": members < wanted,
        "kLogarithm": logarithm,
    }
    types = f"using Source = {source};\nusing Result = {result};\nusing Real = {real};"
    function = render.load_variant("softmax", space, (source, result), constants, types, device_id)
    geometry = space.pack_axes(kept) + space.pack(row.extent, *row.strides)
    grid = (ceil_div(rows, rows_per_block), 1, 1)
    return Launch(name, function, grid, block, [Slot(_SOURCE), Slot(_RESULT), geometry])
