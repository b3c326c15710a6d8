"""Measures the zoo's networks and two large layers beside their peers, and writes the figures into the manual.

python scripts/benchmark.py [PART...]    # needs a GPU, Fashion-MNIST, and the `benchmark` extra

Each part yields named figures, which replace those of the same name in the results file as they come. The peers are
imported where they are used, since every worker imports this file, and PyTorch takes longer to load than most tasks.
"""

import json
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import caller
import figures
import numpy as np
import onnxruntime
import typer
import varying
from checked import Expectation
from cuda.bindings import driver
from figures import Row

import bnnrt
from bnnrt.converters.graph.inputs import generated
from bnnrt.converters.graph.write import serialise, write
from bnnrt.converters.prepare.read import read
from bnnrt.core.layers import Array, Encoding, Layer, Op, Port, Slide, Step, Window
from bnnrt.models import fashion_mnist, zoo
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, ort
from bnnrt.runtimes.model import Model, Signature
from bnnrt.runtimes.native import time_program
from bnnrt.tools.benchmark import measure

Figures = Iterator[tuple[str, Any]]

VARIANTS: dict[str, dict[str, Any]] = {
    "fp16": {"precision": "fp16"},
    "exact": {"precision": "exact"},
    "mma_sync": {"precision": "fp16", "wgmma": False},
}
PRECISIONS = ("fp16", "exact")
SECONDS = 0.1


def prepare(folders: Sequence[Path], variants: Sequence[str] = ()) -> None:
    """Fills each network's folder with what an earlier part has not, side by side and before anything is timed."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:

        def make(function: Callable[[Path, str], None], stems: Iterable[str]) -> None:
            absent = ((own, stem) for stem in stems for own in folders if not (own / f"{stem}.onnx").exists())
            for future in [pool.submit(function, *arguments) for arguments in absent]:
                future.result()

        make(export, ["converted"])
        make(compile_variant, [*variants, *(f"{variant}-apart" for variant in variants)])


def export(folder: Path, stem: str) -> None:
    folder.mkdir()
    source = serialise(zoo.network(folder.name))
    write(source, folder / "source.onnx")
    bnnrt.convert(source, strict=True, verify=False).save(folder / f"{stem}.onnx")


def compile_variant(folder: Path, stem: str) -> None:
    variant, _, apart = stem.partition("-")
    write(bnnrt.compile(folder / "converted.onnx", merge=not apart, **VARIANTS[variant]), folder / f"{stem}.onnx")
    if not apart:
        verify(folder, stem)


def verify(folder: Path, stage: str) -> None:
    if failures := bnnrt.verify(folder / "source.onnx", folder / f"{stage}.onnx").failures:
        raise SystemExit(f"{folder.name}, {stage}: {failures[0]}")


def microseconds(model: Model, samples: Array) -> float:
    return measure(model.timer({"input": samples}), len(samples), SECONDS).median_us


def time_variant(folder: Path, variant: str, samples: Array) -> tuple[Row, Array]:
    """Its time at each batch and its memory at the largest, and its predictions."""
    free = cuda.call(driver.cuMemGetInfo)
    merged = bnnrt.load(folder / f"{variant}.onnx", "native")
    logits = merged.run_whole({"input": samples})["logits"]
    row = {"bytes": free - cuda.call(driver.cuMemGetInfo) - samples.nbytes}
    apart = bnnrt.load(folder / f"{variant}-apart.onnx", "native")
    for batch in figures.BATCHES[folder.name]:
        feeds = {"input": samples[:batch]}
        np.testing.assert_equal(merged.run_whole(feeds), apart.run_whole(feeds))
        row[str(batch)] = microseconds(merged, samples[:batch])
    return row, logits.argmax(1)


def samples_for(folder: Path) -> Array:
    inputs = Signature.of(read(folder / "converted.onnx")).inputs
    return generated(inputs, figures.BATCHES[folder.name][-1], "normal")["input"]


def time_layer(op: Op, image: Port, channels: int, window: Window, batch: int) -> Row:
    """Packed in and out. Each is also a matrix product of these sizes for cuBLAS, which is given its im2col free."""
    import peers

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


def fp16_floors(_: Path, names: Sequence[str]) -> Figures:
    import peers

    for name in dict.fromkeys(map(figures.floors_of, names)):
        yield name, {batch: peers.fp16_floor(name, batch) for batch in figures.BATCHES[name]}


def floors_8bit(_: Path, names: Sequence[str]) -> Figures:
    import floor_8bit

    return floor_8bit.floors({name: figures.BATCHES[name][-1] for name in map(figures.floors_of, names)})


def networks(root: Path, names: Sequence[str]) -> Figures:
    prepare([root / name for name in names], PRECISIONS)
    for name in names:
        samples = samples_for(root / name)
        (fp16, rounded), (exact, unrounded) = (
            time_variant(root / name, precision, samples) for precision in PRECISIONS
        )
        yield name, {"fp16": fp16, "exact": exact, "shared_predictions": float((rounded == unrounded).mean())}


def mma_sync(root: Path, names: Sequence[str]) -> Figures:
    prepare([root / name for name in names], ["mma_sync"])
    for name in names:
        yield name, time_variant(root / name, "mma_sync", samples_for(root / name))[0]


def in_onnxruntime(root: Path, names: Sequence[str]) -> Figures:
    prepare([root / name for name in names], ["fp16"])
    for name in names:
        samples, batches = samples_for(root / name), figures.BATCHES[name]
        models = {
            "fp16": bnnrt.load(root / name / "fp16.onnx", "cuda"),
            "source": ort.CudaModel(read(root / name / "source.onnx"), tf32=True),
        }
        yield name, {key: {n: microseconds(model, samples[:n]) for n in batches} for key, model in models.items()}


def layers(*_: object) -> Figures:
    same = Slide(3, before=1, after=1)
    yield Op.BINARY_FC, time_layer(Op.BINARY_FC, Port(Encoding.SIGNS, 32768), 8192, Window(), 8192)
    yield Op.BINARY_CONV, time_layer(Op.BINARY_CONV, Port(Encoding.SIGNS, 512, 28, 28), 512, Window(same, same), 512)


def accuracy(*_: object) -> Figures:
    """On Fashion-MNIST's test images. The source runs in ONNX Runtime on the CPU, and ours on `native`."""
    (images, labels), source = fashion_mnist.load("t10k"), serialise(zoo.network("fashion-react"))
    session = onnxruntime.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
    logits = {"source": np.concatenate([session.run(None, {"input": some})[0] for some in np.split(images, 100)])}
    converted = bnnrt.convert(source, strict=True).model
    logits |= {own: bnnrt.load(converted, "native", precision=own)(images) for own in ("exact", "fp16")}
    classes = {"labels": labels} | {name: own.argmax(1) for name, own in logits.items()}
    for name in logits:
        yield name, {other: float((classes[name] == theirs).mean()) for other, theirs in classes.items()}


PARTS: dict[str, Callable[[Path, Sequence[str]], Figures]] = {
    "networks": networks,
    "mma-sync": mma_sync,
    "onnxruntime": in_onnxruntime,
    "caller": caller.calls,
    "sizes": varying.sizes,
    "fp16-floor": fp16_floors,
    "8-bit-floor": floors_8bit,
    "layers": layers,
    "accuracy": accuracy,
}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(PARTS)}. Default: all.")] = None,
    network: Annotated[list[str] | None, typer.Option(help="Only this one; may be repeated.")] = None,
    results: Annotated[Path, typer.Option(help="Where the raw figures are kept.")] = Path("build/benchmark.json"),
    measure: Annotated[bool, typer.Option(help="--no-measure publishes the figures that are there.")] = True,
) -> None:
    parts, names = parts or list(PARTS), network or list(figures.BATCHES)
    if unknown := (set(parts) - PARTS.keys()) | (set(names) - figures.BATCHES.keys()):
        raise typer.BadParameter(f"{min(unknown)!r} is not in the benchmark")
    if measure:
        import peers

        cuda.gpu().enter()
        kept = json.loads(results.read_text()) if results.exists() else {}
        if kept.get("device") not in (None, cuda.gpu().name):
            raise typer.BadParameter(f"{results} is from another GPU, {kept['device']}: name other --results")
        kept |= {
            "device": cuda.gpu().name,
            "software": f"{peers.versions()}, onnxruntime-gpu {onnxruntime.__version__}",
        }
        results.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as root:
            for part in parts:
                for name, found in PARTS[part](Path(root), names):
                    print(part, name, found, flush=True)
                    kept.setdefault(part, {})[name] = found
                    results.write_text(json.dumps(kept, indent=1))
    figures.publish(json.loads(results.read_text()))


if __name__ == "__main__":
    typer.run(main)
