"""plugins/cuda/kernels/rolling_block.cuh: how a block's teams share its work, and what lies where in shared memory."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bnnrt.core.expressions import maximum, varies
from bnnrt.core.layers import Array, ceil_div, round_up
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, ProductLayer, product_layer, specialised
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.block import Block, Edges
from bnnrt.plugins.specialiser.problems.in_block import InBlock
from bnnrt.plugins.specialiser.problems.product import Math, even_stage, whole_loads
from bnnrt.plugins.specialiser.target import Target

_LEAST_ROWS = 64  # of a block
_SPARE_REGISTERS = 24  # for addresses, and a row of the table


class Rolling(NamedTuple):
    """The choices that a block leaves open."""

    crews: int
    teams: int  # of a crew
    across: int  # teams that share a row's channels
    tiles: int  # of a team
    cluster: int = 1  # blocks that share a row's channels

    @property
    def threads(self) -> int:
        return 128 * self.crews * self.teams

    @property
    def band(self) -> int:
        return 64 * self.tiles * self.teams // self.across

    @property
    def owners(self) -> int:
        return self.across * self.cluster


class Ring(NamedTuple):
    """`Ring` in plugins/cuda/mainloop/bit_ring.cuh."""

    offset: int = 0
    rows: int = 0
    before: int = 0
    after: int = 0
    depth: int = 0
    doubled: bool = False
    staged: bool = False
    planes: int = 1

    @property
    def nbytes(self) -> int:
        chunks = self.planes * ceil_div(self.depth << self.doubled, 4)
        return chunks * (256 + 16 * round_up(self.before + self.rows + self.after, 8))


@dataclass(frozen=True)
class RollingLayer(ProductLayer):
    index: int
    constants_offset: int
    lag: int
    groups: int  # words of channels that a team owns
    task_columns: int  # of those, in one product
    counting_columns: int  # of ones, after those
    slices: int
    stage_slices: int
    half_sums: bool
    prescaled: bool
    input_ring: Ring
    bits_ring: Ring
    shortcut_from: int
    shortcut_lag: int
    park_offset: int
    pool_offset: int
    pool_windows: int
    meets: bool  # the crew, after it
    stores_values: bool
    stores_bits: bool


@dataclass(frozen=True)
class RollingTile:
    crews: int
    teams: int
    across: int
    tiles: int
    unit: int  # adjacent words that go to one team
    band: int
    edges_y: Edges
    edges_x: Edges
    lag: int  # of the last layer
    lead: int
    crew_bytes: int
    pixels: int
    images_before: int  # that the first turn reaches


class _Places(NamedTuple):
    """One member's, in its crew's memory."""

    ring: Ring
    parked: int
    pool: int
    end: int


@dataclass(frozen=True)
class RollingLayout:
    block: Block
    rolling: Rolling
    target: Target

    @cached_property
    def layers(self) -> list[InBlock]:
        return [InBlock(own.problem, self.target) for own in self.block.members]

    @cached_property
    def lags(self) -> list[int]:
        return self.block.lags(16 * self.rolling.tiles)

    @cached_property
    def groups(self) -> list[int]:
        return [ceil_div(own.problem.layer.channels, 32 * self.rolling.owners) for own in self.block.members]

    @cached_property
    def shared_bytes(self) -> int:
        """wgmma may read eight columns past the last filters."""
        crews = self.rolling.crews * (self._places[-1].end + 8 * len(self.layers)) + 8
        overrun = max(own.counting_columns * own.product.column_bytes for own in self.layers)
        return sum(map(self._constant_bytes, self._indices)) + max(crews, overrun)

    @property
    def fits(self) -> bool:
        """Whether each thread holds just the channels of its shortcut, a turn late at most, and all has room."""
        sources = (own.shortcut_from for own in self.block.members)
        waits = (lag - self.lags[source] for lag, source in zip(self.lags, sources, strict=True) if source is not None)
        if max(waits) > self.rolling.band or self.block.shortcut_words % self.rolling.owners:
            return False
        columns = (32 * groups * self.rolling.tiles for groups in self.groups)
        if not all(own.problem.unrolls(self.target, each) for own, each in zip(self.layers, columns, strict=True)):
            return False
        return all(map(self.task_columns, self._indices)) and self.shared_bytes <= self.target.shared_bytes

    @property
    def unit(self) -> int:
        return math.gcd(4, self.block.shortcut_words // self.rolling.owners, *self.groups)

    def stream_registers(self, index: int) -> int:
        values = self.block.layer(index).values
        return 4 * self.rolling.tiles * self.groups[index] * values.encoding.dtype.itemsize if values else 0

    def task_columns(self, index: int) -> int:
        """The most whose sums fit in the registers, if any do."""
        room = self._free_registers(index) - 8 * self.layers[index].product.parts
        fitting = (own for own in (128, 64, 32) if self.rolling.tiles * own // 2 <= min(room, 128))
        return next((own for own in fitting if 32 * self.groups[index] % own == 0), 0)

    def spare_registers(self, index: int) -> int:
        """Beside a member's streams and sums, for its left operand."""
        return self._free_registers(index) - self.rolling.tiles * self.task_columns(index) // 2 - 16

    def bits_ring(self, index: int) -> Ring:
        reader = self.block.reader_of(index)
        return Ring() if reader is None else self._places[reader].ring

    def constants(self) -> Array:
        """Words that are copied to shared memory as they are, for each block of the cluster."""
        return np.hstack([self._constants(index) for index in self._indices])

    def kernel(self) -> Kernel:
        block, rolling = self.block, self.rolling
        sizes = self.lags[-1], block.lead, self._places[-1].end, block.pixels, ceil_div(self.lags[-1], block.pixels)
        tile = RollingTile(*rolling[:4], self.unit, rolling.band, *block.edges, *sizes)
        layers = {f"Layer{index}": self._layer(index) for index in self._indices}
        shape = BlockShape(rolling.threads, self.target.unit, self.shared_bytes, cluster=rolling.cluster)
        # The items limit the batch, and the kernel counts its inputs' rows as well as its own.
        each = ceil_div(maximum(*(block.layer(index).inputs[0].pixels for index in self._indices)), block.pixels)
        grid = Grid(each * block.pixels, each * _LEAST_ROWS, rolling.cluster, persistent=True)
        return specialised("RollingBlock", shape, grid, f"FusedArguments<{len(layers)}>", Tile=tile, **layers)

    @property
    def _indices(self) -> range:
        return range(len(self.block.members))

    def _free_registers(self, index: int) -> int:
        """Beside the streams that a member reads or passes by. Its own takes the place of its shortcut and its sums."""
        members, layer = self.block.members, self.block.layer(index)
        waiting = set(range(index)).intersection(own.shortcut_from for own in members[index:])
        held = sum(map(self.stream_registers, waiting))
        if members[index].shortcut_from is None and layer.shortcut:
            held += 4 * self.rolling.tiles * self.groups[index] * layer.shortcut.port.encoding.dtype.itemsize
        if any(own.shortcut_from == index for own in members) or members[index].problem.pooled:
            held = max(held, self.stream_registers(index) - 16 * self.rolling.tiles)
        counts = self.rolling.tiles * self.layers[index].counting_columns
        return min(255, 65536 // self.rolling.threads // 8 * 8) - _SPARE_REGISTERS - held - counts

    def _stage_slices(self, index: int) -> int:
        """A binary layer has two stages in flight. A float one has one, and the next one's loads for every tile."""
        problem, tiles = self.layers[index].product, self.rolling.tiles
        loads = 2 * tiles * problem.input.encoding.dtype.itemsize
        each = 4 * problem.parts + (4 * problem.parts if problem.math is Math.BITS else loads)
        return whole_loads(problem, even_stage(problem, max(1, min(5, self.spare_registers(index) // each))))

    def _layer(self, index: int) -> RollingLayer:
        problem, _, source, stores_values, stores_bits = self.block.members[index]
        reader = self.block.reader_of(index)
        ring, parked, pool, _ = self._places[index]
        shared = reader is not None and (self.rolling.owners > 1 or self.lags[reader] > self.lags[index])
        return RollingLayer(
            **vars(product_layer(problem, self.target)),
            index=index,
            constants_offset=sum(map(self._constant_bytes, range(index))),
            lag=self.lags[index],
            groups=self.groups[index],
            task_columns=self.task_columns(index),
            counting_columns=self.layers[index].counting_columns,
            slices=self.layers[index].product.slices,
            stage_slices=self._stage_slices(index),
            half_sums=self.layers[index].has_half_sums,
            prescaled=self.layers[index].prescaling > 0,
            input_ring=ring,
            bits_ring=self.bits_ring(index),
            shortcut_from=-1 if source is None else source,
            shortcut_lag=self.lags[index if source is None else source],
            park_offset=parked,
            pool_offset=pool,
            pool_windows=self._pool_windows if problem.pooled else 0,
            meets=shared or ring.staged,
            stores_values=stores_values and not problem.pooled,
            stores_bits=stores_bits,
        )

    @cached_property
    def _pool_windows(self) -> int:
        """The most whose upper lines lie within a band and the line before it."""

        def at(width: int) -> int:
            pairs, rest = divmod(self.rolling.band + width, 2 * width)
            return (pairs * width + min(rest, width)) // 2

        return max(map(at, range(self.block.line, 0, -2))) if varies(self.block.extent[1]) else at(self.block.line)

    @cached_property
    def _places(self) -> list[_Places]:
        places, end, rolling = [], 0, self.rolling
        for index, (problem, _, source, *_) in enumerate(self.block.members):
            ring = self._ring(index, end) if problem.layer.op.is_binary else Ring()
            parked = pool = end + ring.nbytes
            if source is not None:
                strips = (self.lags[index] - self.lags[source]) // (16 * rolling.tiles) * rolling.across
                pool += strips * 128 * self.stream_registers(source)
            end = pool + (self._pool_windows * 128 * self.groups[index] * rolling.across if problem.pooled else 0)
            places.append(_Places(ring, parked, pool, end))
        return places

    def _ring(self, index: int, offset: int) -> Ring:
        (problem, writer, *_), (before, after) = self.block.members[index], self.block.reach(index)
        if writer is None:
            rows = self.block.rows_under(index, self.rolling.band)
        else:
            rows = round_up(self.rolling.band + self.lags[index] - self.lags[writer] + before, 16 * self.rolling.tiles)
        doubled, planes = self.layers[index].is_doubled, problem.input.depth // problem.depth
        return Ring(offset, rows, before, max(0, after), problem.depth, doubled, writer is None, planes)

    def _constant_bytes(self, index: int) -> int:
        own, columns = self.layers[index], 32 * self.groups[index] * self.rolling.across
        filters = (columns + own.counting_columns * self.rolling.across) * own.product.column_bytes
        return round_up(filters + 4 * columns * own.table_rows + columns // 8, 128)

    def _constants(self, index: int) -> Array:
        """Each team's filters, with the ones after those of its first pass; then the table, and the masks."""
        own, layer, rolling = self.layers[index], self.block.layer(index), self.rolling
        filters, table = operands.arranged_filters(own.product), own.table().view(np.int32)
        below = operands.masks(layer)[0] if layer.bits else np.zeros(len(filters), np.int32)
        column = own.product.column_bytes // 4
        ones = np.zeros((rolling.across, own.counting_columns * column), np.int32)
        ones[:, : ones.shape[1] // own.product.filter_planes] = -1  # against the filters' first plane

        def of_block(words: Array) -> Array:
            first, rest = np.hsplit(filters[words].reshape(rolling.across, -1), [self.task_columns(index) * column])
            parts = np.hstack([first, ones, rest]), table.reshape(len(table), -1, 32)[:, words], below[words]
            joined = np.concatenate([part.ravel() for part in parts])
            return np.pad(joined, (0, self._constant_bytes(index) // 4 - joined.size))

        dealt = np.arange(self.groups[index] * rolling.owners).reshape(-1, rolling.owners, self.unit).swapaxes(0, 1)
        dealt = dealt.reshape(rolling.cluster, -1).clip(max=len(filters) - 1)  # any past the last go unused
        return np.stack(list(map(of_block, dealt)))
