"""Measures the zoo's networks and two large layers beside their peers, and writes the figures into the manual.

python scripts/benchmark.py    # needs a GPU, and the `benchmark` extra
"""

import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import figures
import numpy as np
import onnxruntime
import peers
from checked import Expectation
from cuda.bindings import driver
from figures import Row

import bnnrt
from bnnrt.converters.graph.write import serialise, write
from bnnrt.converters.prepare.read import read
from bnnrt.core.layers import Array, Encoding, Layer, Op, Port, Slide, Step, Window
from bnnrt.core.library import cpu_kernels
from bnnrt.models import zoo
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, ort
from bnnrt.runtimes.model import Model
from bnnrt.runtimes.native import time_program
from bnnrt.tools.benchmark import measure

LARGE_BATCH = dict.fromkeys(("mlp-mnist", "vgg-cifar", "resnet14-cifar", "alexnet", "vgg16", "resnet18"), 512)
LARGE_BATCH |= {"mlp-mnist": 32768, "birealnet18": 256, "reactnet-a": 256}
VARIANTS: dict[str, dict[str, Any]] = {
    "fp16": {"precision": "fp16"},
    "exact": {"precision": "exact"},
    "mma_sync": {"precision": "fp16", "wgmma": False},
}
SECONDS = 0.1
CPU_BATCH = 64


def export(folder: Path) -> None:
    folder.mkdir()
    source = serialise(zoo.network(folder.name))
    write(source, folder / "source.onnx")
    bnnrt.convert(source, strict=True, verify=False).save(folder / "converted.onnx")


def verify(folder: Path, stage: str, **options: Any) -> None:
    if failures := bnnrt.verify(folder / "source.onnx", folder / f"{stage}.onnx", **options).failures:
        raise SystemExit(f"{folder.name}, {stage}: {failures[0]}")


def prepare(folder: Path, variant: str) -> None:
    for merge, suffix in ((True, ""), (False, "-apart")):
        compiled = bnnrt.compile(folder / "converted.onnx", merge=merge, **VARIANTS[variant])
        write(compiled, folder / f"{variant}{suffix}.onnx")
    verify(folder, variant)


def microseconds(model: Model, feeds: dict[str, Array]) -> float:
    return measure(model.timer(feeds), len(feeds["input"]), SECONDS).median_us


def time_network(folder: Path) -> list[Row]:
    source = ort.CudaModel(read(folder / "source.onnx"), tf32=True)
    hosted = bnnrt.load(folder / "fp16.onnx", "cuda")
    large, shape = LARGE_BATCH[folder.name], [size or 1 for size in hosted.inputs[0].shape[1:]]
    samples = np.random.default_rng(0).standard_normal((large, *shape), np.float32)
    rows: list[Row] = [{"network": folder.name, "batch": batch} for batch in (1, 8, large)]
    predictions = {}
    for variant in VARIANTS:
        free = cuda.call(driver.cuMemGetInfo)
        merged = bnnrt.load(folder / f"{variant}.onnx", "native")
        logits = merged.run_whole({"input": samples})["logits"]
        rows[-1][f"{variant}_bytes"] = free - cuda.call(driver.cuMemGetInfo) - samples.nbytes
        predictions[variant] = logits.argmax(1)
        apart = bnnrt.load(folder / f"{variant}-apart.onnx", "native")
        for row in rows:
            feeds = {"input": samples[: row["batch"]]}
            np.testing.assert_equal(merged.run_whole(feeds), apart.run_whole(feeds))
            row[variant] = microseconds(merged, feeds)
        del merged, apart
    rows[-1]["shared_predictions"] = float((predictions["fp16"] == predictions["exact"]).mean())
    for row in rows:
        feeds = {"input": samples[: row["batch"]]}
        row |= {"floor": peers.fp16_floor(folder / "source.onnx", row["batch"]), "hosted": microseconds(hosted, feeds)}
    for row in rows:
        row["source"] = microseconds(source, {"input": samples[: row["batch"]]})
        print(row, flush=True)
    return rows


def time_layer(op: Op, image: Port, channels: int, window: Window, batch: int) -> Row:
    """Packed in and out. Each is also a matrix product of these sizes for cuBLAS, which is given its im2col free."""
    rng, extent = np.random.default_rng(0), window.outputs(image.height, image.width)
    weights = rng.integers(-(2**31), 2**31, (channels, window.y.size, window.x.size, image.depth), np.int32)
    bits, table = Port(Encoding.SIGNS, channels, *extent), np.zeros((3, channels), np.float32)
    layer = Layer(op, (image,), channels, window, steps=(Step.SIGN,), bits=bits, weights=weights, table=table)
    sizes = (batch * math.prod(extent), channels, layer.fan_in)
    row: Row = {"op": op, "sizes": sizes}
    expectation = Expectation.of([layer], Precision.EXACT)
    for variant, wgmma in (("default", True), ("mma_sync", False)):
        program = assemble_alone(layer, Target.parse(cuda.gpu().arch, wgmma), Precision.EXACT)
        expectation.check(*program, batch)
        row[variant] = time_program(*program, batch)
    return row | {"int8": peers.int8_product(*sizes)}


def time_cpu(folder: Path, threads: int) -> Row:
    """The source, and the converted model on each set of kernels that this CPU has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(str(bnnrt.library_path()))
    feeds = {"input": np.random.default_rng(0).standard_normal((CPU_BATCH, 3, 32, 32), np.float32)}

    def milliseconds(file: str) -> float:
        session = onnxruntime.InferenceSession(folder / file, options, ["CPUExecutionProvider"])
        return 1000 * statistics.median(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=5))

    row: Row = {"threads": threads, "source": milliseconds("source.onnx")}
    for kernels in figures.CPU_KERNELS[figures.CPU_KERNELS.index(cpu_kernels()) :]:
        with mock.patch.dict(os.environ, BNNRT_CPU=kernels):
            verify(folder, "converted", inputs=feeds, backend="cpu")
            row[kernels] = milliseconds("converted.onnx")
    return row


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in LARGE_BATCH]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(export, folders))
            list(pool.map(prepare, *zip(*itertools.product(folders, VARIANTS), strict=True)))
        cpu = [time_cpu(Path(root, "vgg-cifar"), threads) for threads in (2, 8)]
        cuda.gpu().enter()
        same = Slide(3, before=1, after=1)
        layers = [
            time_layer(Op.BINARY_FC, Port(Encoding.SIGNS, 32768), 8192, Window(), 8192),
            time_layer(Op.BINARY_CONV, Port(Encoding.SIGNS, 512, 28, 28), 512, Window(same, same), 512),
        ]
        print(cpu, layers, flush=True)
        networks = [row for folder in folders for row in time_network(folder)]
    return {
        "device": cuda.gpu().name,
        "software": f"{peers.versions()}, onnxruntime-gpu {onnxruntime.__version__}",
        "networks": networks,
        "layers": layers,
        "cpu": cpu,
    }


if __name__ == "__main__":
    figures.command(run, figures.publish, Path("build/benchmark.json"))
