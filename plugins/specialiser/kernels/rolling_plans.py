"""Which way a rolling block's teams share its work, and from which batch it beats the layers' own kernels."""

from bnnrt.core.layers import ceil_div
from bnnrt.plugins.specialiser.kernels.rolling_block import Rolling, RollingLayout
from bnnrt.plugins.specialiser.problems.block import Block
from bnnrt.plugins.specialiser.target import Target

_LEAST_TURNS = 2


def fitting(block: Block, target: Target) -> list[Rolling]:
    crews = [(1, 2), (1, 3), (1, 4), (2, 2), (2, 1), (3, 1), (4, 1)]
    widest = max(own.problem.layer.channels for own in block.members)
    every = [
        Rolling(count, teams, across, tiles, cluster)
        for cluster in ((1, 2, 4, 8) if target.sm >= 90 else (1,))
        for count, teams in crews
        for across in (1, 2, 4)
        for tiles in (2, 1)
        if teams % across == 0 and (cluster == 1 or count == 1) and 32 * across * cluster < widest + 32
    ]
    return [own for own in every if RollingLayout(block, own, target).fits]


def options(block: Block, target: Target) -> list[Rolling]:
    """Best first."""
    return sorted(fitting(block, target), key=lambda own: (own.cluster, own.threads != 384, -own.band))


def first_batch(block: Block, rolling: Rolling, target: Target) -> int:
    """With fewer turns than this, filling the rings costs more than they save."""
    crews = rolling.crews * target.multiprocessors // rolling.cluster
    return ceil_div(_LEAST_TURNS * rolling.band * crews * 2 // 3, block.pixels)
