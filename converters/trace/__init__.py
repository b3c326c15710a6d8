"""Reads a simplified graph into `tensors`. A node that fits none of their kinds is the host's."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import attribute, constant, dims, is_elementwise, op_of, reads, setting
from bnnrt.converters.prepare.attention import MIX, SCORES
from bnnrt.converters.prepare.attention.scores import DIVIDES_BY
from bnnrt.converters.prepare.batch import batches
from bnnrt.converters.report import Verdict
from bnnrt.converters.trace.picks import pick_of
from bnnrt.converters.trace.readers import NO_MATRIX, READERS, Refusal, Shape, require
from bnnrt.converters.trace.tensors import (
    Extent,
    Gate,
    Linear,
    LineSoftmax,
    Map,
    Masked,
    Paired,
    Sum,
    Tensor,
    View,
    root_of,
    tensors_between,
)
from bnnrt.converters.trace.views import (
    broadcast_extent,
    extent_of,
    is_laid_out,
    likely_layout,
    per_channel,
    sample_shape,
    tells_sizes,
    transposed,
)
from bnnrt.core.layers import Array

UNKNOWN = "no layer of ours computes it"
_VARYING = Verdict("its channels vary, or it merges axes that vary", cure="Fix the sizes that vary with --shape.")
_COMPUTED = Verdict(
    "its weights or other parameters are computed from the input", cure="Make its weights and its bias constants."
)
_NO_LAYOUT = "its constants vary over the pixels"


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
        self.refusals: dict[ir.Node, Verdict] = {}  # why each of the other nodes is the host's
        self.layout_nodes: set[ir.Node] = set()
        self._sources: dict[tuple[ir.Value, Extent, bool], Tensor] = {}
        for node in graph:
            try:
                self._read(node)
            except Refusal as refusal:
                self.refusals[node] = refusal.verdict
                self._give_to_host(*reads(node))
        self._give_to_host(*graph.outputs)
        self.linears = [tensor for tensor in self.tensors.values() if isinstance(tensor, Linear)]

    def _read(self, node: ir.Node) -> None:
        op, given, result = op_of(node), graphs.activations(node), node.outputs[0]
        moves = op in graphs.RESHAPES or op == "Transpose"
        known = moves or is_elementwise(node) or op in READERS or op == "BatchNormalization"
        require(known, UNKNOWN)
        require(op != "Einsum" or attribute(node, "equation") in (SCORES, MIX), NO_MATRIX)
        require(given, "it reads only constants")
        if op not in ("Concat", "Einsum") and not is_elementwise(node):
            require(constant(node.inputs[0]) is None, "its weights are its first operand")
            require(len(given) == 1, _COMPUTED)
        shapes = [shape for value in (*given, result) if (shape := sample_shape(value))]
        require(len(shapes) > len(given), "the shape of a tensor is not known, or varies beyond the first axis")
        require(len({(dims(value) or ())[0] for value in (*given, result)}) == 1, "it changes the first axis")
        require(not any(y.uses() or y.is_graph_output() for y in node.outputs[1:]), "its second output is used")
        if not moves:
            tensor = READERS.get(op, Trace._elementwise)(self, node, shapes[0], shapes[-1])
        elif view := self._moved(node, given[0], shapes[0]):
            require(tells_sizes(shapes[-1], view.tensor.extent, view.channels_last), _VARYING)
            self.views[result] = view
            return self.layout_nodes.add(node)
        else:
            shuffle = pick_of(node, self.view(given[0]), shapes[0])
            tensor = require(shuffle, "it leaves the image neither channels-first nor last")
        require(tells_sizes(shapes[-1], tensor.extent, tensor.channels_last), _VARYING)
        self.tensors[node], self.views[result] = tensor, View(tensor, tensor.channels_last)
        for source in tensor.inputs:
            source.consumers.append(tensor)

    def _give_to_host(self, *values: ir.Value) -> None:
        for value in values:
            if value in self.views:
                self.views[value].tensor.consumers.append(None)

    def _source(self, value: ir.Value, extent: Extent, channels_last: bool) -> View:
        """The value as a new image. If it was a view of another, the two are joined only through the host's memory."""
        key = value, extent, channels_last
        require(tells_sizes(sample_shape(value) or (), extent, channels_last), _VARYING)
        if key not in self._sources:
            self._give_to_host(value)
            self._sources[key] = Tensor(value, extent, channels_last)
        return View(self._sources[key], channels_last)

    def view(self, value: ir.Value | None) -> View:
        shape = sample_shape(value)
        assert value is not None and shape
        if value not in self.views:
            self.views[value] = self._source(value, *likely_layout(value, shape))
        return self.views[value]

    def image(self, value: ir.Value | None, channels_last: bool) -> Tensor:
        """The image whose channels are the value's second axis, or its last."""
        view, shape = self.view(value), sample_shape(value)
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
            entries = {value for tensor in run for value in graphs.activations(tensor.node)} - {t.value for t in run}
            if len(entries) > 1 or any(isinstance(x, np.ndarray) and x.ndim for t in run for x in t.operands):
                return
            self.misplaced.update((tensor.node, Placement(extent, channels_last)) for tensor in run)
            if entries != {end.parent.value}:
                return
            end = end.parent

    def _placed_view(self, value: ir.Value, place: Placement) -> View:
        view = self.view(value)
        return view if is_laid_out(view, *place) else self._source(value, *place)

    def is_channels_last(self, value: ir.Value | None) -> bool:
        """Whether the value's last axis is the channels of the image that it views."""
        view, shape = self.view(value), sample_shape(value)
        assert shape
        return not is_laid_out(view, extent_of(shape, False), False) and is_laid_out(view, extent_of(shape, True), True)

    def _moved(self, node: ir.Node, x: ir.Value, shape: Shape) -> View | None:
        require(node.op_type != "Dropout" or not setting(node, "training_mode", 2), "it is in training mode")
        if node.op_type != "Transpose":
            return self.view(x)
        perm = attribute(node, "perm", [1])
        return transposed(self.view(x), shape, perm) if perm[0] == 0 else None

    def _elementwise(self, node: ir.Node, _: Shape, shape: Shape) -> Tensor:
        given, place = graphs.activations(node), self._placed.get(node)
        multiplies = node.op_type == "Mul" and len(given) == 2
        if multiplies and any(sample_shape(value) != shape for value in given):
            return self._gate(node, shape, *sorted(given, key=lambda value: sample_shape(value) != shape))
        if DIVIDES_BY in node.meta and isinstance(shares := self.view(given[0]).tensor, LineSoftmax):
            return LineSoftmax(node.outputs[0], shares.extent, False, list(shares.inputs), reduce=node.meta[DIVIDES_BY])
        if node.op_type == "Add" and (masked := self._masked(node, shape)):
            return masked
        require(all(sample_shape(value) == shape for value in given), "it broadcasts a tensor")
        require(not attribute(node, "training_mode"), "it is in training mode")
        views = [self._placed_view(value, place) if place else self.view(value) for value in given]
        extent, channels_last = views[0].tensor.extent, views[0].channels_last
        aligned = all(is_laid_out(view, extent, channels_last) for view in views)
        if aligned and len({root_of(view.tensor) for view in views}) == 1:
            return self._map(node, views, shape)
        if multiplies:
            return self._gate(node, shape, *sorted(given, key=lambda value: type(self.view(value).tensor) is Tensor))
        require(node.op_type in ("Add", "Sum") and len(given) == len(node.inputs) == 2, UNKNOWN)
        require(self._batches.get(given[0]) is self._batches.get(given[1]), "its operands have different batch axes")
        if not aligned:  # a guess at the layout of a value from the host gives way to a known one
            known = views[type(views[0].tensor) is Tensor]
            extent, channels_last = known.tensor.extent, known.channels_last
            views = [
                v if v is known else self._source(x, extent, channels_last) for x, v in zip(given, views, strict=True)
            ]
        return Sum(node.outputs[0], extent, channels_last, [view.tensor for view in views])

    def _masked(self, node: ir.Node, shape: Shape) -> Masked | None:
        x, *others = sorted(graphs.activations(node), key=lambda value: sample_shape(value) != shape)
        scores = root_of(self.views[x].tensor) if x in self.views else None
        if not (isinstance(scores, Paired) and scores.scores and others and scores.extent == sample_shape(x) == shape):
            return None
        own = sample_shape(others[0]) or ()
        if own == shape or len(own) != 3 or own[2] != shape[2] or self.views[x].channels_last:
            return None
        require(self._batches.get(x) is self._batches.get(others[0]), "its operands have different batch axes")
        mask = self._placed_view(others[0], Placement(Extent(*own), False))
        return Masked(node.outputs[0], scores.extent, False, [self.views[x].tensor, mask.tensor])

    def _gate(self, node: ir.Node, shape: Shape, x: ir.Value, factor: ir.Value) -> Gate:
        own, (image, channels_last) = sample_shape(factor) or (), self.view(x)
        require(sample_shape(x) == shape and len(own) == len(shape), "it broadcasts a tensor")
        require(self._batches.get(x) is self._batches.get(factor), "its operands have different batch axes")
        extent = require(broadcast_extent(own, self.view(x), shape), "its factor varies along only some pixels")
        inputs = [image, self._placed_view(factor, Placement(extent, channels_last)).tensor]
        return Gate(node.outputs[0], image.extent, channels_last, inputs)

    def _map(self, node: ir.Node, views: list[View], shape: Shape) -> Map:
        """The constants of a node with one input may go with the channels of another layout than that input's."""
        x = graphs.activations(node)[0]
        own = [View(Tensor(x, extent_of(shape, last), last), last) for last in (False, True) if len(views) == 1]
        own = [view for view in own if tells_sizes(shape, view.tensor.extent, view.channels_last)]
        options = ((view, _constants(node, view, shape)) for view in (views[0], *own))
        view, constants = require(next((pair for pair in options if pair[1] is not None), None), _NO_LAYOUT)
        layout = view.tensor.extent, view.channels_last
        inputs = [given.tensor for given in (views if view is views[0] else [self._source(x, *layout)])]
        remaining, parent = iter(inputs), _common_parent(inputs)
        operands = [
            constants[i] if constants and i in constants else next(remaining) if value else None
            for i, value in enumerate(node.inputs)
        ]
        root, depth = root_of(parent), _depth(parent) + 1
        return Map(node.outputs[0], *layout, inputs, operands=operands, root=root, parent=parent, depth=depth)


def _constants(node: ir.Node, view: View, shape: Shape) -> dict[int, Array] | None:
    """By their places among the inputs, if each is a scalar or has an entry for each of the view's channels."""
    constants = {}
    for index, array in enumerate(map(constant, node.inputs)):
        if array is not None:
            spread = array.reshape(-1, *[1] * (len(shape) - 1)) if node.op_type == "BatchNormalization" else array
            if (entries := per_channel(spread, view, shape)) is None:
                return None
            constants[index] = entries
    return constants


def _depth(tensor: Tensor) -> int:
    return tensor.depth if isinstance(tensor, Map) else 0


def _common_parent(tensors: list[Tensor]) -> Tensor:
    candidates = set(tensors)
    while len(candidates) > 1:
        deepest = max(candidates, key=_depth)
        assert isinstance(deepest, Map)
        candidates = candidates - {deepest} | {deepest.parent}
    return candidates.pop()
