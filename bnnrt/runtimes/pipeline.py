"""Runs on the GPU from the host's memory, through pinned buffers.

A call has two slots, each with a stream, and its parts take them in turn. So one part is staged and sent while the one
before it is computed. Within a part, a piece is sent while the next is staged. All models share the slots.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping

from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array, round_up
from bnnrt.core.library import check, library
from bnnrt.runtimes import cuda
from bnnrt.runtimes.device_arrays import View

SLOTS = 2  # of one call
_CALLS = 8  # at once
_SLOT_BYTES = 16 << 20  # pinned, and as many on the GPU
_PIECE_BYTES = 4 << 20
_SMALL_BYTES = 64 << 10  # are staged in about the time that it takes to ask whether they are pinned
_MOST_THREADS = 12
_ALIGNMENT = 256

Enqueue = Callable[[Mapping[str, View], Mapping[str, View], int], None]
Part = tuple[Mapping[str, Array], Mapping[str, Array]]  # one run's inputs, and the arrays for its outputs; contiguous


def rows_in_a_slot(row_bytes: int, tensors: int) -> int:
    return (_SLOT_BYTES - tensors * _ALIGNMENT) // row_bytes


def run(enqueue: Enqueue, parts: Iterable[Part], pool: cuda.Pool) -> None:
    """Returns once the outputs are filled. The pool lends the GPU's memory for a part that is larger than a slot."""
    cuda.gpu().enter()
    lock, slots = _idle_slots()
    with lock:
        try:
            for index, (inputs, outputs) in enumerate(parts):
                if index == len(slots) < SLOTS:
                    slots.append(_Slot())
                slots[index % SLOTS].start(enqueue, inputs, outputs, pool)
            for slot in slots:
                slot.finish()
        except BaseException:
            for slot in slots:
                slot.abandon()
            raise


class _Slot:
    def __init__(self) -> None:
        self._stream, self._pinned, self._device = cuda.Stream(), cuda.Pinned(_SLOT_BYTES), cuda.Buffer(_SLOT_BYTES)
        self._busy, self._used = False, 0
        self._arrivals: list[tuple[int, int, int]] = []  # copies out of the pinned memory: to, from, bytes

    def start(
        self, enqueue: Enqueue, inputs: Mapping[str, Array], outputs: Mapping[str, Array], pool: cuda.Pool
    ) -> None:
        self.finish()
        self._busy, stream = True, self._stream.handle
        size = sum([round_up(array.nbytes, _ALIGNMENT) for array in (*inputs.values(), *outputs.values())])
        with pool.lend(size, stream) if size > _SLOT_BYTES else contextlib.nullcontext(self._device.address) as address:
            reads, writes = {}, {}
            for name, array in inputs.items():
                self._upload(address, array)
                reads[name] = View(address, array.shape, array.dtype)
                address += round_up(array.nbytes, _ALIGNMENT)
            for name, array in outputs.items():
                writes[name] = View(address, array.shape, array.dtype)
                address += round_up(array.nbytes, _ALIGNMENT)
            enqueue(reads, writes, stream)
            for name, array in outputs.items():
                self._download(array, writes[name].address)

    def finish(self) -> None:
        if self._busy:
            self._drain()
            self._busy = False

    def abandon(self) -> None:
        """Leaves nothing running that reads or writes the caller's arrays."""
        self._arrivals.clear()
        with contextlib.suppress(BnnrtError):  # the first error is the one to tell
            self.finish()

    def _upload(self, address: int, array: Array) -> None:
        host, nbytes, stream = array.ctypes.data, array.nbytes, self._stream.handle
        if nbytes > _SMALL_BYTES and cuda.is_pinned(host):
            return cuda.upload(address, host, nbytes, stream)
        for first in range(0, nbytes, _PIECE_BYTES):
            pinned = self._room(count := min(_PIECE_BYTES, nbytes - first))
            _copy(pinned, host + first, count)
            cuda.upload(address + first, pinned, count, stream)

    def _download(self, array: Array, address: int) -> None:
        host, nbytes, stream = array.ctypes.data, array.nbytes, self._stream.handle
        if nbytes > _SMALL_BYTES and cuda.is_pinned(host):
            return cuda.download(host, address, nbytes, stream)
        for first in range(0, nbytes, _PIECE_BYTES):
            pinned = self._room(count := min(_PIECE_BYTES, nbytes - first))
            cuda.download(pinned, address + first, count, stream)
            self._arrivals.append((host + first, pinned, count))

    def _room(self, nbytes: int) -> int:
        if self._used + nbytes > _SLOT_BYTES:
            self._drain()
        address = self._pinned.address + self._used
        self._used += round_up(nbytes, _ALIGNMENT)
        return address

    def _drain(self) -> None:
        self._stream.wait()
        while self._arrivals:
            _copy(*self._arrivals.pop())
        self._used = 0


_all_slots: list[tuple[threading.Lock, list[_Slot]]] = [(threading.Lock(), []) for _ in range(_CALLS)]
_threads = threading.local()


def _idle_slots() -> tuple[threading.Lock, list[_Slot]]:
    """If it can, those that this thread had before, since graphs are kept for their streams and addresses."""
    own = getattr(_threads, "slots", _all_slots[0])
    if own[0].locked():
        own = _threads.slots = next((other for other in _all_slots if not other[0].locked()), own)
    return own


def _copy(destination: int, source: int, nbytes: int) -> None:
    check(library().bnnrt_copy(destination, source, nbytes, copy_threads()))


@functools.cache
def copy_threads() -> int:
    cores, wanted = len(os.sched_getaffinity(0)), os.environ.get("BNNRT_COPY_THREADS")
    if not wanted:
        return max(1, min(_MOST_THREADS, 3 * cores // 4))
    if not wanted.isdecimal() or not int(wanted):
        raise BnnrtError(f"BNNRT_COPY_THREADS is {wanted!r}, and must be a whole number from 1")
    return min(int(wanted), cores)
