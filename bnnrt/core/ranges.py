"""What `--shape` says: sizes that fix the inputs' axes, and ranges for those that go on varying."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo

Entry = int | Sequence[int | Sequence[int]]
Shapes = Mapping[str, Entry]  # an input's name with its shape, or an axis's name with its size. A size may be a range
Rows = dict[str, tuple[int, ...]]  # by input, the shape of one row

RANGE = "LEAST:USUAL:LARGEST"
_TOO_LARGE = 1 << 31


class Range(NamedTuple):
    least: int
    usual: int
    largest: int

    def __str__(self) -> str:
        return ":".join(map(str, self))


class Whole(list[Any]):
    """An input's shape for certain. Any other three sizes are a range, if they come with an axis's name."""


@dataclass(frozen=True)
class Axis:
    """Of an input."""

    input: str
    index: int
    name: str | None

    def __str__(self) -> str:
        return f"axis {self.index}{f' ({self.name})' if self.name else ''} of input {self.input!r}"

    def option(self, size: str) -> str:
        return f"--shape {self.name}={size}" if self.name else f"--shape {self.input}=SIZEx{size}x…"


@dataclass(frozen=True)
class Sizes:
    """A model's inputs, and each of their axes that varies, but for the batch, with its range if it has one."""

    inputs: Sequence[TensorInfo]
    ranges: Mapping[Axis, Range | None]

    @property
    def unranged(self) -> list[Axis]:
        return [axis for axis, own in self.ranges.items() if own is None]

    @property
    def has_ranges(self) -> bool:
        """Whether some axis varies, and each that does has a range."""
        return bool(self.ranges) and not self.unranged

    def require_ranges(self, why: str, size: str = RANGE) -> None:
        for axis in self.unranged[:1]:
            raise BnnrtError(f"{axis} varies, and {why}: give {axis.option(size)}")

    def rows(self, size: Callable[[Range], int], default: int = 0) -> Rows:
        sizes = {(axis.input, axis.index): size(own) if own else default for axis, own in self.ranges.items()}
        return {
            name: tuple(sizes.get((name, index), own or 0) for index, own in enumerate(shape) if index)
            for name, _, shape in self.inputs
        }

    @property
    def least(self) -> Rows:
        return self.rows(lambda own: own.least)

    @property
    def usual(self) -> Rows:
        return self.rows(lambda own: own.usual)

    @property
    def largest(self) -> Rows:
        return self.rows(lambda own: own.largest)

    def asked(self, name: str, entry: Entry) -> dict[Axis, int | Range]:
        """What one entry says of the axes that vary."""
        info = next((info for info in self.inputs if info.name == name), None)
        if info is None:
            return {axis: size_of_axis(name, entry) for axis in self.ranges if axis.name == name}
        sizes, axes = sizes_of_input(name, entry, len(info.shape)), {own.index: own for own in self._of(name)}
        for index, size in sizes.items():
            if index not in axes and size != info.shape[index]:
                raise BnnrtError(
                    f"--shape: axis {index} of input {name!r} is {info.shape[index]}, and cannot be {size}"
                )
        return {axis: sizes[index] for index, axis in axes.items()}

    def given(self, shapes: Shapes) -> "Sizes":
        """Later entries win. One size is a range of nothing else."""
        asked = (item for name, entry in shapes.items() for item in self.asked(name, entry).items())
        ranges = {axis: Range(own, own, own) if isinstance(own, int) else own for axis, own in asked}
        return replace(self, ranges={**self.ranges, **ranges})

    def at(self, shapes: Mapping[str, Sequence[int]]) -> "Sizes":
        """For inputs of just these shapes."""
        return replace(self, ranges={axis: Range(*[shapes[axis.input][axis.index]] * 3) for axis in self.ranges})

    def to_list(self) -> list[dict[str, Any]]:
        keys = ("input", "axis", "name", "range")
        return [dict(zip(keys, (*astuple(axis), own and list(own)), strict=True)) for axis, own in self.ranges.items()]

    @classmethod
    def from_list(cls, inputs: Sequence[TensorInfo], axes: Iterable[Mapping[str, Any]]) -> "Sizes":
        return cls(inputs, {Axis(own["input"], own["axis"], own["name"]): _range("", own["range"]) for own in axes})

    def _of(self, name: str) -> list[Axis]:
        return [axis for axis in self.ranges if axis.input == name]


def plain(shapes: Shapes) -> dict[str, Any]:
    """As JSON holds them."""

    def numbers(given: Any, depth: int) -> Any:
        if depth and isinstance(given, Iterable) and getattr(given, "ndim", 1):
            return (Whole if isinstance(given, Whole) else list)(numbers(part, depth - 1) for part in given)
        return int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)

    try:
        return {name: numbers(entry, 2) for name, entry in shapes.items()}
    except TypeError as error:
        raise BnnrtError(f"the shapes {shapes!r} are not sizes, or ranges (least, usual, largest)") from error


def size_of_axis(name: str, entry: Entry) -> int | Range:
    if isinstance(entry, int):
        return _size(name, entry)
    if len(entry) == 1 and not isinstance(entry[0], int):
        return _range(name, entry[0])
    if len(entry) != 3 or isinstance(entry, Whole) or not all(isinstance(size, int) for size in entry):
        raise BnnrtError(f"--shape: {name} is one axis, and takes one size or {RANGE}")
    return _range(name, entry)


def sizes_of_input(name: str, entry: Entry, rank: int) -> dict[int, int | Range]:
    """By index, but for the batch, which may be left out."""
    sizes = [entry] if isinstance(entry, int) else entry
    if len(sizes) not in (rank, rank - 1):
        raise BnnrtError(f"--shape: input {name!r} has {rank} axes, and {len(sizes)} sizes were given")
    if len(sizes) == rank > 0:
        refuse_batch_range(name, sizes[0])
    return {index: _size(name, sizes[index - rank]) for index in range(1, rank)}


def refuse_batch_range(name: str, size: object) -> None:
    if not isinstance(size, int):
        raise BnnrtError(f"--shape: the batch of input {name!r} takes no range: give an engine's with --batch")


def words(rows: Rows) -> str:
    return ", ".join(f"{name} {'×'.join(map(str, shape))}" for name, shape in rows.items() if shape)


def _size(name: str, size: int | Sequence[int]) -> int | Range:
    if isinstance(size, int) and not 1 <= size < _TOO_LARGE:
        raise BnnrtError(f"--shape: a size of {name} cannot be {size}")
    return size if isinstance(size, int) else _range(name, size)


def _range(name: str, sizes: Sequence[Any]) -> Range:
    if len(sizes) != 3 or not 1 <= sizes[0] <= sizes[1] <= sizes[2] < _TOO_LARGE:
        rule = f"{RANGE} with 1 <= LEAST <= USUAL <= LARGEST < 2^31"
        raise BnnrtError(f"--shape: the range {':'.join(map(str, sizes))} of {name} must be {rule}")
    return Range(*sizes)
