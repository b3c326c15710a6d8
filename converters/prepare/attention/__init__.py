"""Writes a product of two activations in the one form that the trace reads, however its heads were split.

scores = Einsum("nthd,nshd->nhts", queries, keys)        Einsum("nhts,nshd->nthd", attention, values)
"""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import Builder, activations, attribute, dims, lengths, op_of
from bnnrt.converters.prepare.attention.heads import Operand, in_heads, seems_binary, with_leading
from bnnrt.converters.prepare.attention.scores import in_lines
from bnnrt.converters.prepare.moves import has_sure_shape

SCORES, MIX = "nthd,nshd->nhts", "nhts,nshd->nthd"
SOURCE_OP = "source op"  # a key of such an Einsum's `meta`

_FIRST_OPSET = 12  # with Einsum
_AS_MAT_MUL = ("abc,acd->abd", "abcd,abde->abce")
_WITH_KEYS_IN_ROWS = ("abc,adc->abd", "abcd,abed->abce")


class Pair(NamedTuple):
    node: ir.Node
    left: Operand
    right: Operand
    heads: int
    scores: bool


def candidates(graph: ir.Graph) -> list[ir.Node]:
    """The products that are worth respelling. The host keeps the others as they are written, which it may fuse."""
    return [pair.node for pair in _pairs(graph) if all(map(seems_binary, activations(pair.node)))]


def _pairs(graph: ir.Graph) -> Iterator[Pair]:
    """The products that can be written so."""
    rows = (dims(graph.inputs[0]) or (0,))[0] if graph.inputs else 0
    for node in graph if rows and graph.opset_imports[""] >= _FIRST_OPSET else ():
        if not _multiplies_activations(node) or (form := _form(node)) not in _AS_MAT_MUL + _WITH_KEYS_IN_ROWS:
            continue
        (left, right), in_rows = activations(node), form in _WITH_KEYS_IN_ROWS
        outer, *others = ((dims(value) or ())[:-2] for value in (left, right, node.outputs[0]))
        heads, spare = math.prod(outer) // rows, math.prod(outer) % rows
        if spare or not heads or others != [outer] * 2 or outer not in ((rows, heads), (rows * heads,)):
            continue
        depths = {(dims(left) or ())[-1], (dims(right) or ())[-1 if in_rows else -2]}  # an Einsum may broadcast one
        if len(depths) > 1 or not has_sure_shape(node.outputs[0]):
            continue
        scores = in_rows or not _follows_scores(left)
        pair = Pair(node, Operand(left), Operand(right, scores and not in_rows), heads, scores)
        if not lengths.count([heads, pair.right.extent[1]]) and not any(map(graphs.varies, pair.right.extent)):
            yield pair


def respell(graph: ir.Graph, results: Container[str]) -> None:
    """The products that have those results."""
    made: set[ir.Value] = set()  # scores
    for node, left, right, heads, scores in [pair for pair in _pairs(graph) if pair.node.outputs[0].name in results]:
        left, right = (own._replace(value=x) for own, x in zip((left, right), activations(node), strict=True))
        build, name, op = Builder(node), node.name, node.op_type
        first = in_heads(left, heads, build) if scores else in_lines(left.value, made, heads, build)
        product = build.op("Einsum", first, in_heads(right, heads, build), equation=SCORES if scores else MIX)
        if scores:
            made.add(product)
        result = product if scores else build.op("Transpose", product, perm=[0, 2, 1, 3])
        if len(dims(node.outputs[0]) or ()) == 3:
            result = with_leading(result, [-1], 2, build)
        einsum = next(added for added in build.finish(result) if added.op_type == "Einsum")
        einsum.name, einsum.meta[SOURCE_OP] = name, op  # for the report
    graphs.prune(graph)


def _multiplies_activations(node: ir.Node) -> bool:
    return op_of(node) in ("MatMul", "Einsum") and len(activations(node)) == len(node.inputs) == 2


def _form(node: ir.Node) -> str:
    """Its equation, with the letters in the order of their first use."""
    if node.op_type == "MatMul":
        return _AS_MAT_MUL[len(dims(node.outputs[0]) or ()) > 3]
    equation = attribute(node, "equation").replace(" ", "")
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return equation.translate({ord(letter): ord("a") + place for place, letter in enumerate(letters)})


def _follows_scores(value: ir.Value) -> bool:
    """Whether it comes from a product of activations, with no layer between."""
    pending, seen = [value.producer()], set()
    while pending:
        if (node := pending.pop()) is None or node in seen or op_of(node) in ("Shape", "Size"):
            continue
        if _multiplies_activations(node):
            return True
        seen.add(node)
        pending += [] if op_of(node) in graphs.LINEAR else node.predecessors()
    return False
