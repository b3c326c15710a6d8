"""Winograd's matrices, from their points.

Multiplying polynomials by evaluating them at n points and interpolating is c = Vₙ⁻¹((Vₘ a) · (V₃ g)), where Vₖ holds
the first k powers of each point. Filtering is the transpose of that in a: y = Vₘᵀ((V₃ g) · (Vₙ⁻ᵀ d)). Each point's
factors can be scaled at will, and here the rows of Bᵀ are scaled so that a transform never enlarges its largest value.
"""

import math
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Form

_ROOT = math.sqrt(2)
# With infinity. Points near 1 in size keep the matrices well conditioned: these halve the error of 0, ±1 and ±2.
POINTS = {2: (0, 1, -1), 4: (0, _ROOT / 2, -_ROOT / 2, _ROOT, -_ROOT), 6: (0, 1, -1, 0.5, -0.5, 2, -2)}
_OUTPUTS = {Form.F2X2: (2, 2), Form.F4X4: (4, 4), Form.F2: (2, 1), Form.F4: (4, 1), Form.F6: (6, 1)}


class Axis(NamedTuple):
    """`Axis` in plugins/cuda/mainloop/winograd.cuh."""

    outputs: int
    points: int
    taps: int
    forward: Array  # Bᵀ
    backward: Array  # Aᵀ


def axes(form: Form) -> tuple[Axis, Axis]:
    y, x = map(_axis, _OUTPUTS[form])
    return y, x


def filter_transform(axis: Axis) -> Array:
    """G, as [point, tap left direct, tap of the source's filter]."""
    return np.eye(3)[None] if axis.points == 1 else _powers(axis.outputs, 3)[:, None] / _gains(axis.outputs)[:, None]


def _axis(outputs: int) -> Axis:
    if outputs == 1:
        return Axis(1, 1, 3, np.ones((1, 1)), np.ones((1, 1)))
    forward = np.linalg.inv(_powers(outputs, outputs + 2)).T.round(14) + 0.0
    sizes = np.abs(forward).sum(1, keepdims=True)
    return Axis(outputs, outputs + 2, 1, forward / sizes, (_powers(outputs, outputs) * sizes * _gains(outputs)).T)


def _gains(outputs: int) -> Array:
    """Divisors for the rows of G, so that all points' filters are of a size. Powers of two round nothing."""
    return 2 ** np.log2(np.linalg.norm(_powers(outputs, 3), axis=1, keepdims=True)).round()


def _powers(outputs: int, count: int) -> Array:
    """A polynomial's value at infinity is its leading coefficient."""
    return np.vstack([np.vander(np.array(POINTS[outputs], float), count, increasing=True), np.eye(count)[-1]])
