"""Which way a rolling block's teams share its work, and when that beats the layers' own kernels.

Costs are a multiprocessor's cycles for one pixel. A block's follow its passes through the pipe that shared and global
memory share, 128 bytes at a time, which it keeps a little over half busy. The constants were measured on an H100.
"""

from bnnrt.core.layers import Port, ceil_div
from bnnrt.plugins.specialiser.kernels.rolling_block import Rolling, RollingLayout
from bnnrt.plugins.specialiser.problems.block import Block
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Target

_PIPE_SHARE = 0.55
_BYTES_PER_CYCLE = 12  # of global memory
_CLUSTER_LOSS = {1: 1, 2: 1.03, 4: 1.2}  # to its barriers, and to the multiprocessors that it leaves idle
_CREWS = [(2, 2), (1, 3), (2, 1), (1, 2), (1, 4)]  # and their teams


def fitting(block: Block, target: Target) -> list[RollingLayout]:
    widest = max(own.problem.layer.channels for own in block.members)
    every = (
        RollingLayout(block, Rolling(crews, teams, across, tiles, cluster), target)
        for cluster in (_CLUSTER_LOSS if target.sm >= 90 else (1,))
        for crews, teams in _CREWS
        for across in (1, 2)
        for tiles in (2, 1)
        if teams % across == 0 and 32 * across * cluster < widest + 32
    )
    return [own for own in every if own.fits]


def best(block: Block, target: Target) -> RollingLayout | None:
    return min(fitting(block, target), key=cycles, default=None)


def cycles(layout: RollingLayout) -> float:
    rolling, passes = layout.rolling, 0.0
    for index, (problem, _, source, stores_values, _) in enumerate(layout.block.members):
        product, columns = layout.product(index), layout.task_columns(index)
        channels = 32 * layout.groups[index] * rolling.owners
        operands = product.slices * product.filter_parts * (16 + max(columns, 48) / 4) / 64 * channels / columns
        table = layout.table_loads(index) * channels / (64 * rolling.tiles)
        fetched = problem.layer.shortcut.port if problem.layer.shortcut and source is None else None
        stored = (problem.pooled.port if problem.pooled else problem.layer.values) if stores_values else None
        passes += operands + table + channels / 50 + _bytes(fetched, stored) / 48 / layout.block.pixels
    # More warps hide more latency, unless they leave too few registers for a stage of several slices.
    starved = any(layout.spare_registers(index) < 8 for index in range(len(layout.groups)))
    latency = 1.3 if starved else 1 + 0.4 / (rolling.crews * rolling.teams) - 0.01 * rolling.crews
    halo = 1 + rolling.crews * layout.lags[-1] / 4000
    return passes / _PIPE_SHARE * _CLUSTER_LOSS[rolling.cluster] * latency * halo / 1.2


def cycles_apart(problem: Problem) -> float:
    """In a kernel of its own."""
    layer, pixels = problem.layer, problem.layer.extent[0] * problem.layer.extent[1]
    slices = problem.slices * problem.filter_parts * (1 + (problem.parts > 1))
    computing = (1 + 0.38 * slices if problem.integer_sign else 8 + 0.5 * slices) * layer.channels / 32
    stored = problem.pooled.port if problem.pooled else layer.values
    return max(computing, _bytes(*layer.operands, stored) / pixels / _BYTES_PER_CYCLE)


def first_batch(layout: RollingLayout) -> int:
    """With less than this for each crew, filling its rings costs more than they save."""
    rolling, rows = layout.rolling, 2 * layout.rolling.band + layout.lags[-1]
    return ceil_div(rows * rolling.crews * layout.target.multiprocessors // rolling.cluster, layout.block.pixels)


def _bytes(*ports: Port | None) -> int:
    return sum(port.nbytes for port in ports if port)
