"""What a sign's spelling makes of NaN and of the infinities, which no probe's grid holds."""

import numpy as np

from bnnrt.converters.graph import COMPARISONS
from bnnrt.converters.recognise.functions import Function
from bnnrt.converters.recognise.thresholds import Staircase, Survey
from bnnrt.converters.trace.tensors import Map, Tensor
from bnnrt.core.layers import Array

_ODD = np.array([np.nan, -np.inf, np.inf], np.float32)


def mirrored(function: Function, staircase: Staircase) -> Array | None:
    """The channels in which NaN gives what a value above every threshold does."""
    channels = _codes(function, staircase)[0] == np.where(staircase.falling, staircase.encoding.low, _top(staircase))
    return channels if channels.any() else None


def imputation(function: Function, chain: list[Tensor], staircase: Staircase) -> Tensor | None:
    """The tensor of the chain in which the source has replaced such values, if no threshold can give their results."""
    tests = [tensor for tensor in function.tensors if tests_itself(tensor)]
    if not tests:
        return None
    codes, encoding = _codes(function, staircase), staircase.encoding
    infinities = (codes[1:] == staircase.levels_at(_ODD[1:, None])) | np.isnan(codes[1:])
    if infinities.all() and (np.isin(codes[0], (encoding.low, _top(staircase))) | np.isnan(codes[0])).all():
        return None
    later = function.tensors[function.tensors.index(tests[-1]) :]
    return next(tensor for tensor in chain if tensor in later and tensor.is_float)


def few_values(imputed: Tensor, function: Function, survey: Survey) -> Array | None:
    """What the tensor holds, if the sign comes before it."""
    odd = function(function.spread(_ODD.astype(function.start.dtype)))[imputed]
    values = np.union1d(survey.levels[imputed], odd)
    return values if len(values) <= 3 else None


def tests_itself(tensor: Tensor) -> bool:
    """For IsNaN and IsInf, and for `x != x` and `x < inf`."""
    if not isinstance(tensor, Map) or tensor.node.op_type not in COMPARISONS:
        return isinstance(tensor, Map) and tensor.node.op_type in ("IsNaN", "IsInf")
    left, right = tensor.operands
    return left is right or any(isinstance(x, np.ndarray) and np.isinf(x).all() for x in (left, right))


def _top(staircase: Staircase) -> int:
    """A ladder may end below its encoding's last level."""
    return int(staircase.levels_at(_ODD[1:, None]).max()) if staircase.encoding.positional else 1


def _codes(function: Function, staircase: Staircase) -> Array:
    """[NaN, −inf, +inf][channel]"""
    with np.errstate(invalid="ignore", over="ignore"):
        results = function(function.spread(_ODD.astype(function.start.dtype)))[function.end]
        return np.round(results.astype(np.float32) / np.float32(staircase.scale) + np.float32(staircase.zero))
