"""Each layer's time on the GPU, beside its floor: the longer of its arithmetic and its memory traffic at this GPU's
measured peak rates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from bnnrt import compiler
from bnnrt.core import nodes
from bnnrt.core.layers import Layer
from bnnrt.plugins.specialiser.assemble import Assembly
from bnnrt.plugins.specialiser.problems.product import Math, Problem
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import rates
from bnnrt.runtimes.native import time_program


@dataclass(frozen=True)
class LayerTime:
    name: str
    op: str
    us: float
    floor_us: float
    bound: str  # "arithmetic" or "memory"


def profile(unmerged: ir.Model, portable: ir.Model, batch: int) -> list[LayerTime]:
    layers = {node.name: nodes.to_layer(node) for node in portable.graph if nodes.is_portable(node)}
    times = []
    for node in filter(nodes.is_compiled, unmerged.graph):
        program, constants = compiler.program_of(node), compiler.constants_of(node)
        traffic = constants.nbytes + batch * sum(tensor.nbytes for tensor in (*program.inputs, *program.outputs))
        floor = _floor([layers[node.name]], compiler.precision_of(unmerged), batch, traffic)
        times.append(LayerTime(str(node.name), node.op_type, time_program(program, constants, batch), *floor))
    return times


def profile_fused(run: Assembly, batch: int) -> Iterator[LayerTime]:
    """Each group of whole layers, whose traffic is only what enters and leaves it."""
    assert run.schedule
    for group in (group for group in run.schedule.groups if group.family in ("block", "pooled_stem", "chain")):
        program, constants = run.part(group).compiled()
        layers = [call.layer for call in group.calls]
        weights = sum(layer.weights.nbytes for layer in layers if layer.weights is not None)
        sample = sum(run.schedule.tensors[key].layout.nbytes for key in run.schedule.boundary(group.calls))
        floor = _floor(layers, run.schedule.precision, batch, weights + batch * sample)
        first, *_, last = compiler.names(group)
        yield LayerTime(f"{first}..{last}", str(group.family), time_program(program, constants, batch), *floor)


def _floor(layers: Sequence[Layer], precision: Precision, batch: int, traffic: int) -> tuple[float, str]:
    arithmetic = 0.0
    for layer in (layer for layer in layers if layer.weights is not None):
        rate = rates.operations_per_microsecond(Math.BITS if Problem(layer, precision).math is Math.BITS else Math.HALF)
        pairs = layer.coding.planes * layer.inputs[0].encoding.planes
        arithmetic += 2 * batch * math.prod(layer.extent) * layer.channels * layer.fan_in * pairs / rate
    return max((traffic / rates.bytes_per_microsecond(), "memory"), (arithmetic, "arithmetic"))
