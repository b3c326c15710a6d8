"""Assembles a run of layers into one program: a schedule, the passes over it, and the launches for each target."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bnnrt.core.layers import Array, Layer
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.kernels import MAX_INDEX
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
from bnnrt.plugins.specialiser.program import Code, Pointer, Program, Space, TensorType
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, Tensor, Tile
from bnnrt.plugins.specialiser.target import Precision, Target

Pass = Callable[[Schedule], Schedule]
Types = Mapping[Hashable, TensorType]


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
        max_batch = max(1, MAX_INDEX // 2 // max(launch.items for code in codes for launch in code.launches))
        return Program(
            self.inputs, self.outputs, self.constants.size, self.workspace_per_sample, max_batch, tuple(codes)
        )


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


def _assembled(schedule: Schedule, inputs: Types, outputs: Types, rewrites: Sequence[Pass]) -> Assembly:
    for rewrite in rewrites:
        schedule = rewrite(schedule)
    constants, launches = emit.emit(schedule)
    workspace = schedule.workspace_per_sample
    return Assembly(tuple(inputs.values()), tuple(outputs.values()), constants, workspace, launches, schedule)
