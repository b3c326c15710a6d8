"""Gives each layer the launches that it takes by itself, and the tensors that pass between them."""

import math
from dataclasses import replace

from bnnrt.core.errors import BnnrtError
from bnnrt.core.expressions import varies
from bnnrt.core.layers import MAX_INPUTS, MAX_NORM_CHANNELS, Form, Op
from bnnrt.plugins.specialiser.kernels import stem_conv, unpooled_bits
from bnnrt.plugins.specialiser.problems.planes import Planes
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.schedule import Group, Schedule, Tensor, scratch

LARGEST_SAMPLE = 1 << 30  # bytes of one tensor, so that an int indexes it
_MOST_OFFSETS = 1 << 26


def choose_forms(schedule: Schedule) -> Schedule:
    groups, tensors = [], dict(schedule.tensors)
    for group in schedule.groups:
        (call,), layer = group.calls, group.calls[0].layer
        _check_limits(schedule.problem(call))
        problem = schedule.problem(call) if layer.op.has_weights and not layer.form else None
        if layer.form is Form.F4X4:
            winograd = Winograd(layer, schedule.precision)
            tiles, products = scratch(call, "tiles"), scratch(call, "products")
            tensors[tiles], tensors[products] = Tensor(winograd.tiled), Tensor(winograd.products)
            groups.append(Group((call,), "transform", domain_out=tiles))
            groups.append(Group((call,), "multiply", domain_in=tiles, domain_out=products))
            groups.append(Group((call,), "transform", domain_in=products))
        elif problem and stem_conv.applies(problem) and stem_conv.splits(problem):
            ranges = scratch(call, "ranges")
            tensors[ranges] = Tensor(stem_conv.RANGES)
            groups += [Group((call,), "range", domain_out=ranges), replace(group, family="product", domain_in=ranges)]
        else:
            groups.append(replace(group, family="winograd" if layer.form else "product" if problem else "weightless"))
        if unpooled := unpooled_bits(layer, problem):
            tensors[scratch(call, "unpooled")] = Tensor(unpooled)
            groups.append(Group((call,), "pool_bits"))
    return replace(schedule, groups=groups, tensors=tensors)


def _check_limits(problem: Problem) -> None:
    layer = problem.layer
    if len(layer.inputs) > MAX_INPUTS:
        raise BnnrtError(f"a {layer.op} has {len(layer.inputs)} inputs, and the GPU kernels take at most {MAX_INPUTS}")
    if layer.op.is_binary and Planes(layer).masked and not layer.counts_in_16_bits:
        raise BnnrtError(f"a few-bit {layer.op} in groups sums {layer.fan_in} inputs, past the GPU kernels' limit")
    if layer.norm and layer.channels > MAX_NORM_CHANNELS:
        raise BnnrtError(f"a {layer.op} has {layer.channels} channels, and a GPU takes at most {MAX_NORM_CHANNELS}")
    if layer.op.is_binary and math.prod(own.classes for own in problem.interiors) * problem.columns > _MOST_OFFSETS:
        raise BnnrtError(f"a {layer.op} has too much padding for the GPU kernels' table of borders")
    may_fuse = layer.op in (Op.BINARY_MAT_MUL, Op.LINE_SOFTMAX)
    sizes = (port.pixels if may_fuse else port.nbytes for port in layer.operands + layer.results)
    if any(not varies(size) and size > LARGEST_SAMPLE for size in sizes):
        raise BnnrtError(f"a {layer.op} has a tensor of over 1 GiB a sample, which is past the GPU kernels' limit")
