"""Kernels that do several layers in one launch, and the runs of layers that they take."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from bnnrt.layers import Encoding, Layer, Op, Reduce, ceil_div
from bnnrt.plugins.specialiser import kernels, stem, tiles
from bnnrt.plugins.specialiser.calls import Call
from bnnrt.plugins.specialiser.kernels import Kernel
from bnnrt.plugins.specialiser.operands import pools
from bnnrt.plugins.specialiser.problem import Compacted, Problem
from bnnrt.plugins.specialiser.source import instantiate
from bnnrt.plugins.specialiser.target import Precision, Target

SPLIT_BATCHES = (48, 512)  # on either side, overlapped launches of single layers are as fast or faster
_MAX_LAYERS = 8  # the executor's limit on a launch's pointers


def runs(calls: Sequence[Call], precision: Precision, is_private: Callable[[Hashable], bool]) -> Iterator[range]:
    """All the calls, in order. `is_private` says that a tensor has one reader, and is no output."""
    index = 0
    while index < len(calls):
        small = itertools.takewhile(_is_small, (call.layer for call in calls[index : index + _MAX_LAYERS]))
        count = max(1, len(list(small)))
        first, *after = calls[index : index + 2]
        pair = after and after[0].operands[0] == first.results[0] and is_private(first.results[0])
        if pair and _is_pooled_stem(first.layer, after[0].layer, precision):
            count = 2
        yield range(index, index + count)
        index += count


def is_whole(layers: Sequence[Layer]) -> bool:
    """Whether a run's joint kernel takes every batch, so that nothing is stored between its layers."""
    return len(layers) == 2 and layers[0].op is Op.DIRECT_CONV


def joined(layers: Sequence[Layer], target: Target, precision: Precision) -> Kernel | None:
    """The kernel for a run, with the batches at which it replaces the layers' own."""
    if is_whole(layers):
        problem = Problem(layers[0], precision)
        return _pooled_stem(problem, layers[1], target, stem.options(problem, target.shared_bytes, pooled=True)[0])
    return _split_chain(layers, target, precision) if len(layers) > 1 and target.sm >= 90 else None


def outside(kernel: Kernel, joint: Kernel | None) -> list[Kernel]:
    """The kernel, at those of its batches that the joint one does not take."""
    if joint is None:
        return [kernel]
    below = replace(kernel, max_batch=min(kernel.max_batch, joint.min_batch - 1))
    above = replace(kernel, min_batch=max(kernel.min_batch, joint.max_batch + 1))
    return [piece for piece in (below, above) if piece.min_batch <= piece.max_batch]


def _is_small(layer: Layer) -> bool:
    if layer.extent != (1, 1) or layer.channels > 2048 or len(layer.inputs) > 1 or pools(layer):
        return False
    return layer.op is Op.PACK_BITS or (layer.op.is_binary and Problem(layer, Precision.EXACT).column_bytes <= 256)


def _is_pooled_stem(layer: Layer, pool: Layer, precision: Precision) -> bool:
    halves = layer.values is not None and layer.values.encoding is Encoding.FLOAT16 and not isinstance(layer, Compacted)
    if layer.op is not Op.DIRECT_CONV or not halves or layer.bits or layer.shortcut:
        return False
    largest = (
        pool.op is Op.POINTWISE and pool.reduce is Reduce.MAX and pool.inputs == (layer.values,) and not pools(pool)
    )
    return largest and all(slide[:3] == (3, 2, 1) for slide in pool.window) and stem.applies(Problem(layer, precision))


def _pooled_stem(problem: Problem, pool: Layer, target: Target, tile: stem.Stem) -> Kernel:
    lines = tile.lines // 2
    bands = ceil_div(pool.extent[0], lines)
    layer, band, configuration = kernels.stem_constants(problem, target, tile)
    structs = {
        "L": layer,
        "V": band,
        "P": kernels.pointwise_constants(pool),
        "T": configuration | {"lines": lines, "bands": bands},
    }
    source = instantiate(
        "pooled_stem.cuh", "PooledStem", structs, (128 * tile.teams, tile.blocks_per_sm), "JointArguments<2>"
    )
    across = ceil_div(pool.channels, tile.columns)
    return Kernel(source, 128 * tile.teams, bands, 1, across, tile.shared_bytes(problem), tile.blocks_per_sm)


def _split_chain(layers: Sequence[Layer], target: Target, precision: Precision) -> Kernel:
    def constants(layer: Layer) -> dict[str, object]:
        if not layer.op.is_binary:
            return kernels.pointwise_constants(layer)
        problem = Problem(layer, precision)
        return kernels.product_constants(problem, target) | {"chain_steps": tiles.whole_loads(problem, problem.steps)}

    blocks = 8  # the largest cluster that every such GPU has
    threads = 32 * max(4, *(ceil_div(layer.channels, 32 * blocks) for layer in layers))
    structs: dict[str, dict[str, object]] = {"T": {"blocks": blocks, "threads": threads, "unit": target.unit}}
    structs |= {f"L{index}": constants(layer) for index, layer in enumerate(layers)}
    source = instantiate(
        "split_chain.cuh", "SplitChain", structs, (threads, 1), f"JointArguments<{len(layers)}>", blocks
    )
    return Kernel(source, threads, 1, 16, blocks, min_batch=SPLIT_BATCHES[0], max_batch=SPLIT_BATCHES[1])
