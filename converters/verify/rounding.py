"""What rounding may do to a value."""

from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array

_FEW_VALUES = 8


class Bound(NamedTuple):
    """Rounding errors, as shares of a tensor's rms or of the value itself, whichever is larger."""

    before_sign: float
    stored: float


FLOAT32_BOUND = Bound(1e-5, 1e-4)
FLOAT16_BOUND = Bound(1e-2, 2e-2)


def sizes(tensor: Array, least: float = 0) -> Array:
    """What each value's rounding error is a share of. NaN and the infinities count for nothing."""
    size = np.abs(tensor, where=np.isfinite(tensor), out=np.zeros(tensor.shape), dtype=np.float64)
    return np.maximum(size, max(least, np.sqrt(np.vdot(size, size) / max(size.size, 1))), out=size)


def channel_sizes(image: Array) -> Array:
    """The same with each channel's own rms, since a gamma folded into the weights can make them differ a millionfold.

    But a channel of few distinct values may hold nothing except sums that cancel, and then the whole tensor's rms is
    the better guide.
    """
    image = np.nan_to_num(image.astype(np.float64), copy=False, posinf=0, neginf=0)
    columns = np.sort(image.reshape(-1, image.shape[-1]), axis=0)
    squares, distinct = np.mean(columns**2, axis=0), np.count_nonzero(np.diff(columns, axis=0), axis=0) + 1
    return np.maximum(np.abs(image), np.sqrt(np.maximum(squares, squares.mean() * (distinct < _FEW_VALUES))))


def differs(found: Array, wanted: Array, share: float, least: float = 0) -> Array:
    """Where two tensors are further apart than that share of the sizes of `wanted`. NaN matches only NaN."""
    unequal = (found != wanted) & ((found == found) | (wanted == wanted))
    if wanted.dtype.kind != "f" or not unequal.any():
        return unequal
    with np.errstate(invalid="ignore"):
        return unequal & ~(np.abs(found.astype(np.float64) - wanted) <= share * sizes(wanted, least))


def nudged(tensor: Array, error: Array) -> list[Array]:
    if tensor.dtype == np.uint8:  # the model's input, which nothing has rounded
        return [tensor, tensor]
    with np.errstate(over="ignore"):
        return [np.asarray(tensor + nudge, tensor.dtype) for nudge in (-error, error)]


def outside(found: Array, one: Array, other: Array) -> Array:
    return (found < np.minimum(one, other)) | (found > np.maximum(one, other))
