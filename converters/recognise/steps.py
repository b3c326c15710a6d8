"""Recognises an elementwise node as epilogue steps."""

import numpy as np

from bnnrt.converters.graph import attribute
from bnnrt.converters.trace.tensors import Map, Tensor
from bnnrt.converters.trace.tensors import Steps as Steps
from bnnrt.core.layers import Step

_CURVES = {"HardSwish": Step.HARD_SWISH, "Sigmoid": Step.SIGMOID, "Tanh": Step.TANH}


def steps_of(tensor: Tensor) -> Steps | None:
    """The steps that compute a tensor from its one source, if there are such."""
    if isinstance(tensor, Map) and tensor.curve:
        return tensor.curve
    if not isinstance(tensor, Map) or len(tensor.inputs) != 1:
        return None
    widens_pixels = tensor.inputs[0].is_pixels and tensor.node.op_type == "Cast"
    if not tensor.is_float or (tensor.dtype != tensor.inputs[0].dtype and not widens_pixels):
        return None
    node, x_first = tensor.node, isinstance(tensor.operands[0], Tensor)
    c = [None if x is None else x.astype(np.float64) for x in tensor.operands if not isinstance(x, Tensor)]
    if any(array is not None and np.isnan(array).any() for array in c):
        return None
    match node.op_type, c:
        case "Cast", []:
            return []
        case "Neg", []:
            return [(Step.SCALE, -1)]
        case "Relu", []:
            return [(Step.FLOOR, 0)]
        case "Abs", []:
            return [(Step.PRELU, -1)]
        case op, [] if op in _CURVES:
            return [(_CURVES[op], 0)]
        case "Gelu", []:
            return [(Step.GELU_TANH if attribute(node, "approximate") == "tanh" else Step.GELU, 0)]
        case "HardSigmoid", []:
            slope, middle = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
            return [(Step.SCALE, slope), (Step.SHIFT, middle), (Step.FLOOR, 0), (Step.CEILING, 1)]
        case "LeakyRelu", []:
            return [(Step.PRELU, attribute(node, "alpha", 0.01))]
        case "PRelu", [np.ndarray() as slope] if x_first:
            return [(Step.PRELU, slope)]
        case "Add" | "Sum", [np.ndarray() as term]:
            return [(Step.SHIFT, term)]
        case "Sub", [np.ndarray() as term]:
            return [(Step.SHIFT, -term)] if x_first else [(Step.SCALE, -1), (Step.SHIFT, term)]
        case "Mul", [np.ndarray() as factor]:
            return [(Step.SCALE, factor)]
        case "Div", [np.ndarray() as divisor] if x_first and divisor.all():
            return [(Step.SCALE, 1 / divisor)]
        case "Max" | "Min", [np.ndarray() as limit]:
            return [(Step.FLOOR if node.op_type == "Max" else Step.CEILING, limit)]
        case "Clip", limits if x_first:
            low, high = [*limits, None, None][:2] if limits else (attribute(node, "min"), attribute(node, "max"))
            return [(step, limit) for step, limit in ((Step.FLOOR, low), (Step.CEILING, high)) if limit is not None]
        case "BatchNormalization", [
            np.ndarray() as gamma,
            np.ndarray() as beta,
            np.ndarray() as mean,
            np.ndarray() as variance,
        ]:
            spread = variance + attribute(node, "epsilon", 1e-5)
            scale = gamma / np.sqrt(spread) if (spread > 0).all() else None
            return None if scale is None else [(Step.SCALE, scale), (Step.SHIFT, beta - mean * scale)]
    return None
