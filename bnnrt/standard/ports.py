"""Between the tensor that a port describes and an image, which is float32 [N, C, H, W] and holds bits as levels."""

from collections.abc import Sequence

import numpy as np

from bnnrt.core.layers import ANY, Encoding, Port, ceil_div
from bnnrt.core.packing import pack_levels
from bnnrt.core.sizes import Axis
from bnnrt.standard.wires import Size, Wire, times

_PLACES = 1 << np.arange(32)


def decoded(tensor: Wire, port: Port) -> Wire:
    if port.encoding.packed:
        return _unpacked(tensor, port).transposed(0, 3, 1, 2)
    image = rounded(tensor.cast(np.float32).fenced(), port)
    if port.extent != (ANY, ANY):
        port = port._replace(channels_last=_is_interleaved(port))
        length = image.op("Flatten").length(1) / (port.channels * max(port.extent))
        image = image.reshaped(0, *(size or length for size in port.shape))
    return image.transposed(0, 3, 1, 2) if port.channels_last else image


def rounded(image: Wire, port: Port) -> Wire:
    """As the port holds it. ONNX Runtime computes halves as floats, and drops our one Cast beside such a node."""
    return image.cast(np.float16).cast(np.float32) if port.encoding is Encoding.FLOAT16 else image


def encoded(image: Wire, port: Port, shape: Sequence[int]) -> Wire:
    """Of a rounded image. The shape lacks the batch."""
    if port.encoding.packed:
        return _packed(image, port)
    height, width = image.extent(port.extent)
    if tuple(shape) == port.shape and ANY in shape:
        tensor = image.transposed(0, 2, 3, 1) if port.channels_last else image
    else:
        axes: dict[int, Size] = {Axis.HEIGHT: height, Axis.WIDTH: width, Axis.PIXELS: times(height, width)}
        tensor = image.transposed(0, 2, 3, 1) if _is_interleaved(port) else image
        tensor = tensor.reshaped(0, *(axes.get(size, size) for size in shape))
    return tensor.fenced().cast(port.encoding.dtype)


def _is_interleaved(port: Port) -> bool:
    return port.channels_last and port.channels > 1 and port.pixels != 1


def _unpacked(words: Wire, port: Port) -> Wire:
    """No opset before 11 shifts bits, so this divides."""
    encoding, channels = port.encoding, np.arange(port.channels)
    unsigned = words.cast(np.int64) + 2**32
    first, *rest = (
        (unsigned.picked(3, plane * ceil_div(port.channels, 32) + channels // 32) / _PLACES[channels % 32] % 2)
        * (encoding.gain << exponent)
        for plane, exponent in enumerate(encoding.exponents)
    )
    return (sum(rest, first) + encoding.low).cast(np.float32)


def _packed(image: Wire, port: Port) -> Wire:
    encoding, spare = port.encoding, -port.channels % 32
    ranks = ((image - encoding.low) / encoding.gain).padded([0, 0, 0], [spare, 0, 0]).transposed(0, 2, 3, 1)
    planes = image.writer.constant(pack_levels(np.array(encoding.levels)[:, None], encoding))
    bits = planes.picked(0, ranks.cast(np.int32)).transposed(0, 1, 2, 4, 3).reshaped(0, 0, 0, port.depth, 32)
    return (bits * _PLACES.astype(np.int32)).op("ReduceSum", axes=[4], keepdims=0)
