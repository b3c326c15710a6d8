"""Writes measured figures into the manual. Each table replaces what lies between `<!-- name -->` and `<!-- end -->`."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import matplotlib
import typer
from matplotlib.figure import Figure

from bnnrt.core.layers import Form

ROOT = Path(__file__).parent.parent
CPU_KERNELS = ("avx512", "avx2", "portable")
SIX = 6  # TC-BNN's networks, and the layers of the Winograd comparison, come first in their lists

Row = dict[str, Any]
Cells = Iterator[tuple[str, object]]  # one line of a table, each cell with its column's heading


def command(run: Callable[[], Row], publish: Callable[[Row], None], kept: Path) -> None:
    """A benchmark's command line. The raw figures are saved before they are published."""

    def main(
        results: Annotated[Path, typer.Option(help="Where the raw figures are kept.")] = kept,
        measure: Annotated[bool, typer.Option(help="--no-measure publishes the figures that are there.")] = True,
    ) -> None:
        if measure:
            results.parent.mkdir(parents=True, exist_ok=True)
            results.write_text(json.dumps(run(), indent=1))
        publish(json.loads(results.read_text()))

    typer.run(main)


def publish(results: Row) -> None:
    rows = results["networks"]
    single, small, large = (rows[first::3] for first in range(3))

    def lead(precision: str) -> str:
        return _mean(r["floor"] / r[precision] for r in small[:SIX])

    _fill("README.md", headline=_table(_headline, large))
    _fill(
        "docs/performance.md",
        machine=f"Measured on one {results['device']}, with {results['software']}.",
        large=_table(_speeds, large),
        small=f"{_table(_speeds, small)}\n\nOver the first six, the geometric mean is {lead('fp16')} in `fp16` "
        f"and {lead('exact')} in `exact`.",
        single=_table(_speeds, single),
        others=_table(_others, large),
        layers=_table(_large_layer, results["layers"]),
        cpu=_table(_on_cpu, results["cpu"]),
    )
    _chart(large, results["device"])


def publish_float(results: Row) -> None:
    """The tables that `results` holds."""
    plain = {"towers": _tower, "direct": _direct}
    blocks = {name: _table(cells, results[name]) for name, cells in plain.items() if name in results}
    _fill("docs/winograd.md", **blocks, **_layer_tables(results) if "layers" in results else {})


def _layer_tables(results: Row) -> dict[str, str]:
    layers = results["layers"]

    def forms(precision: str, *rivals: str) -> str:
        table = _table(lambda row: _forms(row, precision, rivals), layers)
        leads = (_mean(r["cudnn"][own] / _auto(r, precision, rivals[0]) for r in layers[:SIX]) for own in rivals)
        against = " and ".join(f"{lead} against {rival}" for lead, rival in zip(leads, rivals, strict=True))
        return f"{table}\n\nOver the first six, the geometric mean of what `auto` picks is {against}."

    return {
        "machine": f"Measured on one {results['device']}, with {results['software']}.",
        "exact": forms("exact", "fp32", "tf32"),
        "half": forms("fp16", "fp16"),
        "errors": _table(_errors, ({"form": form} | own for form, own in results["errors"].items())),
    }


def _headline(row: Row) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "Batch", row["batch"]
    yield "bnnrt, µs", row["fp16"]
    yield "Against the fp16 floor", _ratio(row["floor"], row["fp16"])
    yield "Against onnxruntime-gpu", _ratio(row["source"], row["fp16"])


def _speeds(row: Row) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "Batch", row["batch"]
    yield "fp16 floor", row["floor"]
    for precision in ("fp16", "exact"):
        yield f"`{precision}`", row[precision]
        yield "Ratio", _ratio(row["floor"], row[precision])
    yield "`fp16` in ONNX Runtime", row["hosted"]
    yield "Source in ONNX Runtime", row["source"]


def _others(row: Row) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "`mma.sync`, µs", row["mma_sync"]
    yield "Share of `wgmma`'s speed", f"{row['fp16'] / row['mma_sync']:.0%}"
    yield "Device memory, MB", row["fp16_bytes"] // 10**6
    yield "In `exact`", row["exact_bytes"] // 10**6
    yield "Shared predictions", f"{row['shared_predictions']:.1%}"


def _large_layer(row: Row) -> Cells:
    yield "Layer", f"`{row['op']}`"
    yield "Rows × columns × depth", " × ".join(map(_cell, row["sizes"]))
    yield "µs", row["default"]
    for heading, key in (("TOP/s", "default"), ("On `mma.sync`", "mma_sync"), ("cuBLAS int8", "int8")):
        yield heading, round(2e-6 * math.prod(row["sizes"]) / row[key])


def _on_cpu(row: Row) -> Cells:
    yield "Threads", row["threads"]
    yield "Source", row["source"]
    for name in CPU_KERNELS:
        yield f"`{name}`", f"{_cell(row[name])} ({_ratio(row['source'], row[name])})" if name in row else "absent"


def _forms(row: Row, precision: str, rivals: Sequence[str]) -> Cells:
    ours, cudnn = row[precision], row["cudnn"]
    yield "Batch, image, channels", f"{row['batch']}, {row['side']}×{row['side']}, {row['channels']}"
    yield from ((f"`{form}`", ours[form]) for form in Form)
    yield "In a tower", ours["tower"]
    yield "`DirectConv`", ours["direct"]
    yield from ((f"cuDNN {rival}", cudnn[rival]) for rival in rivals)
    yield "`auto`", {"cudnn": "cuDNN", "direct": "`DirectConv`"}.get(pick := row["auto"][precision], f"`{pick}`")
    yield f"Against {rivals[0]}", _ratio(cudnn[rivals[0]], _auto(row, precision, rivals[0]))


def _auto(row: Row, precision: str, rival: str) -> float:
    return (row[precision] | {"cudnn": row["cudnn"][rival]})[row["auto"][precision]]


def _errors(row: Row) -> Cells:
    yield "Form", f"`{row['form']}`"
    yield from ((f"`{precision}`", f"{row[precision]:.1e}") for precision in ("exact", "fp16"))


def _tower(row: Row) -> Cells:
    yield "Precision", f"`{row['precision']}`"
    yield "`--winograd`", f"`{row['rule']}`"
    yield "Winograd layers", row["winograd_layers"]
    yield "bnnrt, µs", row["bnnrt"]
    yield "Source, µs", row["source"]
    yield "Speed-up", _ratio(row["source"], row["bnnrt"])


def _direct(row: Row) -> Cells:
    yield "Layer, at batch 64", "{1}×{1}, {2} to {3}, {4}×{4} stride {5}".format(*row["shape"])
    for precision, rivals in (("exact", ("fp32", "tf32")), ("fp16", ("fp16",))):
        yield from zip((f"`{precision}`", "Tuned"), row[precision], strict=True)
        yield from ((f"cuDNN {rival}", row["cudnn"][rival]) for rival in rivals)


def _chart(rows: Sequence[Row], device: str) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = (
        ("fp16", "bnnrt, fp16", "#1b6ca8"),
        ("exact", "bnnrt, exact", "#8fbcdb"),
        ("source", "source in onnxruntime-gpu", "#b0b0b0"),
    )
    for index, (key, label, colour) in enumerate(bars):
        places = [place + 0.28 * (index - 1) for place in range(len(rows))]
        drawn = axes.bar(places, [r["floor"] / r[key] for r in rows], 0.28, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fp16 floor")
    axes.set_xticks(range(len(rows)), [f"{r['network']}\n{r['batch']:,}" for r in rows], fontsize=8)
    axes.set(ylabel="Speed over the fp16 floor", title=f"{device}, by network and batch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnnrt"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


def _fill(page: str, **blocks: str) -> None:
    def block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->" if match[1] in blocks else match[0]

    path = ROOT / page
    path.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", block, path.read_text("utf-8"), flags=re.DOTALL), "utf-8")


def _table(cells: Callable[[Row], Cells], rows: Iterable[Row]) -> str:
    body = [list(cells(row)) for row in rows]
    headings = [heading for heading, _ in body[0]]
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *([_cell(value) for _, value in row] for row in body)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.2f}×" if theirs < 10 * ours else f"{theirs / ours:.0f}×"


def _mean(ratios: Iterable[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}×"
