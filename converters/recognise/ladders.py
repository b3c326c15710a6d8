"""Evenly spaced levels, found among values that rounding has blurred."""

from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import MAX_ZERO_POINT, Array, Encoding

MOST_RUNGS = Encoding.UINT4.thresholds
_COARSEST = 0.1  # of a rung. With a looser tolerance, any values would lie on some ladder


class Ladder(NamedTuple):
    """Its values are `scale * (level - zero)`, for the encoding's levels."""

    encoding: Encoding
    scale: float
    zero: float = 0

    def levels_of(self, values: Array, tolerance: float, noise: Array | float = 0) -> Array | None:
        """Unless some value lies off it. Each may be further off by its `noise`, up to a fifth of a rung."""
        encoding, exact = self.encoding, values / np.float32(self.scale) + np.float32(self.zero)
        levels = encoding.low + encoding.gain * np.round((exact - encoding.low) / encoding.gain)
        allowed = np.minimum(noise / np.float32(abs(self.scale)), encoding.gain / 5)
        on_it = np.abs(exact - levels) <= allowed + tolerance * np.maximum(np.abs(levels - self.zero), self.reach)
        return levels if on_it.all() and encoding.low <= levels.min() <= levels.max() <= encoding.levels[-1] else None

    @property
    def reach(self) -> float:
        """Its largest value's size, in units of its scale."""
        return max(abs(level - self.zero) for level in self.encoding.levels)


def ladder_of(values: Array, tolerance: float) -> Ladder | None:
    count = int(rungs(values.reshape(1, -1), tolerance)[0])
    if count < 1 or (encoding := Encoding.holding(count + 1)) is None:
        return None
    values = np.sort(values.astype(np.float64), axis=None)
    near = (values[-1] - values[0]) / count / 2
    low, high = np.median(values[values < values[0] + near]), np.median(values[values > values[-1] - near])
    scale = (high - low) / count / encoding.gain
    zero = float(snapped(np.array(encoding.low - low / scale), tolerance))
    return Ladder(encoding, float(scale), zero) if abs(zero) <= MAX_ZERO_POINT else None


def rungs(rows: Array, tolerance: float, most: int = MOST_RUNGS) -> Array:
    """For each row, the fewest equal steps from its least value to its greatest that pass through all the others.

    That is 0 if it has one value, and −1 if no number up to `most` does.
    """
    low, high = rows.min(1, keepdims=True).astype(np.float32), rows.max(1, keepdims=True).astype(np.float32)
    with np.errstate(all="ignore"):
        slack = 2 * tolerance * np.maximum(np.abs(low), np.abs(high)) / (high - low)
        places = (rows - low) / (high - low)
    found = np.where((high == low) | (slack >= 2), 0, -1).ravel()
    for count in range(1, most + 1):
        if (open_rows := np.flatnonzero((found < 0) & (count * slack.ravel() < _COARSEST + tolerance * 8))).size:
            steps = count * places[open_rows]
            found[open_rows[(np.abs(steps - np.rint(steps)) <= count * slack[open_rows]).all(1)]] = count
    return found


def snapped(zeros: Array, tolerance: float) -> Array:
    """Zero points, as multiples of ½ where only the last digit tells them from those.

    An error in one adds up over a whole filter.
    """
    halves = np.rint(2 * zeros) / 2 + 0.0
    return np.where(np.abs(zeros - halves) <= tolerance / 8 * (1 + 2 * np.abs(zeros)), halves, zeros)


def width(rows: Array, tolerance: float) -> int | None:
    """The bits that rows of up to 256 evenly spaced levels need."""
    counts = rungs(rows, tolerance, 255)
    return int(counts.max()).bit_length() if counts.min() >= 0 < counts.max() else None
