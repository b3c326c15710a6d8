"""Recognises few-bit weights by value: each output channel lies on its own ladder of at most sixteen levels.

A channel need not use all of its layer's levels, and a negative scale turns its ladder over. So each channel's own is
found first, and then one zero point, a multiple of ½, is sought that suits them all: that keeps the sums whole. Where
there is none, as with α·sign + β, each keeps its own.
"""

import itertools
from typing import NamedTuple

import numpy as np

from bnnrt.converters.recognise import ladders
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.core.layers import MAX_ZERO_POINT, Array, Encoding, ceil_div
from bnnrt.core.packing import pack_levels

FEWEST_WEIGHTS = 4  # of a filter. Fewer lie on some ladder by chance, unless they share its zero point
_BLOCK_ELEMENTS = 1 << 22
_SAMPLE = 8  # channels that turn float weights away


class FewBitWeights(NamedTuple):
    """Each channel is `scale * (level - zero point)`."""

    planes: Array
    scales: Array
    coding: Encoding
    zero_points: Array


def recognise(weights: Array) -> FewBitWeights | None:
    rows, blur = weights.reshape(len(weights), -1), tolerance(weights.dtype)
    if ladders.rungs(rows[:_SAMPLE], blur).min() < 0:
        return None
    blocks = np.array_split(np.arange(len(rows)), min(len(rows), ceil_div(rows.size, _BLOCK_ELEMENTS)))
    counts = np.concatenate([ladders.rungs(rows[block], blur) for block in blocks])
    if counts.min() < 0 or (coding := Encoding.holding(counts.max() + 1)) is None:
        return None
    low, high = rows.min(1).astype(np.float64), rows.max(1).astype(np.float64)
    spacings = np.where(counts > 0, (high - low) / np.maximum(counts, 1), 2 * np.abs(low))
    zeros = -np.divide(low, spacings, where=spacings > 0, out=np.zeros(len(rows)))
    shared = _shared(spacings, zeros, counts, coding, blur)
    if rows.shape[1] < FEWEST_WEIGHTS:
        coding = max(coding, Encoding.TERNARY)
        if (shared := _shared(spacings, zeros, counts, coding, blur)) is None:
            return None
    spacings, zeros = shared or (spacings, zeros)
    scales, zeros = spacings / coding.gain, coding.low + coding.gain * zeros
    if np.abs(zeros).max() > MAX_ZERO_POINT:
        return None
    inverse = np.divide(1, scales, where=scales != 0, out=np.zeros(len(rows))).astype(np.float32)
    levels = (np.rint((rows[own] * inverse[own, None] + zeros[own, None]).astype(np.float32)) for own in blocks)
    planes = np.concatenate([pack_levels(own.reshape(-1, *weights.shape[1:]), coding) for own in levels])
    return FewBitWeights(planes, scales.astype(np.float32), coding, zeros.astype(np.float32))


def width(weights: Array) -> int | None:
    """In bits, up to eight, as far as some channels show."""
    rows = weights.reshape(len(weights), -1)
    some = rows[np.argsort(np.ptp(rows.astype(np.float32, copy=False), axis=1))[-_SAMPLE:], :4096]
    return ladders.width(some, tolerance(weights.dtype)) if rows.shape[1] >= FEWEST_WEIGHTS else None


def _shared(spacings: Array, zeros: Array, counts: Array, coding: Encoding, blur: float) -> tuple[Array, Array] | None:
    """Ladders with one zero point, which here counts rungs from the lowest. The most central comes first."""
    last = coding.thresholds
    for zero in sorted(np.arange(2 * last + 1) / 2, key=lambda own: (abs(2 * own - last), -own)):
        chosen = np.where(spacings == 0, 0, np.nan)
        for finer, turned in itertools.product(range(1, max(last, 2) + 1), (False, True)):
            exact = zero - finer * (counts - zeros if turned else zeros)
            first = np.rint(exact)
            fits = (
                np.isnan(chosen)
                & (np.abs(exact - first) <= blur / 4 * last)
                & (first >= 0)
                & (first + finer * counts <= last)
            )
            chosen[fits] = spacings[fits] / (-finer if turned else finer)
        if not np.isnan(chosen).any():
            return chosen, np.full(len(chosen), zero)
    return None
