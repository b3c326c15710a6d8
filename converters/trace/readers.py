"""For each op that is more than elementwise: the tensor that a node of it makes, or the reason why it makes none."""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import activations, attribute, constant, dims, input_at, lengths, op_of, setting
from bnnrt.converters.prepare.attention import SCORES
from bnnrt.converters.prepare.attention.scores import DIVIDES_BY
from bnnrt.converters.prepare.batch import cut
from bnnrt.converters.report import Verdict
from bnnrt.converters.trace.picks import channels_of, pick_of, picked
from bnnrt.converters.trace.tensors import (
    Bordered,
    Concat,
    Extent,
    Linear,
    LineSoftmax,
    Normed,
    Pad,
    Paired,
    Pick,
    Pool,
    Softmax,
    Steps,
    Tensor,
    Total,
    Transposed,
    View,
)
from bnnrt.converters.trace.upsampling import phases_of, upsampled
from bnnrt.converters.trace.views import as_image, extent_of, is_laid_out
from bnnrt.converters.trace.windows import window_of
from bnnrt.core.layers import (
    MAX_INPUTS,
    MAX_NORM_CHANNELS,
    UNIT_WINDOW,
    Array,
    Border,
    Encoding,
    Norm,
    Port,
    Reduce,
    Shuffle,
    Slide,
    Spread,
    Step,
    Window,
)

Shape = tuple[int, ...]  # of a sample
_Found = TypeVar("_Found")
NO_MATRIX = "it is not the product of a tensor and one constant matrix"
_RANK = Verdict(
    "only images of one or two spatial axes are supported, not three spatial axes or more",
    cure="Write it as convolutions in two dimensions, or as a MatMul.",
)
_GROUPS = Verdict("it has groups", cure="Write it as a ConvTranspose for each group, and concatenate their results.")
_AUTO_PAD = Verdict(
    "its padding is not given as `pads`", cure="Give its padding as `pads`, with no `auto_pad` or `output_shape`."
)
_BIAS_BY_ROW = Verdict("its bias varies by row", cure="Add its bias in a node of its own.")
_UNFIT = "its weights or bias do not fit its channels"
_WINDOW = "its window does not fit its padding and its output"


class Refusal(Exception):
    """Why a node is the host's."""

    def __init__(self, why: str | Verdict) -> None:
        self.verdict = Verdict(why) if isinstance(why, str) else why
        super().__init__(self.verdict.reason)


class Images(Protocol):
    """What a trace knows of the values before the node."""

    def view(self, value: ir.Value | None) -> View: ...
    def image(self, value: ir.Value | None, channels_last: bool) -> Tensor: ...
    def is_channels_last(self, value: ir.Value | None) -> bool: ...


def require(found: _Found | None, reason: str | Verdict) -> _Found:
    if not found:
        raise Refusal(reason)
    return found


def _conv(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    weights, bias, groups = constant(node.inputs[1]), constant(input_at(node, 2)), attribute(node, "group", 1)
    assert weights is not None
    bias = np.zeros(result[0], weights.dtype) if bias is None else bias
    require(len(shape) in (2, 3), _RANK)
    fits = weights.shape[1] * groups == shape[0] and len(weights) % groups == 0 and bias.shape == result[:1]
    require(fits, _UNFIT)
    window = require(window_of(node, weights.shape[2:], shape[1:], result[1:]), _WINDOW)
    filters = weights.reshape(*weights.shape[:2], window.y.size, window.x.size).transpose(0, 2, 3, 1)
    image, filters = _unshuffled(images.image(node.inputs[0], False), filters)
    return Linear(*_made(node, result, False, image), weights=filters, window=window, groups=groups, bias=bias)


def _transposed(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    weights, bias = constant(node.inputs[1]), constant(input_at(node, 2))
    assert weights is not None
    bias = np.zeros(result[0], weights.dtype) if bias is None else bias
    require(len(shape) in (2, 3), _RANK)
    require(attribute(node, "group", 1) == 1, _GROUPS)
    require(weights.shape[:2] == (shape[0], result[0]) and bias.shape == result[:1], _UNFIT)
    automatic = attribute(node, "auto_pad", "").startswith("SAME") or attribute(node, "output_shape")
    require(not automatic, _AUTO_PAD)
    sizes = enumerate(zip(weights.shape[2:], shape[1:], result[1:], strict=True))
    axes = [(Slide(), Spread(), np.zeros((1, 1), int))] * (3 - len(shape))
    axes += [require(phases_of(node, axis, *own), _WINDOW) for axis, own in sizes]
    slides, spreads, taps = zip(*axes, strict=True)
    filters = weights.reshape(*weights.shape[:2], -1, weights.shape[-1]).transpose(1, 2, 3, 0)
    made = _made(node, result, False, images.image(node.inputs[0], False))
    return Transposed(*made, weights=filters, window=Window(*slides), bias=bias, shuffle=Shuffle(*spreads), taps=taps)


def _upsampled(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    require(len(shape) in (2, 3), _RANK)
    copies = node.op_type == "DepthToSpace" or attribute(node, "mode", "nearest") == "nearest"
    found = upsampled(node, images.image(node.inputs[0], False), result) if copies else None
    return require(found, "it does more than repeat each pixel a whole number of times")


def _dense(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    weights, added = constant(node.inputs[1]), constant(input_at(node, 2))
    assert weights is not None
    rows = weights if attribute(node, "transB") else weights.T
    require(not attribute(node, "transA"), "its input is transposed")
    require(rows.ndim == 2 and rows.shape[1] == shape[-1], "its weights are no matrix for its input's last axis")
    require(added is None or added.shape in ((), (1,), (1, 1), result[-1:], (1, result[-1])), _BIAS_BY_ROW)
    if len(shape) == 1:  # a flattened image: the filter covers all of it
        image, channels_last = images.view(node.inputs[0])
        window, filters = _whole(image), as_image(rows, image.extent, channels_last)
    else:
        image, window, filters = images.image(node.inputs[0], True), UNIT_WINDOW, rows[:, None, None]
    image, filters = _unshuffled(image, filters)
    gain, beta = attribute(node, "alpha", 1.0), np.float32(attribute(node, "beta", 1.0))
    bias = np.zeros(len(rows), np.float32) + (0 if added is None else beta * added.ravel())
    return Linear(*_made(node, result, True, image), weights=filters, window=window, gain=gain, bias=bias)


def _unshuffled(image: Tensor, filters: Array) -> tuple[Tensor, Array]:
    """Filters that see all of an image's channels can take them in any order."""
    alone = [source.extent for source in image.inputs] == [image.extent]
    if isinstance(image, Pick) and alone and sorted(image.picks) == list(range(filters.shape[3])):
        return image.inputs[0], filters[..., np.argsort(image.picks)]
    return image, filters


def _pool(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    require(len(shape) in (2, 3), _RANK)
    window = require(window_of(node, attribute(node, "kernel_shape", shape[1:]), shape[1:], result[1:]), _WINDOW)
    counts_padding = attribute(node, "count_include_pad")
    require(not (counts_padding and attribute(node, "ceil_mode") and window.padded), "it counts part of its padding")
    blind = any(max(own.before, own.after) >= own.size or (own.dilation > 1 and window.padded) for own in window)
    require(not blind, "a window might see nothing but padding")
    reduce = Reduce.MAX if "Max" in node.op_type else Reduce.MEAN if counts_padding else Reduce.MEAN_INSIDE
    view, is_column = images.view(node.inputs[0]), shape[2:] == (1,) and window.x.size == result[2] == 1
    if is_column and is_laid_out(view, extent_of(shape[:2], False), False):
        # Keras convolves a sequence as a row of pixels, and pools it as a column.
        return Pool(*_made(node, result[:2], False, view.tensor), window=Window(x=window.y), reduce=reduce)
    return Pool(*_made(node, result, False, images.image(node.inputs[0], False)), window=window, reduce=reduce)


def _reduce(images: Images, node: ir.Node, shape: Shape, _: Shape) -> Tensor:
    axes = sorted(axis % (len(shape) + 1) for axis in setting(node, "axes", 1) or ())
    if node.op_type != "ReduceMax" and (total := _total(images, node, shape, axes)):
        return total
    require(node.op_type != "ReduceSum", "it does not sum over the channels")
    channels_last = axes == list(range(1, len(shape)))
    of_pixels = channels_last or axes == list(range(2, len(shape) + 1))
    require(len(shape) in (2, 3) and of_pixels, "it reduces other axes than the pixels")
    view = images.view(node.inputs[0])  # its pixels may have been flattened
    same = view.channels_last == channels_last and view.tensor.extent.channels == shape[-1 if channels_last else 0]
    image = view.tensor if same else images.image(node.inputs[0], channels_last)
    reduce = Reduce.MAX if node.op_type == "ReduceMax" else Reduce.MEAN
    return Pool(*_made(node, image.extent[:1], True, image), window=_whole(image), reduce=reduce)


def _total(images: Images, node: ir.Node, shape: Shape, axes: list[int]) -> Total | None:
    """Over the channels, or over a whole sample."""
    view, count = images.view(node.inputs[0]), math.prod(shape[axis - 1] for axis in axes)
    last = axes == [len(shape)]
    of_channels = (last or axes == [1]) and is_laid_out(view, extent_of(shape, last), last)
    if not of_channels and axes != list(range(1, len(shape) + 1)):
        return None
    require(node.op_type == "ReduceMean" or not lengths.count([count]), "it sums a number of pixels that varies")
    extent = view.tensor.extent._replace(channels=1) if of_channels else Extent(1)
    return Total(node.outputs[0], extent, True, [view.tensor], gain=1 if node.op_type == "ReduceSum" else 1 / count)


def _gather(images: Images, node: ir.Node, shape: Shape, _: Shape) -> Tensor:
    return require(pick_of(node, images.view(node.inputs[0]), shape), "it does more than pick channels")


def _slice(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    """x[:, :, ::2, ::2] is a pool with a window of one pixel."""
    varying = [axis for axis, size in enumerate(shape, 1) if isinstance(size, lengths.Length)]
    require(all(cut(node, axis, len(shape) + 1) for axis in varying), "it crops an axis that varies")
    if pick := pick_of(node, images.view(node.inputs[0]), shape):
        return pick
    starts, axes, strides = setting(node, "starts", 1), setting(node, "axes", 3), setting(node, "steps", 4)
    why = "it does more than skip pixels or pick channels"
    require(len(shape) == 3 and axes and strides and not any(starts) and min(strides) > 0, why)
    along = {axis % 4: stride for axis, stride in zip(axes, strides, strict=True)}
    window = Window(Slide(stride=along.get(2, 1)), Slide(stride=along.get(3, 1)))
    require((shape[0], *window.outputs(*shape[1:])) == result, why)
    return Pool(*_made(node, result, False, images.image(node.inputs[0], False)), window=window, reduce=Reduce.MAX)


def _pad(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    rank, listed, mode = len(shape) + 1, setting(node, "pads", 1), attribute(node, "mode", "constant")
    border = Border.__members__.get(mode.upper())
    require(border is not None, f"its mode is {mode!r}")
    require(min(listed) >= 0, "it crops")
    require(rank in (3, 4), _RANK)
    axes = setting(node, "axes", 3) or range(rank)
    pads = {axis % rank: (listed[i], listed[len(axes) + i]) for i, axis in enumerate(axes)}
    channels_last = images.is_channels_last(node.inputs[0])
    sides = [pads.get(axis, (0, 0)) for axis in range(1, rank)]
    channels = sides.pop(-1 if channels_last else 0)
    pixels = Window(*[Slide()] * (2 - len(sides)), *(Slide(before=before, after=after) for before, after in sides))
    require(not (any(channels) and pixels.padded), "it pads both channels and pixels")
    fill, image = float(np.ravel(setting(node, "value", 2, 0.0))[0]), images.image(node.inputs[0], channels_last)
    if border:
        suits = not any(channels) and pixels.only_pads(Port(Encoding.FLOAT32, *image.extent), border)
        require(suits, "it repeats channels, or more than the image")
        return Bordered(*_made(node, result, channels_last, image), pixels=pixels, border=border)
    return Pad(*_made(node, result, channels_last, image), fill=fill, pixels=pixels, first_channel=channels[0])


def _concat(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    axis, given = attribute(node, "axis") % (len(shape) + 1), activations(node)
    channels_last = axis == len(shape) and any(map(images.is_channels_last, given))
    require(len(given) == len(node.inputs) <= MAX_INPUTS, f"it joins a constant, or more than {MAX_INPUTS} tensors")
    require(channels_last or axis == 1, "it joins along another axis than the channels")
    parts = [images.image(value, channels_last) for value in given]
    if any(isinstance(part, Pick) for part in parts):
        return picked(node.outputs[0], channels_last, channels_of(parts))
    return Concat(*_made(node, result, channels_last, *parts))


def _softmax(images: Images, node: ir.Node, shape: Shape, _: Shape) -> Tensor:
    if DIVIDES_BY in node.meta:
        return LineSoftmax(*_made(node, shape, False, images.image(node.inputs[0], False)), reduce=Reduce.MEAN)
    require(len(shape) == 1 and attribute(node, "axis", 1) in (1, -1), "it is not over the rows of a matrix")
    return Softmax(*_made(node, shape, True, images.image(node.inputs[0], True)))


def _paired(images: Images, node: ir.Node, shape: Shape, result: Shape) -> Tensor:
    """In the form that prepare/attention writes."""
    require(len(activations(node)) == 2, NO_MATRIX)

    def tokens(heads: ir.Value) -> Tensor:
        split = heads.producer()
        whole = split.inputs[0] if split and op_of(split) == "Reshape" else None
        sizes = dims(heads) or ()
        require(dims(whole) == (*sizes[:2], math.prod(sizes[2:])), NO_MATRIX)
        return images.image(whole, True)

    left, right = activations(node)
    letters, sizes = attribute(node, "equation").replace(",", "")[:8], (*(dims(left) or ()), *(dims(right) or ()))
    require(len(set(zip(letters, sizes, strict=True))) == len(set(letters)), "it broadcasts a tensor")
    if attribute(node, "equation") == SCORES:
        return Paired(*_made(node, result, False, tokens(left), tokens(right)), heads=shape[1], scores=True)
    made = _made(node, (result[0], math.prod(result[1:])), True, images.image(left, False), tokens(right))
    return Paired(*made, heads=shape[0], scores=False)


def _norm(images: Images, node: ir.Node, shape: Shape, _: Shape) -> Tensor:
    rows = [row for row in map(constant, node.inputs[1:]) if row is not None]
    require(attribute(node, "axis", -1) in (-1, len(shape)), "it is over more than the last axis")
    require(shape[-1] <= MAX_NORM_CHANNELS, f"it is over more than {MAX_NORM_CHANNELS} channels")
    require(all(row.shape in ((), (1,), shape[-1:]) for row in rows), _UNFIT)
    norm = Norm(attribute(node, "epsilon", 1e-5), centres=node.op_type == "LayerNormalization")
    steps: Steps = list(zip((Step.SCALE, Step.SHIFT), rows, strict=False))
    return Normed(*_made(node, shape, True, images.image(node.inputs[0], True)), norm=norm, steps=steps)


def _made(
    node: ir.Node, shape: Shape, channels_last: bool, *inputs: Tensor
) -> tuple[ir.Value, Extent, bool, list[Tensor]]:
    """What every kind of tensor begins with."""
    return node.outputs[0], extent_of(shape, channels_last), channels_last, list(inputs)


def _whole(image: Tensor) -> Window:
    return Window(Slide(image.extent.height), Slide(image.extent.width))


Readers = dict[str, Callable[[Any, ir.Node, Shape, Shape], Tensor]]
READERS: Readers = {
    **{"Concat": _concat, "Conv": _conv, "Gemm": _dense, "MatMul": _dense, "Pad": _pad, "Slice": _slice},
    "Gather": _gather,
    **dict.fromkeys(["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"], _pool),
    **dict.fromkeys(["ReduceMax", "ReduceMean", "ReduceSum"], _reduce),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    **{"ConvTranspose": _transposed, "Einsum": _paired},
    **dict.fromkeys(["DepthToSpace", "Resize", "Upsample"], _upsampled),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _norm),
}
