"""Which float convolutions Winograd can take, and what the converter asks about each."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from bnnrt.converters.graph import lengths
from bnnrt.converters.trace.tensors import Linear
from bnnrt.core.layers import ANY, Form, Layer, Op, Port, Window


class Rule(enum.StrEnum):
    """`--winograd`. A form's name is `always`, in that form."""

    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"
    F2X2 = Form.F2X2
    F4X4 = Form.F4X4
    F2 = Form.F2
    F4 = Form.F4
    F6 = Form.F6

    @property
    def insists(self) -> bool:
        return self not in (Rule.AUTO, Rule.NEVER)


class Candidate(NamedTuple):
    name: str
    image: Port
    channels: int
    window: Window
    in_tower: bool  # it feeds another, or is fed by one
    op: Op | None = None  # if it is a layer of ours already

    @classmethod
    def of(cls, name: str, layer: Layer, in_tower: bool, op: Op | None = None) -> "Candidate":
        return cls(name, layer.inputs[0], layer.channels, layer.window, in_tower, op)

    @property
    def varies(self) -> bool:
        return ANY in self.image.extent or lengths.count(self.image.extent) > 0


class Decision(NamedTuple):
    form: Form | None  # None leaves the layer as it is
    reason: str

    @property
    def takes(self) -> bool:
        return self.form is not None


class Direct(Decision):
    """Takes a layer from the host as a DirectConv, so with no form."""

    takes = True


Picker = Callable[[Candidate], Decision]


def is_3x3(linear: Linear) -> bool:
    return linear.node.op_type == "Conv" and linear.window.y.size == linear.window.x.size == 3


def is_quantised(linear: Linear) -> bool:
    """No other weights are still made by a node."""
    return bool(linear.node.inputs[1] and linear.node.inputs[1].producer())


def obstacle(linear: Linear) -> str | None:
    """Why a 3×3 convolution cannot be a WinogradConv."""
    if any(slide.stride > 1 for slide in linear.window):
        return "it has a stride"
    if any(slide.dilation > 1 for slide in linear.window):
        return "it is dilated"
    if is_quantised(linear):
        return "its weights are quantised"
    return "it has groups" if linear.groups > 1 else None
