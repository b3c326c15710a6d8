"""Each layer's time on the GPU, beside its floor: the longer of its arithmetic and its memory traffic at this GPU's
measured peak rates."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from bnnrt import compiler
from bnnrt.core import nodes
from bnnrt.plugins.specialiser.problems.product import Math, Problem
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
        layer, program, constants = layers[node.name], compiler.program_of(node), compiler.constants_of(node)
        traffic = constants.nbytes + batch * sum(tensor.nbytes for tensor in (*program.inputs, *program.outputs))
        floors = {"memory": traffic / rates.bytes_per_microsecond()}
        if layer.weights is not None:
            operations = 2 * batch * math.prod(layer.extent) * layer.channels * layer.fan_in
            bits = Problem(layer, compiler.precision_of(unmerged)).math is Math.BITS
            floors["arithmetic"] = operations / rates.operations_per_microsecond(Math.BITS if bits else Math.HALF)
        bound = max(floors, key=floors.__getitem__)
        us = time_program(program, constants, batch)
        times.append(LayerTime(str(node.name), node.op_type, us, floors[bound], bound))
    return times
