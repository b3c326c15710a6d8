"""In `fp16`, a residual stream is computed in half precision as well as stored in it, two channels to an instruction.

A layer's sum becomes a half, which holds it exactly up to 2048, and is scaled and shifted with one rounding. Where a
half would lose the scale, or the shift would cancel most of the sum, those two come first, in float32. That depends on
the layer alone, so it is the same however the layers are merged.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Step
from bnnrt.plugins.specialiser.schedule import Schedule
from bnnrt.plugins.specialiser.target import Precision

_HALF = np.finfo(np.float16)
_LARGEST_SHIFT = 8  # deviations of a channel's scaled sum: the shift's rounding is then under 2⁻⁸ of one


def compute_in_halves(schedule: Schedule) -> Schedule:
    return schedule.with_layers(in_halves) if schedule.precision is Precision.FP16 else schedule


def in_halves(layer: Layer) -> Layer:
    if layer.op.is_binary and layer.shortcut:
        streams, first = [layer.shortcut.port], layer.steps.index(Step.SHORTCUT)
    elif layer.op is Op.POINTWISE and layer.window == UNIT_WINDOW and len(layer.inputs) > 1:
        streams, first = list(layer.inputs), 0
    else:
        return layer
    halves = all(port.encoding is Encoding.FLOAT16 for port in (*streams, layer.values) if port)
    if not halves or Step.ROUND in layer.steps or not _holds_its_rows(layer, first):
        return layer
    before = layer.steps[:first]
    if before == (Step.SCALE, Step.SHIFT):
        before = (Step.AFFINE,)
        if _holds_its_affine(layer):
            return replace(layer, steps=(Step.ROUND, *before, *layer.steps[first:]))
    return replace(layer, steps=(*before, Step.ROUND, *layer.steps[first:]))


def _holds_its_affine(layer: Layer) -> bool:
    """A sum of random signs is about the root of their number, and the shifts are held to that. A channel with a
    small scale may have a larger one, which is then nearly all of its value."""
    scales, shifts = np.abs(layer.table[:2])
    modest = shifts <= _LARGEST_SHIFT * np.sqrt(layer.fan_in) * np.maximum(scales, np.median(scales))
    return layer.fan_in <= int(_HALF.max) and bool(modest.all()) and _holds_its_rows(layer, 0)


def _holds_its_rows(layer: Layer, first: int) -> bool:
    """Whether halves can stand for the later steps' parameters. Thresholds are rounded so that they lose nothing."""
    for step, rows in list(layer.epilogue())[first:]:
        sizes = np.abs(rows[np.isfinite(rows) & (rows != 0)])
        if step is not Step.SIGN and (sizes > _HALF.max).any():
            return False
        if step is Step.SCALE and (sizes < _HALF.smallest_normal).any():
            return False
    return True
