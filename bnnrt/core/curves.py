"""The steps that are fixed functions. The converter recognises them by these values, and kernels are held to them."""

import math

import numpy as np

from bnnrt.core.layers import Array, Step


def curve(step: Step, v: Array) -> Array:
    x = v.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        match step:
            case Step.HARD_SWISH:
                return v * (v * np.float32(1 / 6) + np.float32(0.5)).clip(0, 1)
            case Step.SIGMOID:
                y = 1 / (1 + np.exp(-x))
            case Step.TANH:
                y = np.tanh(x)
            case Step.SWISH:
                y = x / (1 + np.exp(-x))
            case Step.GELU:
                y = x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))
            case _:
                y = x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
        return y.astype(v.dtype)
