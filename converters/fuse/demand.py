"""Which tensors are ours to compute, and in which forms each is needed: as floats, as bits, or not at all."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from bnnrt.converters.graph import reads
from bnnrt.converters.recognise import Classifier
from bnnrt.converters.recognise.products import Product
from bnnrt.converters.recognise.signs import Activation, Recogniser
from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Concat, Linear, Map, Pad, Pool, Softmax, Sum, Tensor, root_of

_MAX_SHORTCUT_TAPS = 9


class Findings(NamedTuple):
    """Products that were found with no `Classifier`."""

    products: Mapping[Tensor, Product]
    recogniser: Recogniser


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
        self._wanted: set[ir.Value] = set(trace.graph.outputs)
        for tensor in trace.tensors.values():
            self._claim(tensor)
        for node in reversed(trace.graph):
            self._visit(node)

    def is_needed(self, tensor: Tensor) -> bool:
        return bool(self.readers[tensor] or self.exposed[tensor] or self.activations[tensor])

    def _claim(self, tensor: Tensor) -> None:
        """What follows a layer of ours is ours too, as far as we can compute it."""
        follows = any(source in self.ours for source in tensor.inputs) and tensor.is_float
        if tensor in self._classifier.products or (
            follows and (isinstance(tensor, Pool | Sum | Concat | Softmax) or steps_of(tensor) is not None)
        ):
            self.ours.add(tensor)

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
            return True
        if tensor not in self.ours and isinstance(tensor, Map):
            if (activation := self._activation(tensor)) is not None:
                self.unpacked[tensor] = activation
                self.ours.add(tensor)
                self._compare(activation)
                return True
            if not self.exposed[tensor] and self._normalises_input(tensor):
                self.ours.add(tensor)
        if tensor not in self.ours:
            return False
        sources = tensor.inputs
        if isinstance(tensor, Sum):
            residual = self.residuals[tensor] = self._residual(tensor)
            sources = [residual.main, residual.shortcut]
        for source in sources:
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

    def _activation(self, tensor: Map) -> Activation | None:
        activation = self._classifier.recogniser.activation(tensor) if tensor.root in self.ours else None
        return activation if activation and activation.start is not tensor else None

    def _normalises_input(self, tensor: Tensor) -> bool:
        """Whether only scales and shifts, or the like, lie between a graph input and the tensor."""
        root = root_of(tensor)
        while tensor is not root and steps_of(tensor) is not None:
            tensor = tensor.inputs[0]
        return tensor is root and root.value.is_graph_input()

    def _residual(self, total: Sum) -> Residual:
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
            else:
                return Residual(main, other, first, channels, pool, absorbed)
            absorbed.append(other)
            other = other.inputs[0]

    def _fusibility(self, tensor: Tensor) -> int:
        """How gladly the layer that yields an operand would take the sum into its epilogue."""
        while len(tensor.consumers) == 1 and steps_of(tensor) is not None:
            tensor = tensor.inputs[0]
        product = self._classifier.products.get(tensor)
        if len(tensor.consumers) > 1 or tensor not in self.ours:
            return 0
        return 1 if not isinstance(tensor, Linear) or product is None else 3 if product.activation else 2


def _is_worth_absorbing(pool: Pool) -> bool:
    """A large pool is worth a layer of its own, and one that has other readers gets one anyway."""
    return pool.window.taps <= _MAX_SHORTCUT_TAPS and len(set(pool.consumers)) == 1
