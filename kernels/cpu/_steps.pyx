# distutils: extra_compile_args = -fpeel-loops -fno-tree-slp-vectorize
"""What a plan runs on the CPU: a sweep of instructions over the tiles of a stage, or a plain copy.

`tiling.py` says what a tile is, and `instructions.py` what the instructions are.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, intptr_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from dlbridge._host_copy cimport copy_on_this_thread, copy_strided
from dlbridge._layout cimport MAX_NDIM, Layout
from dlbridge._threads cimport MAX_WORKERS, parallel_for, workers_for
from dlbridge.kernels.cpu._loops cimport Callee, Loop
from dlbridge.kernels.runtime._launch cimport Argument
from dlbridge.kernels.runtime._replay cimport HostStep

from collections.abc import Collection, Sequence
from typing import Any

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address, int for_writing, int locality)

cdef extern from "include/link.h":
    ctypedef struct Link:
        char* start
        intptr_t moves
        intptr_t pitch
        int code

cnp.import_array()

cdef enum:
    MOST_OPERANDS = 4  # with the result
    MOST_MEMORIES = 256  # well above what the scheduler puts in one stage
    MOST_LINKS = 512  # in one chain
    LINE = 64
    PAGE = 4096
    PIECE = 512  # the elements between two requests for memory
    FARTHEST = 2048  # how many bytes ahead a chain asks for memory
    # In a Loop's units. A chunk is what a thread takes at a time, and work below the first keeps the GIL.
    BRIEF_COST = 1 << 15
    CHUNK_COST = 1 << 16
    # As in tiling.py and instructions.py.
    COLUMNS = 1
    ROWS = 2
    BOTH = 3
    SCRATCH = 0
    TOTAL = 1
    LATEST = 2
    REGISTERS = 3
    FIRST_ARRAY = 4
    FETCH = 1  # as in chains.py

cdef enum Action:
    APPLY, COPY, FOLD, HALVE, PREFETCH, PREFETCH_DURING, CHAIN, LINK

cdef enum Section:
    SETUP, BODY, MERGE, FINISH, SECTIONS

ctypedef struct Axis:
    int64_t extent
    int64_t piece
    int64_t pieces
    int side

ctypedef struct Array:
    int slot  # negative for a constant, whose address is the offset
    bint is_scalar
    intptr_t offset
    int64_t* strides  # in bytes, by axis

ctypedef struct Place:
    int memory
    int sides
    intptr_t offset
    intptr_t itemsize
    intptr_t pitch  # the bytes between rows, or 0 if they follow each other

ctypedef struct Instruction:
    Action action
    int count
    int code  # of a link
    Callee callee
    Place operands[MOST_OPERANDS]
    # Of an elementwise loop: the sides that one call covers, and its steps.
    int span
    intptr_t steps[MOST_OPERANDS]

ctypedef struct Program:
    int axis_count
    int array_count
    int reduced_side
    Axis* axes
    Array* arrays
    Instruction* sections[SECTIONS + 1]  # where each starts
    # The tiles that give the same results form a run, which is cut into parts. A unit is one part of one run.
    int64_t runs
    int64_t run_tiles
    int64_t parts
    int64_t part_tiles
    int64_t chunk_units
    intptr_t state_bytes
    intptr_t scratch_bytes  # two states, then the buffers

ctypedef struct Job:
    const Program* program
    const Argument* slots
    intptr_t set_up_for[MAX_WORKERS][2]  # the width and height of the tile that each worker had last
    char* scratch  # by worker
    char* partials  # a state for each unit, if a run has several parts

ctypedef struct Tile:
    intptr_t width
    intptr_t height
    intptr_t lengths[BOTH + 1]  # by sides
    intptr_t position  # of its first element among those that are reduced together
    int64_t extents[MAX_NDIM]
    char* memories[MOST_MEMORIES]


cdef inline void locate(const Job* job, Tile* tile, int64_t number) noexcept nogil:
    cdef const Program* program = job.program
    cdef const Array* array
    cdef const Axis* axis
    cdef int index, each
    cdef int64_t start, span = 1
    for each in range(program.array_count):
        array = &program.arrays[each]
        if array.is_scalar:
            tile.memories[FIRST_ARRAY + each] = <char*>&job.slots[array.slot]
        elif array.slot < 0:
            tile.memories[FIRST_ARRAY + each] = <char*>array.offset
        else:
            tile.memories[FIRST_ARRAY + each] = <char*>job.slots[array.slot].pointer + array.offset
    tile.width, tile.height, tile.position = 1, 1, 0
    for index in range(program.axis_count):
        axis, start = &program.axes[index], 0
        if number and axis.pieces > 1:
            start, number = number % axis.pieces * axis.piece, number // axis.pieces
            for each in range(program.array_count):
                tile.memories[FIRST_ARRAY + each] += start * program.arrays[each].strides[index]
        tile.extents[index] = min(axis.piece, axis.extent - start)
        if axis.side == COLUMNS:
            tile.width *= tile.extents[index]
        else:
            tile.height *= tile.extents[index]
        if axis.side == program.reduced_side:
            tile.position += start * span
            span *= axis.extent
    tile.lengths[0], tile.lengths[COLUMNS], tile.lengths[ROWS] = 1, tile.width, tile.height
    tile.lengths[BOTH] = tile.width * tile.height


cdef inline char* address(const Tile* tile, const Place* place) noexcept nogil:
    return tile.memories[place.memory] + place.offset


cdef inline intptr_t step_along(const Tile* tile, const Place* place, int side) noexcept nogil:
    if not place.sides & side:
        return 0
    if side == ROWS and place.sides == BOTH:
        return place.pitch or tile.width * place.itemsize
    return place.itemsize


cdef void plan_calls(Instruction* instruction) noexcept:
    cdef const Place* place
    cdef int each, last = instruction.count - 1, sides = instruction.operands[last].sides
    instruction.span = sides
    for each in range(last + 1):
        place = &instruction.operands[each]
        instruction.steps[each] = place.itemsize if place.sides & COLUMNS or place.sides == sides else 0
        if sides == BOTH and (place.pitch or place.sides in (COLUMNS, ROWS)):
            instruction.span = COLUMNS


cdef int plan_link(Instruction* link, Instruction* chain) except -1:
    """Its operand comes first, whether it is read or written."""
    if link - chain > MOST_LINKS:
        raise ValueError(f"a chain has more than {MOST_LINKS} links")
    if link.operands[0].memory == REGISTERS:
        link.operands[0], link.operands[1] = link.operands[1], link.operands[0]
    plan_calls(link)
    if link.span != link.operands[1].sides:
        chain.span = link.span
    return 0


cdef inline void apply(const Tile* tile, const Instruction* instruction) noexcept nogil:
    cdef char* pointers[MOST_OPERANDS]
    cdef intptr_t pitches[MOST_OPERANDS]
    cdef const intptr_t* length = &tile.lengths[instruction.span]
    cdef intptr_t _row, each
    for each in range(<int>MOST_OPERANDS):  # an unused one is the start of the scratch
        pointers[each] = address(tile, &instruction.operands[each])
    instruction.callee.function(pointers, length, &instruction.steps[0], instruction.callee.data)
    if instruction.span == instruction.operands[instruction.count - 1].sides:
        return
    for each in range(<int>MOST_OPERANDS):
        pitches[each] = step_along(tile, &instruction.operands[each], ROWS)
    for _row in range(1, tile.height):
        for each in range(<int>MOST_OPERANDS):
            pointers[each] += pitches[each]
        instruction.callee.function(pointers, length, &instruction.steps[0], instruction.callee.data)


cdef void copy(const Program* program, const Tile* tile, const Instruction* instruction) noexcept nogil:
    cdef int64_t shape[MAX_NDIM]
    cdef int64_t strides[2][MAX_NDIM]
    cdef int64_t inside[BOTH]  # by side: the elements along the axes so far
    cdef const Place* places = &instruction.operands[0]
    cdef int index, each, side, at = MAX_NDIM
    inside[COLUMNS] = inside[ROWS] = 1
    for index in range(program.axis_count):
        side = program.axes[index].side
        if side & places[1].sides and tile.extents[index] > 1:
            at -= 1
            shape[at] = tile.extents[index]
            for each in range(2):
                if places[each].memory >= FIRST_ARRAY:
                    strides[each][at] = program.arrays[places[each].memory - FIRST_ARRAY].strides[index]
                else:
                    strides[each][at] = step_along(tile, &places[each], side) * inside[side]
            inside[side] *= shape[at]
    copy_on_this_thread(
        address(tile, &places[1]), strides[1] + at, address(tile, &places[0]), strides[0] + at, MAX_NDIM - at,
        shape + at, places[0].itemsize,
    )


cdef inline void fold(const Tile* tile, const Instruction* instruction, int along) noexcept nogil:
    cdef char* pointers[MOST_OPERANDS]
    cdef intptr_t counts[3]
    cdef intptr_t steps[3]
    cdef int each
    for each in range(instruction.count):
        pointers[each] = address(tile, &instruction.operands[each])
    counts[0] = tile.width if along == COLUMNS else tile.height
    counts[1] = tile.height if along == COLUMNS else tile.width
    counts[2] = tile.position
    steps[0] = step_along(tile, &instruction.operands[0], along)
    steps[1] = step_along(tile, &instruction.operands[0], BOTH - along)
    steps[2] = step_along(tile, &instruction.operands[1], BOTH - along)
    instruction.callee.function(pointers, counts, steps, instruction.callee.data)


cdef void halve(const Tile* tile, const Instruction* instruction) noexcept nogil:
    """Combine the lower half of the rows with the upper half, until one row is left."""
    cdef char* pointers[3]
    cdef intptr_t steps[3]
    cdef char* source = address(tile, &instruction.operands[0])
    cdef char* result = address(tile, &instruction.operands[2])
    cdef char* target
    cdef intptr_t row, pairs, calls, length, rows = tile.height, itemsize = instruction.operands[0].itemsize
    cdef intptr_t row_bytes = tile.width * itemsize, pitch = step_along(tile, &instruction.operands[0], ROWS)
    steps[0] = steps[1] = steps[2] = itemsize
    if rows == 1:
        memcpy(result, source, row_bytes)
    while rows > 1:
        target = result if rows == 2 else address(tile, &instruction.operands[1])
        pairs = rows // 2
        rows -= pairs
        calls = 1 if pitch == row_bytes else pairs
        length = pairs * tile.width if pitch == row_bytes else tile.width
        for row in range(calls):
            pointers[0], pointers[1] = source + row * pitch, source + (rows + row) * pitch
            pointers[2] = target + row * row_bytes
            instruction.callee.function(pointers, &length, steps, instruction.callee.data)
        if rows > pairs and target != source:
            memcpy(target + pairs * row_bytes, source + pairs * pitch, row_bytes)
        source, pitch = target, row_bytes


cdef inline uintptr_t after_tile(const Tile* tile, const Place* stream) noexcept nogil:
    return <uintptr_t>address(tile, stream) + tile.lengths[BOTH] * stream.itemsize


cdef inline void prefetch_bytes(uintptr_t line, uintptr_t nbytes) noexcept nogil:
    """Running past an array does no harm."""
    cdef uintptr_t end = line + nbytes
    while line < end:
        prefetch(<void*>line, 0, 2)
        line += LINE


cdef void apply_and_prefetch(const Tile* tile, const Instruction* instruction, const Place* stream) noexcept nogil:
    """A core stalls if asked for many lines at once, so it is asked for a few before each piece of the loop."""
    cdef char* pointers[MOST_OPERANDS]
    cdef const Place* places = &instruction.operands[0]
    cdef uintptr_t ahead = after_tile(tile, stream)
    cdef intptr_t row, left, count, each
    for row in range(1 if instruction.span == places[instruction.count - 1].sides else tile.height):
        for each in range(<int>MOST_OPERANDS):
            pointers[each] = address(tile, &places[each]) + (row and row * step_along(tile, &places[each], ROWS))
        left = tile.lengths[instruction.span]
        while left:
            count = left if left < 2 * PIECE else PIECE
            prefetch_bytes(ahead, count * stream.itemsize)
            instruction.callee.function(pointers, &count, &instruction.steps[0], instruction.callee.data)
            for each in range(<int>MOST_OPERANDS):
                pointers[each] += count * instruction.steps[each]
            ahead, left = ahead + count * stream.itemsize, left - count


cdef const Instruction* follow_chain(const Tile* tile, const Instruction* chain) noexcept nogil:
    """Returns its last link."""
    cdef Link links[MOST_LINKS + 1]
    cdef Link* link = links
    cdef const Instruction* instruction = chain + 1
    cdef const Place* place
    cdef intptr_t counts[2]
    while instruction.action == LINK:
        place = &instruction.operands[0]
        link.start, link.pitch = address(tile, place), step_along(tile, place, ROWS)
        link.moves, link.code = -(instruction.steps[0] != 0), instruction.code
        if link.code == FETCH:
            link.start += min(tile.lengths[BOTH] * place.itemsize, <intptr_t>FARTHEST)
        link, instruction = link + 1, instruction + 1
    link[0] = Link(NULL, 0, 0, 0)
    counts[0], counts[1] = tile.lengths[chain.span], 1 if chain.span == chain.operands[0].sides else tile.height
    link = links
    chain.callee.function(<char**>&link, counts, NULL, NULL)
    return instruction - 1


cdef inline void execute(const Program* program, const Tile* tile, Section section) noexcept nogil:
    cdef const Instruction* instruction = program.sections[<int>section]
    cdef const Place* stream
    while instruction != program.sections[<int>section + 1]:
        if instruction.action == APPLY:
            apply(tile, instruction)
        elif instruction.action == CHAIN:
            instruction = follow_chain(tile, instruction)
        elif instruction.action == COPY:
            copy(program, tile, instruction)
        elif instruction.action == FOLD:
            fold(tile, instruction, program.reduced_side)
        elif instruction.action == HALVE:
            halve(tile, instruction)
        elif instruction.action == PREFETCH:
            stream = &instruction.operands[0]
            prefetch_bytes(after_tile(tile, stream), tile.lengths[BOTH] * stream.itemsize)
        else:
            instruction += 1
            apply_and_prefetch(tile, instruction, &instruction[-1].operands[0])
        instruction += 1


cdef void run_units(void* shared, int64_t chunk, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Program* program = job.program
    cdef char* scratch = job.scratch + worker * program.scratch_bytes
    cdef Tile tile
    cdef intptr_t* set_up_for = job.set_up_for[worker]
    cdef int64_t unit, run, number, first, start = chunk * program.chunk_units
    tile.memories[SCRATCH] = tile.memories[TOTAL] = tile.memories[REGISTERS] = scratch
    for unit in range(start, min(start + program.chunk_units, program.runs * program.parts)):
        run, first = unit, 0
        if program.parts > 1:
            run, first = unit // program.parts, unit % program.parts * program.part_tiles
            tile.memories[TOTAL] = job.partials + unit * program.state_bytes
        for number in range(first, min(first + program.part_tiles, program.run_tiles)):
            locate(job, &tile, run * program.run_tiles + number)
            if tile.width != set_up_for[0] or tile.height != set_up_for[1]:
                set_up_for[0], set_up_for[1] = tile.width, tile.height
                execute(program, &tile, SETUP)
            tile.memories[LATEST] = tile.memories[TOTAL] if number == first else scratch + program.state_bytes
            execute(program, &tile, BODY)
            if number != first:
                execute(program, &tile, MERGE)
        if program.parts == 1:
            execute(program, &tile, FINISH)


cdef void merge_parts(void* shared, int64_t run, int worker) noexcept nogil:
    """Pairwise, in an order that depends only on the plan."""
    cdef const Job* job = <Job*>shared
    cdef const Program* program = job.program
    cdef char* states = job.partials + run * program.parts * program.state_bytes
    cdef Tile tile
    cdef int64_t part, gap = 1
    tile.memories[SCRATCH] = job.scratch + worker * program.scratch_bytes
    locate(job, &tile, run * program.run_tiles)
    while gap < program.parts:
        part = 0
        while part + gap < program.parts:
            tile.memories[TOTAL] = states + part * program.state_bytes
            tile.memories[LATEST] = states + (part + gap) * program.state_bytes
            execute(program, &tile, MERGE)
            part += 2 * gap
        gap *= 2
    tile.memories[TOTAL] = states
    execute(program, &tile, FINISH)


@cython.final
cdef class Sweep(HostStep):
    cdef Program program
    cdef int64_t chunks
    cdef bint is_brief
    cdef list kept  # all that `program` points into
    cdef Sweep careful
    cdef int* clashes
    cdef int clash_count

    def __cinit__(
        self, tiling: Any, arrays: Sequence[Any], sections: Sequence[Sequence[Any]], intptr_t state_bytes,
        intptr_t scratch_bytes, int64_t tile_cost,
    ) -> None:
        cdef Program* program = &self.program
        self.kept = []
        if FIRST_ARRAY + len(arrays) > MOST_MEMORIES:
            raise ValueError(f"a stage has {len(arrays)} arrays; the limit is {MOST_MEMORIES - FIRST_ARRAY}")
        self.take_axes(tiling.axes, tiling.reduced_side)
        self.take_arrays(arrays)
        self.take_sections(sections)
        program.part_tiles = tiling.part_tiles
        program.parts = (program.run_tiles + program.part_tiles - 1) // program.part_tiles
        program.chunk_units = 1 + CHUNK_COST // (tile_cost * program.part_tiles)
        self.chunks = (program.runs * program.parts + program.chunk_units - 1) // program.chunk_units
        self.is_brief = self.chunks == 1 and program.runs * program.run_tiles * tile_cost < BRIEF_COST
        # A core reads ahead of its own scratch, and must not take the next core's from it.
        program.scratch_bytes = scratch_bytes + (2 * PAGE if scratch_bytes and self.chunks > 1 else 0)
        program.state_bytes = state_bytes

    def defer_to(self, Sweep careful not None, clashes: Collection[tuple[int, int]]) -> None:
        """Let another run in its place whenever one of these pairs of slots holds the same array."""
        cdef int* slot = <int*>self.allocate(2 * len(clashes) * sizeof(int))
        self.careful, self.clashes, self.clash_count = careful, slot, len(clashes)
        for slot[0], slot[1] in clashes:
            slot += 2

    cdef void* allocate(self, Py_ssize_t nbytes) except NULL:
        cdef bytearray block = bytearray(nbytes)
        self.kept.append(block)
        return <char*>block

    cdef int take_axes(self, list axes, int reduced_side) except -1:
        cdef Program* program = &self.program
        cdef Axis* axis = <Axis*>self.allocate(len(axes) * sizeof(Axis))
        program.axes, program.axis_count, program.reduced_side = axis, len(axes), reduced_side
        program.runs = program.run_tiles = 1
        for axis.extent, axis.piece, axis.side, _ in axes:
            axis.pieces = (axis.extent + axis.piece - 1) // axis.piece
            if axis.side == reduced_side:
                program.run_tiles *= axis.pieces
            else:
                program.runs *= axis.pieces
            axis += 1
        return 0

    cdef int take_arrays(self, list arrays) except -1:
        cdef Array* array = <Array*>self.allocate(len(arrays) * sizeof(Array))
        cdef int64_t* stride = <int64_t*>self.allocate(len(arrays) * self.program.axis_count * sizeof(int64_t))
        self.program.arrays, self.program.array_count = array, len(arrays)
        for source, array.is_scalar, array.offset, strides in arrays:
            if cnp.PyArray_Check(source):
                self.kept.append(source)
                array.slot, array.offset = -1, <intptr_t>cnp.PyArray_DATA(source)
            else:
                array.slot = source
            array.strides = stride
            for stride[0] in strides:
                stride += 1
            array += 1
        return 0

    cdef int take_sections(self, list sections) except -1:
        cdef Instruction* instruction = <Instruction*>self.allocate((sum(map(len, sections)) + 1) * sizeof(Instruction))
        cdef Instruction* chain = NULL
        cdef int section
        for section in range(<int>SECTIONS):
            self.program.sections[section] = instruction
            for instruction.action, loop, operands in sections[section]:
                if instruction.action == LINK:
                    instruction.code = loop
                elif loop is not None:
                    self.kept.append(loop)
                    instruction.callee = (<Loop?>loop).callee
                for each in operands[:MOST_OPERANDS]:
                    instruction.operands[instruction.count] = Place(
                        each.memory, each.sides, each.offset, each.itemsize, each.pitch
                    )
                    instruction.count += 1
                if instruction.action == LINK:
                    plan_link(instruction, chain)
                else:
                    plan_calls(instruction)
                    chain = instruction
                instruction += 1
        self.program.sections[<int>SECTIONS] = instruction
        return 0

    cdef int run(self, const Argument* slots) except -1:
        cdef int pair
        for pair in range(self.clash_count):
            if slots[self.clashes[2 * pair]].pointer == slots[self.clashes[2 * pair + 1]].pointer:
                return self.careful.run(slots)
        cdef const Program* program = &self.program
        cdef int workers = 1 if self.is_brief else workers_for(self.chunks // 2)
        cdef size_t scratch_bytes = workers * program.scratch_bytes
        cdef size_t partial_bytes = program.runs * program.parts * program.state_bytes if program.parts > 1 else 0
        cdef char* block = NULL
        cdef Job job
        cdef int worker
        job.program, job.slots, job.scratch, job.partials = program, slots, NULL, NULL
        for worker in range(workers):
            job.set_up_for[worker][0] = 0
        if scratch_bytes:
            block = <char*>malloc(scratch_bytes + partial_bytes + LINE)
            if block == NULL:
                raise MemoryError()
            job.scratch = block + -<uintptr_t>block % LINE
            job.partials = job.scratch + scratch_bytes
        try:
            if self.is_brief:
                run_units(&job, 0, 0)
            else:
                parallel_for(run_units, &job, self.chunks, workers)
            if partial_bytes:
                parallel_for(merge_parts, &job, program.runs, min(workers, program.runs))
        finally:
            free(block)
        return 0


@cython.final
cdef class Copy(HostStep):
    cdef Layout source, target
    cdef int source_slot, target_slot
    cdef intptr_t source_offset, target_offset

    def __cinit__(self, source: tuple[Any, Layout], target: tuple[Any, Layout]) -> None:
        """Each is a Slot and a Layout. The two have one shape."""
        (self.source_slot, self.source_offset), self.source = source
        (self.target_slot, self.target_offset), self.target = target

    cdef int run(self, const Argument* slots) except -1:
        cdef char* source = <char*>slots[self.source_slot].pointer + self.source_offset
        cdef char* target = <char*>slots[self.target_slot].pointer + self.target_offset
        cdef int ndim = self.target.ndim
        if source == target:  # `out` is the operand: one that overlaps in any other way has been replaced
            return 0
        return copy_strided(
            target, self.target.axes + ndim, source, self.source.axes + ndim, ndim, self.target.axes,
            self.target.dtype.itemsize,
        )
