"""Splits, assignments to a slice and indexing, where they only choose among channels, as a Slice or a Gather.

Exporters spell `x[:, 16:] = y` with dozens of nodes that compute indices from shapes, or between Transposes that move
the batch. So those nodes are run on the indices of their tensors' elements, and the result shows what they do.
"""

import itertools
import math

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import ANY_BATCH, REARRANGEMENTS, attribute, constant, dims, lengths, op_of, prune, varies
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.core.layers import Array
from bnnrt.core.nodes import initializer

_OBSCURE = frozenset({"GatherND", "ScatterElements", "ScatterND", "Split"})
_MOVES = REARRANGEMENTS | _OBSCURE | {"Expand"}
_MOST_ELEMENTS = 1 << 24


def respell(graph: ir.Graph) -> None:
    """Shapes must have been inferred."""
    for value in [value for node in graph if _is_obscure(node) for value in node.outputs]:
        while (value.uses() or value.is_graph_output()) and not _respelt(value):
            if [op_of(reader) for reader in value.consumers()] != ["Transpose"]:
                break
            value = value.consumers()[0].outputs[0]
    prune(graph)


def _is_obscure(node: ir.Node) -> bool:
    """ShuffleNet's own code folds channels into the batch, and takes its halves with a Gather of one index."""
    index = constant(node.inputs[1]) if op_of(node) == "Gather" else None
    return op_of(node) in _OBSCURE or (index is not None and index.ndim == 0)


def _respelt(value: ir.Value) -> bool:
    shape = dims(value)
    if not shape or value.dtype is None or not value.dtype.is_floating_point() or constant(value) is not None:
        return False
    axes = (1, 3) if len(shape) == 4 else (1,) * (len(shape) in (2, 3))
    for axis in (axis for axis in axes if not isinstance(shape[axis], lengths.Length)):
        first, *others = (_Indices(value, axis, rows).picks() for rows in ((2, 3) if varies(shape[0]) else shape[:1]))
        if first and all(other == first for other in others):
            _replace(value, axis, *first)
            return True
    return False


class _Indices:
    """Runs the nodes before a value, back to tensors that differ from it only along one axis."""

    def __init__(self, result: ir.Value, axis: int, rows: int) -> None:
        assert isinstance(result.graph, ir.Graph)
        self._result, self._axis, self._rows, self._opset = result, axis, rows, result.graph.opset_imports[""]
        self._sources: dict[ir.Value, Array] = {}
        self._computed: dict[ir.Value, Array] = {}

    def picks(self) -> tuple[list[ir.Value], list[int]] | None:
        """Those tensors, and which of their channels the value is."""
        try:
            moved = np.moveaxis(self._run(self._result, moves=True), self._axis, 0)
        except CannotEvaluate:
            return None
        firsts = moved.reshape(len(moved), -1)[:, :1] if moved.size else moved
        sources = {key: own for key, own in self._sources.items() if np.isin(own, firsts).any()}
        if not sources:
            return None
        channels = np.concatenate([np.moveaxis(own, self._axis, 0) for own in sources.values()])
        places = {int(own.flat[0]): place for place, own in enumerate(channels)}
        picks = [places.get(int(own.flat[0]), 0) for own in moved]
        return (list(sources), picks) if np.array_equal(channels[picks], moved) else None

    def _data(self, value: ir.Value) -> Array:
        shape, wanted = self._shape(value), self._shape(self._result)
        if constant(value) is not None:
            raise CannotEvaluate
        differing = {axis for axis, sizes in enumerate(itertools.zip_longest(shape, wanted)) if len(set(sizes)) > 1}
        if len(shape) != len(wanted) or differing - {self._axis} or isinstance(shape[self._axis], lengths.Length):
            return self._run(value, moves=True)
        first = sum(own.size for own in self._sources.values())
        return self._sources.setdefault(value, first + np.arange(math.prod(shape), dtype=np.int32).reshape(shape))

    def _index(self, value: ir.Value) -> Array:
        if (known := self._computed.get(value, constant(value))) is not None:
            return known
        if (node := value.producer()) and op_of(node) == "Shape" and node.inputs[0]:
            return np.array(self._shape(node.inputs[0]), np.int64)[attribute(node, "start") : attribute(node, "end")]
        if value.dtype is None or value.dtype.is_floating_point():
            raise CannotEvaluate
        return self._computed.setdefault(value, self._run(value, moves=False))

    def _run(self, value: ir.Value, moves: bool) -> Array:
        node = value.producer()
        if not node or not op_of(node) or (moves and op_of(node) not in _MOVES):
            raise CannotEvaluate
        if attribute(node, "reduction", "none") != "none":
            raise CannotEvaluate
        data = ((0, 2) if node.op_type.startswith("Scatter") else (0,)) if moves else ()
        inputs = [(self._data if i in data else self._index)(x) if x else None for i, x in enumerate(node.inputs)]
        return evaluate(node, inputs, self._opset)[node.outputs.index(value)]

    def _shape(self, value: ir.Value) -> list[int]:
        sizes = dims(value)
        shape = [size // ANY_BATCH * self._rows if varies(size) else size for size in sizes or ()]
        if sizes is None or math.prod(shape) > _MOST_ELEMENTS:
            raise CannotEvaluate
        return shape


def _replace(value: ir.Value, axis: int, sources: list[ir.Value], picks: list[int]) -> None:
    anchor, graph, name = value.producer(), value.graph, str(value.name)
    assert anchor and isinstance(graph, ir.Graph)

    def add(op: str, inputs: list[ir.Value], role: str, channels: int, **attributes: int) -> ir.Value:
        shape = list(dims(value) or ())
        shape[axis] = channels
        result = ir.Value(name=f"{name}/{role}", type=value.type, shape=lengths.shape_of(shape))
        graph.insert_before(anchor, ir.node(op, inputs, attributes, outputs=[result], name=result.name))
        return result

    def integers(role: str, *numbers: int) -> ir.Value:
        return initializer(graph, f"{name}/{role}", np.array(numbers, np.int64))

    total = sum((dims(source) or ())[axis] for source in sources)
    joined = sources[0] if len(sources) == 1 else add("Concat", sources, "joined", total, axis=axis)
    if picks == list(range(picks[0], picks[-1] + 1)) and graph.opset_imports[""] >= 10:
        bounds = [integers("start", picks[0]), integers("end", picks[-1] + 1), integers("axis", axis)]
        picked = add("Slice", [joined, *bounds], "picked", len(picks))
    else:
        picked = add("Gather", [joined, integers("picks", *picks)], "picked", len(picks), axis=axis)
    value.replace_all_uses_with(picked, replace_graph_outputs=True)
    value.name, picked.name = f"{name}/replaced", name
    picked.meta.update(value.meta)
