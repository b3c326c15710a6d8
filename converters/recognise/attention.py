"""Products of two activations, where each is among −α, 0 and α."""

from dataclasses import dataclass

import numpy as np

from bnnrt.converters.graph import lengths
from bnnrt.converters.recognise import functions
from bnnrt.converters.recognise.functions import Domain
from bnnrt.converters.recognise.signs import Activation, Recogniser
from bnnrt.converters.trace.tensors import Paired, Tensor
from bnnrt.core.layers import Array

NOT_BINARY = "it multiplies two activations, and not both are binary or ternary"
_MOST_TOKENS = 1 << 23  # where their number varies


@dataclass(frozen=True)
class Pairing:
    """A product that becomes a BinaryMatMul. Its value is `scales * sum`."""

    product: Paired
    activations: tuple[Activation, Activation]

    @property
    def scales(self) -> Array:
        left, right = (np.float32(own.staircase.scale) for own in self.activations)
        return np.full(self.product.extent.channels, left * right)

    @property
    def bias(self) -> Array:
        return np.zeros_like(self.scales)

    @property
    def reachable(self) -> Domain:
        channels, _, tokens = self.product.inputs[1].extent
        terms = channels // self.product.heads if self.product.scores else tokens
        return functions.sums(_MOST_TOKENS if lengths.count([terms]) else terms, 1)

    def lift(self, sums: Array, channels: slice = functions.ALL) -> Array:
        return self.scales[channels] * sums


def pairing(product: Paired, recogniser: Recogniser) -> Pairing | None:
    left, right = (_plain(operand, recogniser) for operand in product.inputs)
    return Pairing(product, (left, right)) if left and right else None


def _plain(operand: Tensor, recogniser: Recogniser) -> Activation | None:
    found = recogniser.activation(operand)
    return found if found and found.staircase.is_plain else None
