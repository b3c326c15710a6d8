"""plugins/cuda/kernels/peak.cuh, which measures the tensor cores."""

from dataclasses import dataclass

from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, specialised
from bnnrt.plugins.specialiser.problems.product import Math
from bnnrt.plugins.specialiser.target import Target


@dataclass(frozen=True)
class PeakLoop:
    math: Math
    slices: int = 8
    rounds: int = 32


def peak(math: Math, target: Target) -> tuple[Kernel, int]:
    """A kernel that takes a block for each sample, and the operations that the block does."""
    loop, teams = PeakLoop(math), 4
    depth = loop.rounds * loop.slices * (16 if math is Math.HALF else 256)
    kernel = specialised("Peak", BlockShape(128 * teams, target.unit), Grid(1, 1), Loop=loop)
    return kernel, 2 * teams * 64 * 128 * depth
