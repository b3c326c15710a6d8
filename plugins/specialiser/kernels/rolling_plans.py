"""Which way a rolling block's teams share its work, and when that beats the layers' own kernels.

Costs are a multiprocessor's cycles for one sample of a large batch. Their weights are a least-squares fit to some 130
blocks timed on an H100, most of which they predict to 15%.
"""

from bnnrt.core.layers import Port, ceil_div
from bnnrt.plugins.specialiser.kernels.rolling_block import Rolling, RollingLayout
from bnnrt.plugins.specialiser.problems.block import Block
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Target

_LARGE_BATCH = 256
_LAUNCH_CYCLES = 5000  # for a layer's own kernel to fetch its filters, and to drain
_SHAPES = [(2, 2, 1), (1, 3, 1), (2, 1, 1), (1, 2, 1), (1, 2, 2)]  # crews, their teams, and those across a row
_BUSY = {1: 1, 2: 1, 4: 0.9, 8: 0.8}  # the share of the multiprocessors that clusters of a size can fill


def fitting(block: Block, target: Target) -> list[RollingLayout]:
    widest = max(own.problem.layer.channels for own in block.members)
    every = (
        RollingLayout(block, Rolling(crews, teams, across, tiles, cluster), target)
        for cluster in (_BUSY if target.sm >= 90 else (1,))
        for crews, teams, across in _SHAPES
        for tiles in (2, 1)
        if 32 * across * cluster < widest + 32
    )
    return [own for own in every if own.fits]


def best(block: Block, target: Target) -> RollingLayout | None:
    return min(fitting(block, target), key=cycles, default=None)


def cycles(layout: RollingLayout) -> float:
    """Each crew computes some rows more than its own, and each block first fetches its constants."""
    block, rolling, per_sample = layout.block, layout.rolling, layout.target.multiprocessors / _LARGE_BATCH
    spare_rows = (1.5 * layout.lags[-1] + rolling.band / 2) * rolling.crews / rolling.cluster * per_sample
    each_row = sum(_row_cycles(layout, index) for index in range(len(block.members))) * _crowding(layout)
    return (int(block.pixels) + spare_rows) * each_row / _BUSY[rolling.cluster] + layout.shared_bytes / 33 * per_sample


def cycles_apart(problem: Problem, target: Target) -> float:
    """In a kernel of its own."""
    layer, products = problem.layer, _products(problem) * (1 + (problem.parts > 1))
    each = 0.55 if layer.op.is_binary and not problem.integer_sign else 0.38
    computing = ((1 if problem.integer_sign else 8) + each * products) * layer.channels / 32
    streaming = _bytes(*layer.operands, _stored(problem)) / 10.5
    return max(computing * int(problem.rows), streaming) + _LAUNCH_CYCLES * target.multiprocessors / _LARGE_BATCH


def first_batch(layout: RollingLayout) -> int:
    """With fewer rows than this for each crew, filling its rings costs more than they save."""
    rolling, first = layout.rolling, layout.block.layer(0)
    gathers = not first.op.is_binary and first.window.taps > 1  # which its own kernel does better
    rows = rolling.band * (5 + 4 * gathers) // 4 + 2 * layout.lags[-1]
    return ceil_div(rows * rolling.crews * layout.target.multiprocessors // rolling.cluster, layout.block.pixels)


def _row_cycles(layout: RollingLayout, index: int) -> float:
    """The first terms count passes through the pipe that shared and global memory share, of 128 bytes each."""
    rolling, (problem, _, source, stores_values, _) = layout.rolling, layout.block.members[index]
    layer, product, columns = problem.layer, layout.layers[index].product, layout.task_columns(index)
    words, tasks = layout.groups[index] * rolling.owners, 32 * layout.groups[index] * rolling.owners / columns
    operands = tasks * _products(product) * (1 + (product.parts == 3)) * (64 + max(columns, 48)) / 256
    table = words * layout.layers[index].table_loads / (2 * rolling.tiles)
    fetched = layer.shortcut.port if layer.shortcut and source is None else None
    streamed = _bytes(fetched, _stored(problem) if stores_values else None) / int(layout.block.pixels) / 128
    total = 0.78 * operands + 0.44 * table + 6.5 * streamed + words * (1.14 + 2 / (rolling.crews * rolling.teams))
    if not layer.op.is_binary:
        total += 2.5 * tasks * product.slices
    if rolling.cluster > 1 and (ring := layout.bits_ring(index)).rows:
        total += 2.1 * (ring.planes * ring.depth << ring.doubled) / layout.unit * (rolling.cluster - 1)
        total += 420 * rolling.cluster / (rolling.band * rolling.crews**2)
    return total


def _crowding(layout: RollingLayout) -> float:
    """A thread that is short of registers takes a slice at a time, or spills. A spill goes to the L2 cache, since
    shared memory leaves little of L1."""
    rolling, factors = layout.rolling, [1.0]
    for index, own in enumerate(layout.layers):
        spare, deep = layout.spare_registers(index), own.product.slices > 8
        if (spare < 8 and layout.stream_registers(index) >= 128) or (deep and own.product.parts == 3 and spare < 80):
            factors.append(1.35)
        if (spare < 8 and deep) or (spare < 0 and own.counting_columns):
            factors.append(1.15)
    return max(factors) * (1.1 if min(rolling.across, rolling.tiles, rolling.cluster) > 1 else 1)


def _products(problem: Problem) -> int:
    return problem.slices * problem.filter_parts * len(problem.terms())


def _stored(problem: Problem) -> Port | None:
    return problem.pooled.port if problem.pooled else problem.layer.values


def _bytes(*ports: Port | None) -> int:
    return sum(int(port.nbytes) for port in ports if port)
