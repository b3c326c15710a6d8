"""Sizes that a program works out at run time, from its inputs' shapes.

A `Size` is a polynomial over *atoms*: an input's axis, or a quotient, a maximum or the like of other sizes. It is kept
in a normal form, so two ways to the same size mostly meet, and code that is written for numbers computes with it.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

ELEMENTS = -1  # in place of an axis: the product of all but the batch


class Operation(enum.IntEnum):
    AXIS = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4  # rounds down. By zero, it gives zero
    MAXIMUM = 5
    LESS = 6  # 1 or 0
    GCD = 7


class Expression(NamedTuple):
    """Of an AXIS, the operands are an input's number, and the axis after its batch."""

    operation: Operation
    left: int
    right: int


_Product = frozenset[tuple[Expression, int]]  # atoms, each with its power
_ONE: _Product = frozenset()


def _binary(function: Callable[[int, int], int]) -> tuple[Callable[[Size, Any], Any], Callable[[Size, Any], Any]]:
    return (
        lambda self, other: function(self, other) if isinstance(other, int) else NotImplemented,
        lambda self, other: function(other, self) if isinstance(other, int) else NotImplemented,
    )


class Size(int):
    """As a number it is its value at one likely size, for heuristics. It equals only what it must equal at every size,
    and it has no order, so that no choice that holds for one size is made for all by accident."""

    terms: dict[_Product, int]
    _hash: int

    __add__, __radd__ = _binary(lambda a, b: _sum([*_terms(a).items(), *_terms(b).items()], int(a) + int(b)))
    __sub__, __rsub__ = _binary(lambda a, b: a + -b)
    __mul__, __rmul__ = _binary(lambda a, b: _multiply(a, b))
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: _divide(a, b))
    __mod__, __rmod__ = _binary(lambda a, b: a - a // b * b)
    __array_ufunc__ = None

    def __neg__(self) -> int:
        return self * -1

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return self._hash

    def __lt__(self, other: object) -> NoReturn:
        raise TypeError("a size that varies has no order")

    __le__ = __gt__ = __ge__ = __lt__

    def __repr__(self) -> str:
        return f"~{int(self)}"


def varies(*sizes: int) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def axis(tensor: int, index: int, likely: int) -> int:
    return _atom(Expression(Operation.AXIS, tensor, index), likely)


def maximum(*sizes: int) -> int:
    def larger(a: int, b: int) -> int:
        if varies(a - b):
            return _atom(Expression(Operation.MAXIMUM, a, b), max(int(a), int(b)))
        return a if a - b >= 0 else b

    return functools.reduce(larger, dict.fromkeys(sizes))


def minimum(*sizes: int) -> int:
    return -maximum(*(-size for size in sizes))


def gcd(a: int, b: int) -> int:
    return _atom(Expression(Operation.GCD, a, b), math.gcd(a, b)) if varies(a, b) else math.gcd(a, b)


def less(a: int, b: int) -> int:
    """A condition is 1 or 0, so a product is their conjunction."""
    return _atom(Expression(Operation.LESS, a, b), int(a) < int(b)) if varies(a - b) else int(a - b < 0)


def equal(a: int, b: int) -> int:
    return less(maximum(a - b, b - a), 1)


_FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda a, b: a // b if b else 0,
    Operation.MAXIMUM: maximum,
    Operation.LESS: less,
    Operation.GCD: gcd,
}


class Table:
    """Sizes as a list of expressions. A *field* is a number, or if it is negative, the complement of an index."""

    def __init__(self) -> None:
        self.expressions: dict[Expression, int] = {}
        self._fields: dict[int, int] = {}

    def field(self, size: int) -> int:
        if size not in self._fields:
            terms = _terms(size).items()
            added = self._fold(Operation.ADD, 0, [self._term(atoms, count) for atoms, count in terms if count > 0])
            taken = self._fold(Operation.ADD, 0, [self._term(atoms, -count) for atoms, count in terms if count < 0])
            self._fields[size] = self._entry(Operation.SUBTRACT, added, taken) if taken else added
        return self._fields[size]

    def _term(self, atoms: _Product, count: int) -> int:
        factors = [self._atom(*atom) for atom, power in atoms for _ in range(power)]
        return self._fold(Operation.MULTIPLY, 1, [*factors, count])

    def _atom(self, operation: Operation, left: int, right: int) -> int:
        if operation is Operation.AXIS:
            return self._entry(operation, left, right)
        return self._entry(operation, self.field(left), self.field(right))

    def _fold(self, operation: Operation, neutral: int, fields: Sequence[int]) -> int:
        fields = [own for own in fields if own != neutral] or [neutral]
        return functools.reduce(functools.partial(self._entry, operation), fields)

    def _entry(self, operation: Operation, left: int, right: int) -> int:
        return ~self.expressions.setdefault(Expression(operation, left, right), len(self.expressions))


def evaluate(expressions: Iterable[Expression], axes: Callable[[int, int], int]) -> Callable[[int], int]:
    """Gives the size in each field of a table. The axes may be numbers, or sizes again."""
    values: list[int] = []

    def size(field: int) -> int:
        return field if field >= 0 else values[~field]

    for operation, left, right in expressions:
        values.append(_FUNCTIONS[operation](size(left), size(right)) if operation else axes(left, right))
    return size


def _terms(size: int) -> dict[_Product, int]:
    return size.terms if isinstance(size, Size) else {_ONE: size}


def _sum(terms: Iterable[tuple[_Product, int]], likely: int) -> int:
    total: Counter[_Product] = Counter()
    for atoms, count in terms:
        total[atoms] += count
    if not any(atoms and count for atoms, count in total.items()):
        return total[_ONE]
    size = Size(likely)
    size.terms = {atoms: count for atoms, count in total.items() if count}
    size._hash = hash(frozenset(size.terms.items()))
    return size


def _atom(atom: Expression, likely: int) -> int:
    return _sum([(frozenset([(atom, 1)]), 1)], likely)


def _multiply(a: int, b: int) -> int:
    def joined(first: _Product, second: _Product) -> _Product:
        return frozenset((Counter(dict(first)) + Counter(dict(second))).items())

    terms = ((joined(own, other), m * n) for own, m in _terms(a).items() for other, n in _terms(b).items())
    return _sum(terms, int(a) * int(b))


def _divide(a: int, b: int) -> int:
    """Whole multiples leave the quotient, a common factor cancels, and ⌊(⌊x/m⌋ + c)/n⌋ is ⌊(x + cm)/mn⌋."""
    likely = int(a) // int(b) if int(b) else 0
    if varies(b):
        return 1 if a == b else _atom(Expression(Operation.DIVIDE, a, b), likely)
    terms = dict(_terms(a))
    quotient, remainder = divmod(terms.pop(_ONE, 0), b)
    whole = [(_ONE, quotient), *((atoms, count // b) for atoms, count in terms.items() if count % b == 0)]
    rest = {atoms: count for atoms, count in terms.items() if count % b}
    if not rest:
        return _sum(whole, likely)
    common = math.gcd(b, *rest.values())
    b, remainder, rest = b // common, remainder // common, {atoms: count // common for atoms, count in rest.items()}
    match [(list(atoms), count) for atoms, count in rest.items()]:
        case [([(Expression(Operation.DIVIDE, inner, divisor), 1)], 1)] if not varies(divisor):
            atom = Expression(Operation.DIVIDE, inner + remainder * divisor, b * divisor)
        case _:
            atom = Expression(Operation.DIVIDE, _sum([(_ONE, remainder), *rest.items()], 0), b)
    return _sum([*whole, (frozenset([(atom, 1)]), 1)], likely)
