"""Seeded inputs, for when the user gives none."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array

Kind = Literal["unit", "normal", "pixels"]


def generated(inputs: Sequence[TensorInfo], rows: int, kind: Kind, seed: int = 0) -> dict[str, Array]:
    """Models expect images in [0, 1], normalised, or as they are stored. The first of several "unit" rows is black."""
    rng = np.random.default_rng(seed)

    def sample(info: TensorInfo, shape: tuple[int, ...]) -> Array:
        if info.dtype.kind != "f" and info.dtype != np.uint8:
            return rng.integers(0, 2, shape).astype(info.dtype)
        if info.dtype == np.uint8 or (kind == "pixels" and info.dtype != np.float16):  # their sums overflow a half
            array = rng.integers(0, 256, shape).astype(info.dtype)
        else:
            array = (rng.random if kind == "unit" else rng.standard_normal)(shape, np.float32).astype(info.dtype)
        if kind == "unit" and shape and shape[0] > 1:
            array[0] = 0
        return array

    feeds = {}
    for info in inputs:
        shape = tuple(size or rows for size in info.shape)
        try:
            feeds[info.name] = sample(info, shape)
        except (MemoryError, ValueError) as error:  # the second, if NumPy cannot even count its bytes
            raise BnnrtError(f"input {info.name!r} of shape {list(shape)} does not fit in memory") from error
    return feeds
