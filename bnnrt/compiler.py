"""From a portable model to one with GPU code: each run of our layers becomes a node that carries a program."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array, Encoding, Op, Port
from bnnrt.core.toolkits import INSTALLED
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.assemble import Assembly, assemble_any_size
from bnnrt.plugins.specialiser.kernels.narrow_pixels import taking_halves
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.schedule import Call, Group
from bnnrt.plugins.specialiser.sizing import Shapes
from bnnrt.plugins.specialiser.target import Precision, Target

PRECISION_KEY = "bnnrt.precision"
WGMMA_KEY = "bnnrt.wgmma"
FUSED_KEY = "bnnrt.fused"


class Usual(NamedTuple):
    """One size of a model whose sizes vary."""

    shapes: Mapping[str, tuple[int, ...]]  # by name and less the batch, of the tensors that our nodes read
    specialised: bool  # whether it gets kernels of its own. If not, it only guides the choice of the general ones


def add_gpu_code(
    model: ir.Model,
    targets: Sequence[Target],
    precision: Precision = Precision.EXACT,
    merge: bool = True,
    choose: tiles.Chooser = tiles.choose,
    explain: Callable[[str], object] | None = None,
    usual: Usual | None = None,
) -> None:
    graph = model.graph
    runs = _assembled(graph, targets, precision, merge, choose, usual)
    if explain:
        explain("\n\n".join(str(own) for run in runs for own in (run.assembly.schedule, run.assembly.usual) if own))
    cubins = {
        target: nvrtc.cubins((source for run in runs for source in run.assembly.sources(target)), target)
        for target in targets
    }
    groups = (group for run in runs for group in fused_groups(run.assembly))
    model.metadata_props[FUSED_KEY] = json.dumps([{"layers": names(group), "why": group.why} for group in groups])
    for run in runs:
        run.replace(graph, run.assembly.link(cubins))
    RemoveUnusedNodesPass()(model)
    model.metadata_props[PRECISION_KEY] = precision.value
    if any(target.sm == 90 and not target.wgmma for target in targets):
        model.metadata_props[WGMMA_KEY] = "0"


def assemblies(
    model: ir.Model,
    targets: Sequence[Target],
    precision: Precision,
    choose: tiles.Chooser = tiles.choose,
    usual: Usual | None = None,
) -> list[Assembly]:
    """What `add_gpu_code` would compile, for each run."""
    return [run.assembly for run in _assembled(model.clone().graph, targets, precision, True, choose, usual)]


def fused_groups(assembly: Assembly) -> list[Group]:
    return [group for group in assembly.schedule.groups if group.why] if assembly.schedule else []


def names(group: Group) -> list[str]:
    """Of the nodes that its layers' results had."""
    values = (call.results[0] for call in group.calls)
    return [str(node.name) for value in values if isinstance(value, ir.Value) and (node := value.producer())]


def fused_of(model: ir.Model) -> list[dict[str, object]]:
    return list(json.loads(model.metadata_props.get(FUSED_KEY, "[]")))


def program_of(node: ir.Node) -> Program:
    return Program.decode(node.attributes["program"].as_tensor().numpy())


def programs(model: ir.Model) -> list[Program]:
    return [program_of(node) for node in model.graph if nodes.is_compiled(node)]


def min_driver(programs: Iterable[Program]) -> int:
    return max((program.min_driver for program in programs), default=INSTALLED.driver)


def constants_of(node: ir.Node) -> Array:
    constants = ir.convenience.get_const_tensor(value) if (value := node.inputs[-1]) else None
    if constants is None:
        raise BnnrtError(f"node {node.name!r} has lost its weights: its last input is not a constant")
    return constants.numpy()


def require_intact(model: ir.Model) -> None:
    """Refuses what a host would refuse as it loads our nodes."""
    for node in model.graph:
        if nodes.is_portable(node):
            nodes.to_layer(node)
        elif nodes.is_compiled(node) and constants_of(node).nbytes != 4 * (words := program_of(node).constant_words):
            raise BnnrtError(f"the weights of {node.name!r} are not the {words} words that it was compiled with")


def precision_of(model: ir.Model) -> Precision:
    return Precision.FP16 if model.metadata_props.get(PRECISION_KEY) == Precision.FP16 else Precision.EXACT


def allows_wgmma(model: ir.Model) -> bool:
    return model.metadata_props.get(WGMMA_KEY) != "0"


def architectures(model: ir.Model) -> list[str]:
    """The GPUs that a model holds code for."""
    node = next(filter(nodes.is_compiled, model.graph), None)
    return [] if node is None else [f"sm_{code.sm}" for code in program_of(node).targets]


def narrow_inner_floats(graph: ir.Graph) -> None:
    """Stores in half precision the images that only our layers see. Done before merging, so merging changes no bit."""
    layers = {node: nodes.to_layer(node) for node in graph if nodes.is_portable(node)}
    inner = {
        node.outputs[0]
        for node, layer in layers.items()
        if layer.values and layer.values.encoding is Encoding.FLOAT32 and layer.values.pixels != 1
        if not layer.scores and layer.op is not Op.LINE_SOFTMAX  # a mask, and a share of many keys, lie past a half
        if not node.outputs[0].is_graph_output() and all(use.node in layers for use in node.outputs[0].uses())
    }

    def narrowed(port: Port, value: ir.Value | None) -> Port:
        return port._replace(encoding=Encoding.FLOAT16) if value in inner else port

    for node, layer in layers.items():
        shortcut, last = layer.shortcut, node.inputs[len(layer.operands) - 1]
        layer = replace(
            layer,
            inputs=tuple(map(narrowed, layer.inputs, node.inputs)),
            shortcut=shortcut and shortcut._replace(port=narrowed(shortcut.port, last)),
            gate=layer.gate and narrowed(layer.gate, node.inputs[len(layer.inputs)]),
            values=layer.values and narrowed(layer.values, node.outputs[0]),
        )
        node.attributes.update({attribute.name: attribute for attribute in nodes.attributes(layer)})
    for value in inner:
        value.dtype = ir.DataType.FLOAT16


def with_widened_pixels(model: ir.Model) -> ir.Model:
    """A copy for TensorRT, in which only a Cast may read uint8: our nodes take those inputs as halves."""
    model = model.clone()
    for image in (value for value in model.graph.inputs if value.dtype == ir.DataType.UINT8):
        if uses := [use for use in image.uses() if nodes.is_compiled(use.node)]:
            halves = ir.val(f"{image.name}/halves", ir.DataType.FLOAT16, image.shape)
            cast = ir.node("Cast", [image], {"to": int(ir.DataType.FLOAT16)}, outputs=[halves], name=halves.name)
            model.graph.insert_before(model.graph[0], cast)
            for node, index in uses:
                program = taking_halves(program_of(node), index)
                node.attributes["program"] = ir.AttrTensor("program", ir.tensor(program.encode()))
                node.replace_input_with(index, halves)
    return model


def _assembled(
    graph: ir.Graph,
    targets: Sequence[Target],
    precision: Precision,
    merge: bool,
    choose: tiles.Chooser,
    usual: Usual | None,
) -> list["_Run"]:
    if precision is Precision.FP16:
        narrow_inner_floats(graph)
    shapes, specialise = usual or Usual({}, False)

    def assembler(calls: list[Call], outputs: Sequence[ir.Value]) -> Assembly:
        read = (key for call in calls for key in call.operands if isinstance(key, ir.Value))
        likely: Shapes = {value: shapes[str(value.name)] for value in read if value.name in shapes}
        return assemble_any_size(calls, outputs, targets, precision, likely, specialise, choose, merge)

    return [_Run(run, assembler) for run in _runs(graph, merge)]


def _runs(graph: ir.Graph, merge: bool) -> Iterator[list[ir.Node]]:
    """Stretches of our nodes with nothing between them. Sharing a tensor proves that two nodes share a batch."""
    run: list[ir.Node] = []
    touched: set[ir.Value | None] = set()
    for node in graph:
        if run and not (merge and nodes.is_portable(node) and touched.intersection(node.inputs)):
            yield run
            run, touched = [], set()
        if nodes.is_portable(node):
            run.append(node)
            touched.update(value for value in (*node.inputs, *node.outputs) if value and not value.is_initializer())
    if run:
        yield run


class _Run:
    def __init__(self, members: list[ir.Node], assembler: Callable[[list[Call], list[ir.Value]], Assembly]) -> None:
        self._members, inside = members, set(members)
        calls, layers = [], map(nodes.to_layer, members)
        # Where each input is read, since replacing an earlier run changes the values themselves.
        reads_at: dict[ir.Value, tuple[ir.Node, int]] = {}
        for node, layer in zip(members, layers, strict=True):
            calls.append(Call(layer, reads := nodes.operands(node, layer), node.outputs))
            reads_at |= {value: (node, index) for index, value in enumerate(reads) if value.producer() not in inside}
        self._inputs = list(reads_at.values())
        self._outputs = [
            value
            for node in members
            for value in node.outputs
            if value.is_graph_output() or any(use.node not in inside for use in value.uses())
        ]
        self.assembly = assembler(calls, self._outputs)

    def replace(self, graph: ir.Graph, program: Program) -> None:
        first, last = self._members[0], self._members[-1]
        name = str(first.name) if first is last else f"{first.name}..{last.name}"
        outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in self._outputs]
        inputs = [reader.inputs[index] for reader, index in self._inputs]
        node = ir.node(
            first.op_type if first is last else nodes.FUSED_LAYERS,
            [*inputs, nodes.initializer(graph, f"{name}.constants", self.assembly.constants)],
            {"program": ir.tensor(program.encode()), "plugin_version": "1", "plugin_namespace": nodes.DOMAIN},
            domain=nodes.DOMAIN,
            outputs=[*outputs, ir.val(f"{name}.workspace", ir.DataType.INT32, [None])],
            name=name,
        )
        graph.insert_after(last, node)
        ir.convenience.replace_all_uses_with(self._outputs, outputs, replace_graph_outputs=True)
        graph.remove(self._members, safe=True)
