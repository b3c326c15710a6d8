"""Sizes that vary, other than the batch. They are known by value too: at several sizes of the inputs, the *probes*."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

_PREFIX = "probed "  # of a symbolic axis whose name lists a Length's sizes


def _at_each_probe(function: Callable[[int, int], int]) -> Callable[["Length", Any], Any]:
    return lambda self, other: apply(function, self, other) if isinstance(other, int) else NotImplemented


class Length(int):
    """To NumPy, and in an order, it is its size at the first probe. Arithmetic and equality hold for them all."""

    probes: tuple[int, ...]

    __add__ = __radd__ = _at_each_probe(operator.add)
    __mul__ = __rmul__ = _at_each_probe(operator.mul)
    __sub__, __rsub__ = _at_each_probe(operator.sub), _at_each_probe(lambda own, other: other - own)
    __floordiv__, __mod__ = _at_each_probe(operator.floordiv), _at_each_probe(operator.mod)

    def __neg__(self) -> int:
        return self * -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Length) and self.probes == other.probes

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.probes)


def length(probes: Iterable[int]) -> int:
    """A plain number, if it is the same at every probe."""
    sizes = tuple(probes)
    if len(set(sizes)) == 1:
        return sizes[0]
    found = Length(sizes[0])
    found.probes = sizes
    return found


def at(size: int, probe: int) -> int:
    return size.probes[probe] if isinstance(size, Length) else size


def count(sizes: Iterable[object]) -> int:
    """How many of them vary."""
    return sum(isinstance(size, Length) for size in sizes)


def probes_of(sizes: Iterable[object]) -> range:
    return range(max((len(size.probes) for size in sizes if isinstance(size, Length)), default=1))


def apply(function: Callable[..., int], *sizes: int) -> int:
    return length(function(*(at(size, probe) for size in sizes)) for probe in probes_of(sizes))


def shape_of(sizes: Iterable[int | ir.SymbolicDim | None]) -> ir.Shape:
    """As symbolic axes, Lengths pass through a clone, and a host takes any size for them."""
    return ir.Shape([_PREFIX + " ".join(map(str, own.probes)) if isinstance(own, Length) else own for own in sizes])


def sizes_in(shape: ir.Shape | None) -> Sequence[int | None]:
    """None for an axis that is not known."""

    def size(name: str | None) -> int | None:
        return length(map(int, name.removeprefix(_PREFIX).split())) if name and name.startswith(_PREFIX) else None

    return [own if isinstance(own, int) else size(own.value) for own in shape or ()]
