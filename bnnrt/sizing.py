"""A converted or compiled model whose height, width or length varies, at one size of its inputs."""

import contextlib
import logging
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnnrt import compiler
from bnnrt.converters.graph import attribute, constant, dims, op_of, reads
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.converters.graph.infer import infer_at
from bnnrt.converters.prepare import probes
from bnnrt.converters.record import Record
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array, Layer
from bnnrt.core.ranges import Rows, Sizes, words
from bnnrt.core.sizes import extent_in, sized
from bnnrt.plugins.specialiser.program import Program

_GUIDE = 256  # for each axis that varies, where there is no usual size
_SHAPE_ELEMENTS = 64  # a larger tensor is not a shape
_LOG = logging.getLogger("bnnrt")


def sizes_of(model: ir.Model) -> Sizes:
    """With the ranges that its record holds."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    axes = (probes.axis_of(value.name, index, value.shape) for value, index in probes.open_axes(model.graph))
    sizes = Sizes(list(map(TensorInfo.of, inputs)), dict.fromkeys(axes))
    return sizes.given(record.options["shapes"]) if sizes.ranges and (record := Record.of(model)) else sizes


def usual_of(model: ir.Model) -> compiler.Usual | None:
    if not (sizes := sizes_of(model)).ranges:
        return None
    if any(sizes.ranges.values()):
        sizes.require_ranges("has no usual size as the others have")
    found = Sized(model, sizes.rows(lambda own: own.usual, _GUIDE))
    if sizes.has_ranges and (unknown := found.require_fit().unsized):
        _LOG.warning(f"The usual size gets no kernels of its own: the shape that {unknown[0]} reads is not known.")
    return compiler.Usual(found.shapes, sizes.has_ranges and not found.unsized)


def fixed(model: ir.Model, rows: Rows) -> ir.Model:
    """A copy of a converted model, whose layers take only that size."""
    found, model = Sized(model, rows).require_fit(), model.clone()
    if found.unsized:
        raise BnnrtError(f"the shape that {found.unsized[0]} reads is not known: convert the source at one size")
    for value in model.graph.inputs:
        if value.shape:
            value.shape = ir.Shape([value.shape[0], *rows[str(value.name)]])
    for node in filter(nodes.is_portable, model.graph):
        node.attributes.update({own.name: own for own in nodes.attributes(found.layers[node.outputs[0].name])})
    return model


class Sized:
    """Every shape that can be inferred for such rows. Nothing is run but arithmetic on shapes."""

    def __init__(self, model: ir.Model, rows: Rows, batches: Mapping[str, int] = {}) -> None:
        """A batch that varies is 1, unless `batches` has it."""
        self.graph, self._rows = model.clone().graph, rows
        self.layers: dict[str | None, Layer] = {}  # by their first results' names
        self.programs: dict[ir.Node, Program] = {}
        self.unsized: list[str] = []  # our nodes whose operands' shapes are not known
        self._opset, self._misfits = model.opset_imports.get("", 17), list[str]()
        self._known: dict[ir.Value, Array] = {}
        for value in self.graph.inputs:
            if value.shape and (name := str(value.name)) in rows:
                first = value.shape[0]
                value.shape = ir.Shape([first if isinstance(first, int) else batches.get(name, 1), *rows[name]])
        for node in self.graph:
            for value in node.outputs:
                value.shape = None
            try:
                self._ours(node) if node.domain == nodes.DOMAIN else self._hosts(node)
            except BnnrtError as error:
                self._misfits.append(f"{node.op_type} {node.name!r}: {error}")

    @property
    def shapes(self) -> Rows:
        """Less the batch, by name."""
        values = (*self.graph.inputs, *(value for node in self.graph for value in node.outputs))
        return {str(value.name): shape[1:] for value in values if (shape := dims(value))}

    @property
    def elements(self) -> int:
        """In one row of all its tensors."""
        return sum(map(math.prod, self.shapes.values()))

    def require_fit(self) -> "Sized":
        if self._misfits:
            raise BnnrtError(f"the model does not take the size {words(self._rows)}: {self._misfits[0]}")
        return self

    def _ours(self, node: ir.Node) -> None:
        layer = nodes.to_layer(node) if nodes.is_portable(node) else None
        operands = nodes.operands(node, layer) if layer else node.inputs[:-1]
        given = [shape for value in operands if (shape := dims(value))]
        if len(given) < len(operands):
            return self.unsized.append(f"{node.op_type} {node.name!r}")
        rows = [shape[1:] for shape in given]
        results: Iterable[Sequence[int]]
        if layer:
            self.layers[node.outputs[0].name] = layer = _sized(layer, rows)
            results = layer.result_shapes
        else:
            program = compiler.program_of(node)
            self.programs[node] = program = program.at(rows) if program.varies else program
            results = (tensor.shape for tensor in program.outputs)
        for value, shape in zip(node.outputs, results, strict=False):  # the last may be the workspace
            value.shape = ir.Shape([given[0][0], *shape])

    def _hosts(self, node: ir.Node) -> None:
        arrays = {value: self._known.get(value, constant(value)) for value in reads(node)}
        small = {value: x for value, x in arrays.items() if x is not None and x.size <= _SHAPE_ELEMENTS}
        types = infer_at(0, node, {str(v.name): x for v, x in small.items() if v.graph is node.graph}, self._opset)
        results = [(value, types[str(value.name)]) for value in node.outputs if types and value.name in types]
        shapes = [ir.serde.deserialize_type_proto_for_shape(own) for _, own in results]
        if all(dims(value) is not None for value in arrays):
            first = [size if isinstance(size, int) else None for shape in shapes[:1] for size in shape or ()]
            if types is None or not probes.takes(node, 0, first):
                raise BnnrtError(f"it would read {', '.join(str(list(dims(value) or ())) for value in arrays)}")
        for (value, own), shape in zip(results, shapes, strict=True):
            value.type, value.shape = ir.serde.deserialize_type_proto_for_type(own) or value.type, shape
        self._follow(node, small)

    def _follow(self, node: ir.Node, known: Mapping[ir.Value, Array]) -> None:
        """Computes the results that may decide a later shape."""
        small = all(own is not None and math.prod(own) <= _SHAPE_ELEMENTS for own in map(dims, node.outputs))
        if op_of(node) in ("Shape", "Size") and (shape := dims(node.inputs[0])) is not None:
            part = shape[attribute(node, "start") : attribute(node, "end")]
            self._known[node.outputs[0]] = np.array(part if node.op_type == "Shape" else math.prod(shape), np.int64)
        elif small and all(value in known for value in reads(node)):
            with contextlib.suppress(CannotEvaluate):
                results = evaluate(node, [known[value] if value else None for value in node.inputs], self._opset)
                self._known.update(zip(node.outputs, results, strict=True))


def _sized(layer: Layer, rows: Sequence[Sequence[int]]) -> Layer:
    extents = [extent_in(port, shape) for port, shape in zip(layer.operands, rows, strict=True)]
    if min(map(min, extents)) < 1:
        raise BnnrtError("its input has no pixels")
    layer = sized(layer, extents)
    if min(*layer.extent, *(size for port in layer.results for size in port.extent)) < 1:
        raise BnnrtError("its window is larger than its padded input")
    if layer.border and not layer.window.only_pads(layer.inputs[0], layer.border):
        raise BnnrtError("its padding is wider than its input")
    if shortcut := layer.shortcut:
        axes = zip(shortcut.window, shortcut.port.extent, layer.extent, strict=True)
        if any(slide.stride and slide.outputs(length) != size for slide, length, size in axes):
            raise BnnrtError("its shortcut does not match its core in height or width")
    return layer
