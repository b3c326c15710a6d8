"""Assembles a run of layers into one program: constants, workspace, and launches for each target."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrt.errors import BnnrtError
from bnnrt.layers import MAX_INPUTS, Array, Layer, round_up
from bnnrt.plugins.specialiser import kernels, nvrtc, operands, tiles
from bnnrt.plugins.specialiser.kernels import MAX_INDEX, Kernel
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.program import Code, Pointer, Program, Space, TensorType
from bnnrt.plugins.specialiser.target import Precision, Target

Chooser = Callable[[Problem, Target], tiles.Choices]
NULL = Pointer()


class Call(NamedTuple):
    """A layer with the tensors that it reads and writes, each known by any key."""

    layer: Layer
    operands: Sequence[Hashable]
    results: Sequence[Hashable]


@dataclass
class Assembly:
    """A program but for its cubins, so that all the kernels of a model can be compiled together."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    constants: Array
    workspace_per_sample: int
    launches: dict[Target, list[tuple[Kernel, tuple[Pointer, ...]]]]

    def sources(self, target: Target) -> list[str]:
        return list(dict.fromkeys(kernel.source for kernel, _ in self.launches[target]))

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
    inputs: Mapping[Hashable, TensorType],
    outputs: Mapping[Hashable, TensorType],
    targets: Sequence[Target],
    precision: Precision,
    choose: Chooser = tiles.choose,
) -> Assembly:
    places = {key: Pointer(Space.INPUT, index) for index, key in enumerate(inputs)}
    places |= {key: Pointer(Space.OUTPUT, index) for index, key in enumerate(outputs)}
    last_use = {key: index for index, call in enumerate(calls) for key in (*call.results, *call.operands)}
    constants, workspace = _Constants(), _Workspace()
    launches: dict[Target, list[tuple[Kernel, tuple[Pointer, ...]]]] = {target: [] for target in targets}

    for index, (layer, reads, writes) in enumerate(calls):
        _check_limits(layer)
        for key, port in zip(writes, layer.results, strict=True):
            if key not in places:
                places[key] = workspace.take(port.nbytes)
        problem = Problem(layer, precision) if layer.weights is not None else None
        unpooled = kernels.unpooled_bits(layer, problem)
        scratch = workspace.take(unpooled.nbytes) if unpooled else None
        bits = places[writes[-1]] if layer.bits else NULL
        masks = constants.add(operands.masks(layer)) if layer.bits else NULL
        filters = constants.add(operands.arranged_filters(problem)) if problem else NULL
        maths = dict.fromkeys(problem.math_on(target) for target in targets) if problem and layer.op.is_binary else {}
        offsets = {math: constants.add(operands.offsets(problem, math)) for math in maths if problem}
        others = (  # in the order of `Arguments` in plugins/cuda/layer.cuh
            NULL if problem and problem.integer_sign else constants.add(operands.table(layer)),
            masks,
            places[writes[0]] if layer.values else NULL,
            scratch or bits,
            places[reads[-1]] if layer.shortcut else NULL,
            *(places[key] for key in reads[: len(layer.inputs)]),
        )
        for target, planned in launches.items():
            own = kernels.products(problem, target, choose(problem, target)) if problem else [kernels.weightless(layer)]
            pointers = (filters, offsets.get(problem.math_on(target), NULL) if problem else NULL, *others)
            planned += [(kernel, pointers) for kernel in own]
            if unpooled and scratch:
                planned.append(
                    (kernels.pool_bits(layer, unpooled), (NULL, NULL, NULL, masks, NULL, bits, NULL, scratch))
                )
        for pointer in {scratch or NULL, *(places[key] for key in (*reads, *writes) if last_use[key] == index)}:
            workspace.release(pointer)

    return Assembly(tuple(inputs.values()), tuple(outputs.values()), constants.words(), workspace.peak, launches)


def assemble_alone(problem: Problem, target: Target, tile: tiles.Tile) -> tuple[Program, Array]:
    """A program of one layer with one tile, and its constants."""
    layer = problem.layer
    inputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.operands)))
    outputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.results), len(inputs)))
    call = Call(layer, list(inputs), list(outputs))
    assembly = assemble([call], inputs, outputs, [target], problem.precision, lambda *_: [(1, tile)])
    return assembly.link({target: nvrtc.cubins(assembly.sources(target), target)}), assembly.constants


def _check_limits(layer: Layer) -> None:
    if len(layer.inputs) > MAX_INPUTS:
        raise BnnrtError(f"a {layer.op} has {len(layer.inputs)} inputs, and the GPU kernels take at most {MAX_INPUTS}")
    if max(port.nbytes for port in layer.operands + layer.results) > 1 << 30:
        raise BnnrtError(f"a {layer.op} has a tensor of over 1 GiB a sample, which is past the GPU kernels' limit")


class _Constants:
    """One blob, in which each array starts on a 128-byte line."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._size = 0

    def add(self, array: Array) -> Pointer:
        if not array.size:
            return NULL
        words = np.ascontiguousarray(array).view(np.int32).ravel()
        self._parts.append(np.pad(words, (0, -words.size % 32)))
        self._size += self._parts[-1].nbytes
        return Pointer(Space.CONSTANTS, self._size - self._parts[-1].nbytes)

    def words(self) -> Array:
        return np.concatenate(self._parts) if self._parts else np.zeros(1, np.int32)  # TensorRT takes no empty input


class _Workspace:
    """First fit, in bytes a sample."""

    def __init__(self) -> None:
        self._taken: dict[int, int] = {}
        self.peak = 0

    def take(self, size: int) -> Pointer:
        size, start = round_up(size, 16), 0
        for position, end in sorted(self._taken.items()):
            if start + size <= position:
                break
            start = end
        self._taken[start] = start + size
        self.peak = max(self.peak, start + size)
        return Pointer(Space.WORKSPACE, start)

    def release(self, pointer: Pointer) -> None:
        if pointer.space is Space.WORKSPACE:
            del self._taken[pointer.position]
