"""Recognises binary weights by value: each output channel is ±α, for its own α."""

from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, ceil_div
from bnnrt.core.packing import pack

NOT_BINARY = "its weights are not binary"
_BLOCK_ELEMENTS = 1 << 22  # looked at together, which bounds the temporary memory


class BinaryWeights(NamedTuple):
    signs: Array  # packed: a set bit is +1
    scales: Array  # float32 α for each channel; 0 for one that is all zeros, as a folded gamma of 0 leaves it


class FloatWeights(NamedTuple):
    reason: str
    nearly_binary: bool


def tolerance(dtype: np.dtype[np.generic]) -> float:
    """What a straight-through estimator's rounding may leave, as a share of the value."""
    return 4e-3 if dtype == np.float16 else 4e-6


def recognise(weights: Array, negate: bool = False) -> BinaryWeights | FloatWeights:
    signs, scales, strays, zeros = [], [], 0, 0
    for block in np.array_split(weights, min(len(weights), ceil_div(weights.size, _BLOCK_ELEMENTS))):
        sizes = np.abs(block, dtype=np.float32).reshape(len(block), -1)
        if not np.isfinite(sizes).all():
            return FloatWeights("its weights hold NaN or infinity", nearly_binary=True)
        scale = sizes.max(1, keepdims=True)
        if (sizes.min(1, keepdims=True) < scale).any():
            scale = np.nan_to_num(_median_of_nonzero(sizes))
            zeros += int(np.count_nonzero((sizes == 0) & (scale > 0)))
            strays += int(np.count_nonzero((sizes > 0) & (np.abs(sizes - scale) > tolerance(weights.dtype) * scale)))
        signs.append(pack(block < 0 if negate else block > 0))
        scales.append(scale.ravel())
    if strays > weights.size // 10:
        return FloatWeights(NOT_BINARY, nearly_binary=False)
    if strays:
        return FloatWeights(
            f"its weights are nearly binary, but {strays} of {weights.size} are not ±α", nearly_binary=True
        )
    if zeros:
        return FloatWeights(f"its weights are ±α, but for {zeros} of {weights.size} that are zero", nearly_binary=True)
    return BinaryWeights(np.concatenate(signs), np.concatenate(scales))


def _median_of_nonzero(sizes: Array) -> Array:
    middle = sizes.shape[1] - 1 - np.count_nonzero(sizes, axis=1, keepdims=True) // 2
    return np.take_along_axis(np.sort(sizes, axis=1), middle, axis=1)
