"""What a graph does with its inputs' rows: which outputs they reach, and how much memory each takes on the way."""

import math
from collections import Counter

import onnx_ir as ir

from bnnrt.converters.graph import RESHAPES, op_of, reads
from bnnrt.core.ranges import Rows
from bnnrt.sizing import Sized

_UNBOUNDED = 1 << 31


def sources(graph: ir.Graph) -> dict[str, list[str]]:
    """For each output, the inputs with a varying batch that it depends on."""
    varying = [value for value in graph.inputs if value.shape and not isinstance(value.shape[0], int)]
    reached = {value: {value} for value in varying}
    for node in graph:
        found = {source for value in reads(node) for source in reached.get(value, ())}
        reached.update(dict.fromkeys(node.outputs, found))
    return {str(y.name): [str(x.name) for x in varying if x in reached.get(y, ())] for y in graph.outputs}


def row_bytes(graph: ir.Graph) -> int:
    """The most that the tensors alive at one time hold for each row, in a graph that treats its rows alone."""
    elements = {value: _fixed_elements(value) for value in graph.inputs if not value.is_initializer()}
    unread = Counter([*(value for node in graph for value in node.inputs), *graph.outputs])

    def nbytes(value: ir.Value) -> float:
        return elements[value] * (value.dtype or ir.DataType.FLOAT).itemsize

    peak = alive = sum(map(nbytes, elements))
    for node in graph:
        given = [value for value in node.inputs if value in elements]
        if not given:
            continue
        # After `x.reshape(-1, features)` a row takes several places of the batch axis, and no shape says how many.
        places = elements[given[0]] // _fixed_elements(given[0]) if given[0].shape else 1
        for value in filter(unread.get, node.outputs):
            as_given = op_of(node) in RESHAPES or not value.shape
            elements[value] = elements[given[0]] if as_given else places * _fixed_elements(value)
            alive += nbytes(value)
        peak = max(peak, alive)
        unread.subtract(given)
        alive -= sum(nbytes(value) for value in set(given) if not unread[value])
    return math.ceil(peak)


def rows_within(nbytes: int, model: ir.Model, rows: Rows) -> int:
    """How many such rows one run of a compiled model takes, if their tensors and its workspace get so many bytes."""
    found = Sized(model, rows)
    workspace = max((program.workspace_per_sample for program in found.programs.values()), default=0)
    limit = min((program.max_batch for program in found.programs.values()), default=_UNBOUNDED)
    return max(1, min(limit, nbytes // max(1, row_bytes(found.graph) + workspace)))


def _fixed_elements(value: ir.Value) -> int:
    return math.prod(size for size in value.shape or () if isinstance(size, int) and size)
