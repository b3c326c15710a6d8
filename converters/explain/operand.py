"""What was seen of one side of a product, in words."""

from typing import NamedTuple

import onnx_ir as ir

from bnnrt.core.layers import Array

_LISTED = 5


class Operand(NamedTuple):
    levels: str
    bits: int = 1  # that it takes, once it is cured
    cure: str | None = None
    stop: str | None = None  # the node to blame
    plain: bool = False  # its levels are among −α, 0 and α
    zero_of_sign: bool = False  # is its third level


def named(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}"


def number(value: float) -> str:
    return f"{value + 0:.4g}".replace("-", "−")


def listed(levels: Array) -> str:
    """They are sorted."""
    if len(levels) <= _LISTED:
        return "{" + ", ".join(map(number, levels)) + "}"
    return f"{len(levels)} levels from {number(levels[0])} to {number(levels[-1])}"


def bits_for(levels: int) -> int:
    return max(levels - 1, 1).bit_length()
