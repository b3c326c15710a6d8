"""Lowers an Einsum of a tensor and a constant matrix to the MatMul that it is.

With k the summed axis and o the new one:  "akb,ok->oab"  is  akb → abk,  times ko,  then abo → oab.
"""

import onnx_ir as ir

from bnnrt.converters.graph import Builder, attribute, constant, dims


def lower(node: ir.Node) -> list[ir.Node]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow or len(node.inputs) != 2 or given.count(",") != 1:
        return []
    operands = zip(node.inputs, given.split(","), strict=True)
    (x, axes), (matrix, sides) = sorted(operands, key=lambda operand: constant(operand[0]) is not None)
    shape, weights = dims(x), constant(matrix)
    if x is None or shape is None or constant(x) is not None or weights is None or not weights.ndim == len(sides) == 2:
        return []
    unnamed = "".join(map(str, range(len(shape) - len(axes.replace("...", "")))))
    axes, result = axes.replace("...", unnamed), result.replace("...", unnamed)
    summed, new = sides if sides[0] in axes else sides[::-1]
    kept = axes.replace(summed, "")
    plain = len(set(axes + new)) == len(shape) + 1 and summed in axes and sorted(result) == sorted(kept + new)
    if not plain or shape[axes.index(summed)] != weights.shape[sides.index(summed)]:
        return []
    build = Builder(node)

    def arranged(value: ir.Value | None, old: str, order: str) -> ir.Value:
        assert value is not None
        return value if old == order else build.op("Transpose", value, perm=[old.index(axis) for axis in order])

    product = build.op("MatMul", arranged(x, axes, kept + summed), arranged(matrix, sides, summed + new))
    added = build.finish(arranged(product, kept + new, result))
    next(new_node for new_node in added if new_node.op_type == "MatMul").name = node.name  # for the report
    return added
