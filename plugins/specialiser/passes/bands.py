"""Where a binary layer only takes the sign of a curve of its sums, the curve need not be computed.

It is evaluated here at every sum that the layer can reach. After a GELU, say, the sums that give one of the bits are a
single band, since the tail rounds to zero. A band is a threshold on the distance from its middle,
which most kernels then take as two thresholds on the whole sum.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import Array, Encoding, Layer, Op, Port, Step
from bnnrt.core.packing import unpack
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.schedule import Schedule

_MOST_SUMS = 1 << 25  # of all channels together


def find_bands(schedule: Schedule) -> Schedule:
    return schedule.with_layers(banded)


def banded(layer: Layer) -> Layer:
    alone = len(layer.operands) == 1 and not (layer.values or pools(layer) or layer.is_few_bit)
    if not (layer.op.is_binary and alone and any(step.is_curve for step in layer.steps)):
        return layer
    sums = np.arange(-layer.fan_in, layer.fan_in + 1, dtype=np.float32)
    if layer.results[0].encoding.planes > 1 or len(sums) * layer.channels > _MOST_SUMS:
        return layer
    bits = _bits_at(layer, sums)
    inside = bits != bits[0]
    first, count = inside.argmax(0), inside.sum(0)
    if (np.diff(inside, axis=0).sum(0) > 2).any():
        return layer
    middle, radius, zeros = sums[first] + (count - 1) / 2, count / 2, np.zeros(layer.channels)
    table = np.array([-middle, zeros - 1, radius, zeros, ~bits[0]], np.float32)
    return replace(layer, steps=(Step.SHIFT, Step.PRELU, Step.SIGN), table=table)


def _bits_at(layer: Layer, sums: Array) -> Array:
    """[sum, channel]"""
    image, bits = Port(Encoding.FLOAT32, layer.channels), layer.results[0]._replace(height=1, width=1)
    epilogue = Layer(Op.PACK_BITS, (image,), layer.channels, steps=layer.steps, bits=bits, table=layer.table)
    (words,) = reference.run(epilogue, [np.repeat(sums[:, None], layer.channels, axis=1)])
    return unpack(words, layer.channels).reshape(len(sums), -1).astype(bool)
