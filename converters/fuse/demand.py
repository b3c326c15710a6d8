"""Which tensors are ours to compute, and in which forms each is needed: as floats, as bits, or not at all."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from bnnrt.converters.fuse.intake import Intake, intake_of
from bnnrt.converters.graph import lengths, reads
from bnnrt.converters.recognise import Classifier
from bnnrt.converters.recognise.attention import Pairing
from bnnrt.converters.recognise.products import Product
from bnnrt.converters.recognise.signs import Activation, Recogniser
from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import (
    Bordered,
    Concat,
    Gate,
    Linear,
    LineSoftmax,
    Map,
    Masked,
    Normed,
    Pad,
    Pick,
    Pool,
    Softmax,
    Sum,
    Tensor,
    Total,
    Upsampled,
)

_MAX_SHORTCUT_TAPS = 9


class Findings(NamedTuple):
    """Products that were found with no `Classifier`."""

    products: Mapping[Tensor, Product]
    recogniser: Recogniser
    pairings: Mapping[Tensor, Pairing] = {}


class Residual(NamedTuple):
    """A sum as a layer sees it: its own result, plus a shortcut that is pooled and repeated over some channels."""

    main: Tensor
    shortcut: Tensor
    first: int
    channels: int
    pool: Pool | None
    absorbed: list[Tensor]


class Demand:
    def __init__(self, trace: Trace, classifier: Classifier | Findings) -> None:
        self._trace, self._classifier = trace, classifier
        self.ours: set[Tensor] = set()
        self.readers: dict[Tensor, list[Tensor]] = defaultdict(list)  # ours, of its floats
        self.exposed: dict[Tensor, list[ir.Value]] = defaultdict(list)  # the views of it that the host reads
        self.activations: dict[Tensor, list[Activation]] = defaultdict(list)
        self.unpacked: dict[Tensor, Activation] = {}  # activations that are needed as floats
        self.residuals: dict[Tensor, Residual] = {}
        self.factors: dict[Tensor, Tensor] = {}  # of each gate
        self.intakes: dict[Tensor, Intake] = {}
        self._within_reach: set[Tensor] = set()  # that follow our levels, and are ours if only we need them
        self._wanted: set[ir.Value] = set(trace.graph.outputs)
        for tensor in trace.tensors.values():
            self._claim(tensor)
        for node in reversed(trace.graph):
            self._visit(node)

    def is_needed(self, tensor: Tensor) -> bool:
        return bool(self.readers[tensor] or self.exposed[tensor] or self.activations[tensor])

    def _claim(self, tensor: Tensor) -> None:
        """What follows a layer of ours is ours too, as far as we can compute it."""
        computable = tensor.is_float and _is_computable(tensor)
        is_product = tensor in self._classifier.products or tensor in self._classifier.pairings
        if is_product or (computable and not self.ours.isdisjoint(tensor.sources)):
            self.ours.add(tensor)
        elif computable and any(self._is_within_reach(source, tensor) for source in tensor.sources):
            self._within_reach.add(tensor)

    def _is_within_reach(self, source: Tensor, reader: Tensor) -> bool:
        """Levels that an elementwise node reads are no end of their function, and are not asked for."""
        ends = isinstance(source, Map) and not isinstance(reader, Map)
        return source in self._within_reach or (ends and self._activation(source) is not None)

    def _visit(self, node: ir.Node) -> None:
        """All of the node's consumers have been visited."""
        tensor, result = self._trace.tensors.get(node), node.outputs[0]
        if tensor is None and node not in self._trace.layout_nodes:
            if self._wanted.intersection(node.outputs):
                self._wanted.update(reads(node))
            return
        if result in self._wanted:
            viewed = self._trace.views[result].tensor
            self.exposed[viewed].append(result)
            self._want(viewed)
        if tensor is None or not self.is_needed(tensor):
            return
        if not self._compute(tensor):
            self._wanted.update(reads(node))

    def _compute(self, tensor: Tensor) -> bool:
        """Asks for what we need to compute the tensor. False leaves it to the host."""
        if product := self._classifier.products.get(tensor):
            if product.activation:
                self._compare(product.activation)
            elif product.image:
                self._read(product.image, tensor)
            if product.gate:
                self._read(product.gate, tensor)
            return True
        if pairing := self._classifier.pairings.get(tensor):
            for operand in pairing.activations:
                self._compare(operand)
            return True
        if tensor not in self.ours and (activation := self._activation(tensor)) is not None:
            self.unpacked[tensor] = activation
            self.intakes[tensor] = Intake([], tensor.picks if isinstance(tensor, Pick | Upsampled) else ())
            self.ours.add(tensor)
            self._compare(activation)
            return True
        if tensor not in self.ours:
            if self.exposed[tensor] or not (tensor in self._within_reach or self._prepares_input(tensor)):
                return False
            self.ours.add(tensor)
        self.intakes[tensor], others = intake_of(tensor, self.ours), []
        if isinstance(tensor, Sum):
            self.residuals[tensor] = residual = self._residual(tensor)
            self.intakes[tensor], others = Intake([residual.main]), [residual.shortcut]
        elif isinstance(tensor, Gate):
            main, factor = tensor.inputs
            if factor.extent == main.extent and self._fusibility(factor) > self._fusibility(main):
                main, factor = factor, main
            self.factors[tensor], self.intakes[tensor], others = factor, Intake([main]), [factor]
        for source in (*self.intakes[tensor].sources, *others):
            self._read(source, tensor)
        return True

    def _read(self, source: Tensor, reader: Tensor) -> None:
        self.readers[source].append(reader)
        self._want(source)

    def _compare(self, activation: Activation) -> None:
        self.activations[activation.start].append(activation)
        self._want(activation.start)

    def _want(self, tensor: Tensor) -> None:
        """An image from the host needs whatever the host makes it from."""
        if type(tensor) is Tensor:
            self._wanted.add(tensor.value)

    def _activation(self, tensor: Tensor) -> Activation | None:
        """The levels that it is, or that it only picks, pads or upsamples.

        A host keeps its own quantisers of several bits.
        """
        image = (
            tensor.inputs[0] if isinstance(tensor, Pick | Bordered | Upsampled) and len(tensor.inputs) == 1 else tensor
        )
        if not isinstance(image, Map):
            return None
        if image is tensor and image.root not in self.ours and image.root not in self._within_reach:
            return None
        activation = self._classifier.recogniser.activation(image)
        if not activation or activation.start is image:
            return None
        return activation if not self.exposed[tensor] or (image is tensor and activation.staircase.is_plain) else None

    def _prepares_input(self, tensor: Tensor) -> bool:
        """Whether only scales, shifts, borders, means, norms or the like lie between a graph input and the tensor."""
        while isinstance(tensor, Map | Pick | Bordered | Total | Normed) and tensor.is_float and _is_computable(tensor):
            if len(tensor.sources) > 1:
                return False
            (tensor,) = tensor.sources
        return tensor.value.is_graph_input()

    def _residual(self, total: Sum) -> Residual:
        if isinstance(total, Masked):
            return Residual(total.inputs[0], total.inputs[1], 0, total.extent.channels, None, [])
        other, main = sorted(total.inputs, key=self._fusibility)
        first, channels, pool, spread = 0, total.extent.channels, None, False
        absorbed: list[Tensor] = []
        while True:
            if isinstance(other, Pool) and pool is None and _is_worth_absorbing(other):
                pool = other
            elif isinstance(other, Pad) and not spread and other.fill == 0 and other.pads_channels:
                first, channels, spread = other.first_channel, other.inputs[0].extent.channels, True
            elif isinstance(other, Concat) and not spread and len(set(other.inputs)) == 1:
                spread = True
            elif isinstance(other, Pick) and not spread and _is_slice(other):
                first, channels, spread = -other.picks[0], other.picks[-1] + 1, True
            else:
                return Residual(main, other, first, channels, pool, absorbed)
            absorbed.append(other)
            other = other.inputs[0]

    def _fusibility(self, tensor: Tensor) -> int:
        """How gladly the layer that yields an operand would take the sum into its epilogue."""
        while len(tensor.consumers) == 1 and (isinstance(tensor, Gate) or steps_of(tensor) is not None):
            tensor = tensor.sources[0]
        product = self._classifier.products.get(tensor)
        if isinstance(tensor, Pad):  # which only a shortcut can take in
            return -1
        if len(tensor.consumers) > 1 or tensor not in self.ours:
            return 0
        return 1 if not isinstance(tensor, Linear) or product is None else 3 if product.activation else 2


def _is_computable(tensor: Tensor) -> bool:
    """A mean that the host reads is part of a LayerNorm, or the like, which the host would rather have whole."""
    if isinstance(tensor, Total):
        return None not in tensor.consumers
    return (
        isinstance(tensor, Pool | Sum | Gate | Concat | Pick | Bordered | Softmax | Upsampled | Normed | LineSoftmax)
        or steps_of(tensor) is not None
    )


def _is_slice(pick: Pick) -> bool:
    return len(pick.inputs) == 1 and pick.picks == tuple(range(pick.picks[0], pick.picks[0] + len(pick.picks)))


def _is_worth_absorbing(pool: Pool) -> bool:
    """A large pool is worth a layer of its own, and one that has other readers gets one anyway."""
    small = pool.window.taps <= _MAX_SHORTCUT_TAPS and not lengths.count([pool.window.taps])
    return small and len(set(pool.consumers)) == 1
