"""plugins/cuda/kernels/streamed_conv.cuh, for many rows and filters too deep for shared memory."""

from dataclasses import dataclass

from bnnrt.core.layers import ceil_div
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Target


@dataclass(frozen=True)
class StreamedTile:
    columns: int
    teams: int
    stage_slices: int
    slots: int
    paired: bool

    def shared_bytes(self, problem: Problem) -> int:
        return self.slots * (self.columns * 32 * self.stage_slices * problem.filter_parts + 16)

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        block = BlockShape(128 * self.teams, target.unit, self.shared_bytes(problem), cluster=1 + self.paired)
        across = ceil_div(problem.layer.channels, self.columns)
        grid = Grid(problem.rows, 64 * self.teams * block.cluster, across * block.cluster)
        return specialised("StreamedConv", block, grid, Layer=product_layer(problem, target), Tile=self)


def streamed(problem: Problem, target: Target, large: bool) -> StreamedTile | None:
    slices = next((slices for slices in (4, 2) if problem.slices % slices == 0), 0)
    if target.sm < 80 or not problem.plain_bits or not slices or problem.columns < 128:
        return None
    if not target.wgmma:
        return StreamedTile(128, 4 if large else 2, slices, 3, paired=False)
    return StreamedTile(128, 4, slices, 6, paired=True) if large else StreamedTile(64, 4, slices, 10, paired=False)
