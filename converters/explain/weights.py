"""How near a layer's weights are to ±α, or to a ladder."""

import numpy as np

from bnnrt.converters.explain.operand import Operand, bits_for, listed, number
from bnnrt.converters.recognise import few_bits, ladders
from bnnrt.converters.recognise.few_bits import FEWEST_WEIGHTS, FewBitWeights
from bnnrt.converters.recognise.weights import BinaryWeights, FloatWeights, tolerance
from bnnrt.converters.trace.tensors import Linear, Transposed
from bnnrt.core.layers import Array, Encoding

_SAMPLE = 8  # channels
_NEAR, _MOST = 0.25, 0.9  # weights are near ±α if that share of α covers this share of them
_BLUR = 0.01  # within which levels look evenly spaced
_SIGNS = "`α * where(w >= 0, 1, -1)`, with one α for each output channel"


def seen(linear: Linear, found: BinaryWeights | FewBitWeights | FloatWeights) -> Operand:
    if isinstance(found, BinaryWeights):
        return Operand("±α")
    if isinstance(found, FewBitWeights):
        return Operand(f"up to {len(found.coding.levels)} evenly spaced levels a channel", found.coding.planes)
    weights, blur = linear.weights, tolerance(linear.weights.dtype)
    low, high = float(weights.min()), float(weights.max())
    if not np.isfinite([low, high]).all():
        count = int(np.count_nonzero(~np.isfinite(weights)))
        return Operand(f"NaN or infinity in {count:,} of {weights.size:,}", cure=f"Make its weights finite: {_SIGNS}.")

    rows = _rows(weights if found.nearly_binary else weights[:: max(len(weights) // _SAMPLE, 1)])
    sizes = np.abs(rows)
    middles = np.median(sizes, axis=1, keepdims=True)
    ratios = sizes[middles[:, 0] > 0] / middles[middles[:, 0] > 0]
    off, telling = np.abs(ratios - 1), rows.shape[1] >= FEWEST_WEIGHTS and ratios.size
    if telling and len(ratios) > 1 and off.max() > blur and np.allclose(ratios, ratios[0], blur, 0):
        axis = " That is the second axis of a ConvTranspose's weights." * isinstance(linear, Transposed)
        return Operand("±α, with an α for each input channel or tap", cure=f"Scale its weights as {_SIGNS}.{axis}")
    if telling and off.max() > blur and (off <= _NEAR).mean() >= _MOST:
        cure = f"Round its weights to exactly {_SIGNS}, as the last step before the layer."
        return Operand(f"near ±α, but off by as much as {number(100 * off.max())}% of α", cure=cure)

    fullest = max(map(np.unique, rows[:_SAMPLE]), key=len)
    rungs: list[int] = ladders.rungs(rows[:_SAMPLE], _BLUR).tolist() if rows.shape[1] > ladders.MOST_RUNGS else [-1]
    repeats = len(fullest) <= min(ladders.MOST_RUNGS + 1, rows.shape[1] // 2)
    if telling and (repeats or min(rungs) > 0):
        count = len(fullest) if repeats else max(rungs) + 1
        levels = f"{listed(fullest)} in one channel" if repeats else f"near {count} levels a channel"
        cure = "Space the levels of its weights exactly evenly in each output channel, as `α * round(w / α)` does."
        return Operand(f"{levels}, and not evenly spaced in all", bits_for(count), cure)
    if (bits := few_bits.width(weights)) and bits > Encoding.UINT4.planes:
        return Operand(f"up to {2**bits} evenly spaced levels a channel", bits)
    return Operand(f"floats from {number(low)} to {number(high)}", cure=f"Train it with the weights {_SIGNS}.")


def _rows(weights: Array) -> Array:
    return weights.reshape(len(weights), -1).astype(np.float32)
