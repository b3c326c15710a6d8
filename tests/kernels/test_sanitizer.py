"""Every kernel family under compute-sanitizer. Run as a program, this file is what the sanitizer watches."""

import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bnnrt.core.layers import Form, Norm, Op, Port, Reduce, Step
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.kernels.narrow_pixels import taking_halves
from bnnrt.plugins.specialiser.kernels.swept_stem import SweptTile
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision, Unit
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor
from support import ROOT
from support.general_runs import RUNS, general_assembly
from support.gpu_harness import assembled, every_kind_of_tile, here, in_a_row, inputs_of
from support.layer_cases import CASES, EVERY_STEP, F16, F32, SAME, U8, direct, make, planar, square, tensors_for
from support.random_layers import upsampling
from support.runs import (
    SPLIT_STEM,
    attention_run,
    block_on_pixels,
    gated,
    perceptron,
    pooled_pixels,
    pooled_stem,
    residual_block,
    winograd,
)
from support.schedules import take_any_plan


def merged(layers, precision):
    return layers[0], assembled(in_a_row(layers), here(), precision).compiled()


def products(*names):
    for name in names:
        for target in {here(), replace(here(), unit=Unit.TURING)}:
            for tile in every_kind_of_tile(Problem(CASES[name], Precision.EXACT), target):
                yield CASES[name], assemble_alone(CASES[name], target, Precision.EXACT, tile)


def small_kernels():
    for name in ("pack-concatenated", "unpack", "max-pool", "softmax", "conv-overlapping-pool"):
        yield CASES[name], assemble_alone(CASES[name], here(), Precision.EXACT)
    yield merged(perceptron((70, 300, 9)), Precision.EXACT)


def between_layers():
    for name in (
        "gate-map",
        "gate-whole",
        "residual-sliced",
        "slice",
        "shuffle",
        "pad-reflect",
        "pad-wrap",
        "large-mean",
    ):
        yield CASES[name], assemble_alone(CASES[name], here(), Precision.EXACT)
    calls = gated(F16)
    yield calls[0].layer, assembled(calls, here(), Precision.FP16).compiled()


def few_bits():
    for name in ("w2a2", "w1a3-signed", "w2a2-depthwise"):
        for tile in every_kind_of_tile(Problem(CASES[name], Precision.EXACT), here()):
            yield CASES[name], assemble_alone(CASES[name], here(), Precision.EXACT, tile)
    calls = residual_block(48, F16, few_bits=True)
    take_any_plan(pytest.MonkeyPatch(), 48)
    yield calls[0].layer, assembled(calls, here(), Precision.FP16).compiled()


def stems():
    for name in ("direct-stem", "direct-stem-3x3"):
        yield CASES[name], assemble_alone(CASES[name], here(), Precision.FP16)
    yield merged(pooled_stem(planar(3, 21, 20), 40, square(7, 2, 3), square(3, 2, 1)), Precision.FP16)
    yield merged(SPLIT_STEM, Precision.EXACT)
    with mock.patch.object(SweptTile, "first_batch", return_value=1):
        for stored, precision in ((F16, Precision.FP16), (F32, Precision.EXACT)):
            yield merged(
                pooled_stem(planar(3, 12, 268), 40, square(7, 2, 3), square(3, 2, 1), stored=stored), precision
            )


def blocks():
    """The third takes clusters, where the GPU has them, and the last begins with a float layer."""
    for seed, stored in ((0, F16), (1, F32), (18, F16), (26, F16)):
        calls, precision = residual_block(seed, stored), Precision.FP16 if stored is F16 else Precision.EXACT
        take_any_plan(pytest.MonkeyPatch(), seed)
        yield calls[0].layer, assembled(calls, here(), precision).compiled()


def halos():
    for image, channels in ((Port(F16, 328, 5, 3), 136), (Port(F32, 24, 4, 9), 20), (planar(21, 6, 5, F16), 40)):
        layer = direct(image, channels, SAME, steps=EVERY_STEP, values=F16)
        for tile in {tile for _, tile in tiles.choose(Problem(layer, Precision.FP16), here())}:
            yield layer, assemble_alone(layer, here(), Precision.FP16, tile)
        yield merged([winograd(Form.F2, image, channels)], Precision.FP16)


def uint8_images():
    for name in ("uint8", "uint8-lopsided", "uint8-fc", "uint8-stem", "uint8-stem-planar", "pointwise-uint8"):
        yield CASES[name], assemble_alone(CASES[name], here(), Precision.EXACT)
    yield merged(pooled_pixels(Port(U8, 3, 21, 20), 40, square(7, 2, 3)), Precision.FP16)
    calls = block_on_pixels(Port(U8, 3, 9, 13), F32)
    take_any_plan(pytest.MonkeyPatch())
    yield calls[0].layer, assembled(calls, here(), Precision.EXACT).compiled()
    program, constants = assemble_alone(layer := CASES["uint8"], here(), Precision.EXACT)
    yield replace(layer, inputs=(layer.inputs[0]._replace(encoding=F16),)), (taking_halves(program, 0), constants)


def transformers():
    for seed, softmax in ((0, None), (1, None), (2, Reduce.MEAN), (3, Reduce.MAX)):
        calls = attention_run(seed, softmax)
        for merge in (True, False):
            yield calls, assembled(calls, here(), Precision.EXACT, merge=merge).compiled()
    norm = make(Op.ROW_NORM, Port(F16, 300, 1, 7), steps=EVERY_STEP, values=F32, norm=Norm(1e-5, centres=True))
    for layer in (norm, *map(upsampling, range(6))):
        yield layer, assemble_alone(layer, here(), Precision.EXACT)


def at_odd_sizes(*names):
    for name in names:
        program, constants = general_assembly(name, here()).compiled()
        for calls in filter(None, (RUNS[name][0](*size) for size in ((1, 1), (3, 2), (9, 29), (8, 232)))):
            sized = program.at([port.shape for port in inputs_of(calls).values()])
            (code,) = sized.targets
            for start in {launch.min_batch for launch in code.launches}:
                taken = [own for own in code.launches if own.min_batch <= start <= own.max_batch]
                forced = code._replace(launches=[own._replace(min_batch=1, max_batch=99) for own in taken])
                yield calls, (replace(sized, targets=(forced,)), constants)


def winograd_forms(precision):
    image = Port(F16, 21, 6, 9)
    for form in Form:
        yield merged(
            [winograd(form, image, 21, values=F16), winograd(form, image, 40, steps=(Step.SIGN,), values=None)],
            precision,
        )


FAMILIES = {
    "binary": lambda: products("conv-pooled-odd", "residual-half"),
    "streamed": lambda: products("fc-streamed"),
    "direct": lambda: products("direct-7x7", "direct-1x1"),
    "few-bits": few_bits,
    "between": between_layers,
    "stems": stems,
    "blocks": blocks,
    "halos": halos,
    "uint8": uint8_images,
    "transformers": transformers,
    "general-products": lambda: at_odd_sizes("conv-pooled", "residual-max-padded", "streamed", "halo", "same-padding"),
    "general-stems": lambda: at_odd_sizes("stem", "stem-exact", "uint8-stem", "direct-stem-3x3-fp16"),
    "general-blocks": lambda: at_odd_sizes("block-1", "block-4", "block-sequence"),
    "general-others": lambda: at_odd_sizes(
        "attention-0", "attention-2", "whole-mean", "norm", "pad-reflect", "upsampling-0", "along-one-axis"
    ),
    "small": small_kernels,
    "many-samples": lambda: [merged(perceptron((70, 130, 9)), Precision.EXACT)],
    "winograd-exact": lambda: winograd_forms(Precision.EXACT),
    "winograd-fp16": lambda: winograd_forms(Precision.FP16),
}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_it_is_clean(tool, family):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "3"]
    if tool == "memcheck":
        command += ["--padding", "4096"]  # or a stray access could land in the next buffer
    done = subprocess.run(
        [*command, sys.executable, "-m", "kernels.test_sanitizer", family],
        capture_output=True,
        text=True,
        cwd=ROOT / "tests",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "launched" in done.stdout


if __name__ == "__main__":
    cuda.gpu().enter()
    stream, batch = cuda.Stream(), {"small": 51, "blocks": 37, "many-samples": 20_001}.get(sys.argv[1], 5)
    loaded = []  # racecheck 2025.3.1 frees memory of its own when a module unloads, and a later launch faults on it
    for first, (program, constants) in FAMILIES[sys.argv[1]]():  # a layer that reads all the inputs, or the calls
        ports = inputs_of(first).values() if isinstance(first, list) else first.operands
        executor, operands = Executor(program, constants, stream), tensors_for(ports, batch)
        loaded.append(executor)
        # Each buffer is just its size and never written, so that any stray access shows.
        inputs, outputs = ([cuda.Buffer(batch * t.nbytes) for t in own] for own in (program.inputs, program.outputs))
        workspace = cuda.Buffer(program.workspace_bytes(batch))
        for buffer, operand in zip(inputs, operands, strict=True):
            stream.upload(buffer.address, operand)
        executor.enqueue(
            batch, [b.address for b in inputs], [b.address for b in outputs], workspace.address, stream.handle
        )
        for buffer in outputs:
            stream.download(buffer.address, (buffer.nbytes,), np.dtype(np.uint8))
        print("launched")
