"""A transposed convolution becomes an ordinary one that stores the sums of all its phases, and a shuffle of those."""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Port
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, Tensor, scratch

_WHOLE_HALVES = 2048  # a half holds every integer up to this


def split_phases(schedule: Schedule) -> Schedule:
    """It takes a group for each layer."""
    calls = []
    for call in schedule.calls:
        layer, (image, *others), results = call
        if layer.op is not Op.BINARY_CONV_TRANSPOSE:
            calls.append(call)
            continue
        product, sums = _product(layer), scratch(call, "phases")
        shuffle = replace(layer, op=Op.POINTWISE, inputs=product.results, window=UNIT_WINDOW, groups=1, pad_value=0)
        shuffle = replace(shuffle, weights=None, zero_points=None, coding=Encoding.SIGNS)
        calls += [Call(product, [image], [sums]), Call(shuffle, [sums, *others], results)]
        schedule = schedule.storing(sums, Tensor(product.results[0]))
    return replace(schedule, groups=[Group((call,)) for call in calls])


def _product(layer: Layer) -> Layer:
    small = not layer.is_few_bit and layer.fan_in <= _WHOLE_HALVES
    extent = layer.window.outputs(*layer.inputs[0].extent)
    return Layer(
        Op.BINARY_CONV,
        layer.inputs,
        layer.filter_count,
        layer.window,
        layer.groups,
        layer.pad_value,
        values=Port(Encoding.FLOAT16 if small else Encoding.FLOAT32, layer.filter_count, *extent),
        weights=layer.weights,
        table=np.zeros((0, layer.filter_count), np.float32),
        zero_points=layer.zero_points,
        coding=layer.coding,
    )
