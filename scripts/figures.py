"""Writes measured figures into the manual. Each table replaces what lies between `<!-- name -->` and `<!-- end -->`."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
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

    def on_cpu(row: Row, kernels: str) -> str:
        return f"{_cell(row[kernels])} ({_ratio(row['source'], row[kernels])})" if kernels in row else "absent"

    _fill(
        "README.md",
        headline=_table(
            ["Network", "Batch", "bnnrt, µs", "Against the fp16 floor", "Against onnxruntime-gpu"],
            (
                [_name(r), r["batch"], r["fp16"], _ratio(r["floor"], r["fp16"]), _ratio(r["source"], r["fp16"])]
                for r in large
            ),
        ),
    )
    _fill(
        "docs/performance.md",
        machine=f"Measured on one {results['device']}, with {results['software']}.",
        large=_speeds(large),
        small=f"{_speeds(small)}\n\nOver the first six, the geometric mean is {lead('fp16')} in `fp16` "
        f"and {lead('exact')} in `exact`.",
        single=_speeds(single),
        others=_table(
            [
                "Network",
                "`mma.sync`, µs",
                "Share of `wgmma`'s speed",
                "Device memory, MB",
                "In `exact`",
                "Shared predictions",
            ],
            (
                [
                    _name(r),
                    r["mma_sync"],
                    f"{r['fp16'] / r['mma_sync']:.0%}",
                    r["fp16_bytes"] // 10**6,
                    r["exact_bytes"] // 10**6,
                    f"{r['shared_predictions']:.1%}",
                ]
                for r in large
            ),
        ),
        layers=_table(
            ["Layer", "Rows × columns × depth", "µs", "TOP/s", "On `mma.sync`", "cuBLAS int8"],
            (
                [
                    f"`{r['op']}`",
                    " × ".join(map(_cell, r["sizes"])),
                    r["default"],
                    *(round(2e-6 * math.prod(r["sizes"]) / r[key]) for key in ("default", "mma_sync", "int8")),
                ]
                for r in results["layers"]
            ),
        ),
        cpu=_table(
            ["Threads", "Source", *(f"`{kernels}`" for kernels in CPU_KERNELS)],
            ([r["threads"], r["source"], *(on_cpu(r, kernels) for kernels in CPU_KERNELS)] for r in results["cpu"]),
        ),
    )
    _chart(large, results["device"])


def publish_float(results: Row) -> None:
    layers = results["layers"]

    def forms(precision: str, *rivals: str) -> str:
        return _table(
            [
                "Batch, image, channels",
                *(f"`{form}`" for form in Form),
                "In a tower",
                "`DirectConv`",
                *(f"cuDNN {own}" for own in rivals),
                f"Best form against {rivals[0]}",
            ],
            (
                [
                    f"{r['batch']}, {r['side']}×{r['side']}, {r['channels']}",
                    *(r[precision][key] for key in (*Form, "tower", "direct")),
                    *(r["cudnn"][own] for own in rivals),
                    _ratio(r["cudnn"][rivals[0]], min(r[precision][form] for form in Form)),
                ]
                for r in layers
            ),
        )

    def lead(rival: str) -> str:
        return _mean(r["cudnn"][rival] / min(r["exact"][form] for form in Form) for r in layers[:SIX])

    _fill(
        "docs/winograd.md",
        machine=f"Measured on one {results['device']}, with {results['software']}.",
        exact=f"{forms('exact', 'fp32', 'tf32')}\n\nOver the first six, the geometric mean is {lead('fp32')} against "
        f"float32 and {lead('tf32')} against TF32.",
        half=forms("fp16", "fp16"),
        errors=_table(
            ["Form", "`exact`", "`fp16`"],
            (
                [f"`{form}`", *(f"{own[key]:.1e}" for key in ("exact", "fp16"))]
                for form, own in results["errors"].items()
            ),
        ),
        towers=_table(
            ["Precision", "`--winograd`", "Winograd layers", "bnnrt, µs", "Source, µs", "Speed-up"],
            (
                [
                    f"`{r['precision']}`",
                    f"`{r['rule']}`",
                    r["winograd_layers"],
                    r["bnnrt"],
                    r["source"],
                    _ratio(r["source"], r["bnnrt"]),
                ]
                for r in results["towers"]
            ),
        ),
        direct=_table(
            ["Layer, at batch 64", "`exact`", "Tuned", "cuDNN fp32", "cuDNN tf32", "`fp16`", "Tuned", "cuDNN fp16"],
            (
                [
                    "{1}×{1}, {2} to {3}, {4}×{4} stride {5}".format(*r["shape"]),
                    *r["exact"],
                    r["cudnn"]["fp32"],
                    r["cudnn"]["tf32"],
                    *r["fp16"],
                    r["cudnn"]["fp16"],
                ]
                for r in results["direct"]
            ),
        ),
    )


def _speeds(rows: Iterable[Row]) -> str:
    return _table(
        [
            "Network",
            "Batch",
            "fp16 floor",
            "`fp16`",
            "Ratio",
            "`exact`",
            "Ratio",
            "`fp16` in ONNX Runtime",
            "Source in ONNX Runtime",
        ],
        (
            [
                _name(r),
                r["batch"],
                r["floor"],
                r["fp16"],
                _ratio(r["floor"], r["fp16"]),
                r["exact"],
                _ratio(r["floor"], r["exact"]),
                r["hosted"],
                r["source"],
            ]
            for r in rows
        ),
    )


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
        axes.bar_label(
            axes.bar(places, [r["floor"] / r[key] for r in rows], 0.28, label=label, color=colour),
            fmt="%.1f",
            fontsize=8,
        )
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fp16 floor")
    axes.set_xticks(range(len(rows)), [f"{r['network']}\n{r['batch']:,}" for r in rows], fontsize=8)
    axes.set(ylabel="Speed over the fp16 floor", title=f"{device}, by network and batch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnnrt"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


def _fill(page: str, **blocks: str) -> None:
    def block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->"

    path = ROOT / page
    path.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", block, path.read_text("utf-8"), flags=re.DOTALL), "utf-8")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *([_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _name(row: Row) -> str:
    return f"`{row['network']}`"


def _ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.2f}×" if theirs < 10 * ours else f"{theirs / ours:.0f}×"


def _mean(ratios: Iterable[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}×"
