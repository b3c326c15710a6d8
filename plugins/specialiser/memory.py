"""Where a program's constants and intermediate tensors lie."""

import hashlib

import numpy as np

from bnnrt.core.layers import Array, round_up
from bnnrt.plugins.specialiser.program import NULL, Pointer, Space


class Constants:
    """One blob, in which each array starts on a 128-byte line. Equal arrays share their place."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._places: dict[bytes, Pointer] = {}
        self._size = 0

    def add(self, array: Array) -> Pointer:
        if not array.size:
            return NULL
        words = np.ascontiguousarray(array).view(np.int32).ravel()
        if known := self._places.get(key := hashlib.sha256(words.data).digest()):
            return known
        self._places[key] = Pointer(Space.CONSTANTS, self._size)
        self._parts.append(np.pad(words, (0, -words.size % 32)))
        self._size += self._parts[-1].nbytes
        return self._places[key]

    def words(self) -> Array:
        return np.concatenate(self._parts) if self._parts else np.zeros(1, np.int32)  # TensorRT takes no empty input


class Workspace:
    """First fit, in bytes a sample."""

    def __init__(self) -> None:
        self._taken: dict[int, int] = {}
        self.peak = 0

    def take(self, size: int) -> Pointer:
        size, start = round_up(size, 16), 0
        for position, end in sorted(self._taken.items()):
            if start + size <= position:
                break
            start = end
        self._taken[start] = start + size
        self.peak = max(self.peak, start + size)
        return Pointer(Space.WORKSPACE, start)

    def exchange(self, old: Pointer, size: int) -> Pointer:
        """For a kernel's result, which takes over from its operand."""
        new = self.take(size)
        self.release(old)
        return new

    def release(self, pointer: Pointer) -> None:
        if pointer.space is Space.WORKSPACE:
            del self._taken[pointer.position]
