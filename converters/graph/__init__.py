"""Small questions that every pass asks of an ONNX graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import lengths
from bnnrt.core.layers import Array
from bnnrt.core.nodes import initializer

# Each output element depends on the same element of each input, after broadcasting.
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu
    Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
ROUNDINGS = frozenset({"Ceil", "DynamicQuantizeLinear", "Floor", "QuantizeLinear", "Round"})
# The elements stay in order, and only the shape changes.
RESHAPES = frozenset({"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Each output element is one of the first input's.
REARRANGEMENTS = RESHAPES | {"Gather", "Slice", "Split", "Transpose"}
RANDOM = ("Bernoulli", "Multinomial", "Random")  # how the names of such ops begin
LINEAR = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# Shapes are inferred with this prime in place of a batch that varies, so a size depends on the batch if it divides it.
ANY_BATCH = 1_000_003


def op_of(node: ir.Node) -> str:
    """The type of a standard node, and nothing for any other."""
    return node.op_type if node.domain == "" else ""


def is_elementwise(node: ir.Node) -> bool:
    """A quantiser's scales do not broadcast as NumPy's do, so it counts only with one for the whole tensor."""
    if op_of(node) in ("QuantizeLinear", "DequantizeLinear"):
        return (scale := constant(node.inputs[1])) is not None and scale.size == 1
    return op_of(node) in ELEMENTWISE


def is_jump(node: ir.Node) -> bool:
    """Whether its result is not continuous in a float input."""
    dtype = node.outputs[0].dtype
    truncates = op_of(node) == "Cast" and dtype is not None and not dtype.is_floating_point()
    return truncates or op_of(node) in COMPARISONS | ROUNDINGS | {"Shrink", "Sign"}


def constant(value: ir.Value | None) -> Array | None:
    return value.const_value.numpy() if value is not None and value.const_value is not None else None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def activations(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.const_value is None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def setting(node: ir.Node, name: str, index: int, default: Any = None) -> Any:
    """What older opsets give as an attribute and newer ones as an input. None if that input is not constant."""
    if input_at(node, index) is None:
        return attribute(node, name, default)
    array = constant(node.inputs[index])
    return None if array is None else array.tolist()


def dims(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if all of it is known."""
    if value is None or value.shape is None:
        return None
    sizes = lengths.sizes_in(value.shape)
    return None if None in sizes else tuple(size or 0 for size in sizes)


def varies(size: int) -> bool:
    return size != 0 and size % ANY_BATCH == 0


def reshape_target(before: Sequence[int], after: Sequence[int]) -> Array | None:
    """The constant with which a Reshape does this at every size, if there is one."""
    loose = [axis for axis, size in enumerate(after) if varies(size) or isinstance(size, lengths.Length)]
    copied = [axis for axis in loose if len(loose) > 1 and before[axis : axis + 1] == after[axis : axis + 1]]
    target = [0 if axis in copied else -1 if axis in loose else size for axis, size in enumerate(after)]
    return np.array(target, np.int64) if len(loose) <= len(copied) + 1 else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [own.as_graph() for own in node.attributes.values() if own.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with those that its subgraphs take from outside."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        yield from (value for inner in graph for value in reads(inner))
        yield from graph.outputs


def downstream(graph: Iterable[ir.Node], values: Iterable[ir.Value]) -> set[ir.Value]:
    """Those values, and all that depend on them. The graph must be sorted."""
    reached = set(values)
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def remove(node: ir.Node) -> None:
    """Takes a node out of its graph, with its subgraphs' uses of the tensors outside them."""
    assert isinstance(node.graph, ir.Graph)
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            inner.resize_inputs(0)
    node.graph.remove(node, safe=True)


def prune(graph: ir.Graph) -> None:
    """Removes the nodes and constants that no output depends on. The graph must be sorted."""
    live = set(graph.outputs)
    for node in reversed(graph):
        if live.intersection(node.outputs):
            live.update(reads(node))
        else:
            remove(node)
    for name in [name for name, value in graph.initializers.items() if value not in live]:
        del graph.initializers[name]


class Builder:
    """Inserts standard nodes before a node, to stand in for it."""

    def __init__(self, anchor: ir.Node) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self._anchor, self._graph, self._count = anchor, anchor.graph, 0
        self._added: list[ir.Node] = []

    def op(self, op_type: str, *inputs: ir.Value | Array | None, **attributes: Any) -> ir.Value:
        values = [
            v if v is None or isinstance(v, ir.Value) else initializer(self._graph, self._name(), v) for v in inputs
        ]
        name = self._name()
        node = ir.node(op_type, values, attributes, outputs=[ir.Value(name=name)], name=name)
        self._graph.insert_before(self._anchor, node)
        self._added.append(node)
        return node.outputs[0]

    def finish(self, result: ir.Value) -> list[ir.Node]:
        """`result` takes the place, name and type of the node's output. Returns the new nodes."""
        old = self._anchor.outputs[0]
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        remove(self._anchor)
        result.name, result.type, result.shape = old.name, old.type, old.shape
        return self._added

    def _name(self) -> str:
        self._count += 1
        return f"{self._anchor.outputs[0].name}/{self._anchor.op_type}.{self._count}"
