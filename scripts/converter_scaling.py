"""Prints the time and peak memory of `bnnrt convert`, verification included, for deep chains and the zoo's vgg16."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bnnrt.cli.show import table
from bnnrt.converters.graph.write import serialise, write
from bnnrt.models.builder import NetworkBuilder

CHANNELS = 32
BNNRT = (sys.executable, "-m", "bnnrt")


def write_chain(path: Path, layers: int, residual: bool) -> None:
    net = NetworkBuilder(path.stem, (CHANNELS, 4, 4), seed=0)
    x = net.input
    for _ in range(layers):
        y = net.batch_norm(net.conv(net.sign(x), CHANNELS, 3))
        x = net.op("Add", x, y) if residual else y
    write(serialise(net.finish(output=x)), path)


def measure(source: Path) -> tuple[float, float]:
    """Seconds and peak megabytes, of a process that does nothing else."""
    start = time.perf_counter()
    process = subprocess.Popen([*BNNRT, "convert", source, "-o", source.with_suffix(".out")], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"converting {source.name} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 100, 300, 1000], help="the chains' lengths")
    lengths, rows = parser.parse_args().layers, []
    # A child's peak starts at its parent's, so this process must build no network itself.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        source = Path(folder) / "model.onnx"

        def add_row(network: str, layers: int) -> None:
            seconds, peak = measure(source)
            rows.append((network, layers, f"{source.stat().st_size / 1e6:.1f}", f"{seconds:.1f}", f"{peak:.0f}"))

        for kind in ("plain", "residual"):
            for layers in lengths:
                writer.submit(write_chain, source, layers, kind == "residual").result()
                add_row(f"{kind} chain", layers)
        subprocess.run([*BNNRT, "zoo", "vgg16", "-o", source], check=True, stdout=subprocess.DEVNULL)
        add_row("vgg16", 16)
    table(("Network", "Layers", "File MB", "Seconds", "Peak MB"), rows)


if __name__ == "__main__":
    main()
