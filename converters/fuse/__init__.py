"""Forms the layers: each takes a core and as much of what follows as nothing else needs, and becomes a node."""

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters.fuse.demand import Demand, Findings
from bnnrt.converters.fuse.epilogue import Epilogue
from bnnrt.converters.fuse.varying import opened, with_any
from bnnrt.converters.graph import dims, lengths, prune
from bnnrt.converters.recognise import Classifier
from bnnrt.converters.recognise.attention import Pairing
from bnnrt.converters.recognise.products import Product
from bnnrt.converters.recognise.signs import Activation, Core
from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.record import Origin
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import (
    Bordered,
    Gate,
    LineSoftmax,
    Map,
    Masked,
    Normed,
    Pool,
    Softmax,
    Sum,
    Tensor,
    Total,
    Transposed,
    Upsampled,
    tensors_between,
)
from bnnrt.core import nodes
from bnnrt.core.layers import (
    BROADCAST,
    UNIT_WINDOW,
    Array,
    Encoding,
    Layer,
    Op,
    Port,
    Reduce,
    Shortcut,
    Slide,
    Step,
    Window,
)
from bnnrt.core.packing import filters, float_encoding, pack


class _Slot(NamedTuple):
    """A tensor of the converted graph."""

    value: ir.Value
    port: Port


@dataclass
class _Draft:
    """A layer so far."""

    name: str
    layer: Layer
    operands: list[ir.Value]
    epilogue: Epilogue = field(init=False)
    bits: _Slot | None = None
    absorbed: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.epilogue = Epilogue(self.layer.channels)


class Plan:
    """The layers that a traced graph becomes. The graph is as it was until `write`."""

    def __init__(self, trace: Trace, classifier: Classifier | Findings) -> None:
        self._trace, self._products, self._demand = trace, classifier.products, Demand(trace, classifier)
        self._pairings = classifier.pairings
        self._cores: dict[Tensor, Core] = {tensor: own for tensor, own in self._products.items() if not own.gate}
        self._cores |= self._pairings
        self.origins: dict[str, Origin] = {}
        self.layers: dict[Tensor, Layer] = {}  # by core
        self._nodes: list[tuple[Layer, str, list[ir.Value], list[ir.Value]]] = []
        self.fused: dict[Tensor, list[str]] = {}  # for each core, the types of the nodes that its layer took in
        self.activations = [activation for signs in self._demand.activations.values() for activation in signs]
        self._names = set(ir.convenience.create_value_mapping(trace.graph))
        ours = {tensor.node for tensor in self._demand.ours}
        self._node_names = {str(node.name) for node in trace.graph if node not in ours}
        self._floats: dict[Tensor, _Slot] = {}
        self._bits: dict[object, _Slot] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}
        self._absorbed: set[Tensor] = set()

        sources = (tensor for tensor in self._demand.activations if tensor not in self._demand.ours)
        for tensor in list(sources):
            self._pack(tensor, self._signs_of(tensor))
        for tensor in trace.tensors.values():
            if tensor in self._demand.ours and self._demand.is_needed(tensor) and tensor not in self._absorbed:
                self._form_layer(tensor)

    def write(self) -> None:
        graph = self._trace.graph
        for layer, name, operands, results in self._nodes:
            graph.append(nodes.to_node(opened(layer), name, operands, results, graph))
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.sort()
        prune(graph)

    def _form_layer(self, core: Tensor) -> None:
        draft, tensor = self._start(core), core
        product = self._cores.get(core)
        while True:
            signs = self._signs_of(tensor)
            if signs and draft.bits is None and not isinstance(core, Softmax):
                self._add_sign(draft, signs.pop(0))
            if product and tensor is core:  # the raw sums were what a sign there compares
                draft.epilogue.extend([(Step.SCALE, product.scales), (Step.SHIFT, product.bias)])
            readers, exposed = self._demand.readers[tensor], self._demand.exposed[tensor]
            must_store = signs or exposed or len(readers) != 1 or isinstance(core, Softmax)
            if must_store or not self._absorb(draft, tensor, readers[0]):
                break
            tensor = readers[0]
        self.layers[core] = self._emit(draft, tensor if signs or exposed or readers else None)
        self.fused[core] = list(dict.fromkeys(taken.node.op_type for taken in draft.absorbed))
        self._pack(tensor, signs)

    def _start(self, core: Tensor) -> _Draft:
        if product := self._products.get(core):
            return self._start_product(product)
        if pairing := self._pairings.get(core):
            return self._start_pairing(pairing)
        if isinstance(core, Total):
            return self._start_total(core)
        intake, unpacked = self._demand.intakes[core], self._demand.unpacked.get(core)
        sources = [self._bits_of(unpacked)] if unpacked else [self._floats_of(tensor) for tensor in intake.sources]
        op = (
            Op.UNPACK_BITS if unpacked else Op(f"Row{core.node.op_type}") if isinstance(core, Softmax) else Op.POINTWISE
        )
        layer = Layer(op, tuple(source.port for source in sources), core.extent.channels, picks=intake.picks)
        if isinstance(core, Pool):
            layer = replace(layer, window=core.window, reduce=core.reduce)
        elif isinstance(core, Bordered):
            layer = replace(layer, window=core.pixels, border=core.border)
        elif isinstance(core, Upsampled):
            layer = replace(layer, shuffle=core.shuffle)
        elif isinstance(core, LineSoftmax):
            layer = replace(layer, op=Op.LINE_SOFTMAX, reduce=core.reduce)
        elif isinstance(core, Normed):
            layer, intake = replace(layer, op=Op.ROW_NORM, norm=core.norm), intake._replace(steps=core.steps)
        draft = _Draft(core.name, layer, [source.value for source in sources])
        draft.epilogue.extend(intake.steps or [])
        if unpacked:
            draft.epilogue.extend([(Step.SHIFT, -unpacked.staircase.zero), (Step.SCALE, unpacked.staircase.scale)])
        elif isinstance(core, Sum | Gate | Map):
            self._absorb(draft, intake.sources[0], core)
        return draft

    def _start_product(self, product: Product) -> _Draft:
        core = product.linear
        source = self._bits_of(product.activation) if product.activation else self._floats_of(product.image or core)
        pad_value = product.activation.pad_value if product.activation else 0
        layer = Layer(product.op, (source.port,), core.extent.channels, product.window, core.groups, pad_value)
        layer = replace(
            layer,
            form=product.form,
            coding=product.coding,
            shuffle=core.shuffle if isinstance(core, Transposed) else None,
        )
        layer = replace(layer, weights=product.weights, zero_points=product.zero_points)
        folded = tensors_between(product.image, core)[:-1] if product.image and product.image.is_pixels else []
        draft = _Draft(core.name, layer, [source.value], absorbed=folded)
        if product.gate:
            draft.epilogue.extend([(Step.SCALE, product.scales)])
            self._add_gate(draft, product.gate)
            draft.epilogue.extend([(Step.SHIFT, core.bias)])
            draft.absorbed += core.inputs
        return draft

    def _start_pairing(self, pairing: Pairing) -> _Draft:
        core, (left, right) = pairing.product, map(self._bits_of, pairing.activations)
        layer = Layer(Op.BINARY_MAT_MUL, (left.port, right.port), core.extent.channels, groups=core.heads)
        return _Draft(core.name, replace(layer, scores=core.scores), [left.value, right.value])

    def _start_total(self, total: Total) -> _Draft:
        """A filter of ones. A total of the pixels too takes their mean first, in a layer of its own."""
        (image,) = total.inputs
        source, gain = self._floats_of(image), total.gain
        if total.extent[1:] != image.extent[1:]:
            port = Port(Encoding.FLOAT32, image.extent.channels)
            means = _Slot(self._new_value(f"{total.value.name}.channels", total.value, port), port)
            whole = Window(Slide(image.extent.height), Slide(image.extent.width))
            pool = Layer(Op.POINTWISE, (source.port,), port.channels, whole, reduce=Reduce.MEAN, values=port)
            name = _fresh(f"{total.name}.channels", self._node_names)
            self._nodes.append((pool, name, [source.value], [means.value]))
            self.origins[str(means.value.name)] = Origin(str(image.value.name), image.channels_last, pooled=True)
            source, gain = means, gain * source.port.pixels
        ones = pack(np.ones((1, 1, 1, image.extent.channels), bool))
        draft = _Draft(total.name, Layer(Op.DIRECT_CONV, (source.port,), 1, weights=ones), [source.value])
        draft.epilogue.extend([(Step.SCALE, gain)])
        return draft

    def _absorb(self, draft: _Draft, tensor: Tensor, reader: Tensor) -> bool:
        residual = self._demand.residuals.get(reader)
        # After a sign, the shortcut could depend on this very layer's bits.
        if residual and residual.main is tensor and draft.bits is None and draft.layer.shortcut is None:
            source, pool = self._floats_of(residual.shortcut), residual.pool
            pooling = (pool.window, pool.reduce) if pool else ()
            shortcut = Shortcut(source.port, residual.first, residual.channels, *pooling)
            if isinstance(reader, Masked) and source.port.height == 1:
                shortcut = shortcut._replace(window=Window(y=BROADCAST))
            draft.layer = replace(draft.layer, shortcut=shortcut)
            draft.operands.append(source.value)
            draft.epilogue.add(Step.SHORTCUT)
            draft.absorbed += residual.absorbed
        elif isinstance(reader, Gate) and self._demand.intakes[reader].sources == [tensor]:
            if draft.bits or draft.layer.gate:
                return False
            self._add_gate(draft, self._demand.factors[reader])
        elif (steps := steps_of(reader)) is not None:
            draft.epilogue.extend(steps)
        else:
            return False
        draft.absorbed.append(reader)
        self._absorbed.add(reader)
        return True

    def _add_gate(self, draft: _Draft, factor: Tensor) -> None:
        source = self._floats_of(factor)
        draft.layer = replace(draft.layer, gate=source.port)
        draft.operands.insert(len(draft.layer.inputs), source.value)
        draft.epilogue.add(Step.GATE)

    def _add_sign(self, draft: _Draft, activation: Activation, lifted: bool = False) -> None:
        staircase, start, end = activation.staircase, activation.start, activation.end
        if lifted and start in self._cores:  # the thresholds are of raw sums, and this layer reads stored values
            raw, turned = staircase.thresholds, self._cores[start].scales < 0
            with np.errstate(invalid="ignore", over="ignore"):
                stored = self._cores[start].lift(raw).astype(start.dtype)
            rising = np.where(np.isfinite(raw), np.where(turned, -stored, stored), raw)
            staircase = staircase._replace(thresholds=rising).mirrored(turned)
        draft.bits = self._bits_of(activation)
        draft.layer = replace(draft.layer, bits=draft.bits.port, pool=activation.pool)
        if activation.mirrored is None:
            draft.epilogue.add(Step.SIGN, staircase.rows())
        else:
            flips = np.where(activation.mirrored, np.float32(-1), np.float32(1))
            if start in self._cores and not lifted and not draft.layer.is_few_bit:  # in the weights it costs nothing
                draft.layer = _with_filters_times(draft.layer, flips)
            else:
                draft.epilogue.extend([(Step.SCALE, flips)])
            draft.epilogue.add(Step.SIGN, staircase.mirrored(activation.mirrored).rows())
            draft.epilogue.extend([(Step.SCALE, flips)])
        draft.absorbed += activation.function.tensors
        padding = [side for slide in activation.padding for side in (slide.before, slide.after)]
        compared = str(start.value.name), list(with_any(start.extent)), start.channels_last, start.dtype.name
        origin = Origin(str(end.value.name), end.channels_last, staircase.scale, padding, *compared, staircase.zero)
        self.origins[str(draft.bits.value.name)] = origin

    def _pack(self, tensor: Tensor, activations: list[Activation]) -> None:
        for activation in activations:
            source = self._floats_of(tensor)
            layer = Layer(Op.PACK_BITS, (source.port,), tensor.extent.channels)
            draft = _Draft(f"{activation.end.value.name}.pack", layer, [source.value])
            self._add_sign(draft, activation, lifted=True)
            self._emit(draft, None)

    def _emit(self, draft: _Draft, stored: Tensor | None) -> Layer:
        steps, table = draft.epilogue.finish(stored is not None)
        layer, results = replace(draft.layer, steps=steps, table=table), []
        if stored:
            value, port = self._floats_of(stored)
            layer = replace(layer, values=port, values_shape=(dims(value) or ())[1:])
            results.append(value)
        if draft.bits:
            results.append(draft.bits.value)
        only_compares = steps in ((Step.SIGN,), (Step.SCALE, Step.SIGN))
        if layer.op is Op.POINTWISE and not stored and layer.window == UNIT_WINDOW and only_compares:
            layer = replace(layer, op=Op.PACK_BITS)
        self._nodes.append((layer, _fresh(draft.name, self._node_names), draft.operands, results))
        return layer

    def _signs_of(self, tensor: Tensor) -> list[Activation]:
        return list({_identity(activation): activation for activation in self._demand.activations[tensor]}.values())

    def _floats_of(self, tensor: Tensor) -> _Slot:
        """Between our layers an image is channels-last. One that the host reads is as the source has it."""
        if tensor not in self._floats:
            exposed = self._demand.exposed[tensor]
            shown = exposed[0] if len(exposed) == 1 and tensor in self._demand.ours else tensor.value
            hidden = tensor in self._demand.ours and not exposed
            channels_last = tensor.channels_last if shown is tensor.value else self._trace.views[shown].channels_last
            channels, height, width = tensor.extent
            order = height * width == 1 or (channels > 1 and (hidden or channels_last))
            order = channels_last if lengths.count(tensor.extent) == 2 and not hidden else order
            encoding = Encoding.UINT8 if tensor.is_pixels else float_encoding(tensor.dtype)
            port, value = Port(encoding, channels, height, width, order), shown
            if hidden:
                value = self._new_value(f"{shown.name}.values", shown, port)
            elif tensor in self._demand.ours:
                value = self._replaced[shown] = ir.Value(name=shown.name, type=shown.type, shape=shown.shape)
            if tensor in self._demand.ours:
                self.origins[str(value.name)] = Origin(str(shown.name), channels_last)
            self._floats[tensor] = _Slot(value, port)
        return self._floats[tensor]

    def _bits_of(self, activation: Activation) -> _Slot:
        key = _identity(activation)
        if key not in self._bits:
            channels, height, width = activation.start.extent
            port = Port(activation.staircase.encoding, channels, *activation.pool.outputs(height, width))
            value = self._new_value(f"{activation.end.value.name}.bits", activation.end.value, port)
            self._bits[key] = _Slot(value, port)
        return self._bits[key]

    def _new_value(self, name: str, like: ir.Value, port: Port) -> ir.Value:
        shape = lengths.shape_of([(dims(like) or (0,))[0], *port.shape])
        return ir.val(_fresh(name, self._names), ir.DataType.from_numpy(port.encoding.dtype), shape)


def _identity(activation: Activation) -> object:
    own, mirrored = activation.staircase, activation.mirrored
    rows = (own if mirrored is None else own.mirrored(mirrored)).rows()
    return activation.start, activation.pool, own.encoding, rows.tobytes()


def _with_filters_times(layer: Layer, flips: Array) -> Layer:
    assert layer.weights is not None
    flipped = filters(layer) * np.resize(flips, layer.filter_count)[:, None, None, None]
    return replace(layer, weights=flipped if layer.weights.dtype == np.float32 else pack(flipped > 0))


def _fresh(name: str, taken: set[str]) -> str:
    options = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(2)))
    taken.add(name := next(option for option in options if option not in taken))
    return name
