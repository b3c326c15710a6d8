"""Measures the float layers beside cuDNN. It writes the table that `--winograd auto` reads, and the manual's figures.

python scripts/benchmark_float.py    # needs a GPU, and the `benchmark` extra
"""

import itertools
import json
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import figures
import numpy as np
import onnx
import peers
from checked import Expectation
from figures import Row

import bnnrt
from bnnrt import winograd
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.prepare.read import read
from bnnrt.converters.recognise.winograd import Candidate, Rule
from bnnrt.core.layers import Encoding, Form, Layer, Op, Port, Slide, Window
from bnnrt.models import zoo
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, ort
from bnnrt.runtimes.native import run_program, time_program
from bnnrt.tools.benchmark import feeds_for, measure
from bnnrt.tools.tuning import TOWER_LAYERS, Tuner, form_programs, time_forms, timed_layer

# Batch, image side and channels. The last three give `auto` narrow and middling layers to go by.
LAYERS = [(64, 19, 256), (32, 56, 64), (32, 28, 128), (32, 14, 256), (32, 7, 512), (64, 28, 512)]
LAYERS += [(32, 56, 16), (64, 19, 32), (64, 14, 512)]
# Batch, image side, input and output channels, filter size and stride.
DIRECT_LAYERS = [(64, 224, 3, 64, 7, 2), (64, 224, 3, 32, 3, 2), (64, 224, 3, 64, 11, 4), (64, 28, 128, 256, 1, 1)]
DIRECT_LAYERS += [(64, 56, 64, 64, 1, 1), (64, 28, 32, 64, 5, 1), (64, 56, 16, 16, 3, 1), (64, 56, 32, 32, 3, 1)]
TOWER_BATCH = 64


def here() -> Target:
    return Target.parse(cuda.gpu().arch)


def square(size: int, stride: int = 1) -> Window:
    return Window(*[Slide(size, stride, 1, size // 2, size // 2)] * 2)


def candidate(side: int, channels: int) -> Candidate:
    return Candidate("", Port(Encoding.FLOAT32, channels, side, side), channels, square(3), in_tower=False)


def direct_layer(shape: tuple[int, ...], precision: Precision) -> Layer:
    """A stem reads the host's float32 planes, as in a network. Any other image is channels-last, in the precision."""
    _, side, inputs, channels, size, stride = shape
    stored, window = Encoding.FLOAT16 if precision is Precision.FP16 else Encoding.FLOAT32, square(size, stride)
    image = Port(Encoding.FLOAT32, 3, side, side, False) if inputs == 3 else Port(stored, inputs, side, side)
    weights = np.random.default_rng(0).standard_normal((channels, size, size, inputs), np.float32)
    values, table = Port(stored, channels, *window.outputs(side, side)), np.zeros((0, channels), np.float32)
    return Layer(Op.DIRECT_CONV, (image,), channels, window, values=values, weights=weights, table=table)


def check_3x3(shape: tuple[int, ...], precision: Precision) -> None:
    """Compiles and checks the programs that `time_forms` will time."""
    batch, side, channels = shape
    layer = timed_layer(candidate(side, channels), precision)
    alone, tower = (Expectation.of([layer] * count, precision) for count in (1, TOWER_LAYERS))
    for name, program in form_programs(candidate(side, channels), precision, here()).items():
        (tower if name == winograd.TOWER else alone).check(*program, batch)


def check_direct(shape: tuple[int, ...], precision: Precision) -> None:
    """Compiles and checks the default tile, and each that the tuner may choose."""
    layer = direct_layer(shape, precision)
    expectation = Expectation.of([layer], precision)
    for tile in (None, *tiles.candidates(Problem(layer, precision), here(), shape[0])):
        expectation.check(*assemble_alone(layer, here(), precision, tile), shape[0])


def time_3x3(batch: int, side: int, channels: int) -> Row:
    row: Row = {"batch": batch, "side": side, "channels": channels}
    row |= {precision: time_forms(candidate(side, channels), precision, here(), batch) for precision in Precision}
    return row | {winograd.CUDNN: peers.convolution(batch, side, channels, channels, 3, 1)}


def time_direct(shape: tuple[int, ...]) -> Row:
    row: Row = {"shape": shape, winograd.CUDNN: peers.convolution(*shape)}
    for precision in Precision:
        layer = direct_layer(shape, precision)
        tuned = tiles.at(Tuner(shape[:1], [here()])(Problem(layer, precision), here()), shape[0])
        row[precision] = [
            time_program(*assemble_alone(layer, here(), precision, tile), shape[0]) for tile in (None, tuned)
        ]
    return row


def error(form: Form, precision: Precision) -> float:
    """Relative L2 error against float64, at 256 channels, with normal inputs and weights and float32 in and out."""
    layer = winograd.layer_of(candidate(19, 256), form)
    image = np.random.default_rng(1).standard_normal((2, *layer.inputs[0].shape), np.float32)
    (expected,) = reference.run(replace(layer, form=None), [image])
    (found,) = run_program(*assemble_alone(layer, here(), precision), len(image), [image])
    return float(np.linalg.norm(found.view(np.float32) - expected.ravel()) / np.linalg.norm(expected))


def in_half_precision(model: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in model.graph.initializer:
        halves = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(halves, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def compile_tower(precision: Precision, rule: str) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    source = serialise(zoo.network("leela-20x256"))
    source = in_half_precision(source) if precision is Precision.FP16 else source
    converted = bnnrt.convert(source, winograd=rule, verify=False).model
    compiled = bnnrt.compile(converted, precision=precision)
    inputs = np.random.default_rng(0).normal(size=(2, 18, 19, 19))
    if failures := bnnrt.verify(source, compiled, inputs=inputs).failures:
        raise SystemExit(f"leela-20x256, {precision}: {failures[0]}")
    return source, compiled


def time_tower(source: onnx.ModelProto, compiled: onnx.ModelProto) -> Row:
    """Both through onnxruntime-gpu, with I/O binding and a CUDA graph."""
    models = {"source": ort.CudaModel(read(source)), "bnnrt": bnnrt.load(compiled, "cuda")}
    times = {
        key: measure(model.timer(feeds_for(model, TOWER_BATCH)), TOWER_BATCH, 0.2).median_us
        for key, model in models.items()
    }
    return times | {"winograd_layers": len(bnnrt.inspect(compiled)["forms"])}


def picked(row: Row, precision: Precision) -> str:
    """What `auto` makes of the layer alone, in a model whose images are those that cuDNN was timed on."""
    shape = candidate(row["side"], row["channels"])
    (image,) = timed_layer(shape, precision).inputs
    decision = winograd.Chooser(Rule.AUTO, precision, [here()])(shape._replace(image=image))
    return decision.form or (winograd.DIRECT if decision.takes else winograd.CUDNN)


def in_parallel(function: Callable[..., Any], cases: Iterable[tuple[Any, ...]]) -> list[Any]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*cases, strict=True)))


def measure_layers() -> Row:
    """It also writes the table that `auto` reads."""
    in_parallel(check_3x3, itertools.product(LAYERS, Precision))
    layers = list(itertools.starmap(time_3x3, LAYERS))
    table = {"arch": here().arch, "device": cuda.gpu().name, "layers": layers}
    rounded = json.loads(json.dumps(table), parse_float=lambda x: round(float(x), 1))
    winograd.TABLE.write_text(json.dumps(rounded, indent=1) + "\n")
    layers = [row | {"auto": {precision: picked(row, precision) for precision in Precision}} for row in layers]
    errors = {form: {precision: error(form, precision) for precision in Precision} for form in Form}
    return table | {"layers": layers, "software": peers.versions(), "errors": errors}


def measure_direct() -> Row:
    in_parallel(check_direct, itertools.product(DIRECT_LAYERS, Precision))
    return {"direct": list(map(time_direct, DIRECT_LAYERS))}


def measure_towers() -> Row:
    cases = [(Precision.FP16, "always"), (Precision.FP16, "auto"), (Precision.EXACT, "auto")]
    models = zip(cases, in_parallel(compile_tower, cases), strict=True)
    return {"towers": [{"precision": precision, "rule": rule} | time_tower(*own) for (precision, rule), own in models]}


def run() -> Row:
    """`figures.publish_float` takes any of these by itself too."""
    return measure_layers() | measure_direct() | measure_towers()


if __name__ == "__main__":
    figures.command(run, figures.publish_float, Path("build/benchmark_float.json"))
