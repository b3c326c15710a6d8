"""Chooses the sizes at which a model's varying axes are probed: those of a list that every node takes.

An axis of a later tensor varies if it differs between them, and two axes are one if they are equal at all of them. So
the list has odd sizes beside round ones, and enough of each kind that two suit most strides and frames.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import onnx_ir as ir

from bnnrt.converters.graph import attribute, dims, downstream, lengths, op_of, reads
from bnnrt.converters.graph.lengths import Length
from bnnrt.core.errors import BnnrtError
from bnnrt.core.ranges import Axis

# For the first axis that varies, the second and the third. Small ones come first, since the converter runs the first.
_SIZES = [(24, 40, 16), (37, 51, 29), (13, 7, 10), (8, 16, 12), (64, 96, 32), (97, 65, 33), (128, 64, 96)]
_SIZES += [(32,) * 3, (96,) * 3, (203, 174, 45), (224, 448, 56), (448, 224, 112), (512, 256, 128), (256,) * 3]
_SIZES += [(129, 257, 65), (257, 129, 17), (480, 960, 120), (960, 480, 60)]
_SIZES += [(4001, 1030, 51), (16000, 4096, 64), (61440, 3600, 8)]
# If too few of those are taken: each remainder by 16 twice, as four unpadded halvings may need. No stride up to 32
# makes two of them equal, so a flattened image still takes at most one.
_MORE_SIZES = [(33 * step, 33 * step + 32, 16 + step) for step in range(1, 33)]

Place = tuple[ir.Value, int]
Probe = dict[Hashable, int]


class Misfit(Exception):
    """A node does not take the sizes of some probes."""

    def __init__(self, node: ir.Node, probes: Iterable[int]) -> None:
        self.node, self.probes = node, set(probes)


def open_axes(graph: ir.Graph) -> dict[Place, Hashable]:
    """The inputs' axes that vary, but for the batch. Two inputs' axes of one name have one size."""
    axes = ((value, index, own) for value in graph.inputs for index, own in enumerate(value.shape or ()) if index)
    names = {(x, i): own.value for x, i, own in axes if isinstance(own, ir.SymbolicDim)}
    return {
        (x, i): (x.name, i) if name in (None, "?") else (name, list(x.shape or ())[:i].count(ir.SymbolicDim(name)))
        for (x, i), name in names.items()
    }


def choose(graph: ir.Graph, infer: Callable[[ir.Graph], object]) -> None:
    """Makes Lengths of those axes. `infer` is tried on copies of the graph, and raises a Misfit."""
    if axes := open_axes(graph):
        shapes = {value: value.shape for value in graph.inputs}
        if (refusal := _narrow(graph, axes, _SIZES, infer)) and _narrow(graph, axes, _MORE_SIZES, infer):
            raise BnnrtError(_complaint(*refusal, shapes))


def _narrow(
    graph: ir.Graph, axes: Mapping[Place, Hashable], tried: Sequence[Sequence[int]], infer: Callable[[ir.Graph], object]
) -> tuple[ir.Node, Place] | None:
    """Leaves the axes with those sizes that every node takes. Else returns a node, and an axis that it holds to one."""
    probes = _candidates(axes, tried)
    while True:
        for (value, index), name in axes.items():
            sizes: list[int | ir.SymbolicDim] = list(value.shape or ())
            sizes[index] = lengths.length(probe[name] for probe in probes)
            value.shape = lengths.shape_of(sizes)
        try:
            infer(graph.clone())
            return None
        except Misfit as misfit:
            probes = [probe for index, probe in enumerate(probes) if index not in misfit.probes]
            if stuck := [place for place, name in axes.items() if len({probe[name] for probe in probes}) < 2]:
                return misfit.node, _blamed(misfit.node, stuck)


def sample_shapes(graph: ir.Graph) -> list[dict[str, list[int]]]:
    """For each probe, the inputs' shapes less the batch. There are none if no axis varies."""
    shapes = {str(value.name): (dims(value) or ())[1:] for value in graph.inputs}
    probes = lengths.probes_of(size for shape in shapes.values() for size in shape)
    each = [{name: [lengths.at(size, probe) for size in shape] for name, shape in shapes.items()} for probe in probes]
    return each if len(each) > 1 else []


def takes(node: ir.Node, probe: int, result: Sequence[int | None]) -> bool:
    """What ONNX's inference leaves unchecked."""
    x, w, *_ = ([lengths.at(size, probe) for size in dims(value) or ()] for value in (*node.inputs, None))
    op, window = op_of(node), attribute(node, "kernel_shape", w[2:])
    if not x:
        return True
    if op == "Reshape":
        return None in result or not result or math.prod(x) == math.prod(filter(None, result))
    if op == "Gemm" and len(x) == len(w) == 2:
        return x[1 - attribute(node, "transA", 0)] == w[attribute(node, "transB", 0)]
    if op == "Conv" and w and x[1] != w[1] * attribute(node, "group", 1):
        return False
    if op in ("Conv", "MaxPool", "AveragePool", "LpPool") and not attribute(node, "auto_pad", "").startswith("SAME"):
        rank = len(window)
        pads, gaps = attribute(node, "pads", [0] * 2 * rank), attribute(node, "dilations", [1] * rank)
        axes = zip(x[2:], pads[:rank], pads[rank:], window, gaps, strict=False)
        return all(size + before + after > (taps - 1) * gap for size, before, after, taps, gap in axes)
    return True


def axis_of(name: str | None, index: int, shape: ir.Shape | None) -> Axis:
    axis = shape and shape[index]
    return Axis(str(name), index, axis.value if isinstance(axis, ir.SymbolicDim) else None)


def _candidates(axes: Mapping[Place, Hashable], tried: Sequence[Sequence[int]]) -> list[Probe]:
    """Two inputs may have to agree although their axes' names differ, so sizes are also dealt by position."""
    positions = {name: index for (_, index), name in axes.items()}
    by_name = {name: order for order, name in enumerate(positions)}
    by_position = {name: sorted(set(positions.values())).index(index) for name, index in positions.items()}
    dealt = (
        tuple(sizes[order % 3] * (1 + order // 3) for order in orders.values())
        for sizes in tried
        for orders in (by_name, by_position)
    )
    return [dict(zip(positions, sizes, strict=True)) for sizes in dict.fromkeys(dealt)]


def _blamed(node: ir.Node, stuck: list[Place]) -> Place:
    """An axis that the node reads unchanged, or else one that reaches it."""
    assert isinstance(node.graph, ir.Graph)
    seen = {size for value in reads(node) for size in dims(value) or () if isinstance(size, Length)}
    reaching = {x.name for x in node.graph.inputs if node.outputs[0] in downstream(node.graph, [x])}
    return max(stuck, key=lambda own: (own[0].name in reaching, (dims(own[0]) or ())[own[1]] in seen))


def _complaint(node: ir.Node, place: Place, shapes: Mapping[ir.Value, ir.Shape | None]) -> str:
    value, index = place
    axis = axis_of(value.name, index, shapes[value])
    name, option = node.name or node.outputs[0].name, axis.option("SIZE")
    return f"{axis} cannot vary, since {node.op_type} {name!r} takes no two sizes that were tried: fix it with {option}"
