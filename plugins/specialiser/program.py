"""A compiled node's program, and its encoding as int32 words. docs/formats.md has the layout."""

import enum
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array, Port, round_up

MAGIC = b"BNRT"
VERSION = 2  # the newest

_Item = TypeVar("_Item")


class Space(enum.IntEnum):
    NULL = 0
    INPUT = 1
    OUTPUT = 2
    CONSTANTS = 3
    WORKSPACE = 4


class Pointer(NamedTuple):
    space: Space = Space.NULL
    position: int = 0  # which input or output; bytes into the constants; bytes a sample into the workspace


NULL = Pointer()


class TensorType(NamedTuple):
    element: int  # ONNX's number
    shape: tuple[int, ...]  # less the batch

    @classmethod
    def of(cls, port: Port, shape: tuple[int, ...] | None = None) -> "TensorType":
        return cls(np_dtype_to_tensor_dtype(port.encoding.dtype), port.shape if shape is None else shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return tensor_dtype_to_np_dtype(self.element)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Launch(NamedTuple):
    kernel: int
    min_batch: int
    max_batch: int
    threads: int
    shared_bytes: int
    items: int
    items_per_block: int
    grid_y: int
    blocks_per_sm: int
    pointers: tuple[Pointer, ...]


class Code(NamedTuple):
    """What one GPU generation runs."""

    sm: int
    cubins: tuple[bytes, ...]
    launches: tuple[Launch, ...]


_LAUNCH = "5iq3i"


@dataclass(frozen=True)
class Program:
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    constant_words: int
    workspace_per_sample: int
    max_batch: int
    targets: tuple[Code, ...]

    @property
    def version(self) -> int:
        """The oldest that holds it."""
        return 2 if any(tensor.dtype == np.uint8 for tensor in self.inputs) else 1

    def workspace_bytes(self, batch: int) -> int:
        return round_up(batch, 8) * self.workspace_per_sample

    def encode(self) -> Array:
        def fields(layout: str, *numbers: int) -> bytes:
            return struct.pack(f"<{layout}", *numbers)

        def each(items: Sequence[_Item], write: Callable[[_Item], bytes]) -> bytes:
            return fields("i", len(items)) + b"".join(map(write, items))

        def tensor(tensor: TensorType) -> bytes:
            return fields("i", tensor.element) + each(tensor.shape, lambda size: fields("i", size))

        def launch(launch: Launch) -> bytes:
            return fields(_LAUNCH, *launch[:-1]) + each(launch.pointers, lambda pointer: fields("iq", *pointer))

        def code(code: Code) -> bytes:
            cubins = each(code.cubins, lambda cubin: fields("i", len(cubin)) + cubin + bytes(-len(cubin) % 4))
            return fields("i", code.sm) + cubins + each(code.launches, launch)

        sizes = fields("qqi", self.constant_words, self.workspace_per_sample, self.max_batch)
        body = each(self.inputs, tensor) + each(self.outputs, tensor) + sizes + each(self.targets, code)
        return np.frombuffer(MAGIC + fields("iI", self.version, zlib.crc32(body)) + body, np.int32)

    @classmethod
    def decode(cls, words: Array) -> "Program":
        data, position = words.tobytes(), 0

        def fields(layout: str) -> tuple[int, ...]:
            nonlocal position
            numbers = struct.unpack_from(f"<{layout}", data, position)
            position += struct.calcsize(f"<{layout}")
            return numbers

        def each(read: Callable[[], _Item]) -> tuple[_Item, ...]:
            return tuple(read() for _ in range(*fields("i")))

        def tensor() -> TensorType:
            return TensorType(fields("i")[0], each(lambda: fields("i")[0]))

        def cubin() -> bytes:
            (size,) = fields("i")
            start = position
            fields(f"{round_up(size, 4)}x")
            return data[start : start + size]

        def launch() -> Launch:
            numbers = fields(_LAUNCH)
            return Launch._make([*numbers, each(lambda: Pointer(Space(fields("i")[0]), fields("q")[0]))])

        if len(data) < 16 or data[:4] != MAGIC:
            raise BnnrtError("attribute 'program' is not a bnnrt program")
        version, checksum = fields("4xiI")
        if not 1 <= version <= VERSION:
            raise BnnrtError(
                f"the program has format version {version} and this release reads up to {VERSION}: upgrade bnnrt"
            )
        if checksum != zlib.crc32(data[position:]):
            raise BnnrtError("the program is damaged or truncated: its checksum is wrong")
        inputs, outputs, (constants, workspace, max_batch) = each(tensor), each(tensor), fields("qqi")
        targets = each(lambda: Code(fields("i")[0], each(cubin), each(launch)))
        return cls(inputs, outputs, constants, workspace, max_batch, targets)
