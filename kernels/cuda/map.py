"""Plans the launch of an elementwise program (map.cuh)."""

from dlbridge.kernels.cuda import render
from dlbridge.kernels.cuda.index_space import Access, ceil_div, size
from dlbridge.kernels.cuda.program import Program
from dlbridge.kernels.cuda.transpose import transpose_launch
from dlbridge.kernels.runtime.plan import Launch

_THREADS = 256
_VECTOR_LOADS, _SCALAR_LOADS = 2, 4  # in flight per thread and input


def map_launch(program: Program) -> Launch:
    space = program.space
    axes = space.merged(range(len(space.shape)), lead=0) or [space.unit_axis(stride=1)]
    if tiled := transpose_launch(program, axes):
        return tiled

    width = space.widest_pack(program.full_size([*program.outputs, *program.loads]))
    # Rows that are not whole packs are run together, so dense arrays keep their vector access.
    span_rows = len(axes) > 1 and axes[0].extent % width != 0
    split = len(axes) if span_rows else 1
    accesses = space.accesses(width, axes[:split], axes[split:])
    if any(accesses[array] is not Access.VECTOR for array in program.outputs):
        # Scattered packs would write each memory sector several times.
        width, span_rows = 1, False
        accesses = space.accesses(width, axes, ())

    unroll = _SCALAR_LOADS if width == 1 else _VECTOR_LOADS
    constants = {
        "kThreads": _THREADS,
        "kRank": len(axes),
        "kWidth": width,
        "kUnroll": unroll,
        "kPacksSpanRows": span_rows,
    }
    function, operands = render.load_program("map", program, accesses, constants)
    blocks = ceil_div(size(axes), _THREADS * unroll * width)
    return Launch(
        program.name, function, (blocks, 1, 1), (_THREADS, 1, 1), [*operands, space.pack_axes(axes)]
    )
