"""The last pass: a finished schedule's constants, and for each target its kernels with the pointers that they take."""

from collections.abc import Mapping
from dataclasses import replace

from bnnrt.core.expressions import less, maximum, minimum
from bnnrt.core.layers import Array
from bnnrt.plugins.specialiser.kernels import (
    MAX_INDEX,
    Buffers,
    Kernel,
    attention,
    from_batch,
    halo_conv,
    pointwise,
    rolling_plans,
    split_conv,
    stem_conv,
    winograd,
    winograd_halo,
)
from bnnrt.plugins.specialiser.kernels.rolling_block import RollingLayout
from bnnrt.plugins.specialiser.kernels.swept_stem import SweptTile
from bnnrt.plugins.specialiser.memory import Constants
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.program import NULL, Pointer, Space
from bnnrt.plugins.specialiser.schedule import Call, Choices, Group, Schedule, scratch
from bnnrt.plugins.specialiser.target import Target

Planned = tuple[Kernel, tuple[Pointer, ...]]


def emit(
    schedule: Schedule, only: Group | None = None, constants: Constants | None = None
) -> tuple[Array, dict[Target, list[Planned]]]:
    """`only` leaves out the other groups, for timing. `constants` may hold another schedule's already."""
    constants, groups = constants or Constants(), [only] if only else schedule.groups
    calls = only.calls if only else schedule.calls
    buffers = {call.results[0]: _buffers(schedule, call, constants) for call in calls}

    def launches(group: Group, target: Target) -> list[Planned]:
        kernels = _kernels(schedule, group, target)
        layers = [buffers[call.results[0]][target] for call in group.calls]
        if group.family == "block":
            layers[0] = layers[0]._replace(filters=constants.add(_layout(schedule, group, target).constants()))
        pointers = _pointers(schedule, group, layers)
        planned = [(kernel, pointers) for kernel in kernels]
        for kernel, own in (launch for link in group.fallback for launch in launches(link, target)):
            planned += [(piece, own) for piece in outside(kernel, kernels[0] if kernels else None)]
        return planned

    planned = {own: [launch for group in groups for launch in launches(group, own)] for own in schedule.targets}
    return constants.words(), planned


def _buffers(schedule: Schedule, call: Call, constants: Constants) -> Mapping[Target, Buffers]:
    """All that one layer reads and writes. Its constants join the others."""
    layer = call.layer
    reads, writes = ([schedule.tensors[key].home for key in keys] for keys in (call.operands, call.results))
    unpooled = schedule.tensors.get(scratch(call, "unpooled"))
    masks = constants.add(operands.masks(layer)) if layer.bits else NULL
    filters, table, offsets = NULL, NULL, dict.fromkeys(schedule.targets, NULL)
    halos: dict[Target, Pointer] = {}  # the filters of the targets that stage halos, in the order of those kernels
    if layer.form:
        transformed = Winograd(layer, schedule.precision)
        takers = [target for target in schedule.targets if winograd_halo.applies(transformed, target)]
        halos = {target: constants.add(winograd_halo.arranged_filters(transformed)) for target in takers}
        filters = constants.add(transformed.arranged_filters()) if len(takers) < len(schedule.targets) else NULL
        table = constants.add(operands.table(transformed.rescaled))
    elif layer.op.has_weights:
        problem = schedule.problem(call)
        as_read = stem_conv.paired(problem) if stem_conv.applies(problem) else problem
        tiles = (item for group in schedule.groups if group.calls[0] is call for item in group.tiles.items())
        takers = [target for target, choices in tiles if isinstance(choices[0][1], halo_conv.HaloTile)]
        halos = {target: constants.add(halo_conv.arranged_filters(problem)) for target in takers}
        filters = constants.add(operands.arranged_filters(as_read)) if len(takers) < len(schedule.targets) else NULL
        rows = operands.gaps(problem) if problem.integer_sign else operands.table(layer)
        table = NULL if problem.integer_sign and len(rows) == 1 else constants.add(rows)
        if layer.op.is_binary:
            offsets = {target: constants.add(operands.offsets(problem, problem.math_on(target))) for target in offsets}
    else:
        table = constants.add(operands.table(layer))
    shared = Buffers(
        filters,
        table=table,
        masks=masks,
        values=writes[0] if layer.values else NULL,
        bits=unpooled.home if unpooled else writes[-1] if layer.bits else NULL,
        shortcut=reads[-1] if layer.shortcut else NULL,
        inputs=tuple(reads[: len(layer.inputs)]),
        gate=reads[len(layer.inputs)] if layer.gate else NULL,
    )
    return {own: shared._replace(filters=halos.get(own, filters), offsets=offsets[own]) for own in schedule.targets}


def _pointers(schedule: Schedule, group: Group, layers: list[Buffers]) -> tuple[Pointer, ...]:
    """Where a layer has several launches, each takes a part of its buffers."""
    own, keys = layers[0], (group.domain_in, group.domain_out, group.calls[0].results[-1])
    domain_in, domain_out, last_result = (NULL if key is None else schedule.tensors[key].home for key in keys)
    match group.family:
        case "pool_bits":
            layers = [Buffers(masks=own.masks, bits=last_result, inputs=(own.bits,))]
        case "multiply":
            layers = [Buffers(own.filters, transformed=domain_out, inputs=(domain_in,))]
        case "transform" if group.domain_in:
            layers = [own._replace(filters=NULL, transformed=domain_out, inputs=(domain_in,))]
        case "transform" | "range":
            layers = [Buffers(transformed=domain_out, inputs=own.inputs)]
        case "pool_strips":
            layers = [own._replace(inputs=(domain_in,))]
        case "attention":
            layers = [each._replace(inputs=(*each.inputs, NULL)[:2]) for each in layers]
        case "product" if group.domain_out:
            return *own.pointers(), domain_out
        case "product" | "pooled_stem":
            layers = [own._replace(transformed=domain_in), *layers[1:]]
    return tuple(pointer for buffers in layers for pointer in buffers.pointers())


def _kernels(schedule: Schedule, group: Group, target: Target) -> list[Kernel]:
    """Each for its own range of batches."""
    call, layers, tensors = group.calls[0], [call.layer for call in group.calls], schedule.tensors
    first, last = (Winograd(layers[end], schedule.precision) for end in (0, -1))
    match group.family:
        case "product":
            return products(schedule.problem(call), target, group.tiles[target])
        case "pooled_stem":
            stems = [
                (start, tile) for start, tile in group.tiles[target] if isinstance(tile, stem_conv.StemTile | SweptTile)
            ]
            return _in_turn([(start, tile.kernel(schedule.problem(call), target, layers[1])) for start, tile in stems])
        case "block":
            layout = _layout(schedule, group, target)
            start = rolling_plans.first_batch(layout) if group.fallback else 1
            return [replace(layout.kernel(), min_batch=from_batch(start, layout.block.takes_size))]
        case "range":
            return [stem_conv.sample_range(call.layer.inputs[0])]
        case "chain":
            return [kernel] if (kernel := split_conv.chain(layers, target, schedule.precision)) else []
        case "attention":
            return [attention.fused(layers, tensors[call.operands[0]].layout, target)]
        case "weightless" if call.layer.norm:
            return _in_turn(attention.norms(call.layer, target))
        case "weightless" if call.layer.op.is_of_transformers:
            return [attention.alone(call.layer)]
        case "weightless":
            sole = all(
                tensors[key].home.space is Space.INPUT and len(schedule.readers(key)) == 1 for key in call.operands
            )
            return pointwise.at_each_size(call.layer, sole)
        case "pool_strips":
            return [pointwise.pool_image(call.layer, from_strips=True)]
        case "pool_bits":
            return [pointwise.pool_bits(call.layer, tensors[scratch(call, "unpooled")].layout)]
        case "winograd" if winograd_halo.applies(first, target):
            return [winograd_halo.kernel(first, target)]
        case "winograd":
            return [winograd.fused(first, target)]
        case "multiply":
            return [winograd.products(first, target)]
        case "transform":
            ending, beginning = first if group.domain_in else None, last if group.domain_out else None
            return [winograd.transform(ending, beginning, target, stores=tensors[call.results[0]].home != NULL)]
    raise AssertionError(f"no kernel for a group of the family {group.family}")


def _layout(schedule: Schedule, group: Group, target: Target) -> RollingLayout:
    return RollingLayout(schedule.block(group.calls, group.widest), group.rolling[target], target)


def products(problem: Problem, target: Target, choices: Choices) -> list[Kernel]:
    return _in_turn([(start, tile.kernel(problem, target)) for start, tile in choices])


def _in_turn(kernels: list[tuple[int, Kernel]]) -> list[Kernel]:
    ends = [start - 1 for start, _ in kernels[1:]] + [MAX_INDEX]
    spans = zip(kernels, ends, strict=True)
    return [replace(own, min_batch=start, max_batch=end) for (start, own), end in spans if less(start, end + 1)]


def outside(kernel: Kernel, fused: Kernel | None) -> list[Kernel]:
    """The kernel, at those of its batches that the fused one does not take."""
    if fused is None:
        return [kernel]
    below = replace(kernel, max_batch=minimum(kernel.max_batch, fused.min_batch - 1))
    above = replace(kernel, min_batch=maximum(kernel.min_batch, fused.max_batch + 1))
    pieces = (below, above) if fused.max_batch < MAX_INDEX else (below,)
    return [piece for piece in pieces if less(piece.min_batch, piece.max_batch + 1)]
