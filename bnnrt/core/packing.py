"""The packed layout: channel c is bit c % 32 of word c // 32, and unused bits are zero."""

import numpy as np

from bnnrt.core.layers import Array, Encoding, Layer, Port, ceil_div


def pack(bits: Array) -> Array:
    """Booleans [..., C] to int32 words [..., ceil(C / 32)]."""
    eights = np.zeros((*bits.shape[:-1], ceil_div(bits.shape[-1], 32) * 4), np.uint8)
    eights[..., : ceil_div(bits.shape[-1], 8)] = np.packbits(bits, axis=-1, bitorder="little")
    return eights.view(np.int32)


def unpack(words: Array, channels: int) -> Array:
    eights = np.ascontiguousarray(words).view(np.uint8)
    return np.unpackbits(eights, axis=-1, count=channels, bitorder="little").view(bool)


def pack_levels(values: Array, encoding: Encoding) -> Array:
    """Values [..., C] to the words of all planes, the lowest first. NaN is the lowest level."""
    reached: list[Array] = [values > level for level in encoding.levels[:-1]]
    if encoding.positional:
        count = np.sum(reached, axis=0, dtype=np.uint8)
        reached = [np.asarray(count >> exponent & 1) for exponent in encoding.exponents]
    return np.concatenate([pack(plane) for plane in reached], axis=-1)


def unpack_levels(words: Array, channels: int, encoding: Encoding) -> Array:
    """As int8."""
    planes = zip(np.split(words, encoding.planes, axis=-1), encoding.exponents, strict=True)
    gained = (unpack(own, channels).view(np.int8) * (encoding.gain << exponent) for own, exponent in planes)
    return sum(gained, np.array(encoding.low, np.int8))


def encode(image: Array, port: Port) -> Array:
    """Values [N, H, W, C] to the tensor that `port` describes."""
    encoding = port.encoding
    if encoding.packed:
        return pack_levels(image, encoding)
    return np.ascontiguousarray(image if port.channels_last else image.transpose(0, 3, 1, 2), encoding.dtype)


def decode(tensor: Array, port: Port) -> Array:
    """The tensor that `port` describes to float32 values [N, H, W, C]."""
    encoding, tensor = port.encoding, tensor.reshape(-1, *port.shape)
    if encoding.packed:
        return unpack_levels(tensor, port.channels, encoding).astype(np.float32)
    return (tensor if port.channels_last else tensor.transpose(0, 2, 3, 1)).astype(np.float32)


def float_encoding(dtype: np.dtype[np.generic]) -> Encoding:
    return Encoding.FLOAT16 if dtype == np.float16 else Encoding.FLOAT32


def filters(layer: Layer) -> Array:
    """A layer's weights as numbers [channels, filter height, filter width, input channels of a group].

    Their zero points are not taken off.
    """
    assert layer.weights is not None
    if layer.weights.dtype == np.float32:
        return layer.weights
    return unpack_levels(layer.weights, layer.inputs[0].channels // layer.groups, layer.coding)
