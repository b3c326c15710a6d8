"""Measures converted models beside their sources in ONNX Runtime on the CPU, and writes the figures into the manual.

python scripts/benchmark_cpu.py [MODEL.onnx...]    # the models, if any, are summed up in two columns

A run measures the kernels that BNNRT_CPU names, or else the fastest, and replaces that row of the results file.
"""

import json
import platform
import re
import statistics
import timeit
from pathlib import Path
from typing import Annotated

import figures
import onnx
import onnxruntime
import typer
from figures import Row

import bnnrt
from bnnrt.converters.graph.inputs import generated
from bnnrt.converters.graph.write import serialise
from bnnrt.core.library import cpu_kernels
from bnnrt.core.sessions import reported
from bnnrt.models import EXAMPLE, zoo
from bnnrt.runtimes.model import Timer
from bnnrt.tools.benchmark import measure

THREADS, BATCH, SECONDS, ROUNDS = 2, 64, 0.1, 3
NETWORKS = {"vgg-cifar": 64, "birealnet18": 1, "example": 250}


def timer(model: onnx.ModelProto, feeds: dict[str, object]) -> Timer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.register_custom_ops_library(str(bnnrt.library_path()))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: 1e6 * timeit.timeit(lambda: session.run(None, feeds), number=1)


def compare(source: onnx.ModelProto, batch: int) -> Row | None:
    """None for a model that has no binary layer, or that does not run at this batch as it stands."""
    try:
        converted = bnnrt.convert(source, verify=False).model
        feeds = generated(bnnrt.load(converted, "cpu").inputs, batch, "normal")
        with reported():
            timer(source, dict(feeds))()
    except bnnrt.BnnrtError as error:
        print(error)
        return None
    if not any(node.op_type.startswith("Binary") for node in converted.graph.node):
        return None
    if failures := bnnrt.verify(source, converted, inputs=feeds, backend="cpu").failures:
        raise SystemExit(failures[0])
    # One session lives at a time, since an idle one's threads spin.
    models = {"source": source, "ours": converted}
    rounds = [
        {name: measure(timer(model, dict(feeds)), batch, SECONDS).median_us for name, model in models.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(own[name] for own in rounds) for name in models}


def run(models: list[Path]) -> Row:
    row: Row = {"models": {}}
    for name, batch in NETWORKS.items():
        row[name] = compare(onnx.load(EXAMPLE) if name == "example" else serialise(zoo.network(name)), batch)
        print(name, row[name], flush=True)
    for path in models:
        print(path, found := compare(onnx.load(path), BATCH), flush=True)
        row["models"] |= {str(path): found} if found else {}
    return row


def cpu_name(cpuinfo: str) -> str:
    """ARM gives only the numbers of each core's maker and design."""
    if names := re.findall(r"model name\s*: (.+)", cpuinfo):
        return names[0]
    cores = dict.fromkeys(re.findall(r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", cpuinfo, re.DOTALL))
    return " ".join([platform.machine(), *map(":".join, cores)])


def main(
    models: Annotated[list[Path] | None, typer.Argument(help="Trained models, to time at batch 64.")] = None,
    cpu: Annotated[str | None, typer.Option(help="The row's name. Default: the CPU's own.")] = None,
    results: Annotated[Path, typer.Option(help="Where the raw figures are kept.")] = Path("build/benchmark_cpu.json"),
    measure: Annotated[bool, typer.Option(help="--no-measure publishes the figures that are there.")] = True,
) -> None:
    kept = json.loads(results.read_text()) if results.exists() else {}
    if measure:
        cpu = cpu or cpu_name(Path("/proc/cpuinfo").read_text())
        kept[f"{cpu}, {cpu_kernels()}"] = {"cpu": cpu, "kernels": cpu_kernels()} | run(models or [])
        results.parent.mkdir(parents=True, exist_ok=True)
        results.write_text(json.dumps(kept, indent=1))
    figures.publish_cpu(kept.values(), NETWORKS)


if __name__ == "__main__":
    typer.run(main)
