"""A compiled node's program, and its encoding as int32 words. docs/formats.md has the layout."""

import enum
import math
import struct
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from bnnrt.core.errors import BnnrtError
from bnnrt.core.expressions import ELEMENTS, Expression, Operation, Table, axis, evaluate, varies
from bnnrt.core.layers import Array, Port, round_up
from bnnrt.core.toolkits import TOOLKITS

MAGIC = b"BNRT"
VERSION = 2  # the newest
_FIRST_CUDA = 13  # of every program of version 1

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
    sizes: tuple[int, ...] = ()  # of a general kernel


class Check(NamedTuple):
    """A condition on the inputs' sizes."""

    holds: int
    fault: str
    is_limit: bool = False  # if it holds, it holds at every smaller size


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
    checks: tuple[Check, ...] = ()
    cuda: int = _FIRST_CUDA  # the major version that compiled it

    @property
    def varies(self) -> bool:
        """Then any number that follows from the inputs' shapes is an `expressions.Size`."""
        return any(varies(*tensor.shape) for tensor in self.inputs)

    @property
    def version(self) -> int:
        """The oldest that holds it."""
        general = self.varies or any(launch.sizes for code in self.targets for launch in code.launches)
        return 2 if general or self.cuda != _FIRST_CUDA or any(own.dtype == np.uint8 for own in self.inputs) else 1

    @property
    def min_driver(self) -> int:
        return TOOLKITS[self.cuda].driver

    def workspace_bytes(self, batch: int) -> int:
        return round_up(batch, 8) * self.workspace_per_sample

    def at(self, shapes: Sequence[Sequence[int]]) -> "Program":
        """For inputs of these shapes, less the batch."""

        def given(index: int, place: int) -> int:
            if place >= len(shapes[index]):
                raise BnnrtError(f"input {index} has too few axes")
            return math.prod(shapes[index]) if place == ELEMENTS else shapes[index][place]

        table = Table()
        program = self._with_sizes(table.field)._with_sizes(evaluate(table.expressions, given))
        for check in program.checks:
            if not check.holds:
                raise BnnrtError(check.fault)

        def taken(code: Code) -> Code:
            launches = (own for own in code.launches if own.min_batch <= min(own.max_batch, program.max_batch))
            return code._replace(launches=tuple(launches))

        return replace(program, targets=tuple(map(taken, program.targets)), checks=())

    def _with_sizes(self, new: Callable[[int], int]) -> "Program":
        """Through every number that may be a size."""

        def tensors(types: Sequence[TensorType]) -> tuple[TensorType, ...]:
            return tuple(own._replace(shape=tuple(map(new, own.shape))) for own in types)

        def launch(own: Launch) -> Launch:
            pointers = tuple(Pointer(space, new(position)) for space, position in own.pointers)
            return Launch._make([*map(new, own[:-2]), pointers, tuple(map(new, own.sizes))])

        return Program(
            tensors(self.inputs),
            tensors(self.outputs),
            self.constant_words,
            new(self.workspace_per_sample),
            new(self.max_batch),
            tuple(code._replace(launches=tuple(map(launch, code.launches))) for code in self.targets),
            tuple(check._replace(holds=new(check.holds)) for check in self.checks),
            self.cuda,
        )

    def encode(self) -> Array:
        table, version = Table(), self.version
        program = self._with_sizes(table.field) if self.varies else self

        def fields(layout: str, *numbers: int) -> bytes:
            return struct.pack(f"<{layout}", *numbers)

        def each(items: Collection[_Item], write: Callable[[_Item], bytes], since: int = 1) -> bytes:
            return fields("i", len(items)) + b"".join(map(write, items)) if version >= since else b""

        def string(data: bytes) -> bytes:
            return fields("i", len(data)) + data + bytes(-len(data) % 4)

        def tensor(tensor: TensorType) -> bytes:
            return fields("i", tensor.element) + each(tensor.shape, lambda size: fields("i", size))

        def launch(launch: Launch) -> bytes:
            pointers = each(launch.pointers, lambda pointer: fields("iq", *pointer))
            return fields(_LAUNCH, *launch[:-2]) + pointers + each(launch.sizes, lambda size: fields("i", size), 2)

        def code(code: Code) -> bytes:
            return fields("i", code.sm) + each(code.cubins, string) + each(code.launches, launch)

        parts = [
            fields("i", program.cuda) if version >= 2 else b"",
            each(table.expressions, lambda expression: fields("iqq", *expression), 2),
            each(program.checks, lambda own: fields("ii", own.holds, own.is_limit) + string(own.fault.encode()), 2),
            each(program.inputs, tensor) + each(program.outputs, tensor),
            fields("qqi", program.constant_words, program.workspace_per_sample, program.max_batch),
            each(program.targets, code),
        ]
        body = b"".join(parts)
        return np.frombuffer(MAGIC + fields("iI", version, zlib.crc32(body)) + body, np.int32)

    @classmethod
    def decode(cls, words: Array) -> "Program":
        data, position = words.tobytes(), 0

        def fields(layout: str) -> tuple[int, ...]:
            nonlocal position
            numbers = struct.unpack_from(f"<{layout}", data, position)
            position += struct.calcsize(f"<{layout}")
            return numbers

        def each(read: Callable[[], _Item], since: int = 1) -> tuple[_Item, ...]:
            return tuple(read() for _ in range(*fields("i"))) if version >= since else ()

        def tensor() -> TensorType:
            return TensorType(fields("i")[0], each(lambda: fields("i")[0]))

        def string() -> bytes:
            (size,) = fields("i")
            start = position
            fields(f"{round_up(size, 4)}x")
            return data[start : start + size]

        def launch() -> Launch:
            numbers = fields(_LAUNCH)
            pointers = each(lambda: Pointer(Space(fields("i")[0]), fields("q")[0]))
            return Launch._make([*numbers, pointers, each(lambda: fields("i")[0], 2)])

        def check() -> Check:
            holds, is_limit = fields("ii")
            return Check(holds, string().decode(), bool(is_limit))

        if len(data) < 16 or data[:4] != MAGIC:
            raise BnnrtError("attribute 'program' is not a bnnrt program")
        version, checksum = fields("4xiI")
        if not 1 <= version <= VERSION:
            raise BnnrtError(
                f"the program has format version {version} and this release reads up to {VERSION}: upgrade bnnrt"
            )
        if checksum != zlib.crc32(data[position:]):
            raise BnnrtError("the program is damaged or truncated: its checksum is wrong")
        (cuda,) = fields("i") if version >= 2 else (_FIRST_CUDA,)
        if cuda not in TOOLKITS:
            raise BnnrtError(f"the program was compiled with CUDA {cuda}, which this release lacks: upgrade bnnrt")
        expressions, checks = each(lambda: Expression(Operation(*fields("i")), *fields("qq")), 2), each(check, 2)
        inputs, outputs, (constants, workspace, max_batch) = each(tensor), each(tensor), fields("qqi")
        targets = each(lambda: Code(fields("i")[0], each(string), each(launch)))
        program = cls(inputs, outputs, constants, workspace, max_batch, targets, checks, cuda)
        return program._with_sizes(evaluate(expressions, partial(axis, likely=1))) if expressions else program
