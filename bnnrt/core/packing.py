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


def encode(image: Array, port: Port) -> Array:
    """Values [N, H, W, C] to the tensor that `port` describes."""
    encoding = port.encoding
    if encoding.packed:
        return np.concatenate([pack(image > encoding.low + plane) for plane in range(encoding.planes)], axis=-1)
    return np.ascontiguousarray(image if port.channels_last else image.transpose(0, 3, 1, 2), encoding.dtype)


def decode(tensor: Array, port: Port) -> Array:
    """The tensor that `port` describes to float32 values [N, H, W, C]."""
    encoding, tensor = port.encoding, tensor.reshape(-1, *port.shape)
    if encoding.packed:
        planes = [unpack(words, port.channels) for words in np.split(tensor, encoding.planes, axis=-1)]
        return encoding.low + encoding.gain * np.stack(planes).sum(0, np.float32)
    return (tensor if port.channels_last else tensor.transpose(0, 2, 3, 1)).astype(np.float32)


def float_encoding(dtype: np.dtype[np.generic]) -> Encoding:
    return Encoding.FLOAT16 if dtype == np.float16 else Encoding.FLOAT32


def filters(layer: Layer) -> Array:
    """A layer's weights as numbers [channels, filter height, filter width, input channels of a group]."""
    assert layer.weights is not None
    if layer.weights.dtype == np.float32:
        return layer.weights
    return unpack(layer.weights, layer.inputs[0].channels // layer.groups).view(np.int8) * np.int8(2) - np.int8(1)
