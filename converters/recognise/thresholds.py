"""Asks of a function, by evaluating it, whether it is a staircase, and finds its thresholds exactly.

The threshold. Take one channel, and let f be all the nodes from a value v to the activation: say a batch norm and a
sign, f(v) = sign(γ·(v − μ)/σ + β). On paper f turns at v = μ − β·σ/γ, upwards if γ > 0 and downwards if γ < 0. But the
source rounds after each node, and a whole sum that lands near that point falls on the side that this rounding gives. So
no formula is used. All that is asked is that f(v) = scale · code(v), with a code of −1, 0 or 1 that is monotone in v.
Then for each level, 0 and 1, the test `code(v) >= level` changes at most once as v rises. With t the first v at which
it has changed, and `falling` true if the code falls,

    plane(v) = (code(v) >= level) = (v >= t) ^ falling.

Bisection finds t among the values that v can take, by running the source's own nodes. A plane that is always set has t
= −inf, and one that is never set has t = NaN. If the two planes are equal the activation is ±1, if one of them is
constant it is {0, 1}, and otherwise it is ternary.

More levels, or ones about another zero point, are a ladder that is fitted to the values that the grid shows. Each level
has its threshold in the same way. Bisection must pass through any level that the grid missed, and the fit then starts
again with that one.

A max-pool on the way. The kernels pool levels, which for one plane is an OR. Let g be the nodes before the pool.
The pool picks the largest v of its window if g rises, and the smallest if g falls:

    g rises   (max v >= t) = any(v >= t)
    g falls   (min v >= t) = not any(v < t)

With `below` true if g falls, both are any((v >= t) ^ below) ^ below. So the plane that the SIGN step emits is

    any((v >= t) ^ below) ^ invert,   where invert = below ^ falling.

NaN fails `v >= t`, and so acts as the lowest v. Where the source takes it as the highest, as `where(v < 0, -1, 1)`
does, the channel is mirrored: (v >= t) = not (−v >= the float after −t), and the right side holds for NaN.

Notches. One could lie between two points of the grid. But its edges are where some inner value, or the difference of
two that are compared, changes its sign. Those places are bisected too, and the staircase must hold on both sides of
each.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bnnrt.converters.graph import COMPARISONS
from bnnrt.converters.recognise.functions import Domain, Function
from bnnrt.converters.recognise.ladders import MOST_RUNGS, Ladder, ladder_of, rungs
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.converters.trace.tensors import Map, Pool, Tensor
from bnnrt.core.layers import Array, Encoding

Lift = Callable[[Array], Array]  # from the units of a threshold to the values of the function's first tensor


class Staircase(NamedTuple):
    encoding: Encoding
    scale: float
    thresholds: Array  # [level, channel]; NaN is never reached and −inf always
    below: Array
    invert: Array
    zero: float = 0  # its values are scale * (level - zero)

    def rows(self) -> Array:
        """A positional encoding counts rising thresholds."""
        thresholds = np.where(self.falling & self.encoding.positional, self.thresholds[::-1], self.thresholds)
        return np.vstack([thresholds, self.below, self.invert]).astype(np.float32)

    @property
    def ladder(self) -> Ladder:
        return Ladder(self.encoding, self.scale, self.zero)

    @property
    def is_plain(self) -> bool:
        """Whether its values are among −scale, 0 and scale."""
        return not self.zero and not self.encoding.positional

    def levels_at(self, values: Array) -> Array:
        """For [rows, channels]."""
        return self.encoding.low + self.encoding.gain * ((values[:, None] >= self.thresholds) ^ self.falling).sum(1)

    @property
    def falling(self) -> Array:
        return self.below ^ self.invert

    def narrowed(self) -> "Staircase":
        """Three levels in one plane, if only two occur."""
        lower, upper = self.thresholds
        always, never = np.where(self.falling, [np.isnan(lower), upper == -np.inf], [lower == -np.inf, np.isnan(upper)])
        if np.array_equal(lower, upper, equal_nan=True):
            return self._replace(encoding=Encoding.SIGNS, thresholds=upper[None])
        if always.all():
            return self._replace(encoding=Encoding.FLAGS, thresholds=upper[None])
        if never.all():
            return Staircase(Encoding.FLAGS, -self.scale, lower[None], self.below, ~self.invert)
        return self

    def mirrored(self, channels: Array) -> "Staircase":
        """The same staircase of −v in those channels."""
        t = self.thresholds
        opposite = np.where(t == -np.inf, np.nan, np.where(np.isnan(t), -np.inf, np.nextafter(-t, np.float32(np.inf))))
        return self._replace(thresholds=np.where(channels, opposite, t), below=self.below ^ channels)


class Probe:
    """A function, looked at on a domain's grid."""

    def __init__(self, function: Function, domain: Domain, lift: Lift) -> None:
        self._function, self._domain, self._lift = function, domain, lift
        self.values = self._at(function.spread(domain.grid))
        self.results = _numbers(self.values[function.end])
        self.strays = np.zeros(0, np.float32)  # results, some of which lay off the ladder

    def is_monotone(self, tensor: Tensor, noisy: bool = False) -> bool:
        v = self.values[tensor].astype(np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            size = np.maximum(np.abs(v[1:]), np.minimum(np.abs(v).max(0), 1))  # a sigmoid's tail is noise beside 1
            noise = self._noise(self.values) if noisy else np.zeros((len(v), 1), np.float32)
            allowed = tolerance(tensor.dtype) * size + noise[1:] + noise[:-1]
            level = (v[1:] == v[:-1]) | (np.abs(v[1:] - v[:-1]) < allowed)
        return bool((((v[1:] > v[:-1]) | level).all(0) | ((v[1:] < v[:-1]) | level).all(0)).all())

    def clean_results(self) -> Array:
        """The distinct ones, less those that noise has moved if that leaves any."""
        blur = tolerance(self._function.end.dtype) * np.median(np.abs(self.results).max(0).astype(np.float64))
        quiet = self._noise(self.values) <= blur
        return np.unique(self.results[quiet] if len(np.unique(self.results[quiet])) > 1 else self.results)

    def _noise(self, values: dict[Tensor, Array]) -> Array:
        """What is left where the largest values on the way cancel, as in x + (q − x)."""
        sizes = [np.abs(v, dtype=np.float32) for tensor, v in values.items() if tensor.is_float]
        return np.spacing(self._function.end.dtype.type(1)) * functools.reduce(np.fmax, sizes)

    def unit(self) -> float:
        """What a code of 1 would stand for."""
        sizes = np.abs(self.results)
        sizes = sizes[sizes > sizes.max() / 2]
        return float(np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]) if sizes.size else 0

    def staircase(self, size: float = 0) -> Staircase | None:
        """Given what a code of 1 stands for, it keeps both planes."""
        scale = size or self.unit()
        found = self.on(Ladder(Encoding.TERNARY, scale)) if scale else None
        return found if size or not found else found.narrowed()

    def on(self, ladder: Ladder, noisy: bool = False) -> Staircase | None:
        self._noisy = noisy
        codes = self._codes(self.values, ladder) if np.isfinite(self.results).all() else None
        if codes is None:
            return None
        falling = codes[-1] < codes[0]
        if (np.diff(codes, axis=0) * np.where(falling, -1, 1) < 0).any():
            return None
        thresholds = self._bisect(codes, ladder, falling)
        if thresholds is None:
            return None
        below = np.zeros_like(falling)
        for pool in (tensor for tensor in self._function.tensors if isinstance(tensor, Pool)):
            below = self.values[pool][-1] < self.values[pool][0]
        return Staircase(ladder.encoding, ladder.scale, thresholds, below, falling ^ below, ladder.zero)

    def _at(self, numbers: Array) -> dict[Tensor, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._function(self._lift(self._domain.value(numbers)).astype(self._function.start.dtype))

    def _codes(self, values: dict[Tensor, Array], ladder: Ladder) -> Array | None:
        end = self._function.end
        results, noise = _numbers(values[end]), self._noise(values) if self._noisy else np.zeros((), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            codes = ladder.levels_of(results, tolerance(end.dtype), noise)
        if codes is None:
            self.strays = results
        return codes

    def _bisect(self, codes: Array, ladder: Ladder, falling: Array) -> Array | None:
        """For each level but the lowest: the first value at which `(code >= level) ^ falling` holds."""
        encoding, count, grid = ladder.encoding, ladder.encoding.thresholds, self._domain.grid
        level = np.array(encoding.levels[1:])[:, None]
        holds = (codes[:, None] >= level) ^ falling
        sides = self._sides(self.values)
        first = np.vstack([holds.argmax(0), (sides != sides[0]).argmax(0)])
        low, high, rows = grid[np.maximum(first - 1, 0)], grid[first], np.arange(sides.shape[1])
        while (high - low > 1).any():
            middle = (low + high + 1) // 2
            values = self._at(middle)
            found = self._codes(values, ladder)
            if found is None:
                return None
            reached = np.vstack(
                [(found[:count] >= level) ^ falling, self._sides(values)[count + rows, rows] != sides[0]]
            )
            low, high = np.where(reached, low, np.minimum(middle, high)), np.where(reached, middle, high)
        thresholds = np.where(holds[0], -np.inf, np.where(holds[-1], self._domain.value(high[:count]), np.nan))
        edges = np.vstack([low, high, np.minimum(high + 1, grid[-1])])
        found = self._codes(self._at(edges), ladder)
        foreseen = encoding.low + encoding.gain * ((self._domain.value(edges)[:, None] >= thresholds) ^ falling).sum(1)
        return thresholds.astype(np.float32) if found is not None and (found == foreseen).all() else None

    def _sides(self, values: dict[Tensor, Array]) -> Array:
        """[rows, tensors, channels]: the sign of each, or for a comparison that of its operands' difference."""
        sides = []
        for tensor, v in values.items():
            other: Array | int = 0
            if isinstance(tensor, Map) and tensor.node.op_type in COMPARISONS:
                v, other = map(np.asarray, self._function.operands(tensor, values))
            sides.append((v > other).view(np.int8) - (v < other).view(np.int8))
        return np.stack(sides, axis=1)


class Survey:
    """What probes find, one block of channels after another."""

    def __init__(self, function: Function, domain: Domain, lift: Callable[..., Array], watched: list[Tensor]) -> None:
        """`lift` takes the block as `channels`. Only the `watched` tensors are asked whether they bend."""
        self._function, self._domain, self._lift, self._watched = function, domain, lift, watched
        self.largest = 0.0
        self.bends: set[Tensor] = set()
        self.levels: dict[Tensor, Array] = {}  # the distinct values of the first channel
        parts: list[Staircase | None] = []
        size = 0.0
        for probe in self._probes():
            self.largest = max(self.largest, float(np.abs(probe.results[np.isfinite(probe.results)]).max(initial=0)))
            self.bends.update(tensor for tensor in watched if not probe.is_monotone(tensor))
            self.levels = self.levels or {tensor: np.unique(v[:, 0]) for tensor, v in probe.values.items()}
            size = size or probe.unit()
            parts.append(probe.staircase(size or 1) if all(parts) else None)
        whole = _joined(parts) if size else None
        self.staircase = whole and whole._replace(scale=size).narrowed()

    def on_any_ladder(self) -> Staircase | None:
        """Where `staircase` is None, it may yet have other levels than −1, 0 and 1, or more, or noisy ones."""
        blur, seen = tolerance(self._function.end.dtype), np.zeros(0, np.float32)
        for probe in self._probes():
            seen = np.union1d(seen, probe.clean_results())
            if rungs(seen[None], blur)[0] < 0 or not all(probe.is_monotone(own, noisy=True) for own in self._watched):
                return None
        for _ in range(MOST_RUNGS):  # each stray adds a rung
            if (ladder := ladder_of(seen, blur)) is None:
                break
            parts, strays = [], []
            for probe in self._probes():
                parts.append(probe.on(ladder, noisy=True))
                strays.append(np.unique(probe.strays))
            if all(parts) or not any(own.size for own in strays):
                return _joined(parts)
            seen, before = np.unique(np.hstack([seen, *strays])), seen
            if rungs(seen[None], blur)[0] == rungs(before[None], blur)[0] and np.ptp(seen) < np.ptp(before) * 1.01:
                break
        return None

    def _probes(self) -> Iterator[Probe]:
        for block in self._function.blocks(len(self._domain.grid)):
            yield Probe(block, self._domain, functools.partial(self._lift, channels=block.channels))


def _joined(blocks: list[Staircase | None]) -> Staircase | None:
    parts = [part for part in blocks if part]
    if len(parts) < len(blocks):
        return None
    thresholds, below, invert = (np.hstack(column) for column in zip(*(part[2:5] for part in parts), strict=True))
    return parts[0]._replace(thresholds=thresholds, below=below, invert=invert)


def _numbers(results: Array) -> Array:
    """x / |x| is NaN at zero, and is taken as 0 there."""
    return np.where(np.isnan(results), 0, results).astype(np.float32)
