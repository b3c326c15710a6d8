"""Nodes that only move elements. What a run of them does is found by running it on indices."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import ANY_BATCH, activations, constant, dims, lengths, op_of, varies
from bnnrt.converters.graph.evaluate import evaluate
from bnnrt.converters.prepare.fold import UNSURE
from bnnrt.core.layers import Array

_RESHAPES = graphs.RESHAPES - {"Dropout"}
_ROWS = (2, 5)  # at each probe: a shuffle may undo itself at one size
PROBES = range(len(_ROWS))


def has_sure_shape(value: ir.Value | None) -> bool:
    return value is not None and bool(dims(value)) and UNSURE not in value.meta


def is_move(node: ir.Node) -> bool:
    """A Reshape's sizes may be computed, since its result's shape tells them."""
    op = op_of(node)
    known = op in _RESHAPES or (op in graphs.REARRANGEMENTS - graphs.RESHAPES and activations(node) == [node.inputs[0]])
    return known and constant(node.inputs[0]) is None and all(map(has_sure_shape, (node.inputs[0], *node.outputs)))


def small_shape(value: ir.Value, probe: int) -> list[int]:
    sizes = (lengths.at(size, probe) for size in dims(value) or ())
    return [size // ANY_BATCH * _ROWS[probe] if varies(size) else size for size in sizes]


def followed(start: ir.Value, nodes: Iterable[ir.Node], probe: int) -> dict[ir.Value, Array]:
    """For each result of those moves and elementwise nodes, the element of `start` that lies at each place."""
    assert isinstance(start.graph, ir.Graph)
    shape = small_shape(start, probe)
    places = {start: np.arange(math.prod(shape), dtype=np.int32).reshape(shape)}
    for node in nodes:
        given = places[activations(node)[0]]
        if op_of(node) in _RESHAPES or not is_move(node):
            places[node.outputs[0]] = given.reshape(small_shape(node.outputs[0], probe))
        else:
            moved = evaluate(node, [given, *map(constant, node.inputs[1:])], start.graph.opset_imports[""])
            places.update(zip(node.outputs, moved, strict=True))
    return places


def elementwise(nodes: Iterable[ir.Node], values: Mapping[ir.Value, Array]) -> dict[ir.Value | None, Array]:
    """Runs such nodes on vectors. Moves do nothing, and a constant is its first element."""
    found: dict[ir.Value | None, Array] = dict(values.items())
    for node in nodes:
        assert isinstance(node.graph, ir.Graph)
        if graphs.is_elementwise(node):
            inputs = [found.get(x) if (own := constant(x)) is None else np.asarray(own.flat[0]) for x in node.inputs]
            found[node.outputs[0]] = evaluate(node, inputs, node.graph.opset_imports[""])[0]
        else:
            found.update(dict.fromkeys(node.outputs, found[node.inputs[0]]))
    return found


def cancel(graph: ir.Graph) -> None:
    """Where Transposes and Reshapes lead back to the order that they began with, one Reshape stands for them all."""
    for node in reversed(graph):
        run: list[ir.Node] = []
        result = start = node.outputs[0]
        while (before := start.producer()) and op_of(before) in _RESHAPES | {"Transpose"} and is_move(before):
            run.insert(0, before)
            start = activations(before)[0]
            if before.op_type == "Transpose" and _is_restored(start, run):
                _bypass(start, result)
                break
    graphs.prune(graph)


def _is_restored(start: ir.Value, run: list[ir.Node]) -> bool:
    result = run[-1].outputs[0]
    before, after = dims(start) or (), dims(result) or ()
    if before[0] != after[0] or graphs.reshape_target(before, after) is None:
        return False
    return all((np.diff(followed(start, run, probe)[result].ravel()) == 1).all() for probe in PROBES)


def _bypass(start: ir.Value, result: ir.Value) -> None:
    node, before, after = result.producer(), dims(start) or (), dims(result) or ()
    assert node
    if before == after and not result.is_graph_output():
        result.replace_all_uses_with(start)
    else:
        build = graphs.Builder(node)
        build.finish(build.op("Reshape", start, graphs.reshape_target(before, after)))
