"""`--tune`: chooses each layer's tiles and Winograd form by timing the candidates on the GPU present."""

import contextlib
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt import winograd
from bnnrt.converters.recognise.winograd import Candidate
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import recall, remember
from bnnrt.core.layers import Array, Encoding, Form, Layer, Op, Port
from bnnrt.core.packing import encode
from bnnrt.core.progress import track
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.assemble import assemble, assemble_alone
from bnnrt.plugins.specialiser.kernels.winograd import fits
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.program import Program, TensorType
from bnnrt.plugins.specialiser.schedule import Call, Choices, Tile
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, ort
from bnnrt.runtimes.native import run_program, time_program

TOWER_LAYERS = 3  # in the tower that is timed
_MARGIN = 0.98  # of the default's time, which a candidate must beat
_COPIES = 8  # of a layer in one run of the host, which hide the cost of its launch
_SAMPLES = 7  # that a candidate's batch repeats: a prime, so that they fall on every place of a tile
_LOG = logging.getLogger("bnnrt")


class Tuner:
    """A `Chooser`. The winner at a batch serves from half that batch to twice it, and the defaults serve elsewhere."""

    def __init__(self, batches: Sequence[int], targets: Sequence[Target]) -> None:
        self._batches, self._gpu = sorted(set(batches)), cuda.gpu()
        if self._batches[0] < 1:
            raise BnnrtError(f"cannot tune for a batch of {self._batches[0]}")
        present = next((target for target in targets if target.sm == self._gpu.sm), None)
        if present is None:
            raise BnnrtError(f"--tune times kernels on the GPU present, so --arch must include {self._gpu.arch}")
        self._target = present

    def __call__(self, problem: Problem, target: Target) -> Choices:
        defaults = tiles.choose(problem, target)
        if target != self._target:
            return defaults
        winners = {batch: self._best(problem, batch, tiles.at(defaults, batch)) for batch in self._batches}

        def tile_at(batch: int) -> Tile:
            nearest = min(winners, key=lambda tuned: abs(math.log(tuned / batch)))
            return winners[nearest] if nearest // 2 < batch <= 2 * nearest else tiles.at(defaults, batch)

        between = (math.isqrt(low * high) + 1 for low, high in zip(self._batches, self._batches[1:], strict=False))
        edges = (edge for batch in winners for edge in (batch // 2 + 1, 2 * batch + 1))
        choices: Choices = []
        for start in sorted({*(start for start, _ in defaults), *between, *edges}):
            if not choices or choices[-1][1] != tile_at(start):
                choices.append((start, tile_at(start)))
        return choices

    def stopwatch(self, candidate: Candidate, precision: Precision) -> winograd.Times:
        """At the largest batch, since a layer has one form. The host is timed only for a layer of its own."""
        batch = self._batches[-1]
        key = f"{batch} {precision} {candidate[1:4]}"
        times = self._remembered(key, lambda: time_forms(candidate, precision, self._target, batch))
        if candidate.op is None:
            times[winograd.CUDNN] = self._remembered(f"host {key}", lambda: _time_host(candidate, precision, batch))
        return times

    def _best(self, problem: Problem, batch: int, default: Tile) -> Tile:
        layer = problem.layer
        candidates = list(dict.fromkeys([default, *tiles.candidates(problem, self._target, batch)]))
        sources = [tile.kernel(problem, self._target).source for tile in candidates]

        def measure() -> list[float | None]:
            """None for a candidate whose output is not the default's."""
            nvrtc.cubins(sources, self._target)  # side by side
            rng, times = np.random.default_rng(0), []
            samples, expected = [_samples(port, rng) for port in layer.operands], None
            for tile in track(candidates, f"Tuning a {layer.op} for batch {batch}", len(candidates)):
                program, constants = assemble_alone(layer, self._target, problem.precision, tile, problem.pooled)
                rows = min(batch, program.max_batch)
                found = run_program(program, constants, rows, samples)
                expected = expected or found
                # A tile may lower the largest batch, and with it the rows that can be compared.
                same = all(np.array_equal(a[: len(b)], b[: len(a)]) for a, b in zip(found, expected, strict=True))
                times.append(time_program(program, constants, rows) if same else None)
            return times

        first, *others = self._remembered(f"checked {batch} {sources}", measure)
        for tile, time in zip(candidates[1:], others, strict=True):
            if time is None:
                _LOG.warning(f"Tuning left out {tile}: at batch {batch}, its {layer.op} differs from the default's.")
        return candidates[np.argmin([_MARGIN * first, *(math.inf if time is None else time for time in others)])]

    def _remembered(self, key: str, measure: Callable[[], Any]) -> Any:
        whole = f"{self._gpu.name} {self._target} {nvrtc.toolchain()} {key}"
        name = f"{hashlib.sha256(whole.encode()).hexdigest()}.times"
        with contextlib.suppress(ValueError):
            return json.loads(recall(name))
        remember(name, json.dumps(times := measure()).encode())
        return times


def _samples(port: Port, rng: np.random.Generator) -> Array:
    """Valid ones: in noise, the unused bits would be set too, and kernels may differ in what they make of those."""
    shape, encoding = (_SAMPLES, port.height, port.width, port.channels), port.encoding
    if encoding.packed:
        return encode(encoding.low + encoding.gain * rng.integers(0, encoding.thresholds + 1, shape, np.int8), port)
    if encoding is Encoding.UINT8:
        return encode(rng.integers(0, 256, shape, np.uint8), port)
    return encode(rng.standard_normal(shape, np.float32), port)


def timed_layer(candidate: Candidate, precision: Precision) -> Layer:
    """From a channels-last image to one, as inside a merged run."""
    stored = Encoding.FLOAT16 if precision is Precision.FP16 else candidate.image.encoding
    image = candidate.image._replace(encoding=stored, channels_last=True)
    return winograd.layer_of(candidate._replace(image=image), Form.F4X4)


def form_programs(candidate: Candidate, precision: Precision, target: Target) -> dict[str, tuple[Program, Array]]:
    """Each form that fits, DirectConv, and a tower if there can be one."""
    layer = timed_layer(candidate, precision)
    (image,) = layer.inputs
    forms = [form for form in Form if fits(form, image, precision, target)]
    programs = {form.value: assemble_alone(replace(layer, form=form), target, precision) for form in forms}
    programs[winograd.DIRECT] = assemble_alone(replace(layer, op=Op.DIRECT_CONV, form=None), target, precision)
    if Form.F4X4 in forms and layer.values == image:
        ends, calls = TensorType.of(image), [Call(layer, [i], [i + 1]) for i in range(TOWER_LAYERS)]
        programs[winograd.TOWER] = assemble(calls, {0: ends}, {TOWER_LAYERS: ends}, [target], precision).compiled()
    return programs


def time_forms(candidate: Candidate, precision: Precision, target: Target, batch: int) -> dict[str, float]:
    """Transforms included. A tower's time is what each further layer adds."""
    times = {name: time_program(*own, batch) for name, own in form_programs(candidate, precision, target).items()}
    if alone := times.get(Form.F4X4):
        times[winograd.TOWER] = (times.get(winograd.TOWER, TOWER_LAYERS * alone) - alone) / (TOWER_LAYERS - 1)
    return times


def _time_host(candidate: Candidate, precision: Precision, batch: int) -> float:
    image, (y, x), rng = candidate.image, candidate.window, np.random.default_rng(0)
    dtype, shape = ir.DataType.from_numpy(image.encoding.dtype), (batch, image.channels, image.height, image.width)
    graph = ir.Graph([ir.val("x", dtype, ir.Shape(shape))], [], nodes=[], name="cuDNN", opset_imports={"": 17})
    pads = [y.before, x.before, y.after, x.after]
    for index in range(_COPIES):
        weights = rng.normal(size=(candidate.channels, image.channels, 3, 3)).astype(image.encoding.dtype)
        operands = [graph.inputs[0], nodes.initializer(graph, f"w{index}", weights)]
        graph.append(ir.node("Conv", operands, {"pads": pads}, outputs=[ir.val(f"y{index}", dtype)]))
        graph.outputs.extend(graph[-1].outputs)
    host = ort.CudaModel(ir.Model(graph, ir_version=8), tf32=precision is Precision.FP16)
    timer = host.timer({"x": rng.standard_normal(shape, np.float32).astype(image.encoding.dtype)})
    return statistics.median(timer() for _ in range(11)) / _COPIES
