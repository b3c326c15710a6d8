"""Functions and classes of earlier releases that have no namesake now, in terms of what took their place."""

import ctypes
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnnrt.converters.fuse import Plan
from bnnrt.converters.recognise import Classifier
from bnnrt.converters.trace import Trace
from bnnrt.core.layers import Array, Layer, Op, Port, Reduce, ceil_div
from bnnrt.plugins.specialiser import kernels
from bnnrt.plugins.specialiser.kernels import Kernel, pointwise, split_conv, stem_conv
from bnnrt.plugins.specialiser.passes import chains, pools, shortcuts
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.schedule import Call, Schedule, Tile
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda

Constants = dict[str, object]


class Fuser(Plan):
    def __init__(self, trace: Trace, classifier: Classifier) -> None:
        super().__init__(trace, classifier)
        self.write()


class Mirror:
    array: Array
    address = 0
    _host: Any

    def hold(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        if not self.address or nbytes > len(self._host):
            buffer, pinned = cuda.Buffer(nbytes), cuda.Pinned(nbytes)
            self._host = (ctypes.c_char * nbytes).from_address(pinned.address)
            self._host.owner, self._buffer, self.address = pinned, buffer, buffer.address
        self.array = np.frombuffer(memoryview(self._host), dtype, math.prod(shape)).reshape(shape)

    def upload(self, stream: cuda.Stream) -> None:
        cuda.upload(self.address, self.array.ctypes.data, self.array.nbytes, stream.handle)

    def download(self, stream: cuda.Stream) -> None:
        cuda.download(self.array.ctypes.data, self.address, self.array.nbytes, stream.handle)


def order(first: int, second: int) -> None:
    cuda.Event(first).precede(second)


@dataclass(frozen=True, kw_only=True)
class Compacted(Layer):
    compact: Port
    compact_reduce: Reduce

    @property
    def results(self) -> tuple[Port, ...]:
        return self.compact, *super().results[1:]


def compacted(calls: Sequence[Call], outputs: Container[Hashable]) -> list[Call]:
    kept = [key for call in calls for key in call.results if key in outputs]
    schedule = shortcuts.store_shortcuts_pooled(Schedule.of(calls, (), kept, (), Precision.EXACT))
    return [
        call._replace(layer=Compacted(**vars(call.layer), compact=own.port, compact_reduce=own.reduce)) if own else call
        for call, own in ((call, schedule.problem(call).pooled) for call in schedule.calls)
    ]


def runs(calls: Sequence[Call], precision: Precision, is_private: Callable[[Hashable], bool]) -> Iterator[range]:
    shared = [key for call in calls for key in call.results if not is_private(key)]
    start = 0
    for group in chains.chain_small_layers(pools.fuse_pools(Schedule.of(calls, (), shared, (), precision))).groups:
        yield range(start, start := start + len(group.calls))


def is_whole(layers: Sequence[Layer]) -> bool:
    return len(layers) == 2 and layers[0].op is Op.DIRECT_CONV


def joined(layers: Sequence[Layer], target: Target, precision: Precision) -> Kernel | None:
    if not is_whole(layers):
        return split_conv.chain(layers, target, precision) if len(layers) > 1 else None
    problem = Problem(layers[0], precision)
    return stem_conv.options(problem, target.shared_bytes, pooled=True)[0].kernel(problem, target, layers[1])


def product(problem: Problem, target: Target, tile: Tile) -> Kernel:
    return tile.kernel(problem, target)


def product_constants(problem: Problem, target: Target) -> Constants:
    return vars(kernels.product_layer(problem, target))


def stem_constants(problem: Problem, target: Target, tile: stem_conv.StemTile) -> list[Constants]:
    staged = stem_conv.staged_layer(problem, target, tile.lines, ceil_div(problem.layer.extent[0], tile.lines))
    return [product_constants(problem, target), vars(staged), dict(vars(tile))]


def pointwise_constants(layer: Layer, sole_reader: bool = False) -> Constants:
    return vars(pointwise.pointwise_layer(layer, sole_reader))


def epilogue(layer: Layer, problem: Problem | None = None) -> Constants:
    return vars(kernels.epilogue_layer(layer, problem))
