"""A converted model cut at every result of ours, so that each piece can read the source's own tensors."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import RESHAPES, activations, constant, downstream, is_elementwise, is_jump, op_of
from bnnrt.converters.graph.evaluate import evaluate
from bnnrt.converters.record import Origin, Record
from bnnrt.converters.trace.tensors import Extent
from bnnrt.converters.trace.views import as_image
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend, TensorInfo
from bnnrt.core.layers import Array, Encoding, Layer, Port
from bnnrt.core.packing import decode, encode
from bnnrt.core.sizes import extent_in


class Model(Protocol):
    """A loaded model, on whichever backend."""

    backend: Backend
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]: ...
    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]: ...


class Result(NamedTuple):
    """One output of a layer of ours."""

    name: str
    port: Port
    origin: Origin
    node: ir.Node
    layer: Layer
    operand: str  # the source's tensor that the layer reads

    def decoded(self, tensor: Array) -> Array:
        height, width = extent_in(self.port, tensor.shape[1:])
        return decode(tensor, self.port._replace(height=height, width=width))

    def image(self, tensor: Array) -> Array:
        """The source's tensor as ours should be: [rows, height, width, channels], with bits as their levels."""
        port, origin = self.port, self.origin
        if origin.pooled:
            pixels = as_image(tensor, Extent(port.channels, 1, tensor[0].size // port.channels), origin.channels_last)
            return pixels.mean(2, np.float64, keepdims=True).astype(np.float32)
        top, bottom, left, right = origin.padding
        padded = [size and size + more for size, more in zip(port.extent, (top + bottom, left + right), strict=True)]
        _, height, width = extent = extent_of(tensor, Extent(port.channels, *padded), origin.channels_last)
        if math.prod(extent) not in (math.prod(tensor.shape[1:]), tensor.size):  # one row may be squeezed
            raise BnnrtError(f"the converted model is not of this source, whose {origin.source!r} has another shape")
        image = as_image(tensor, extent, origin.channels_last)[:, top : height - bottom, left : width - right]
        if not port.encoding.packed:
            return image.astype(np.float32)
        return np.round(image / np.float32(origin.scale) + np.float32(origin.zero))


class Jump(NamedTuple):
    """A node of the host's whose result is not continuous in a float input: a sign, a comparison or a rounding."""

    node: ir.Node
    opset: int
    inputs: list[str | Array | None]  # the names of tensors, and constants
    moved: str  # that input
    elements: int  # of it, in a row

    @property
    def name(self) -> str:
        return str(self.node.outputs[0].name)

    def __call__(self, tensors: Mapping[str, Array]) -> Array:
        return evaluate(self.node, [tensors[x] if isinstance(x, str) else x for x in self.inputs], self.opset)[0]


class Pieces:
    def __init__(self, converted: ir.Model, record: Record, load: Callable[[ir.Model], Model]) -> None:
        model = nodes.unsqueezed(converted).clone()
        graph = model.graph
        self.has_host_nodes = bool(nodes.host_ops(graph))
        self.results = list(_results(graph, record))
        self.hosted = _hosted(graph)
        self.unsummed = _unsummed(graph)
        self.elements = [_elements(value) for node in graph for value in node.outputs]
        jumps = (_jump(node, model.opset_imports[""]) for node in graph)
        self.jumps = [jump for jump in jumps if jump and jump.name not in self.unsummed]
        for value in (value for node in graph if nodes.is_portable(node) for value in node.outputs):
            if uses := list(value.uses()):
                graph.inputs.append(fed := ir.Value(name=_fed(str(value.name)), type=value.type, shape=value.shape))
                for use in uses:
                    use.node.replace_input_with(use.idx, fed)
            if not value.is_graph_output():
                graph.outputs.append(value)
        jumped = [jump.node.outputs[0] for jump in self.jumps]
        graph.outputs.extend(value for value in dict.fromkeys([*jumped, *self.hosted]) if not value.is_graph_output())
        self.after_jumps = {value.name for value in downstream(graph, jumped)}  # within their own pieces
        self._model = functools.cache(lambda: load(model))

    def run(self, feeds: Mapping[str, Array], source: Mapping[str, Array]) -> dict[str, Array]:
        given = {
            result.name: encode(result.image(source[result.origin.source]), result.port) for result in self.results
        }
        return self._run(feeds, given)

    def chained(self, feeds: Mapping[str, Array], tensors: dict[str, Array]) -> dict[str, Array]:
        """What the pieces give when each reads the others' results, starting from those of a run."""
        for _ in self.results:
            before, tensors = tensors, self._run(feeds, tensors)
            if all(np.array_equal(before[own.name], tensors[own.name], equal_nan=True) for own in self.results):
                break
        return tensors

    def _run(self, feeds: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        shapes = {info.name: info.shape[1:] for info in self._model().inputs}
        fed = {_fed(own.name): given[own.name] for own in self.results if _fed(own.name) in shapes}
        inputs = {**feeds, **{name: _shaped(x, shapes[name]) for name, x in fed.items()}}
        return inputs | self._model().run_whole({name: inputs[name] for name in shapes})


def with_fed(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The shapes of a converted model's tensors, and of the pieces' inputs that stand for them."""
    return {**shapes, **{_fed(name): shape for name, shape in shapes.items()}}


def extent_of(tensor: Array, extent: Extent, channels_last: bool) -> Extent:
    """With the sizes that the tensor has in place of ANY."""
    port = Port(Encoding.FLOAT32, *extent, channels_last)
    return Extent(extent.channels, *extent_in(port, tensor.shape[1:]))


def _shaped(tensor: Array, shape: tuple[int | None, ...]) -> Array:
    """One with two axes that vary has its shape already."""
    if None not in shape:
        return tensor.reshape(-1, *filter(None, shape))
    return tensor if shape.count(None) > 1 else tensor.reshape(len(tensor), *(size or -1 for size in shape))


def _results(graph: ir.Graph, record: Record) -> Iterator[Result]:
    for node in filter(nodes.is_portable, graph):
        layer, operand = nodes.to_layer(node), str(node.inputs[0] and node.inputs[0].name)
        operand = record.origins[operand].source if operand in record.origins else operand
        for value, port in zip(node.outputs, layer.results, strict=True):
            if value.name not in record.origins:
                raise BnnrtError(f"the converted model does not say what {value.name!r} stands for: convert it again")
            yield Result(str(value.name), port, record.origins[str(value.name)], node, layer, operand)


def _hosted(graph: ir.Graph) -> list[ir.Value]:
    """The outputs that the host computes. Rounding breaks a tie either way, so a choice's scores stand in for it."""
    choices = [node for node in graph if op_of(node) in ("ArgMax", "ArgMin", "Hardmax", "TopK")]
    chosen = downstream(graph, [value for node in choices for value in node.outputs])
    values = dict.fromkeys([*graph.outputs, *(node.inputs[0] for node in choices)])
    made = (value for value in values if value and value.dtype is not None and value not in chosen)
    return [value for value in made if (node := value.producer()) and not nodes.is_portable(node)]


def _unsummed(graph: ir.Graph) -> set[str | None]:
    """The tensors that are made from the inputs element by element, so that no order of summing can change them.

    Not so in float16, which a host may compute in float32, rounding only the tensors that something else reads.
    """
    names = {value.name for value in graph.inputs}
    for node in graph:
        moves = op_of(node) in RESHAPES | {"Transpose"}
        rounds_alike = is_elementwise(node) and node.outputs[0].dtype != ir.DataType.FLOAT16
        if (moves or rounds_alike) and all(value.name in names for value in activations(node)):
            names.add(node.outputs[0].name)
    return names


def _jump(node: ir.Node, opset: int) -> Jump | None:
    x, y = next(iter(activations(node)), None), node.outputs[0]
    if not is_jump(node) or not (x and x.shape and x.dtype and x.dtype.is_floating_point()):
        return None
    if y.dtype in (ir.DataType.INT4, ir.DataType.UINT4):  # which a session cannot show
        return None
    inputs = [str(value.name) if value and constant(value) is None else constant(value) for value in node.inputs]
    return Jump(node, opset, inputs, str(x.name), _elements(x))


def _elements(value: ir.Value) -> int:
    """In a row, as far as its shape is known."""
    return math.prod(size for size in value.shape or () if isinstance(size, int))


def _fed(name: str) -> str:
    return f"{name}/from source"
