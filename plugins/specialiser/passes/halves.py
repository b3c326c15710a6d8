"""In `fp16`, a residual stream is computed in half precision as well as stored in it, two channels to an instruction.

A layer's sum becomes a half, which holds it exactly up to 2048, and is scaled and shifted with one rounding. Where a
half would lose the scale, or the shift would cancel most of the sum, those two come first, in float32. That depends on
the layer alone, so it is the same however the layers are merged. A gate or a curve has no form in halves.

A float layer that only makes levels of two or more bits compares halves too, since that is most of its time.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Step
from bnnrt.plugins.specialiser.problems.planes import Planes
from bnnrt.plugins.specialiser.schedule import Schedule
from bnnrt.plugins.specialiser.target import Precision

_HALF = np.finfo(np.float16)
_LARGEST_SHIFT = 8  # deviations of a channel's scaled sum: the shift's rounding is then under 2⁻⁸ of one


def compute_in_halves(schedule: Schedule) -> Schedule:
    return schedule.with_layers(in_halves) if schedule.precision is Precision.FP16 else schedule


def in_halves(layer: Layer) -> Layer:
    if layer.op is Op.DIRECT_CONV and _compares_often(layer):
        return replace(layer, steps=(Step.ROUND, Step.SIGN))
    if layer.op.is_binary and layer.shortcut:
        streams, first = [layer.shortcut.port], layer.steps.index(Step.SHORTCUT)
    elif layer.op is Op.POINTWISE and layer.window == UNIT_WINDOW and len(layer.inputs) > 1:
        streams, first = list(layer.inputs), 0
    else:
        return layer
    halves = all(port.encoding is Encoding.FLOAT16 for port in (*streams, layer.values) if port)
    if (
        not halves
        or Step.ROUND in layer.steps
        or max(layer.steps[first:], default=0) > Step.SIGN
        or not _holds_its_rows(layer, first)
    ):
        return layer
    before = layer.steps[:first]
    if before == (Step.SCALE, Step.SHIFT):
        before = (Step.AFFINE,)
        if _holds_its_affine(layer):
            return replace(layer, steps=(Step.ROUND, *before, *layer.steps[first:]))
    elif before[:3] == (Step.SCALE, Step.SHIFT, Step.GATE):
        before = (Step.AFFINE, *before[2:])
    return replace(layer, steps=(*before, Step.ROUND, *layer.steps[first:]))


def _compares_often(layer: Layer) -> bool:
    """Whether it only compares its sums, with three or more thresholds that a half's range holds."""
    if layer.steps != (Step.SIGN,) or layer.values or layer.reads_uint8 or len(layer.table) < 5:
        return False
    sizes = np.abs(np.nan_to_num(layer.table[:-2], posinf=0, neginf=0)).max(0)
    return bool(((sizes == 0) | ((sizes >= 2**-10) & (sizes <= _HALF.max / 2))).all())


def _holds_its_affine(layer: Layer) -> bool:
    """A sum of random signs is about the root of their number, and the shifts are held to that. A channel with a
    small scale may have a larger one, which is then nearly all of its value."""
    scales, shifts = np.abs(layer.table[:2])
    modest = shifts <= _LARGEST_SHIFT * np.sqrt(layer.fan_in) * np.maximum(scales, np.median(scales))
    largest = max(map(abs, Planes(layer).reach))
    return layer.zero_points is None and largest <= int(_HALF.max) and bool(modest.all()) and _holds_its_rows(layer, 0)


def _holds_its_rows(layer: Layer, first: int) -> bool:
    """Whether halves can stand for the later steps' parameters. Thresholds are rounded so that they lose nothing."""
    for step, rows in list(layer.epilogue())[first:]:
        sizes = np.abs(rows[np.isfinite(rows) & (rows != 0)])
        if step is not Step.SIGN and (sizes > _HALF.max).any():
            return False
        if step is Step.SCALE and (sizes < _HALF.smallest_normal).any():
            return False
    return True
