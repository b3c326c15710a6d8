"""Assembles a run of layers into one program: constants, workspace, and launches for each target."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from bnnrt.errors import BnnrtError
from bnnrt.layers import MAX_INPUTS, Array, Form, Layer
from bnnrt.plugins.specialiser import joints, kernels, nvrtc, operands, stem, tiles, winograd
from bnnrt.plugins.specialiser.calls import Call
from bnnrt.plugins.specialiser.compaction import compacted
from bnnrt.plugins.specialiser.kernels import MAX_INDEX, Buffers, Kernel
from bnnrt.plugins.specialiser.memory import Constants, Workspace
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.program import NULL, Code, Pointer, Program, Space, TensorType
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.plugins.specialiser.winograd import Winograd

Chooser = Callable[[Problem, Target], tiles.Choices]
Planned = tuple[Kernel, tuple[Pointer, ...]]


@dataclass
class Assembly:
    """A program but for its cubins, so that all the kernels of a model can be compiled together."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    constants: Array
    workspace_per_sample: int
    launches: dict[Target, list[Planned]]

    def sources(self, target: Target) -> list[str]:
        return list(dict.fromkeys(kernel.source for kernel, _ in self.launches[target]))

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
    inputs: Mapping[Hashable, TensorType],
    outputs: Mapping[Hashable, TensorType],
    targets: Sequence[Target],
    precision: Precision,
    choose: Chooser = tiles.choose,
) -> Assembly:
    plan = _Plan(compacted(calls, outputs), inputs, outputs, targets, precision, choose)
    return Assembly(
        tuple(inputs.values()), tuple(outputs.values()), plan.constants.words(), plan.workspace.peak, plan.launches
    )


def assemble_alone(
    layer: Layer, target: Target, precision: Precision, tile: tiles.Tile | None = None
) -> tuple[Program, Array]:
    """A program of one layer, with one tile or with its defaults, and its constants."""
    inputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.operands)))
    outputs: dict[Hashable, TensorType] = dict(enumerate(map(TensorType.of, layer.results), len(inputs)))
    call = Call(layer, list(inputs), list(outputs))
    return assemble(
        [call], inputs, outputs, [target], precision, (lambda *_: [(1, tile)]) if tile else tiles.choose
    ).compiled()


class _Plan:
    def __init__(
        self,
        calls: Sequence[Call],
        inputs: Iterable[Hashable],
        outputs: Iterable[Hashable],
        targets: Sequence[Target],
        precision: Precision,
        choose: Chooser,
    ) -> None:
        self.constants, self.workspace = Constants(), Workspace()
        self.launches: dict[Target, list[Planned]] = {target: [] for target in targets}
        self._calls, self._precision, self._choose = calls, precision, choose
        self._places = {key: Pointer(Space.INPUT, index) for index, key in enumerate(inputs)}
        self._places |= {key: Pointer(Space.OUTPUT, index) for index, key in enumerate(outputs)}
        self._reads = Counter(key for call in calls for key in call.operands)
        self._last_use = {key: index for index, call in enumerate(calls) for key in (*call.results, *call.operands)}
        self._transformed: Pointer | None = None  # the next layer's input, if it is already in Winograd's domain
        for run in joints.runs(calls, precision, self._is_private):
            self._add(run)

    def _is_private(self, key: Hashable) -> bool:
        return self._reads[key] == 1 and key not in self._places

    def _add(self, run: range) -> None:
        """A joint kernel's blocks pass through its layers out of step, so nothing is freed on the way."""
        calls = self._calls[run.start : run.stop]
        layers = [call.layer for call in calls]
        if joints.is_whole(layers):
            self._places[calls[0].results[0]] = NULL
        steps = [self._layer(index) for index in run]
        for target, planned in self.launches.items():
            if joint := joints.joined(layers, target, self._precision):
                planned.append((joint, tuple(pointer for step in steps for pointer in step[target][0][1])))
            own = (launch for step in steps for launch in step[target])
            planned += [(piece, pointers) for kernel, pointers in own for piece in joints.outside(kernel, joint)]
        for key in {key for call in calls for key in (*call.operands, *call.results) if self._last_use[key] in run}:
            self.workspace.release(self._places[key])

    def _layer(self, index: int) -> dict[Target, list[Planned]]:
        layer, reads, writes = self._calls[index]
        _check_limits(layer)
        following = self._following(index)
        if following and self._is_private(writes[0]):
            self._places[writes[0]] = NULL  # it goes from domain to domain
        for key, port in zip(writes, layer.results, strict=True):
            if key not in self._places:
                self._places[key] = self.workspace.take(port.nbytes)
        problem = Problem(layer, self._precision) if layer.op.has_weights and not layer.form else None
        unpooled = kernels.unpooled_bits(layer, problem)
        scratch = self.workspace.take(unpooled.nbytes) if unpooled else None
        buffers = Buffers(
            masks=self.constants.add(operands.masks(layer)) if layer.bits else NULL,
            values=self._places[writes[0]] if layer.values else NULL,
            bits=scratch or (self._places[writes[-1]] if layer.bits else NULL),
            shortcut=self._places[reads[-1]] if layer.shortcut else NULL,
            inputs=tuple(self._places[key] for key in reads[: len(layer.inputs)]),
        )
        if layer.form:
            launches = self._winograd(Winograd(layer, self._precision), following, buffers)
        elif problem:
            launches = self._product(problem, buffers)
        else:
            pointers = buffers._replace(table=self.constants.add(operands.table(layer))).pointers()
            sole_reader = all(self._places[key].space is Space.INPUT and self._reads[key] == 1 for key in reads)
            launches = {target: [(kernels.weightless(layer, sole_reader), pointers)] for target in self.launches}
        if unpooled and scratch:
            pointers = Buffers(masks=buffers.masks, bits=self._places[writes[-1]], inputs=(scratch,)).pointers()
            for planned in launches.values():
                planned.append((kernels.pool_bits(layer, unpooled), pointers))
            self.workspace.release(scratch)
        return launches

    def _product(self, problem: Problem, buffers: Buffers) -> dict[Target, list[Planned]]:
        buffers = buffers._replace(
            filters=self.constants.add(
                operands.arranged_filters(stem.paired(problem) if stem.applies(problem) else problem)
            ),
            table=NULL if problem.integer_sign else self.constants.add(operands.table(problem.layer)),
        )
        maths = dict.fromkeys(map(problem.math_on, self.launches)) if problem.layer.op.is_binary else {}
        offsets = {math: self.constants.add(operands.offsets(problem, math)) for math in maths}
        return {
            target: [
                (kernel, buffers._replace(offsets=offsets.get(problem.math_on(target), NULL)).pointers())
                for kernel in kernels.products(problem, target, self._choose(problem, target))
            ]
            for target in self.launches
        }

    def _following(self, index: int) -> Winograd | None:
        """The next layer, if this one's output transform can be its input transform too."""
        call, after = self._calls[index], self._calls[index + 1 : index + 2]
        if after and after[0].operands[0] == call.results[0] and winograd.stays_in_domain(call.layer, after[0].layer):
            return Winograd(after[0].layer, self._precision)
        return None

    def _winograd(self, problem: Winograd, following: Winograd | None, buffers: Buffers) -> dict[Target, list[Planned]]:
        filters = self.constants.add(problem.arranged_filters())
        buffers = buffers._replace(table=self.constants.add(operands.table(problem.rescaled)))
        if problem.layer.form is not Form.F4X4:
            pointers = buffers._replace(filters=filters).pointers()
            return {target: [(winograd.fused(problem, target), pointers)] for target in self.launches}

        entered = self._transformed is not None
        tiled = self._transformed or self.workspace.take(problem.input_bytes)
        # Working in place halves the memory that a tower goes round, so that more of it stays in the L2 cache.
        in_place = all(winograd.multiplies_in_place(problem, target) for target in self.launches)
        products = tiled if in_place else self.workspace.exchange(tiled, problem.product_bytes)
        if following:
            in_place = all(winograd.transforms_in_place(problem, following, target) for target in self.launches)
            self._transformed = products if in_place else self.workspace.exchange(products, following.input_bytes)
        else:
            self._transformed = None
            self.workspace.release(products)
        entry = Buffers(transformed=tiled, inputs=buffers.inputs).pointers()
        middle = Buffers(filters, transformed=products, inputs=(tiled,)).pointers()
        leaving = buffers._replace(transformed=self._transformed or NULL, inputs=(products,)).pointers()
        return {
            target: [
                *([] if entered else [(winograd.transform(None, problem, target), entry)]),
                (winograd.products(problem, target), middle),
                (winograd.transform(problem, following, target, stores=buffers.values != NULL), leaving),
            ]
            for target in self.launches
        }


def _check_limits(layer: Layer) -> None:
    if len(layer.inputs) > MAX_INPUTS:
        raise BnnrtError(f"a {layer.op} has {len(layer.inputs)} inputs, and the GPU kernels take at most {MAX_INPUTS}")
    if max(port.nbytes for port in layer.operands + layer.results) > 1 << 30:
        raise BnnrtError(f"a {layer.op} has a tensor of over 1 GiB a sample, which is past the GPU kernels' limit")
