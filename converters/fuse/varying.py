"""A layer as it is stored, with ANY in place of each Length."""

from collections.abc import Sequence
from dataclasses import replace

from bnnrt.converters.graph.lengths import Length
from bnnrt.core.layers import ANY, Layer, Port, Window
from bnnrt.core.sizes import Axis


def with_any(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(ANY if isinstance(size, Length) else size for size in sizes)


def opened(layer: Layer) -> Layer:
    shortcut, shape = layer.shortcut, layer.values_shape
    if (values := layer.values) and ANY in with_any(shape):
        axes = {values.pixels: Axis.PIXELS, values.width: Axis.WIDTH, values.height: Axis.HEIGHT}
        shape = tuple(axes[size] if isinstance(size, Length) else size for size in shape)
        if values.height == values.width:  # at every probe, which need not hold at every size
            shape = ()
    return replace(
        layer,
        inputs=tuple(map(_port, layer.inputs)),
        window=_window(layer.window),
        gate=layer.gate and _port(layer.gate),
        shortcut=shortcut and shortcut._replace(port=_port(shortcut.port)),
        values=layer.values and _port(layer.values),
        values_shape=shape,
        bits=layer.bits and _port(layer.bits),
        pool=_window(layer.pool),
    )


def _port(port: Port) -> Port:
    height, width = with_any(port.extent)
    return port._replace(height=height, width=width)


def _window(window: Window) -> Window:
    return Window(*(slide._replace(size=ANY) if isinstance(slide.size, Length) else slide for slide in window))
