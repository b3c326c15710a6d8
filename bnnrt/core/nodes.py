"""Layers as ONNX nodes of the domain `bnnrt`, and back. plugins/native/cpu/layer.cpp reads the same attributes."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import (
    ANY,
    BROADCAST,
    MAX_FACTOR,
    MAX_FEW_BIT_FAN_IN,
    MAX_PLANE_PAIRS,
    MAX_ZERO_POINT,
    UNIT_WINDOW,
    Array,
    Border,
    Encoding,
    Form,
    Layer,
    Norm,
    Op,
    Port,
    Reduce,
    Shortcut,
    Shuffle,
    Slide,
    Spread,
    Step,
    Window,
    ceil_div,
)

DOMAIN = "bnnrt"
VERSION = 2  # the newest
FUSED_LAYERS = "FusedLayers"
INDEPENDENT_ROWS_KEY = "bnnrt.independent_rows"  # metadata: "1" if a batch may be run in slices
_SQUEEZE = "with batch"


def is_portable(node: ir.Node) -> bool:
    return node.domain == DOMAIN and "program" not in node.attributes


def is_compiled(node: ir.Node) -> bool:
    return node.domain == DOMAIN and "program" in node.attributes


def version(graph: ir.Graph) -> int:
    """The oldest version of the domain that has all that the graph's portable nodes use."""
    return max((_version(node) for node in graph if is_portable(node)), default=1)


def _version(node: ir.Node) -> int:
    def ints(key: str) -> Sequence[int]:
        return node.attributes.get_ints(key, [])

    encodings = (*ints("inputs")[::5], *ints("bits")[:1])
    added = any(map(ints, ("coding", "picks", "border", "shuffle"))) or min(ints("shortcut"), default=0) < 0
    added |= node.op_type in (Op.BINARY_MAT_MUL, Op.ROW_NORM, Op.LINE_SOFTMAX)
    added |= ANY in (*ints("inputs")[2::5], *ints("inputs")[3::5], *ints("shortcut")[2:4], *ints("shortcut")[8::5][:2])
    return 2 if added or max(encodings) > Encoding.TERNARY or max(ints("steps"), default=0) > Step.SIGN else 1


def host_ops(graph: ir.Graph) -> dict[str, int]:
    """How many nodes of each type are not ours."""
    return dict(Counter(node.op_type for node in graph if node.domain != DOMAIN))


def add_squeezes(graph: ir.Graph, names: Collection[str | None]) -> None:
    """Makes those outputs lose their batch axis when it holds one row, as the source's `x.squeeze()` does."""
    for index, value in enumerate(graph.outputs):
        if value.name in names:
            graph.outputs[index] = result = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.name = f"{value.name}/{_SQUEEZE}"
            graph.append(ir.node("Squeeze", [value], outputs=[result], name=value.name))


def squeezed_outputs(graph: ir.Graph) -> list[str]:
    return [str(y.name) for y in graph.outputs if (node := y.producer()) and node.name == f"{y.name}/{_SQUEEZE}"]


def unsqueezed(model: ir.Model) -> ir.Model:
    """The model, or else a copy without those Squeezes, for a host whose tensors keep their rank."""
    if names := squeezed_outputs(model.graph):
        model = model.clone()
    for index, result in enumerate(model.graph.outputs):
        if result.name in names and (node := result.producer()) and (value := node.inputs[0]):
            model.graph.outputs[index] = value
            model.graph.remove(node, safe=True)
            value.name = result.name
    return model


def result_value(name: str | None, port: Port, shape: Sequence[int], batch: int | ir.SymbolicDim) -> ir.Value:
    sizes = [size if size > ANY else None for size in shape]
    return ir.val(name, ir.DataType.from_numpy(port.encoding.dtype), ir.Shape([batch, *sizes]))


def model_of(layer: Layer) -> ir.Model:
    """One layer alone, from `x0` and on to `y0` and on."""
    batch = ir.SymbolicDim("batch")
    inputs = [result_value(f"x{i}", port, port.shape, batch) for i, port in enumerate(layer.operands)]
    results = zip(layer.results, layer.result_shapes, strict=True)
    outputs = [result_value(f"y{i}", port, shape, batch) for i, (port, shape) in enumerate(results)]
    graph = ir.Graph(inputs, [], nodes=[], name="one layer", opset_imports={"": 17})
    graph.append(to_node(layer, "layer", inputs, outputs, graph))
    graph.outputs.extend(outputs)
    graph.opset_imports[DOMAIN] = version(graph)
    return ir.Model(graph, ir_version=8)


def initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    """Adds a constant to the graph, under `name` if no other constant has it."""
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def to_node(
    layer: Layer, name: str, operands: Sequence[ir.Value], results: Sequence[ir.Value], graph: ir.Graph
) -> ir.Node:
    """A node for the layer. Its constants join `graph`; placing the node is up to the caller."""
    constants = [
        initializer(graph, f"{name}.{role}", array)
        for role, array in (("weights", layer.weights), ("zero_points", layer.zero_points), ("table", layer.table))
        if array is not None and array.size
    ]
    return ir.Node(DOMAIN, layer.op.value, [*operands, *constants], attributes(layer), outputs=results, name=name)


def attributes(layer: Layer) -> list[ir.Attr]:
    coded = layer.op.is_binary and (layer.coding is not Encoding.SIGNS or layer.zero_points is not None)
    lists: dict[str, Sequence[int] | None] = {
        "inputs": [field for port in layer.inputs for field in port],
        "core": [layer.channels, layer.groups, layer.pad_value, layer.reduce],
        "window": [*layer.window.y, *layer.window.x],
        "steps": layer.steps,
        "shortcut": layer.shortcut and _shortcut_fields(layer.shortcut),
        "values": layer.values,
        "values_shape": layer.values_shape,
        "bits": layer.bits,
        "pool": layer.bits and [*layer.pool.y, *layer.pool.x],
        "coding": [layer.coding, layer.zero_points is not None] if coded else None,
        "gate": layer.gate,
        "picks": layer.picks,
        "border": [layer.border] if layer.border else None,
        "shuffle": layer.shuffle and [*layer.shuffle.y, *layer.shuffle.x],
        "norm": layer.norm and [int(np.float32(layer.norm.epsilon).view(np.int32)), layer.norm.centres],
        "scores": [1] if layer.scores else None,
    }
    numbers = [ir.AttrInt64s(key, [int(field) for field in fields]) for key, fields in lists.items() if fields]
    return [*numbers, ir.AttrString("form", layer.form.value)] if layer.form else numbers


def _shortcut_fields(shortcut: Shortcut) -> list[int]:
    port, first, span, (y, x), reduce = shortcut
    return [*port, first, span, *y, *x, reduce]


def to_layer(node: ir.Node) -> Layer:
    try:
        return _parse(node)
    except (ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        raise BnnrtError(f"node {node.name!r} is not a valid {DOMAIN} {node.op_type}: {error}") from error


def operands(node: ir.Node, layer: Layer) -> list[ir.Value]:
    """The node's inputs that are not constants."""
    return [value for value in node.inputs[: len(layer.operands)] if value]


def _parse(node: ir.Node) -> Layer:
    def ints(key: str) -> list[int]:
        return list(node.attributes.get_ints(key, []))

    def port(fields: Sequence[int]) -> Port:
        encoding, channels, height, width, channels_last = fields
        return Port(Encoding(encoding), channels, height, width, bool(channels_last))

    def window(fields: Sequence[int]) -> Window:
        return Window(Slide(*fields[:5]), Slide(*fields[5:]))

    def shortcut(fields: Sequence[int]) -> Shortcut:
        return Shortcut(port(fields[:5]), fields[5], fields[6], window(fields[7:17]), Reduce(fields[17]))

    op = Op(node.op_type)
    inputs, added, gate, shuffle, norm = map(ints, ("inputs", "shortcut", "gate", "shuffle", "norm"))
    coding, has_zero_points = ints("coding") or (Encoding.SIGNS, op is Op.DIRECT_CONV and inputs[0] == Encoding.UINT8)
    channels, groups, pad_value, reduce = ints("core")
    constants = [
        ir.convenience.get_const_tensor(value).numpy()  # type: ignore[arg-type,union-attr]
        for value in node.inputs[len(inputs) // 5 + bool(gate) + bool(added) :]
    ]
    weights = constants.pop(0) if op.has_weights else None
    zero_points = constants.pop(0) if has_zero_points else None
    layer = Layer(
        op,
        tuple(port(inputs[first : first + 5]) for first in range(0, len(inputs), 5)),
        channels,
        window(ints("window")),
        groups,
        pad_value,
        Reduce(reduce),
        tuple(map(Step, ints("steps"))),
        shortcut(added) if added else None,
        port(ints("values")) if ints("values") else None,
        tuple(ints("values_shape")),
        port(ints("bits")) if ints("bits") else None,
        window(ints("pool")),
        Form(node.attributes.get_string("form", "")) if op is Op.WINOGRAD_CONV else None,
        weights,
        constants[0] if constants else np.zeros((0, channels), np.float32),
        zero_points,
        coding=Encoding(coding),
        gate=port(gate) if gate else None,
        picks=tuple(ints("picks")),
        border=Border(*ints("border") or [0]),
        shuffle=Shuffle(Spread(*shuffle[:3]), Spread(*shuffle[3:])) if shuffle else None,
        norm=Norm(float(np.uint32(norm[0] % 2**32).view(np.float32)), bool(norm[1])) if op is Op.ROW_NORM else None,
        scores=any(ints("scores")),
    )
    _check_levels(layer)
    _check_addressing(layer)
    _check_core(layer)
    if layer.table.shape != (sum(map(layer.rows, layer.steps)), channels):
        raise ValueError(f"its table has the shape {layer.table.shape}")
    if max(layer.steps, default=0) >= Step.AFFINE:
        raise ValueError(f"it has the step {max(layer.steps)}")
    if layer.form and (groups > 1 or not layer.window.suits_winograd):
        raise ValueError("it is not a 3×3 convolution of stride 1 in one group")
    if weights is not None:
        depth = layer.inputs[0].channels // groups
        depth = depth if weights.dtype == np.float32 else layer.coding.planes * ceil_div(depth, 32)
        if weights.shape != (layer.filter_count, layer.window.y.size, layer.window.x.size, depth):
            raise ValueError(f"its weights have the shape {weights.shape}")
    return layer


def _check_levels(layer: Layer) -> None:
    others = layer.operands[len(layer.inputs) :] + layer.results
    if any(port.encoding is Encoding.UINT8 for port in others):
        raise ValueError("only a data input may be uint8")
    if not layer.coding.packed or (layer.coding is not Encoding.SIGNS and not layer.op.is_binary):
        raise ValueError(f"its weights cannot be {layer.coding.name}")
    pairs = layer.coding.planes * layer.inputs[0].encoding.planes
    if layer.is_few_bit and (pairs > MAX_PLANE_PAIRS or layer.fan_in > MAX_FEW_BIT_FAN_IN):
        raise ValueError(f"it multiplies {pairs} pairs of planes over {layer.fan_in} inputs")
    if layer.reads_uint8 and layer.op.has_weights and layer.op is not Op.DIRECT_CONV:
        raise ValueError("its input is uint8")
    if (zeros := layer.zero_points) is None:
        return
    count = 1 + layer.filter_count if layer.op.is_binary else layer.inputs[0].channels
    if zeros.dtype != np.float32 or zeros.shape != (count,) or not (layer.op.is_binary or layer.reads_uint8):
        raise ValueError(f"its zero points are {zeros.dtype}{list(zeros.shape)}")
    if not (np.abs(zeros) <= MAX_ZERO_POINT).all():
        raise ValueError(f"a zero point is not within ±{MAX_ZERO_POINT}")


def _check_addressing(layer: Layer) -> None:
    """A GPU kernel would read out of bounds."""
    gate, shortcut, channels = layer.gate, layer.shortcut, sum(port.channels for port in layer.inputs)
    if layer.steps.count(Step.GATE) != bool(gate):
        raise ValueError("its steps do not match its gate")
    if gate and (gate.encoding.packed or gate.channels not in (1, layer.channels)):
        raise ValueError("its gate does not match its channels")
    if (
        gate
        and not layer.varies
        and any(own not in (1, size) for own, size in zip(gate.extent, layer.extent, strict=True))
    ):
        raise ValueError("its gate does not match its pixels")
    if (
        shortcut
        and shortcut.first < 0
        and not layer.channels - shortcut.first == shortcut.span <= shortcut.port.channels
    ):
        raise ValueError("its shortcut's slice does not match its channels")
    if (layer.picks or layer.border) and not layer.op.is_pool:
        raise ValueError("only a pool may pick channels, or have such a border")
    if layer.picks and not 0 <= min(layer.picks) <= max(layer.picks) < channels:
        raise ValueError("its picks do not match its channels")
    if layer.op.is_pool and (len(layer.picks) or channels) not in (layer.channels, layer.filter_count):
        raise ValueError(f"its {'picks' if layer.picks else 'inputs'} do not match its channels")
    if layer.border and not layer.window.only_pads(layer.inputs[0], layer.border):
        raise ValueError("its window does not suit its border")


def _check_core(layer: Layer) -> None:
    first, shuffle = layer.inputs[0], layer.shuffle
    if bool(shuffle) != (layer.op is Op.BINARY_CONV_TRANSPOSE) and not layer.op.is_pool:
        raise ValueError("its op does not match its shuffle")
    if shuffle and (
        not all(1 <= own.factor <= MAX_FACTOR for own in shuffle) or min(*shuffle.y[1:], *shuffle.x[1:]) < 0
    ):
        raise ValueError(f"its shuffle is {[*shuffle.y, *shuffle.x]}")
    slides = bool(layer.op.has_weights or layer.op.is_softmax or (layer.op.is_pool and not shuffle))
    if (not slides and layer.window != UNIT_WINDOW) or BROADCAST in layer.window:
        raise ValueError("its window does not suit its op")
    if layer.op in (Op.ROW_NORM, Op.LINE_SOFTMAX) and [port.channels for port in layer.inputs] != [layer.channels]:
        raise ValueError("its input does not match its channels")
    if layer.op is Op.BINARY_MAT_MUL:
        _, last = layer.inputs
        if any(port.encoding not in (Encoding.SIGNS, Encoding.FLAGS, Encoding.TERNARY) for port in layer.inputs):
            raise ValueError("its inputs are not ±1, 0 and 1, or ternary")
        channels = (last.channels, layer.groups) if layer.scores else (layer.groups, last.channels)
        if (first.channels, layer.channels) != channels or layer.groups < 1 or last.channels % layer.groups:
            raise ValueError("its heads do not match its channels")
        if last.height != 1 or (layer.scores and first.height != 1):
            raise ValueError("its tokens are not one line")
