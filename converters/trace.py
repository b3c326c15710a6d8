"""Reads a simplified graph into `tensors`. A node that fits none of their kinds is the host's."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters.batch import batches
from bnnrt.converters.graphs import (
    ELEMENTWISE,
    RESHAPES,
    activations,
    attribute,
    constant,
    dims,
    input_at,
    is_elementwise,
    op_of,
    reads,
    setting,
)
from bnnrt.converters.tensors import (
    Concat,
    Extent,
    Linear,
    Map,
    Pad,
    Pool,
    Softmax,
    Sum,
    Tensor,
    View,
    root_of,
    tensors_between,
)
from bnnrt.converters.views import extent_of, is_laid_out, likely_layout, per_channel, sample_shape, transposed
from bnnrt.converters.windows import window_of
from bnnrt.layers import MAX_INPUTS, UNIT_WINDOW, Array, Reduce, Slide, Window

Shape = tuple[int, ...]


class Placement(NamedTuple):
    """The layout in which an elementwise node is to read its inputs: the one that the layer after it needs."""

    extent: Extent
    channels_last: bool


class Trace:
    def __init__(self, graph: ir.Graph, placed: Mapping[ir.Node, Placement] = {}) -> None:
        """`placed` is what an earlier trace of the graph found `misplaced`."""
        self.graph, self._placed, self._batches = graph, placed, batches(graph)
        self.misplaced: dict[ir.Node, Placement] = {}
        self.opset = graph.opset_imports[""]
        self.views: dict[ir.Value, View] = {}
        self.tensors: dict[ir.Node, Tensor] = {}  # in the graph's order
        self.layout_nodes: set[ir.Node] = set()
        self._sources: dict[tuple[ir.Value, Extent, bool], Tensor] = {}
        for node in graph:
            if not self._read(node):
                self._give_to_host(*reads(node))
        self._give_to_host(*graph.outputs)

    def _read(self, node: ir.Node) -> bool:
        op, given, result = op_of(node), activations(node), node.outputs[0]
        shapes = [shape for value in (*given, result) if (shape := sample_shape(value))]
        leading = {(dims(value) or (None,))[0] for value in (*given, result)}
        more_outputs = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if not given or len(shapes) <= len(given) or len(leading) > 1 or more_outputs:
            return False
        if op in RESHAPES or op == "Transpose":
            return self._layout(node, given, shapes[0])
        reader = Trace._elementwise if is_elementwise(node) else _READERS.get(op)
        if reader is None or (op not in ELEMENTWISE and op != "Concat" and given != [node.inputs[0]]):
            return False
        tensor = reader(self, node, shapes[0], shapes[-1])
        if tensor is None:
            return False
        self.tensors[node], self.views[result] = tensor, View(tensor, tensor.channels_last)
        for source in tensor.inputs:
            source.consumers.append(tensor)
        return True

    def _give_to_host(self, *values: ir.Value) -> None:
        for value in values:
            if value in self.views:
                self.views[value].tensor.consumers.append(None)

    def _source(self, value: ir.Value, extent: Extent, channels_last: bool) -> View:
        """The value as a new image. If it was a view of another, the two are joined only through the host's memory."""
        key = value, extent, channels_last
        if key not in self._sources:
            self._give_to_host(value)
            self._sources[key] = Tensor(value, extent, channels_last)
        return View(self._sources[key], channels_last)

    def _view(self, value: ir.Value | None) -> View:
        shape = sample_shape(value)
        assert value is not None and shape
        if value not in self.views:
            self.views[value] = self._source(value, *likely_layout(value, shape))
        return self.views[value]

    def _image(self, value: ir.Value | None, channels_last: bool) -> Tensor:
        """The image whose channels are the value's second axis, or its last."""
        view, shape = self._view(value), sample_shape(value)
        assert value is not None and shape
        extent = extent_of(shape, channels_last)
        if is_laid_out(view, extent, channels_last):
            return view.tensor
        if view.tensor.value is value:
            self._note_misplaced(view.tensor, extent, channels_last)
        return self._source(value, extent, channels_last).tensor

    def _note_misplaced(self, end: Tensor, extent: Extent, channels_last: bool) -> None:
        """A sign whose constants are scalars suits any layout, and in its reader's it needs no bits unpacked."""
        while isinstance(end, Map):
            run = [tensor for tensor in tensors_between(end.parent, end) if isinstance(tensor, Map)]
            entries = {value for tensor in run for value in activations(tensor.node)} - {t.value for t in run}
            if len(entries) > 1 or any(isinstance(x, np.ndarray) and x.ndim for t in run for x in t.operands):
                return
            self.misplaced.update((tensor.node, Placement(extent, channels_last)) for tensor in run)
            if entries != {end.parent.value}:
                return
            end = end.parent

    def _placed_view(self, value: ir.Value, place: Placement) -> View:
        view = self._view(value)
        return view if is_laid_out(view, *place) else self._source(value, *place)

    def _order(self, value: ir.Value | None) -> bool:
        """Whether the value's last axis is the channels of the image that it views."""
        view, shape = self._view(value), sample_shape(value)
        assert shape
        return not is_laid_out(view, extent_of(shape, False), False) and is_laid_out(view, extent_of(shape, True), True)

    def _layout(self, node: ir.Node, given: list[ir.Value], shape: Shape) -> bool:
        if given != [node.inputs[0]] or (node.op_type == "Dropout" and setting(node, "training_mode", 2)):
            return False
        view: View | None = self._view(given[0])
        if view and node.op_type == "Transpose":
            perm = attribute(node, "perm", [1])
            view = transposed(view, shape, perm) if perm[0] == 0 else None
        if view:
            self.views[node.outputs[0]] = view
            self.layout_nodes.add(node)
        return view is not None

    def _elementwise(self, node: ir.Node, _: Shape, shape: Shape) -> Tensor | None:
        given, result = activations(node), node.outputs[0]
        if any(sample_shape(value) != shape for value in given) or attribute(node, "training_mode"):
            return None
        place = self._placed.get(node)
        views = [self._placed_view(value, place) if place else self._view(value) for value in given]
        extent, channels_last = views[0].tensor.extent, views[0].channels_last
        aligned = all(is_laid_out(view, extent, channels_last) for view in views)
        if aligned and len({root_of(view.tensor) for view in views}) == 1:
            mapped = self._map(node, views, shape)
            if mapped is None and len(given) == 1:  # its constants may yet go with the channels of another layout
                mapped = next(
                    filter(None, (self._map(node, [view], shape, given[0]) for view in _own_layouts(given[0], shape))),
                    None,
                )
            return mapped
        if node.op_type not in ("Add", "Sum") or len(given) != 2 or len(node.inputs) != 2:
            return None
        if self._batches.get(given[0]) is not self._batches.get(given[1]):
            return None
        if not aligned:  # a guess at the layout of a value from the host gives way to a known one
            known = views[type(views[0].tensor) is Tensor]
            extent, channels_last = known.tensor.extent, known.channels_last
            views = [
                v if v is known else self._source(x, extent, channels_last) for x, v in zip(given, views, strict=True)
            ]
        return Sum(result, extent, channels_last, [view.tensor for view in views])

    def _map(self, node: ir.Node, views: list[View], shape: Shape, anew: ir.Value | None = None) -> Map | None:
        constants: dict[int, Array] = {}
        for index, value in enumerate(node.inputs):
            if (array := constant(value)) is not None:
                if node.op_type == "BatchNormalization":
                    array = array.reshape(-1, *[1] * (len(shape) - 1))
                if (entries := per_channel(array, views[0], shape)) is None:
                    return None
                constants[index] = entries
        extent, channels_last = views[0].tensor.extent, views[0].channels_last
        inputs = [view.tensor for view in ([self._source(anew, extent, channels_last)] if anew else views)]
        remaining = iter(inputs)
        operands = [
            constants[i] if i in constants else next(remaining) if value else None
            for i, value in enumerate(node.inputs)
        ]
        parent = _common_parent(inputs)
        return Map(
            node.outputs[0],
            extent,
            channels_last,
            inputs,
            operands=operands,
            root=root_of(parent),
            parent=parent,
            depth=_depth(parent) + 1,
        )

    def _conv(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        weights, bias = constant(node.inputs[1]), constant(input_at(node, 2))
        assert weights is not None
        groups = attribute(node, "group", 1)
        if len(shape) not in (2, 3) or weights.shape[1] * groups != shape[0] or len(weights) % groups:
            return None
        if (bias is not None and bias.shape != result[:1]) or not (
            window := window_of(node, weights.shape[2:], shape[1:], result[1:])
        ):
            return None
        filters = weights.reshape(*weights.shape[:2], window.y.size, window.x.size).transpose(0, 2, 3, 1)
        image, bias = self._image(node.inputs[0], False), np.zeros(result[0], weights.dtype) if bias is None else bias
        return Linear(
            node.outputs[0],
            extent_of(result, False),
            False,
            [image],
            weights=filters,
            window=window,
            groups=groups,
            bias=bias,
        )

    def _dense(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        weights, added = constant(node.inputs[1]), constant(input_at(node, 2))
        assert weights is not None
        if weights.ndim != 2 or attribute(node, "transA") or (added is not None and added.size not in (1, result[-1])):
            return None
        if added is not None and added.ndim == 2 and len(added) > 1:
            return None
        rows = weights if attribute(node, "transB") else weights.T
        if rows.shape[1] != shape[-1]:
            return None
        if len(shape) == 1:  # a flattened image: the filter covers all of it
            image, channels_last = self._view(node.inputs[0])
            channels, height, width = image.extent
            window = Window(Slide(height), Slide(width))
            filters = (
                rows.reshape(-1, height, width, channels)
                if channels_last
                else rows.reshape(-1, *image.extent).transpose(0, 2, 3, 1)
            )
        else:
            image, window, filters = self._image(node.inputs[0], True), UNIT_WINDOW, rows[:, None, None]
        bias = np.zeros(len(rows), np.float32) + (
            0 if added is None else np.float32(attribute(node, "beta", 1.0)) * added.ravel()
        )
        return Linear(
            node.outputs[0],
            extent_of(result, True),
            True,
            [image],
            weights=filters,
            window=window,
            gain=attribute(node, "alpha", 1.0),
            bias=bias,
        )

    def _pool(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        if len(shape) not in (2, 3):
            return None
        window = window_of(node, attribute(node, "kernel_shape", shape[1:]), shape[1:], result[1:])
        counts_padding = attribute(node, "count_include_pad")
        if window is None or (counts_padding and attribute(node, "ceil_mode") and window.padded):
            return None
        if any(
            max(slide.before, slide.after) >= slide.size or (slide.dilation > 1 and window.padded) for slide in window
        ):
            return None  # a window might see nothing but padding
        reduce = Reduce.MAX if "Max" in node.op_type else Reduce.MEAN if counts_padding else Reduce.MEAN_INSIDE
        view = self._view(node.inputs[0])
        if (
            shape[2:] == (1,)
            and window.x.size == result[2] == 1
            and is_laid_out(view, extent_of(shape[:2], False), False)
        ):
            # Keras convolves a sequence as a row of pixels, and pools it as a column.
            image, window, result = view.tensor, Window(x=window.y), result[:2]
        else:
            image = self._image(node.inputs[0], False)
        return Pool(node.outputs[0], extent_of(result, False), False, [image], window=window, reduce=reduce)

    def _reduce(self, node: ir.Node, shape: Shape, _: Shape) -> Tensor | None:
        axes = sorted(axis % (len(shape) + 1) for axis in setting(node, "axes", 1) or ())
        channels_last = axes == list(range(1, len(shape)))
        if len(shape) not in (2, 3) or not (channels_last or axes == list(range(2, len(shape) + 1))):
            return None
        image = self._image(node.inputs[0], channels_last)
        window = Window(Slide(image.extent.height), Slide(image.extent.width))
        reduce = Reduce.MAX if node.op_type == "ReduceMax" else Reduce.MEAN
        return Pool(node.outputs[0], Extent(image.extent.channels), True, [image], window=window, reduce=reduce)

    def _slice(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        """x[:, :, ::2, ::2] is a pool with a window of one pixel."""
        starts, axes, steps = setting(node, "starts", 1), setting(node, "axes", 3), setting(node, "steps", 4)
        if len(shape) != 3 or not axes or not steps or any(starts) or min(steps) < 1:
            return None
        strides = {axis % 4: step for axis, step in zip(axes, steps, strict=True)}
        window = Window(Slide(stride=strides.get(2, 1)), Slide(stride=strides.get(3, 1)))
        if (shape[0], *window.outputs(*shape[1:])) != result:
            return None
        return Pool(
            node.outputs[0],
            Extent(*result),
            False,
            [self._image(node.inputs[0], False)],
            window=window,
            reduce=Reduce.MAX,
        )

    def _pad(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        rank, listed = len(shape) + 1, setting(node, "pads", 1)
        if attribute(node, "mode", "constant") != "constant" or min(listed) < 0 or rank not in (3, 4):
            return None
        axes = setting(node, "axes", 3) or range(rank)
        pads = {axis % rank: (listed[i], listed[len(axes) + i]) for i, axis in enumerate(axes)}
        channels_last = self._order(node.inputs[0])
        sides = [pads.get(axis, (0, 0)) for axis in range(1, rank)]
        channels = sides.pop(-1 if channels_last else 0)
        pixels = Window(*[Slide()] * (2 - len(sides)), *(Slide(before=before, after=after) for before, after in sides))
        if any(channels) and pixels.padded:
            return None
        fill, image = float(np.ravel(setting(node, "value", 2, 0.0))[0]), self._image(node.inputs[0], channels_last)
        return Pad(
            node.outputs[0],
            extent_of(result, channels_last),
            channels_last,
            [image],
            fill=fill,
            pixels=pixels,
            first_channel=channels[0],
        )

    def _concat(self, node: ir.Node, shape: Shape, result: Shape) -> Tensor | None:
        axis = attribute(node, "axis") % (len(shape) + 1)
        channels_last = axis == len(shape) and any(map(self._order, activations(node)))
        if (
            len(activations(node)) < len(node.inputs)
            or len(node.inputs) > MAX_INPUTS
            or not (channels_last or axis == 1)
        ):
            return None
        images = [self._image(value, channels_last) for value in node.inputs]
        return Concat(node.outputs[0], extent_of(result, channels_last), channels_last, images)

    def _softmax(self, node: ir.Node, shape: Shape, _: Shape) -> Tensor | None:
        if len(shape) != 1 or attribute(node, "axis", 1) not in (1, -1):
            return None
        return Softmax(node.outputs[0], Extent(*shape), True, [self._image(node.inputs[0], True)])


_READERS: dict[str, Callable[[Trace, ir.Node, Shape, Shape], Tensor | None]] = {
    "BatchNormalization": Trace._elementwise,
    "Conv": Trace._conv,
    **dict.fromkeys(["Gemm", "MatMul"], Trace._dense),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"], Trace._pool),
    **dict.fromkeys(["ReduceMax", "ReduceMean"], Trace._reduce),
    "Slice": Trace._slice,
    "Pad": Trace._pad,
    "Concat": Trace._concat,
    **dict.fromkeys(["LogSoftmax", "Softmax"], Trace._softmax),
}


def _own_layouts(value: ir.Value, shape: Shape) -> list[View]:
    return [View(Tensor(value, extent_of(shape, last), last), last) for last in (False, True)]


def _depth(tensor: Tensor) -> int:
    return tensor.depth if isinstance(tensor, Map) else 0


def _common_parent(tensors: list[Tensor]) -> Tensor:
    candidates = set(tensors)
    while len(candidates) > 1:
        deepest = max(candidates, key=_depth)
        assert isinstance(deepest, Map)
        candidates = candidates - {deepest} | {deepest.parent}
    return candidates.pop()
