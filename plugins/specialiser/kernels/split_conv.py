"""plugins/cuda/kernels/split_conv.cuh, whose warps share K, and split_chain.cuh, which runs several such layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnnrt.core.layers import Layer, ceil_div
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.kernels.pointwise import pointwise_layer
from bnnrt.plugins.specialiser.problems.product import Problem, whole_loads
from bnnrt.plugins.specialiser.target import Precision, Target

SPLIT_BATCHES = (48, 512)  # of a chain. On either side, overlapped launches of single layers are as fast or faster


@dataclass(frozen=True)
class SplitTile:
    warps: int
    stage_slices: int

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        block = BlockShape(32 * self.warps, target.unit)
        grid = Grid(problem.rows, 16, ceil_div(problem.layer.channels, 32))
        return specialised("SplitConv", block, grid, Layer=product_layer(problem, target), Tile=self)


def split(problem: Problem, warps: int = 8) -> SplitTile:
    stage_slices = whole_loads(problem, min(ceil_div(problem.slices, warps), 4 if problem.filter_parts == 1 else 1))
    return SplitTile(min(warps, ceil_div(problem.slices, stage_slices)), stage_slices)


def chain(layers: Sequence[Layer], target: Target, precision: Precision) -> Kernel | None:
    if target.sm < 90:
        return None
    blocks = 8  # the largest cluster that every later GPU has
    warps = max(4, *(ceil_div(layer.channels, 32 * blocks) for layer in layers))

    def constants(layer: Layer) -> object:
        return product_layer(Problem(layer, precision), target) if layer.op.is_binary else pointwise_layer(layer)

    structs = {f"Layer{index}": constants(layer) for index, layer in enumerate(layers)}
    block, arguments = BlockShape(32 * warps, target.unit, cluster=blocks), f"FusedArguments<{len(layers)}>"
    kernel = specialised("SplitChain", block, Grid(1, 16, blocks), arguments, **structs)
    return replace(kernel, min_batch=SPLIT_BATCHES[0], max_batch=SPLIT_BATCHES[1])
