"""Runs a source model node by node, as it is written, and shows its inner tensors."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import Builder, attribute, constant, op_of, reads, varies
from bnnrt.converters.graph.evaluate import evaluate
from bnnrt.converters.graph.inputs import generated
from bnnrt.converters.graph.write import stamp_versions
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array
from bnnrt.core.sessions import open_session, run_session

_LARGE = 1 << 16  # bytes from which a constant is fed to the session, which then makes no copy of it
_UNCHECKED = " (if an op needs a library of its own, use `bnnrt convert --no-verify`)"


class SourceRunner:
    def __init__(
        self, source: ir.Model, shown: Iterable[str], plus_signs: Iterable[str] = (), optimise: bool = False
    ) -> None:
        """The Sign nodes that yield `plus_signs` give +1 for 0."""
        model = source.clone()
        graph, self._opset = model.graph, model.opset_imports[""]
        self._values = values = ir.convenience.create_value_mapping(graph)
        self._batch_name = next((value.shape[0] for value in graph.inputs if value.shape), None)
        for value in graph.inputs:
            sizes = [None if isinstance(size, int) and varies(size) else size for size in value.shape or ()]
            value.shape = ir.Shape(sizes)
        self.inputs = [TensorInfo.of(value) for value in graph.inputs]
        self.fixed_batch = next((info.shape[0] for info in self.inputs if info.shape), None)
        names = dict.fromkeys([*shown, *(str(value.name) for value in graph.outputs)])
        self._feeds: dict[str, Array] = {}

        for name in plus_signs:
            values[name] = _zero_to_plus(values[name])
        if has_halves(graph):
            values.update({name: _rounded(values[name]) for name in names if values[name].producer()})
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in names)
        for value in (value for node in graph for value in node.outputs):
            value.shape = None
        for name, value in list(graph.initializers.items()):
            if (array := constant(value)) is not None and array.nbytes >= _LARGE and not optimise:
                self._feeds[name] = array
                del graph.initializers[name]
                value.const_value = None
                graph.inputs.append(value)
        stamp_versions(model)
        self._places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(graph)}
        with _blamed(_UNCHECKED if any(node.domain for node in graph.all_nodes()) else ""):
            self._session = open_session(ir.to_proto(model).SerializeToString(), optimise=optimise)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        named = isinstance(self._batch_name, ir.SymbolicDim) and self._batch_name.value
        with _blamed(f" (if it takes only one batch size, add --shape {self._batch_name}=SIZE)" if named else ""):
            parts = [run_session(self._session, {**part, **self._feeds}) for part in self._batches(feeds)]
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}

    def probed(self, probes: Sequence[Mapping[str, Sequence[int]]]) -> Iterator[list[TensorInfo]]:
        """Its inputs, at each of those shapes of a row that it runs. No inference sees an index pass a table's end."""
        faults = []
        for shapes in probes:
            inputs = [info._replace(shape=(*info.shape[:1], *shapes[info.name])) for info in self.inputs]
            try:
                self.run(generated(inputs, 1, "normal"))
            except BnnrtError as error:
                faults.append(error)
            else:
                yield inputs
        if not probes:
            yield self.inputs
        elif len(faults) == len(probes):
            raise BnnrtError(f"{faults[0]}; no size that was tried suits it, so give one with --shape")

    def rerun(self, name: str, changed: str, arrays: list[Array], known: Mapping[str, Array]) -> list[Array]:
        """A tensor with each of `arrays` in place of `changed`. The `known` tensors before that are not run again.

        Each node runs alone and so rounds to its own type, as ONNX defines it and as the thresholds assume. In one
        session, ONNX Runtime's CPU provider passes float32 from one float16 node to the next.
        """
        start = self._places.get(self._values[changed].producer(), -1)
        nodes, given, pending = set(), {}, [self._values[name]]
        while pending:
            value = pending.pop()
            key, node = str(value.name), value.producer()
            if key in known and self._places.get(node, -1) <= start:
                given[key] = known[key]
            elif node is not None and node not in nodes:
                nodes.add(node)
                pending += (value for value in reads(node) if value.graph is node.graph)
        ordered = sorted(nodes, key=self._places.__getitem__)
        inputs = {info.name: known[info.name] for info in self.inputs[:1]}  # which tell how many batches there are
        batches = (self._batches(inputs | given | {changed: array}) for array in arrays)
        return [_joined([self._run_each(ordered, self._feeds | part)[name] for part in parts]) for parts in batches]

    def _batches(self, tensors: Mapping[str, Array]) -> list[dict[str, Array]]:
        """A source whose batch is fixed may be given several at once, end to end."""
        first = tensors[self.inputs[0].name]
        count = len(first) // self.fixed_batch if self.fixed_batch and first.ndim else 1
        if count <= 1:
            return [dict(tensors)]
        columns = zip(*(np.split(tensor, count) for tensor in tensors.values()), strict=True)
        return [dict(zip(tensors, column, strict=True)) for column in columns]

    def _run_each(self, nodes: Iterable[ir.Node], tensors: dict[str, Array]) -> dict[str, Array]:
        for node in nodes:
            inputs = [tensors.get(str(value.name), constant(value)) if value else None for value in node.inputs]
            if op_of(node) == "If":
                branch = attribute(node, "then_branch" if inputs[0] else "else_branch")
                self._run_each(branch, tensors)
                results = [tensors[value.name] for value in branch.outputs]
            else:
                results = evaluate(node, inputs, self._opset)
            tensors.update(zip((str(value.name) for value in node.outputs), results, strict=True))
        return tensors


def has_halves(graph: ir.Graph) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for value in (*graph.inputs, *graph.initializers.values()))


def _rounded(value: ir.Value) -> ir.Value:
    """Has its readers see a float16 tensor as it is shown. The CPU provider would pass them float32."""
    node, copy = value.producer(), ir.Value(name=value.name, type=value.type)
    assert node and node.graph
    value.replace_all_uses_with(copy, replace_graph_outputs=True)
    value.name = f"{value.name}/unrounded"
    node.graph.insert_after(node, ir.node("Identity", [value], outputs=[copy], name=value.name))
    return copy


def _joined(parts: list[Array]) -> Array:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


@contextlib.contextmanager
def _blamed(hint: str) -> Iterator[None]:
    try:
        yield
    except BnnrtError as error:
        raise BnnrtError(f"the source model does not run{hint}: {error}") from error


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
