"""One pass that infers every shape, lowers QONNX, and evaluates whatever does not depend on the data.

Shapes are inferred with `ANY_BATCH` as the batch. Tensors computed from shapes are followed by value: those that hold
no multiple of it are constants, and the rest only serve to infer the shapes of Reshape, Expand and the like. Where
other axes vary, all this is done at each of their probes, and a constant must be the same at all of them.

Quantised weights are evaluated too, but their nodes stay. A host that finds float weights between DequantizeLinear and
QuantizeLinear quantises them anew, to other numbers.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import attribute, constant, dims, lengths, op_of, reads, varies
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.converters.graph.infer import infer, infer_at
from bnnrt.converters.prepare import probes, qonnx, stand_ins
from bnnrt.converters.prepare.batch import HOLDS_BATCH
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array
from bnnrt.core.nodes import initializer
from bnnrt.core.progress import track

# Constants may hold this many elements at once, beyond eight times those that the file stores.
SPARE_ELEMENTS = 1 << 27
UNSURE = "unsure"  # a key of `Value.meta`: an axis may be the same at every probe, but not at every size
_SHAPE_ELEMENTS = 64  # a larger tensor is not a shape
_MOVES = graphs.RESHAPES | {"Cast", "Concat", "Gather", "Slice", "Split"}
_NOT_CONSTANT = (*graphs.RANDOM, "If", "Loop", "Scan", "Sequence", "Optional")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


class _FromShape(NamedTuple):
    arrays: list[Array]  # at each probe
    moved_only: bool  # no arithmetic has mixed the batch into its elements


class Folder:
    def __init__(self, graph: ir.Graph, only: Container[str] | None = None) -> None:
        """Given `only`, it rewrites QONNX and those ops, and no other node that reads data."""
        self._graph, self._opset, self._only = graph, graph.opset_imports[""], only
        self._probes = lengths.probes_of(size for value in graph.inputs for size in dims(value) or ())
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
        if unsure := _hides_length(node) or any(UNSURE in value.meta for value in reads(node)):
            for value in node.outputs:
                value.meta[UNSURE] = True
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
        elif self._only is not None or unsure:
            return
        elif op in graphs.ELEMENTWISE:
            self._shrink_broadcasts(node)
        elif op == "Reshape" and node.inputs[1] in self._from_shape:
            shape = dims(node.outputs[0]) or ()
            loose = any(map(varies, shape)) or lengths.count(shape)
            if loose and (target := graphs.reshape_target(dims(node.inputs[0]) or (), shape)) is not None:
                self._set_input(node, 1, target)
                if 0 in target:
                    node.attributes.pop("allowzero", None)

    def _stand_ins(self, node: ir.Node) -> list[ir.Node]:
        """Replaces the node with plainer ones, if it has such a form."""
        if qonnx.is_quantiser(node):
            return qonnx.lower(node)
        if self._only is not None and op_of(node) not in self._only:
            return []
        if UNSURE in node.outputs[0].meta and op_of(node) not in ("CastLike", "Einsum"):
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
        return (x, pads) if axis and x is not None and not lengths.count(pads) else None

    def _known(self, value: ir.Value | None, probe: int) -> Array | None:
        return self._from_shape[value].arrays[probe] if value in self._from_shape else constant(value)

    def _infer(self, node: ir.Node) -> None:
        given = list(reads(node))
        probed = any(value in self._from_shape or lengths.count(dims(value) or ()) for value in given)
        if probed and len(self._probes) > 1:
            found = [infer_at(probe, node, self._known_to(node, probe), self._opset) for probe in self._probes]
            _require_fit(node, found)
        else:
            found = [infer(node, self._known_to(node, 0), self._opset)]
        batched = any(varies(size) for value in given for size in dims(value) or ())
        for value in node.outputs:
            if types := [own[str(value.name)] for own in found if own and value.name in own]:
                value.type = ir.serde.deserialize_type_proto_for_type(types[0]) or value.type
                if (shape := _joined(types)) is not None:
                    value.shape = shape
            sizes = dims(value)
            if sizes and batched and op_of(node) not in ("Shape", "Size") and not _trustworthy(sizes):
                value.shape = ir.Shape([None] * len(sizes))

    def _known_to(self, node: ir.Node, probe: int) -> dict[str, Array]:
        arrays = ((value, self._known(value, probe)) for value in reads(node) if value.graph is node.graph)
        return {str(value.name): own for value, own in arrays if own is not None and own.size <= _SHAPE_ELEMENTS}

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
            sizes = [[lengths.at(size, probe) for size in shape] for probe in self._probes]
            arrays = [np.array(math.prod(own) if node.op_type == "Size" else own[start:end], np.int64) for own in sizes]
            self._learn(node, [[array] for array in arrays], moved_only=True)

    def _follow_arithmetic(self, node: ir.Node) -> None:
        if node.op_type == "ConstantOfShape":
            fill = attribute(node, "value")
            self._seeds[node.outputs[0]] = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
        elif node.op_type == "Expand" and (seed := constant(node.inputs[0])) is not None:
            self._seeds[node.outputs[0]] = seed
        elif all(map(_may_be_shape, node.outputs)):
            try:
                given = ([self._known(value, probe) for value in node.inputs] for probe in self._probes)
                results = [evaluate(node, arrays, self._opset) for arrays in given]
            except CannotEvaluate:
                return
            moved = all(self._from_shape[value].moved_only for value in node.inputs if value in self._from_shape)
            self._learn(node, results, moved and node.op_type in _MOVES and results[0][0].dtype.kind == "i")

    def _learn(self, node: ir.Node, results: list[list[Array]], moved_only: bool) -> None:
        """`results` are the node's at each probe."""
        if moved_only:
            holds_batch = any(varies(size) for array in results[0] for size in array.ravel().tolist())
        else:
            holds_batch = any(value.meta.get(HOLDS_BATCH) for value in reads(node))
        sure = UNSURE not in node.outputs[0].meta
        if (
            moved_only
            and sure
            and not holds_batch
            and all(all(map(np.array_equal, own, results[0])) for own in results)
        ):
            return self._make_constant(node, results[0])
        for value, *arrays in zip(node.outputs, *results, strict=True):
            self._from_shape[value] = _FromShape(arrays, moved_only)
            if len(results) > 1:
                value.meta[HOLDS_BATCH] = holds_batch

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


def _hides_length(node: ir.Node) -> bool:
    """`x[:, :4]` is shorter than 4 if x is, and what is padded to at least a minute may be longer."""
    if op_of(node) not in ("Pad", "Slice"):
        return False
    axes = zip(dims(node.inputs[0]) or (), dims(node.outputs[0]) or (), strict=False)
    return any(lengths.count([before]) > lengths.count([after]) and after > 1 for before, after in axes)


def _may_be_shape(value: ir.Value) -> bool:
    shape = dims(value)
    return shape is not None and not lengths.count(shape) and math.prod(shape) <= _SHAPE_ELEMENTS


def _joined(types: list[onnx.TypeProto]) -> ir.Shape | None:
    """From a tensor's type at each probe."""
    shapes = list(map(ir.serde.deserialize_type_proto_for_shape, types))
    if len(shapes) == 1 or any(shape is None for shape in shapes):
        return shapes[0] if len(shapes) == 1 else None
    axes = zip(*map(lengths.sizes_in, shapes), strict=True)
    return lengths.shape_of(None if None in own else lengths.length(own) for own in axes)


def _require_fit(node: ir.Node, found: list[dict[str, onnx.TypeProto] | None]) -> None:
    """A probe is also dropped where it makes one pixel of an axis that varies, since that would fit any layout."""
    name = str(node.outputs[0].name)
    shapes = [lengths.sizes_in(_joined([own[name]])) if own and name in own else [] for own in found]
    misfits = [probe for probe, own in enumerate(found) if own is None or not probes.takes(node, probe, shapes[probe])]
    misfits = misfits or [probe for probe, shape in enumerate(shapes) if len(shape) < max(map(len, shapes))]
    for sizes in () if misfits else zip(*shapes, strict=True):
        sound = [size is not None and size > 1 and (size <= graphs.ANY_BATCH // 4 or varies(size)) for size in sizes]
        if len(set(sizes)) > 1 and any(sound):
            misfits += [probe for probe, own in enumerate(sound) if not own]
    if misfits:
        raise probes.Misfit(node, misfits)


def _trustworthy(shape: tuple[int, ...]) -> bool:
    """Whether a shape derived from a varying batch holds for every batch, unlike those of x[:5] or x[1:]."""
    return any(map(varies, shape)) and not any(size > graphs.ANY_BATCH // 4 and not varies(size) for size in shape)


def _unbroadcast(array: Array) -> Array:
    for axis in range(array.ndim):
        first = array.take([0], axis) if array.size else array
        if (array == first).all():
            array = first
    return array
