"""Assembles a run of layers into one program: a schedule, the passes over it, and the launches for each target."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bnnrt.core.errors import BnnrtError
from bnnrt.core.expressions import equal, less, maximum, varies
from bnnrt.core.layers import Array, Layer
from bnnrt.plugins.specialiser import nvrtc, sizing
from bnnrt.plugins.specialiser.kernels import MAX_INDEX, from_batch
from bnnrt.plugins.specialiser.memory import Constants
from bnnrt.plugins.specialiser.passes import (
    attention,
    bands,
    blocks,
    chains,
    emit,
    forms,
    halves,
    means,
    memory,
    phases,
    pixels,
    pools,
    shortcuts,
    siblings,
    stems,
    tiles,
    towers,
)
from bnnrt.plugins.specialiser.problems.product import Pooled
from bnnrt.plugins.specialiser.program import NULL, Check, Code, Pointer, Program, Space, TensorType
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, Tensor, Tile
from bnnrt.plugins.specialiser.target import Precision, Target

Pass = Callable[[Schedule], Schedule]
Types = Mapping[Hashable, TensorType]

_TOO_LARGE = "at this size a tensor takes over 1 GiB a sample, which is past the GPU kernels' limit"


def passes(choose: tiles.Chooser = tiles.choose, merge: bool = True) -> list[Pass]:
    """Layers are merged before they get their launches, since that makes neighbours of those on either side."""
    rewriting = [
        phases.split_phases,
        bands.find_bands,
        halves.compute_in_halves,
        pixels.centre_pixels,
        stems.normalise_stems,
    ]
    merging = [siblings.merge_siblings, shortcuts.store_shortcuts_pooled] if merge else []
    fusing = [pools.fuse_pools, towers.fuse_transforms, blocks.fuse_blocks, chains.chain_small_layers, means.sum_strips]
    fusing += [attention.fuse_attention]
    placing: list[Pass] = [partial(tiles.choose_tiles, choose=choose), memory.place_memory]
    return [*rewriting, *merging, forms.choose_forms, *(fusing if merge else []), *placing]


@dataclass
class Assembly:
    """A program but for its cubins, so that all the kernels of a model can be compiled together."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    constants: Array
    workspace_per_sample: int
    launches: dict[Target, list[emit.Planned]]
    schedule: Schedule | None = None  # that they were emitted from
    checks: tuple[Check, ...] = ()
    usual: Schedule | None = None  # of a general one's usual size

    def sources(self, target: Target) -> list[str]:
        return list(dict.fromkeys(kernel.source for kernel, _ in self.launches[target]))

    def part(self, group: Group) -> "Assembly":
        """One group's launches alone, in the same memory."""
        assert self.schedule
        constants, launches = emit.emit(self.schedule, group)
        return replace(self, constants=constants, launches=launches)

    def compiled(self) -> tuple[Program, Array]:
        cubins = {target: nvrtc.cubins(self.sources(target), target) for target in self.launches}
        return self.link(cubins), self.constants

    def link(self, cubins: Mapping[Target, Mapping[str, bytes]]) -> Program:
        codes = []
        for target, planned in self.launches.items():
            numbers = {source: number for number, source in enumerate(self.sources(target))}
            launches = [kernel.launch(numbers[kernel.source], pointers) for kernel, pointers in planned]
            codes.append(Code(target.sm, tuple(cubins[target][source] for source in numbers), tuple(launches)))
        # Kernels count their items in 32 bits, and round the count up to whole tiles and runs of them.
        max_batch = maximum(1, MAX_INDEX // 2 // maximum(*(own.items for code in codes for own in code.launches)))
        sizes = self.constants.size, self.workspace_per_sample, max_batch
        return Program(self.inputs, self.outputs, *sizes, tuple(codes), self.checks, nvrtc.cuda())


def assemble(
    calls: Sequence[Call],
    inputs: Types,
    outputs: Types,
    targets: Sequence[Target],
    precision: Precision,
    choose: tiles.Chooser = tiles.choose,
    merge: bool = True,
) -> Assembly:
    return _assembled(Schedule.of(calls, inputs, outputs, targets, precision), inputs, outputs, passes(choose, merge))


def assemble_any_size(
    calls: Sequence[Call],
    outputs: Collection[Hashable],
    targets: Sequence[Target],
    precision: Precision,
    usual: sizing.Shapes,
    specialise: bool = False,
    choose: tiles.Chooser = tiles.choose,
    merge: bool = True,
) -> Assembly:
    """For layers as a model stores them. `usual` has likely shapes of the inputs, for which it may also `specialise`:
    then the program holds the launches for that one size too, and those are what `choose` is for."""
    general = sizing.general(calls, usual)
    inputs, results = _types(general.calls, outputs)
    if not any(varies(*own.shape) for own in inputs.values()):
        return assemble(general.calls, inputs, results, targets, precision, choose, merge)
    schedule = replace(Schedule.of(general.calls, inputs, results, targets, precision), equalities=general.equalities)
    assembly = _assembled(schedule, inputs, results, passes(merge=merge), constants := Constants())
    assert assembly.schedule
    limit = Check(_fit(assembly.schedule.tensors.values()), _TOO_LARGE, is_limit=True)
    assembly = replace(assembly, checks=(*general.checks, limit))
    if not specialise or any(varies(*own.shape) and key not in usual for key, own in inputs.items()):
        return assembly
    calls = sizing.fixed(calls, usual)
    inputs, results = _types(calls, outputs)
    schedule = Schedule.of(calls, inputs, results, targets, precision)
    return _joined(assembly, _assembled(schedule, inputs, results, passes(choose, merge), constants), general.axes)


def _fit(tensors: Iterable[Tensor]) -> int:
    """A tensor that is never stored, such as fused attention's scores, needs only an index for its pixels."""
    sizes = (own.layout.pixels if own.home == NULL else own.layout.nbytes for own in tensors)
    return less(maximum(*sizes), forms.LARGEST_SAMPLE + 1)


def _types(calls: Sequence[Call], outputs: Collection[Hashable]) -> tuple[Types, Types]:
    """Of the inputs, in the order in which they are first read, and of the outputs."""
    made = {
        key: TensorType.of(port, shape)
        for layer, _, results in calls
        for key, port, shape in zip(results, layer.results, layer.result_shapes, strict=True)
    }
    read = (pair for layer, operands, _ in calls for pair in zip(operands, layer.operands, strict=True))
    return {key: TensorType.of(port) for key, port in read if key not in made}, {key: made[key] for key in outputs}


def _joined(general: Assembly, usual: Assembly, axes: Collection[int]) -> Assembly:
    """Limits must not fall as sizes grow, since TensorRT asks only about the largest."""
    is_usual, reached = (
        math.prod(equal(own, int(own)) for own in axes),
        math.prod(less(int(own) - 1, own) for own in axes),
    )

    def taken(planned: list[emit.Planned], condition: int) -> list[emit.Planned]:
        return [(replace(own, min_batch=from_batch(own.min_batch, condition)), pointers) for own, pointers in planned]

    launches = {}
    for target, planned in usual.launches.items():
        planned = [(replace(own, items=own.items * reached), pointers) for own, pointers in planned]
        launches[target] = taken(planned, is_usual) + taken(general.launches[target], 1 - is_usual)
    workspace = maximum(general.workspace_per_sample, usual.workspace_per_sample * reached)
    return replace(
        general, constants=usual.constants, workspace_per_sample=workspace, launches=launches, usual=usual.schedule
    )


def assemble_alone(
    layer: Layer, target: Target, precision: Precision, tile: Tile | None = None, pooled: Pooled | None = None
) -> tuple[Program, Array]:
    """A program of one layer, with one tile or with its defaults, and its constants."""
    inputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.operands)))
    outputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.results), len(inputs)))
    schedule = Schedule.of([Call(layer, list(inputs), list(outputs))], inputs, outputs, [target], precision)
    if pooled:
        outputs[len(inputs)] = TensorType.of(pooled.port)
        schedule = schedule.storing(len(inputs), Tensor(pooled.port, Pointer(Space.OUTPUT), pooled.reduce))
    return _assembled(schedule, inputs, outputs, passes((lambda *_: [(1, tile)]) if tile else tiles.choose)).compiled()


def _assembled(
    schedule: Schedule, inputs: Types, outputs: Types, rewrites: Sequence[Pass], held: Constants | None = None
) -> Assembly:
    for rewrite in rewrites:
        schedule = rewrite(schedule)
    touched = {key for call in schedule.calls for key in (*call.operands, *call.results)}
    if not _fit(own for key, own in schedule.tensors.items() if key in touched):
        raise BnnrtError(_TOO_LARGE)
    constants, launches = emit.emit(schedule, constants=held)
    workspace = schedule.workspace_per_sample
    return Assembly(tuple(inputs.values()), tuple(outputs.values()), constants, workspace, launches, schedule)
