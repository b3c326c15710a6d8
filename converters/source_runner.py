"""Runs a source model node by node, as it is written, and shows its inner tensors."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from bnnrt.converters.batch import varies
from bnnrt.converters.graphs import Builder, constant, op_of
from bnnrt.converters.write import stamp_versions
from bnnrt.layers import Array
from bnnrt.runtimes.model import TensorInfo
from bnnrt.runtimes.ort import open_session, run_session

_LARGE = 1 << 16  # bytes from which a constant is fed to the session, which then makes no copy of it


class SourceRunner:
    def __init__(
        self,
        source: ir.Model,
        shown: Iterable[str],
        nudged: Mapping[str, np.dtype[np.generic]] = {},
        plus_signs: Iterable[str] = (),
    ) -> None:
        """A `nudged` tensor can have something added to it. The Sign nodes that yield `plus_signs` give +1 for 0."""
        model = source.clone()
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        for value in graph.inputs:
            value.shape = ir.Shape(
                [None if isinstance(size, int) and varies(size) else size for size in value.shape or ()]
            )
        self.inputs = [TensorInfo.of(value) for value in graph.inputs]
        self.fixed_batch = next((info.shape[0] for info in self.inputs if info.shape), None)
        self._names = list(dict.fromkeys([*shown, *(str(value.name) for value in graph.outputs)]))
        self._feeds: dict[str, Array] = {}

        for name in plus_signs:
            values[name] = _zero_to_plus(values[name])
        graph.outputs.clear()
        for name, dtype in nudged.items():
            self._feeds[f"{name}/nudge"] = np.zeros((), dtype)
            _add_input(graph, values[name], ir.val(f"{name}/nudge", ir.DataType.from_numpy(dtype)))
        graph.outputs.extend(values[name] for name in self._names)
        for value in (value for node in graph for value in node.outputs):
            value.shape = None
        for name, value in list(graph.initializers.items()):
            if (array := constant(value)) is not None and array.nbytes >= _LARGE:
                self._feeds[name] = array
                del graph.initializers[name]
                value.const_value = None
                graph.inputs.append(value)
        graph.sort()
        stamp_versions(model)
        self._session = open_session(ir.to_proto(model).SerializeToString(), optimise=False)

    def run(self, feeds: Mapping[str, Array], nudges: Mapping[str, Array] = {}) -> dict[str, Array]:
        return run_session(
            self._session, {**feeds, **self._feeds, **{f"{name}/nudge": x for name, x in nudges.items()}}
        )


def _zero_to_plus(value: ir.Value) -> ir.Value:
    """With s in {−1, 0, 1}, s + 1 − |s| turns only the zero. exp(s − s) is that 1, whatever the type."""
    node = value.producer()
    assert node is not None and op_of(node) == "Sign"
    build = Builder(node)
    s = build.op("Sign", node.inputs[0])
    one = build.op("Exp", build.op("Sub", s, s))
    result = build.op("Add", s, build.op("Sub", one, build.op("Abs", s)))
    build.finish(result)
    return result


def _add_input(graph: ir.Graph, value: ir.Value, added: ir.Value) -> None:
    uses, node = list(value.uses()), ir.node("Add", [value, added], outputs=[ir.Value(name=f"{value.name}/nudged")])
    graph.inputs.append(added)
    graph.append(node)
    for use in uses:
        use.node.replace_input_with(use.idx, node.outputs[0])
