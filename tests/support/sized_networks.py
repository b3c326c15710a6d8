"""Small whole models whose sizes vary. Their sums are exact, so every backend gives the source's bits."""

import numpy as np

from support.networks import Net


def upscaler(height="height", width="width"):
    """All ours. It gives 2·(size − 2), and so takes 3 or more."""
    net = Net(3, height, width)
    x = net.Conv(net.sign(net.x), net.signs(32, 3, 3, 3), pads=[1] * 4)
    padded = net.Pad(net.sign(x), [0, 0, 1, 1] * 2, mode="reflect")
    x = net.Add(net.Conv(padded, net.signs(32, 32, 3, 3)), x)
    return net.model(net.DepthToSpace(net.Conv(net.sign(x), net.signs(12, 32, 3, 3), name="valid"), blocksize=2))


def with_host_nodes():
    """The host halves the image, and resizes the result to the input's shape."""
    net = Net(3, "height", "width")
    x = net.Conv(net.sign(net.x), net.signs(32, 3, 3, 3), pads=[1] * 4)
    x = net.Slice(x, [0, 0], [2**62] * 2, [2, 3], [2, 2])
    x = net.Conv(net.sign(x), net.signs(3, 32, 3, 3), pads=[1] * 4)
    x = net.Resize(x, "", "", net.Shape(net.x), coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return net.model(net.Conv(net.sign(x), net.signs(5, 3, 1, 1)))


def classifier():
    """All ours. Its last bits are pooled over the whole image."""
    net = Net(3, "height", "width")
    x = net.Conv(net.sign(net.x), net.signs(32, 3, 3, 3), pads=[1] * 4)
    x = net.Add(net.Conv(net.sign(x), net.signs(32, 32, 3, 3), pads=[1] * 4), x)
    peaks = net.Sub(net.Flatten(net.GlobalMaxPool(x)), np.arange(32, dtype=np.float32) * 2 + 0.5)
    return net.model(net.MatMul(net.sign(peaks), net.signs(32, 4)))


def encoder():
    """Binary attention of two heads, and a projection with its shortcut."""
    net = Net("length", 64)
    bits = net.sign(net.x)

    def heads(*perm):
        return net.sign(net.Transpose(net.Reshape(net.MatMul(bits, net.signs(64, 64)), [0, 0, 2, 32]), perm=perm))

    attention = net.cast(net.Greater(net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), np.float32(0)))
    mixed = net.Reshape(net.Transpose(net.MatMul(attention, heads(0, 2, 1, 3)), perm=[0, 2, 1, 3]), [0, 0, 64])
    return net.model(net.Add(net.MatMul(net.sign(mixed), net.signs(64, 64)), net.x))
