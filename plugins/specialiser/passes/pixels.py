"""Puts a layer that multiplies a uint8 image in the form that tensor cores take. That depends on the layer alone.

The layer sums w·(p − z) over the pixels p inside the image, where z is a channel's zero point. With a whole number c
near z, the channel's *centre*,

    Σ inside w·(p − z)  =  Σ inside w·(p − c)  +  Σ outside w·(z − c)  +  Σ w·(c − z).

So the kernels multiply p − c, which a half holds exactly, and pad with the *fill* z − c. That is at most ½, which a
half holds to 2⁻¹³ of a level. The last sum is the same at every pixel, and becomes a shift: there are no border
classes. Without padding nothing reads a fill, and one centre serves all channels.

Each float filter is also brought just below 2¹⁴ by a power of two, so that two halves hold 22 bits of it.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import Array, Layer, Step
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser.schedule import Schedule


def centre_pixels(schedule: Schedule) -> Schedule:
    return schedule.with_layers(centred)


def centred(layer: Layer) -> Layer:
    """Its zero points are the centres, and it has fills."""
    if layer.zero_points is None or layer.op.is_binary or layer.fills is not None:
        return layer
    zeros, weights = layer.zero_points.astype(np.float64), filters(layer)
    centres = np.rint(zeros if layer.window.padded else np.full_like(zeros, zeros.mean()))
    fills = ((zeros - centres) * layer.window.padded).astype(np.float16)
    shifts, units = (weights * (centres - zeros)).sum((1, 2, 3)), np.ones(layer.channels)
    if weights.dtype == np.float32:
        exponents = np.frexp(np.abs(weights).max((1, 2, 3)))[1] - 14
        layer, units = replace(layer, weights=np.ldexp(weights, -exponents[:, None, None, None])), 2.0**exponents
    return _restoring(replace(layer, zero_points=centres.astype(np.float32), fills=fills), units, shifts)


def _restoring(layer: Layer, scales: Array, shifts: Array) -> Layer:
    """With steps that take `scales * sum + shifts` for the sum. Those that it begins with do that at no cost."""
    steps: list[tuple[Step, Array]] = []
    rest = list(layer.epilogue())
    if layer.steps[:1] == (Step.SIGN,):
        _, rows = rest.pop(0)
        steps.append((Step.SIGN, np.vstack([_least_reaching(rows[:-2], scales, shifts), rows[-2:]])))
    if rest or layer.values:
        if rest and rest[0][0] is Step.SCALE:
            scales, shifts = np.stack([scales, shifts]) * rest.pop(0)[1]
        if rest and rest[0][0] is Step.SHIFT:
            shifts = shifts + rest.pop(0)[1][0]
        affine = (Step.SCALE, scales, 1), (Step.SHIFT, shifts, 0)
        steps += [(step, row[None]) for step, row, neutral in affine if (row != neutral).any()] + rest
    table = np.vstack([np.zeros((0, layer.channels)), *(rows for _, rows in steps)]).astype(np.float32)
    return replace(layer, steps=tuple(step for step, _ in steps), table=table)


def _least_reaching(thresholds: Array, scales: Array, shifts: Array) -> Array:
    """The least float32 sums that reach the thresholds. The nearest would turn `v > 0` into `v >= 0`."""
    with np.errstate(over="ignore"):
        nearest = ((thresholds - shifts) / scales).astype(np.float32)
        return np.where(nearest * scales + shifts < thresholds, np.nextafter(nearest, np.float32(np.inf)), nearest)
