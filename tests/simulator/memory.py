"""Device memory: host pages, with a map of which device may touch each byte, and pools over them."""

import bisect
import collections
import ctypes
import mmap
from dataclasses import dataclass
from typing import NamedTuple

from simulator.errors import Fault, Refusal, Status
from simulator.streams import Capture, Stream
from simulator.tasks import Task, run

POISON = 0xFF  # NaN in every float type
ARENA_BYTES = 64 << 30  # address space only; no address is used twice, except through a pool
LARGEST_ALLOCATION = 1 << 30
_EVERY_DEVICE = 0xFF
_MAP_NORESERVE = 0x4000


def _reserve():
    pages = mmap.mmap(-1, ARENA_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return pages, ctypes.addressof(ctypes.c_char.from_buffer(pages))


@dataclass(eq=False)
class Block:
    pointer: int
    nbytes: int
    device: int
    kind: str  # "device", "pinned" or "managed"

    def poison(self):
        ctypes.memset(self.pointer, POISON, self.nbytes)


class Arena:
    def __init__(self):
        self._pages, self.start = _reserve()
        self._owner_pages, self.owners = _reserve()
        self._used = 0
        self._blocks = []

    def allocate(self, nbytes, device, alignment=256, kind="device"):
        """A poisoned block that is aligned as asked and no better, with unowned bytes on both sides."""
        if nbytes > LARGEST_ALLOCATION:
            raise Refusal(Status.OUT_OF_MEMORY)
        offset = self._used + alignment
        self._used += (alignment + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE + 2 * mmap.PAGESIZE
        ctypes.memset(self.owners + offset, 1 << device if kind == "device" else _EVERY_DEVICE, nbytes)
        block = Block(self.start + offset, nbytes, device, kind)
        block.poison()
        self._blocks.append(block)
        return block

    def release(self, block):
        del self._blocks[self._index(block.pointer)]
        page, alignment = divmod(block.pointer - self.start, mmap.PAGESIZE)
        for pages in (self._pages, self._owner_pages):
            pages.madvise(mmap.MADV_DONTNEED, page * mmap.PAGESIZE, alignment + block.nbytes)

    def _index(self, pointer):
        return bisect.bisect(self._blocks, pointer, key=lambda block: block.pointer) - 1

    def find(self, pointer, nbytes=1):
        """The block that holds these bytes, or None for pageable host memory."""
        if not 0 <= pointer - self.start < ARENA_BYTES:
            return None
        index = self._index(pointer)
        if index < 0 or pointer + nbytes > self._blocks[index].pointer + self._blocks[index].nbytes:
            raise Fault(Status.INVALID_VALUE, f"{nbytes} bytes at {pointer:#x} are out of bounds")
        return self._blocks[index]


class Allocation(NamedTuple):
    block: Block
    stream: Stream
    capture: Capture | None
    other_streams: set  # from record_stream


class Pool:
    """A caching allocator at its most hostile: a freed block is overwritten as soon as its stream allows."""

    def __init__(self, arena, alignment):
        self._arena = arena
        self._alignment = alignment
        self._free = collections.defaultdict(list)
        self._awaited = []  # tasks that each put a freed block back
        self.live = {}  # by pointer
        self.limit = None  # on the bytes that are not free

    @property
    def taken(self):
        return sum(each.block.nbytes for each in self.live.values()) + sum(
            nbytes for task, nbytes in self._awaited if not task.done
        )

    def fits(self, nbytes):
        return self.limit is None or self.taken + nbytes <= self.limit

    def record_stream(self, pointer, stream):
        """As torch's: a freed block waits for what is then queued on this stream, unless it is its own."""
        if stream is not self.live[pointer].stream:
            self.live[pointer].other_streams.add(stream)

    def allocate(self, nbytes, stream):
        if not self.fits(nbytes):
            run([task for task, _ in self._awaited])
        if not self.fits(nbytes):
            raise Refusal(Status.OUT_OF_MEMORY)
        reusable = self._free[stream, nbytes]
        if reusable and not stream.capture:
            block = reusable.pop()
        else:
            block = self._arena.allocate(nbytes, stream.context.device, self._alignment)
        self.live[block.pointer] = Allocation(block, stream, stream.capture, set())
        return block.pointer

    def free(self, pointer, stream=None):
        """Free in the order of `stream`, by default the allocating one."""
        if pointer not in self.live:
            raise Fault(Status.INVALID_VALUE, f"{pointer:#x} was freed twice, or by the wrong pool")
        block, allocating_stream, capture, other_streams = self.live.pop(pointer)
        stream = stream or allocating_stream
        if not capture and other_streams:
            self._free_behind(block, stream, other_streams)
        elif not capture:
            stream.enqueue_outside_capture(block.poison)
            self._free[stream, block.nbytes].append(block)
        elif stream.capture is capture and capture.valid:  # the graph keeps the block for its replays
            stream.enqueue(block.poison, eager=True)

    def free_at_once(self, pointer):
        """As cuMemFree, which need not wait for any stream."""
        if pointer not in self.live:
            raise Fault(Status.INVALID_VALUE, f"{pointer:#x} was freed twice, or by the wrong pool")
        block, stream, *_ = self.live.pop(pointer)
        block.poison()
        self._free[stream, block.nbytes].append(block)

    def _free_behind(self, block, stream, other_streams):
        def put_back():
            block.poison()
            self._free[stream, block.nbytes].append(block)

        queued = set().union(*(each.ordered_frontier() for each in (stream, *other_streams)))
        self._awaited.append((Task(put_back, queued, eager=True).submit(), block.nbytes))

    def trim(self):
        """Return the cached blocks. The device must be idle."""
        self._awaited.clear()
        for blocks in self._free.values():
            for block in blocks:
                self._arena.release(block)
        self._free.clear()
