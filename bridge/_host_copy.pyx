# distutils: extra_compile_args = -fopenmp-simd -fpeel-loops
"""The one copy between host arrays: simplify the axes, choose an inner loop, and share out its tiles."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy
from dlbridge._device cimport on_host
from dlbridge._layout cimport MAX_NDIM
from dlbridge._tensor cimport Tensor, ranges_overlap, summary
from dlbridge._threads cimport parallel_for, workers_for

cdef extern from "planes.h" nogil:
    enum:
        VECTOR
        CACHE_LINE
        TILE_BYTES
    ctypedef struct Axis:
        int64_t length
        int64_t target
        int64_t source
    ctypedef struct Tiling:
        int64_t item
        Axis row
        Axis column
        Axis channel
    bint plan_shuffle(Tiling* tiling)
    void memcpy_tile(const Tiling*, char*, const char*, int64_t, int64_t)
    void fill_tile(const Tiling*, char*, const char*, int64_t, int64_t)
    void gather_tile(const Tiling*, char*, const char*, int64_t, int64_t)
    void transpose_tile(const Tiling*, char*, const char*, int64_t, int64_t)
    void shuffle_tile(const Tiling*, char*, const char*, int64_t, int64_t)
    ctypedef void (*MoveTile)(const Tiling*, char*, const char*, int64_t, int64_t) noexcept
    MoveTile planes_tile()  # NULL if the processor lacks the instructions

cdef enum:
    CHUNK_BYTES = 128 << 10  # a copy of less keeps the GIL
    BYTES_PER_THREAD = 256 << 10
    LARGEST_ITEM = 256  # a contiguous run up to this long is moved as one item
    WORTH_SHUFFLING = 256  # in items, as planning a shuffle takes about as long as gathering these

ctypedef struct Copy:
    char* target
    const char* source
    int ndim
    Axis axes[MAX_NDIM + 2]  # outermost first; once planned, the last two count tiles
    Tiling tiling
    MoveTile move_tile
    int64_t tile_rows
    int64_t tile_columns
    int64_t tiles
    int64_t tiles_per_chunk


cdef inline int64_t divide_up(int64_t count, int64_t size) noexcept nogil:
    return 1 if count <= size else (count + size - 1) // size


cdef inline void add_axis(Copy* copy, Axis axis) noexcept nogil:
    """Keep the axes in the order of the target's memory, each going forward in it."""
    cdef int position = copy.ndim
    if axis.target < 0:
        reverse(copy, &axis)
    while position and copy.axes[position - 1].target < axis.target:
        copy.axes[position] = copy.axes[position - 1]
        position -= 1
    copy.axes[position] = axis
    copy.ndim += 1


cdef inline void reverse(Copy* copy, Axis* axis) noexcept nogil:
    copy.target += (axis.length - 1) * axis.target
    copy.source += (axis.length - 1) * axis.source
    axis.target, axis.source = -axis.target, -axis.source


cdef inline void merge_axes(Copy* copy) noexcept nogil:
    cdef int position, kept = 0
    cdef Axis axis
    for position in range(copy.ndim):
        axis = copy.axes[position]
        if (
            kept and copy.axes[kept - 1].target == axis.target * axis.length
            and copy.axes[kept - 1].source == axis.source * axis.length
        ):
            kept -= 1
            axis.length *= copy.axes[kept].length
        copy.axes[kept] = axis
        kept += 1
    copy.ndim = kept


cdef inline Axis take_axis(Copy* copy, int position) noexcept nogil:
    if position < 0:
        return Axis(1, 0, 0)
    cdef Axis axis = copy.axes[position]
    copy.ndim -= 1
    for position in range(position, copy.ndim):
        copy.axes[position] = copy.axes[position + 1]
    return axis


cdef inline int crossing_axis(Copy* copy, Axis column) noexcept nogil:
    """The axis along which the source is densest, if it is denser there than along the column; else -1."""
    cdef int64_t least = llabs(column.source)
    cdef int position, found = -1
    for position in range(copy.ndim):
        if 0 < llabs(copy.axes[position].source) < least:
            least, found = llabs(copy.axes[position].source), position
    return found


cdef inline bint is_row_of_words(Axis column, int64_t item) noexcept nogil:
    return column.target == item and item in (1, 2, 4, 8)


cdef inline bint is_worth_a_vector(Axis axis, int64_t item) noexcept nogil:
    return axis.length > 4 or axis.length * item > VECTOR // 2


cdef bint can_transpose(Copy* copy, Axis column) noexcept nogil:
    """Whether transpose_tile applies, and the axes are too long for shuffles to do better."""
    cdef int64_t item = copy.tiling.item
    cdef int crossing = crossing_axis(copy, column)
    return (
        crossing >= 0 and is_row_of_words(column, item) and llabs(copy.axes[crossing].source) == item
        and is_worth_a_vector(column, item) and is_worth_a_vector(copy.axes[crossing], item)
        and (copy.axes[crossing].length * item >= VECTOR or (column.source > 0 and column.length * item >= 4 * VECTOR))
    )


cdef bint take_channels(Copy* copy, Axis* column) noexcept nogil:
    """If one side has pixels of 2 to 4 channels and the other planes, make the pixels the column."""
    cdef int64_t item = copy.tiling.item
    cdef int crossing = crossing_axis(copy, column[0])
    if crossing < 0 or not is_row_of_words(column[0], item) or copy.axes[crossing].source != item:
        return False
    cdef bint splits = column.length > 4
    cdef Axis pixel = column[0] if splits else copy.axes[crossing]
    cdef Axis channel = copy.axes[crossing] if splits else column[0]
    if not (
        channel.length <= 4 and (pixel.source if splits else pixel.target) == channel.length * item
        and pixel.length * item >= CACHE_LINE and planes_tile()
    ):
        return False
    take_axis(copy, crossing)
    copy.tiling.channel, column[0] = channel, pixel
    return True


cdef void choose_loop(Copy* copy, int64_t nbytes) noexcept nogil:
    """Take the tile's axes out of the copy's, and choose what moves a tile and its largest size."""
    cdef Tiling* tiling = &copy.tiling
    cdef Axis column = take_axis(copy, copy.ndim - 1)
    if column.target == column.source == tiling.item and column.length * tiling.item <= LARGEST_ITEM:
        tiling.item *= column.length
        column = take_axis(copy, copy.ndim - 1)
    tiling.channel = Axis(1, 0, 0)
    if column.target == column.source == tiling.item:
        copy.move_tile = memcpy_tile
    elif column.source == 0 and is_row_of_words(column, tiling.item) and column.length * tiling.item >= VECTOR:
        copy.move_tile = fill_tile
    elif take_channels(copy, &column):
        copy.move_tile = planes_tile()
    elif can_transpose(copy, column):
        copy.move_tile = transpose_tile
    else:
        copy.move_tile = gather_tile
        if column.length <= 4 and copy.ndim and column.target == tiling.item:
            tiling.channel, column = column, take_axis(copy, copy.ndim - 1)
    tiling.column = column
    cdef int64_t width = tiling.item * tiling.channel.length
    if copy.move_tile == gather_tile and column.target == width and nbytes >= WORTH_SHUFFLING * tiling.item:
        if column.length * width >= 2 * VECTOR and plan_shuffle(tiling):
            copy.move_tile = shuffle_tile
    cdef int crossing = -1 if copy.move_tile == memcpy_tile else crossing_axis(copy, column)
    tiling.row = take_axis(copy, copy.ndim - 1 if crossing < 0 else crossing)
    if crossing >= 0 and tiling.row.source < 0:
        reverse(copy, &tiling.row)

    copy.tile_rows, copy.tile_columns = tiling.row.length, column.length
    cdef int64_t tile_bytes = CHUNK_BYTES if copy.move_tile == memcpy_tile else TILE_BYTES
    if nbytes > tile_bytes:
        size_tiles(copy, max(tile_bytes // width, 1), crossing >= 0)


cdef void size_tiles(Copy* copy, int64_t cells, bint crosses) noexcept nogil:
    """A tile is as wide as it can be; but where the source runs down its columns, it is about square."""
    cdef int64_t rows = 1
    while crosses and 4 * rows * rows <= cells:
        rows *= 2
    copy.tile_columns = min(copy.tile_columns, cells // min(rows, copy.tile_rows))
    copy.tile_rows = min(copy.tile_rows, cells // copy.tile_columns)


cdef void move_tiles(const Copy* copy, int64_t first, int64_t count) noexcept nogil:
    cdef int64_t index[MAX_NDIM + 2]
    cdef int64_t to = 0, origin = 0
    cdef int axis, last = copy.ndim - 1
    for axis in reversed(range(copy.ndim)):
        index[axis] = 0
        if first:
            first, index[axis] = first // copy.axes[axis].length, first % copy.axes[axis].length
            to += index[axis] * copy.axes[axis].target
            origin += index[axis] * copy.axes[axis].source
    while True:
        copy.move_tile(
            &copy.tiling, copy.target + to, copy.source + origin,
            min(copy.tile_rows, copy.tiling.row.length - index[last - 1] * copy.tile_rows),
            min(copy.tile_columns, copy.tiling.column.length - index[last] * copy.tile_columns),
        )
        count -= 1
        if count == 0:
            return
        axis = last
        while index[axis] == copy.axes[axis].length - 1:
            to -= index[axis] * copy.axes[axis].target
            origin -= index[axis] * copy.axes[axis].source
            index[axis] = 0
            axis -= 1
        index[axis] += 1
        to += copy.axes[axis].target
        origin += copy.axes[axis].source


cdef void move_chunk(void* job, int64_t chunk, int worker) noexcept nogil:
    cdef const Copy* copy = <Copy*>job
    cdef int64_t first = chunk * copy.tiles_per_chunk
    move_tiles(copy, first, min(copy.tiles_per_chunk, copy.tiles - first))


cdef inline Axis in_tiles(Axis axis, int64_t size) noexcept nogil:
    return Axis(divide_up(axis.length, size), axis.target * size, axis.source * size)


cdef inline int64_t plan(
    Copy* copy, char* target, const int64_t* target_strides, const char* source, const int64_t* source_strides,
    int ndim, const int64_t* shape, int64_t itemsize, int64_t stride_unit,
) noexcept nogil:
    """Returns the bytes to be moved. With none there is no plan."""
    cdef int64_t nbytes = itemsize
    cdef int axis
    copy.target, copy.source, copy.ndim, copy.tiling.item = target, source, 0, itemsize
    for axis in range(ndim):
        if shape[axis] == 0:
            return 0
    for axis in range(ndim):
        nbytes *= shape[axis]
        if shape[axis] > 1:
            add_axis(copy, Axis(shape[axis], target_strides[axis] * stride_unit, source_strides[axis] * stride_unit))
    merge_axes(copy)
    choose_loop(copy, nbytes)
    copy.axes[copy.ndim] = in_tiles(copy.tiling.row, copy.tile_rows)
    copy.axes[copy.ndim + 1] = in_tiles(copy.tiling.column, copy.tile_columns)
    copy.ndim += 2
    copy.tiles = 1
    for axis in range(copy.ndim):
        copy.tiles *= copy.axes[axis].length
    return nbytes


cdef void copy_on_this_thread(
    char* target, const int64_t* target_strides, const char* source, const int64_t* source_strides, int ndim,
    const int64_t* shape, int64_t itemsize,
) noexcept nogil:
    cdef Copy copy
    if plan(&copy, target, target_strides, source, source_strides, ndim, shape, itemsize, 1):
        move_tiles(&copy, 0, copy.tiles)


cdef int copy_strided(
    char* target, const int64_t* target_strides, const char* source, const int64_t* source_strides, int ndim,
    const int64_t* shape, int64_t itemsize,
) except -1:
    cdef Copy copy
    cdef int64_t nbytes = plan(&copy, target, target_strides, source, source_strides, ndim, shape, itemsize, itemsize)
    if nbytes >= CHUNK_BYTES:
        copy.tiles_per_chunk = divide_up(copy.tiles, nbytes // CHUNK_BYTES)
        parallel_for(
            move_chunk, &copy, divide_up(copy.tiles, copy.tiles_per_chunk), workers_for(nbytes // BYTES_PER_THREAD)
        )
    elif nbytes:
        move_tiles(&copy, 0, copy.tiles)
    return 0


cdef int copy_bytes(void* target, const void* source, int64_t nbytes) except -1:
    cdef int64_t stride = 1
    if nbytes >= CHUNK_BYTES:
        return copy_strided(<char*>target, &stride, <const char*>source, &stride, 1, &nbytes, 1)
    if nbytes:
        memcpy(target, source, nbytes)
    return 0


def copy_into(Tensor target not None, Tensor source not None) -> None:
    """For tests: copy_strided between any two layouts."""
    if (
        not (on_host(target.dl.device) and on_host(source.dl.device)) or target.readonly or source.dtype.packed
        or target.dtype.item_bits != source.dtype.item_bits or target.shape != source.shape
        or ranges_overlap(target, source)
    ):
        raise ValueError(f"cannot copy {summary(source)} into {summary(target)}")
    copy_strided(
        <char*>target.dl.data, target.dl.strides, <char*>source.dl.data, source.dl.strides, source.dl.ndim,
        source.dl.shape, source.dtype.itemsize,
    )
