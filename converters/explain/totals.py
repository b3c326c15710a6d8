"""How much arithmetic a layer does, and where a converted model meets its host."""

import math

import onnx_ir as ir

from bnnrt.converters.explain.operand import named
from bnnrt.converters.graph import ANY_BATCH, attribute, dims, reads, varies
from bnnrt.core import nodes


def multiply_adds(node: ir.Node, graph: ir.Graph) -> int | None:
    """For one sample, at the first probe. How often a subgraph runs is not known."""
    *given, y = shapes = [
        dims(value) for value in (*node.inputs[: None if node.op_type == "Einsum" else 2], node.outputs[0])
    ]
    if node.graph is not graph or y is None or None in shapes:
        return None
    x, w = given[0] or (), given[-1] or ()
    match node.op_type:
        case "Conv":
            sizes = [*y, *w[1:]]
        case "ConvTranspose":
            sizes = [*x, *w[1:]]
        case "Einsum":
            terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
            axes = (pair for term, shape in zip(terms, given, strict=True) for pair in _axes(term, shape or ()))
            sizes = list(dict(sorted(axes, key=lambda pair: pair[1])).values())  # a size of 1 is broadcast
        case _:
            sizes = [*y, x[0 if attribute(node, "transA") else -1]]
    total, batch = math.prod(map(int, sizes)), next((shape[0] for shape in map(dims, graph.inputs) if shape), 1)
    return total // (ANY_BATCH if varies(total) else 1 if varies(batch) else max(int(batch), 1))


def _axes(term: str, shape: tuple[int, ...]) -> list[tuple[str | int, int]]:
    """Those of an ellipsis are numbered from its end."""
    before, _, after = term.partition("...")
    return list(zip([*before, *range(len(before) + len(after) - len(shape), 0), *after], shape, strict=False))


def crossings(graph: ir.Graph) -> list[str]:
    """For each tensor that passes between our layers and the host's nodes: the one that makes it, or first reads it."""
    found: dict[ir.Value, ir.Node] = {}
    for node in graph:
        for value in reads(node):
            maker = value.producer()
            if maker and (maker.domain == nodes.DOMAIN) != (node.domain == nodes.DOMAIN):
                found.setdefault(value, maker if node.domain == nodes.DOMAIN else node)
    return [named(node) for node in found.values()]
