"""One pass that infers every shape, lowers QONNX, and evaluates whatever does not depend on the data.

Shapes are inferred with `ANY_BATCH` as the batch. Tensors computed from shapes are followed by value: those that hold
no multiple of it are constants, and the rest only serve to infer the shapes of Reshape, Expand and the like.

Quantised weights are evaluated too, but their nodes stay. A host that finds float weights between DequantizeLinear and
QuantizeLinear quantises them anew, to other numbers.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import attribute, constant, dims, op_of, reads, varies
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.converters.graph.infer import infer
from bnnrt.converters.prepare import qonnx, stand_ins
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array
from bnnrt.core.nodes import initializer
from bnnrt.core.progress import track

# Constants may hold this many elements at once, beyond eight times those that the file stores.
SPARE_ELEMENTS = 1 << 27
_SHAPE_ELEMENTS = 64  # a larger tensor is not a shape
_MOVES = graphs.RESHAPES | {"Cast", "Concat", "Gather", "Slice", "Split"}
_NOT_CONSTANT = (*graphs.RANDOM, "If", "Loop", "Scan", "Sequence", "Optional")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


class _FromShape(NamedTuple):
    array: Array
    moved_only: bool  # no arithmetic has mixed the batch into its elements


class Folder:
    def __init__(self, graph: ir.Graph, only: Container[str] | None = None) -> None:
        """Given `only`, it rewrites QONNX and those ops, and no other node that reads data."""
        self._graph, self._opset, self._only = graph, graph.opset_imports[""], only
        self._from_shape: dict[ir.Value, _FromShape] = {}
        self._seeds: dict[ir.Value, Array] = {}  # tensors that broadcast a constant over the batch
        self._held = sum(math.prod(dims(value) or ()) for value in graph.initializers.values())
        self._limit = 8 * self._held + SPARE_ELEMENTS

    def run(self) -> None:
        for node in track(list(self._graph), "Folding constants", len(self._graph)):
            self._visit(node)

    def infer(self) -> None:
        for node in self._graph:
            self._infer(node)

    def run_on_constants(self) -> None:
        """Leaves every node that reads data as it is written."""
        for node in list(self._graph):
            fixed = op_of(node) and not node.op_type.startswith(_NOT_CONSTANT)
            if fixed and not graphs.activations(node):
                self._infer(node)
                self._fold(node)

    def _visit(self, node: ir.Node) -> None:
        self._infer(node)
        if plainer := self._stand_ins(node):
            for stand_in in plainer:
                self._visit(stand_in)
            return
        op, inputs = op_of(node), [value for value in node.inputs if value is not None]
        if not op or op.startswith(_NOT_CONSTANT):
            return
        if op in ("Shape", "Size"):
            self._follow_shape(node)
        elif all(value.const_value is not None for value in inputs):
            self._fold(node)
        elif all(value.const_value is not None or value in self._from_shape for value in inputs):
            self._follow_arithmetic(node)
        elif self._only is not None:
            return
        elif op in graphs.ELEMENTWISE:
            self._shrink_broadcasts(node)
        elif op == "Reshape" and node.inputs[1] in self._from_shape:
            shape = dims(node.outputs[0])
            if shape and sum(map(varies, shape)) == 1:
                self._set_input(node, 1, np.array([-1 if varies(size) else size for size in shape], np.int64))

    def _stand_ins(self, node: ir.Node) -> list[ir.Node]:
        """Replaces the node with plainer ones, if it has such a form."""
        if qonnx.is_quantiser(node):
            return qonnx.lower(node)
        if self._only is not None and op_of(node) not in self._only:
            return []
        if op_of(node) == "Concat" and (padding := self._zero_padding(node)):
            (x, pads), build = padding, graphs.Builder(node)
            old = self._opset < 11
            return build.finish(build.op("Pad", x, pads=pads) if old else build.op("Pad", x, np.array(pads, np.int64)))
        return stand_ins.replace(node)

    def _zero_padding(self, node: ir.Node) -> tuple[ir.Value, list[int]] | None:
        """The tensor and pads of a Concat that only adds zeros to one tensor."""
        fills = [self._seeds.get(value, constant(value)) for value in node.inputs if value is not None]
        shapes = [shape for value in node.inputs if (shape := dims(value))]
        data = [index for index, fill in enumerate(fills) if fill is None]
        zeros = (fill.dtype.kind == "f" and not fill.any() for fill in fills if fill is not None)
        if len(data) != 1 or len(shapes) != len(fills) or not all(zeros):
            return None
        rank, x = len(shapes[0]), node.inputs[data[0]]
        axis, pads = attribute(node, "axis") % rank, [0] * 2 * rank
        pads[axis] = sum(shape[axis] for shape in shapes[: data[0]])
        pads[rank + axis] = sum(shape[axis] for shape in shapes[data[0] + 1 :])
        return (x, pads) if axis and x is not None else None

    def _known(self, value: ir.Value | None) -> Array | None:
        return self._from_shape[value].array if value in self._from_shape else constant(value)

    def _infer(self, node: ir.Node) -> None:
        known = {
            str(value.name): array
            for value in reads(node)
            if (array := self._known(value)) is not None and array.size <= _SHAPE_ELEMENTS and value.graph is node.graph
        }
        inferred = infer(node, known, self._opset)
        batched = any(varies(size) for value in reads(node) for size in dims(value) or ())
        for value in node.outputs:
            if value.name in inferred:
                value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name]) or value.type
                if (found := ir.serde.deserialize_type_proto_for_shape(inferred[value.name])) is not None:
                    value.shape = found
            shape = dims(value)
            if shape and batched and op_of(node) not in ("Shape", "Size") and not _trustworthy(shape):
                value.shape = ir.Shape([None] * len(shape))

    def _fold(self, node: ir.Node) -> None:
        shapes = [dims(value) for value in node.outputs]
        if None in shapes:
            return
        elements = sum(math.prod(shape or ()) for shape in shapes)
        if node.op_type == "Constant":
            self._limit += 8 * elements
        if self._held + elements > self._limit:
            raise BnnrtError(
                f"{node.op_type} {node.name!r} would make a constant of {elements:,} elements; constants may hold "
                f"{SPARE_ELEMENTS:,} beyond 8 times those in the file"
            )
        try:
            stored = attribute(node, "value") if node.op_type == "Constant" else None
            inputs = [constant(value) for value in node.inputs]
            arrays = evaluate(node, inputs, self._opset) if stored is None else [stored.numpy()]
        except CannotEvaluate:
            return
        if _is_quantised(node):
            for value, array in zip(node.outputs, arrays, strict=True):
                value.const_value = ir.tensor(array)
            self._held += elements
        else:
            self._make_constant(node, arrays)

    def _follow_shape(self, node: ir.Node) -> None:
        if (shape := dims(node.inputs[0])) is not None:
            start, end = attribute(node, "start"), attribute(node, "end")
            sizes = math.prod(shape) if node.op_type == "Size" else shape[start:end]
            self._learn(node, [np.array(sizes, np.int64)], moved_only=True)

    def _follow_arithmetic(self, node: ir.Node) -> None:
        if node.op_type == "ConstantOfShape":
            fill = attribute(node, "value")
            self._seeds[node.outputs[0]] = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
        elif node.op_type == "Expand" and (seed := constant(node.inputs[0])) is not None:
            self._seeds[node.outputs[0]] = seed
        elif all((shape := dims(value)) is not None and math.prod(shape) <= _SHAPE_ELEMENTS for value in node.outputs):
            try:
                arrays = evaluate(node, [self._known(value) for value in node.inputs], self._opset)
            except CannotEvaluate:
                return
            moved = all(self._from_shape[value].moved_only for value in node.inputs if value in self._from_shape)
            self._learn(node, arrays, moved and node.op_type in _MOVES and arrays[0].dtype.kind == "i")

    def _learn(self, node: ir.Node, arrays: list[Array], moved_only: bool) -> None:
        if moved_only and not any(varies(size) for array in arrays for size in array.ravel().tolist()):
            self._make_constant(node, arrays)
        else:
            self._from_shape.update(zip(node.outputs, (_FromShape(array, moved_only) for array in arrays), strict=True))

    def _shrink_broadcasts(self, node: ir.Node) -> None:
        """Undoes `expand_as` and `ones_like`, where another operand gives the result its shape anyway."""
        seeds = [self._seeds.get(value, constant(value)) if value is not None else None for value in node.inputs]
        data = [value for value, seed in zip(node.inputs, seeds, strict=True) if value is not None and seed is None]
        if not data:
            try:
                (self._seeds[node.outputs[0]],) = evaluate(node, seeds, self._opset)
            except CannotEvaluate:
                return
        elif (shape := dims(node.outputs[0])) is not None and shape in map(dims, data):
            for index, (value, seed) in enumerate(zip(node.inputs, seeds, strict=True)):
                if seed is not None and ((small := _unbroadcast(seed)).size < seed.size or value in self._seeds):
                    self._set_input(node, index, small)

    def _set_input(self, node: ir.Node, index: int, array: Array) -> None:
        old = node.inputs[index]
        node.replace_input_with(index, initializer(self._graph, f"{node.outputs[0].name}/input.{index}", array))
        self._held += array.size
        self._drop_if_unused(old)

    def _make_constant(self, node: ir.Node, arrays: list[Array]) -> None:
        inputs, stays = set(node.inputs), any(value.is_graph_output() for value in node.outputs)
        for value, array in zip(node.outputs, arrays, strict=True):
            folded = initializer(self._graph, f"{value.name}/constant" if stays else str(value.name), array)
            for use in value.uses():
                use.node.replace_input_with(use.idx, folded)
            self._held += array.size
        if stays:
            return
        self._graph.remove(node, safe=True)
        for unused in inputs:
            self._drop_if_unused(unused)

    def _drop_if_unused(self, value: ir.Value | None) -> None:
        if value is not None and value.is_initializer() and not value.uses() and not value.is_graph_output():
            self._held -= math.prod(dims(value) or ())
            del self._graph.initializers[str(value.name)]


def _is_quantised(node: ir.Node) -> bool:
    """For a node of constants: whether it is a quantiser, clips the integers for one, or follows one."""
    clips = node.op_type == "Clip" and any(op_of(reader) in _QUANTISERS for reader in node.successors())
    return clips or node.op_type in _QUANTISERS or any(value.producer() for value in reads(node))


def _trustworthy(shape: tuple[int, ...]) -> bool:
    """Whether a shape derived from a varying batch holds for every batch, unlike those of x[:5] or x[1:]."""
    return any(map(varies, shape)) and not any(size > graphs.ANY_BATCH // 4 and not varies(size) for size in shape)


def _unbroadcast(array: Array) -> Array:
    for axis in range(array.ndim):
        first = array.take([0], axis) if array.size else array
        if (array == first).all():
            array = first
    return array
