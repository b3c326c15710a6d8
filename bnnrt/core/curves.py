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
                y = _gelu(x, _erf(x / math.sqrt(2)))
            case _:
                y = _gelu(x, np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return y.astype(v.dtype)


def _gelu(x: Array, odd: Array) -> Array:
    """Its far tail is zero, as that of ONNX's formula is in float32."""
    return x / 2 * (1 + odd.astype(np.float32).astype(np.float64))


def _erf(x: Array) -> Array:
    y, near = np.sign(x), np.abs(x) < 4  # past that, it is ±1 in float32
    y[near] = np.vectorize(math.erf, otypes=[float])(x[near])
    return y
