"""Where a program's constants and intermediate tensors lie."""

import hashlib
import math

import numpy as np

from bnnrt.core.expressions import maximum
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

    def address(self, pointer: Pointer) -> Pointer:
        """Once all is placed."""
        return pointer


class Bins(Workspace):
    """For sizes that vary, where no gap is sure to fit. Each tensor has a bin, as large as its largest."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: list[int] = []

    def take(self, size: int) -> Pointer:
        size, free = round_up(size, 16), [own for own in range(len(self._sizes)) if own not in self._taken]
        misfit = {own: abs(math.log(int(self._sizes[own]) / int(size))) for own in free}
        chosen = min(free, key=misfit.__getitem__, default=len(self._sizes))
        self._sizes[chosen : chosen + 1] = [maximum(*self._sizes[chosen : chosen + 1], size)]
        self._taken[chosen], self.peak = size, sum(self._sizes)
        return Pointer(Space.WORKSPACE, chosen)

    def address(self, pointer: Pointer) -> Pointer:
        inside = pointer.space is Space.WORKSPACE
        return pointer._replace(position=sum(self._sizes[: pointer.position])) if inside else pointer
