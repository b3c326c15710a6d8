"""Writes measured figures into the manual. Each table replaces what lies between `<!-- name -->` and `<!-- end -->`."""

import functools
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
SIX = 6  # TC-BNN's networks, and the layers of the Winograd comparison, come first in their lists
BATCHES: dict[str, tuple[int, ...]] = {
    "mlp-mnist": (1, 8, 32768),
    **dict.fromkeys(("vgg-cifar", "resnet14-cifar", "alexnet", "vgg16", "resnet18"), (1, 8, 512)),
    "birealnet18": (1, 8, 256),
    "birealnet18-u8": (256,),
    "reactnet-a": (1, 8, 256),
    **dict.fromkeys(("vgg-cifar-w1a2", "vgg-cifar-w2a2"), (1, 8, 512)),
    "real2bin18": (1, 8, 256),
    "bibert-base": (1, 8, 64),
}
FLOORS = ("fp16", "8-bit")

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


def floors_of(network: str) -> str:
    """Neither the type of the input nor the number of bits changes any of the products."""
    return re.sub(r"-(u8|w\da\d)$", "", network)


def publish(results: Row) -> None:
    """Rewrites the tables for which `results` holds every part, with a line for each network that was timed."""

    def has(*parts: str) -> bool:
        return results.keys() >= set(parts)

    blocks: dict[str, str] = {}
    timed = [name for name in BATCHES if name in results.get("networks", ())]
    large = [_network(results, name, BATCHES[name][-1]) for name in timed]
    if has("networks", "fp16-floor", "8-bit-floor", "onnxruntime"):
        single, small = ([_network(results, name, n) for name in timed if n in BATCHES[name]] for n in (1, 8))
        fp16, exact = (_mean(r["fp16 floor"] / r[precision] for r in small[:SIX]) for precision in ("fp16", "exact"))
        blocks |= {
            "machine": f"Measured on one {results['device']}, with {results['software']}.",
            "large": _table(lambda row: _speeds(row, FLOORS), large),
            "small": f"{_table(_speeds, small)}\n\nOver the first six, the geometric mean is {fp16} in `fp16` "
            f"and {exact} in `exact`.",
            "single": _table(_speeds, single),
        }
        _fill("README.md", headline=_table(_headline, large))
        _chart(large, results["device"])
    if has("caller"):
        blocks["caller"] = _table(_call, results["caller"].values())
    if has("sizes"):
        blocks["sizes"] = _table(_sized, results["sizes"].values())
    if has("networks", "mma-sync"):
        blocks["others"] = _table(_others, large)
    if has("layers"):
        blocks["layers"] = _table(_large_layer, results["layers"].values())
    if has("accuracy"):
        table = _table(_accuracy, ({"name": name} | row for name, row in results["accuracy"].items()))
        blocks["accuracy"] = f"{table}\n\nOurs ran on `native`, on one {results['device']}."
    _fill("docs/performance.md", **blocks)


def publish_float(results: Row) -> None:
    """The tables that `results` holds."""
    plain = {"towers": _tower, "direct": _direct}
    blocks = {name: _table(cells, results[name]) for name, cells in plain.items() if name in results}
    _fill("docs/winograd.md", **blocks, **_layer_tables(results) if "layers" in results else {})


def publish_cpu(rows: Iterable[Row], batches: dict[str, int]) -> None:
    _fill("docs/performance.md", cpu=_table(lambda row: _on_cpu(row, batches), rows))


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


def _network(results: Row, name: str, batch: int) -> Row:
    """What the parts found for one network at one batch. A figure that is yet to be measured is NaN."""

    def figure(*keys: str) -> float:
        *path, last = keys
        return functools.reduce(lambda found, key: found.get(key, {}), path, results).get(last, math.nan)

    ours, at = results["networks"][name], str(batch)
    return {
        "network": name,
        "batch": batch,
        **{precision: ours[precision][at] for precision in ("fp16", "exact")},
        **{f"{precision}_bytes": ours[precision]["bytes"] for precision in ("fp16", "exact")},
        "shared_predictions": ours["shared_predictions"],
        "mma_sync": figure("mma-sync", name, at),
        "hosted": figure("onnxruntime", name, "fp16", at),
        "source": figure("onnxruntime", name, "source", at),
        "fp16 floor": figure("fp16-floor", floors_of(name), at),
        "8-bit floor": figure("8-bit-floor", floors_of(name)),
    }


def _headline(row: Row) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "Batch", row["batch"]
    for precision in ("fp16", "exact"):
        yield f"`{precision}`, µs", row[precision]
        yield from ((f"Against the {floor} floor", _ratio(row[f"{floor} floor"], row[precision])) for floor in FLOORS)


def _speeds(row: Row, floors: Sequence[str] = ("fp16",)) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "Batch", row["batch"]
    yield from ((f"{floor} floor", row[f"{floor} floor"]) for floor in floors)
    for precision in ("fp16", "exact"):
        yield f"`{precision}`", row[precision]
        yield from ((f"Against {floor}", _ratio(row[f"{floor} floor"], row[precision])) for floor in floors)
    yield "`fp16` in ONNX Runtime", row["hosted"]
    yield "Source in ONNX Runtime", row["source"]


def _call(row: Row) -> Cells:
    yield "Network", f"`{row['network']}`"
    yield "Batch", row["batch"]
    yield "Kernels", row["kernels"]
    yield "From a GPU tensor", row["gpu"]
    yield "From NumPy", row["numpy"]
    yield "From pinned memory", row["pinned"]
    yield "A pinned copy alone", row["copy"]
    yield "Staging alone", row["staging"]


def _sized(row: Row) -> Cells:
    usual = row.get("usual", math.nan)
    yield "Network", f"`{row['network']}`"
    yield "Size", "×".join(map(str, row["size"]))
    yield "Batch", row["batch"]
    yield "Fixed", row["fixed"]
    yield "General", f"{_cell(row['varying'])} ({row['varying'] / row['fixed']:.2f}×)"
    yield "Usual", f"{_cell(usual)} ({usual / row['fixed']:.2f}×)" if "usual" in row else usual
    yield "fp16 floor", row.get("fp16 floor", math.nan)


def _accuracy(row: Row) -> Cells:
    yield "Model", "The source" if row["name"] == "source" else f"`{row['name']}`"
    yield "Accuracy", f"{row['labels']:.2%}"
    yield "Predictions shared with the source", f"{row['source']:.2%}"
    yield "With `exact`", f"{row['exact']:.2%}"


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


def _on_cpu(row: Row, batches: dict[str, int]) -> Cells:
    yield "CPU", row["cpu"]
    yield "Kernels", f"`{row['kernels']}`"
    for name, batch in batches.items():
        source, ours = row[name]["source"], row[name]["ours"]
        yield f"`{name}`, {batch}", f"{_cell(ours / 1000)} ({_ratio(source, ours)})"
    leads = [own["source"] / own["ours"] for own in row["models"].values()]
    yield "Exported models", len(leads) or math.nan
    yield "Their geometric mean", _mean(leads) if leads else math.nan
    yield "The least", _ratio(min(leads), 1) if leads else math.nan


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
    figure = Figure(figsize=(9.5, 5.6), layout="constrained")
    panels = figure.subplots(len(FLOORS), sharex=True)
    for axes, floor in zip(panels, FLOORS, strict=True):
        for precision, offset, colour in (("fp16", -0.19, "#1b6ca8"), ("exact", 0.19, "#8fbcdb")):
            places, speeds = [n + offset for n in range(len(rows))], [r[f"{floor} floor"] / r[precision] for r in rows]
            drawn = axes.bar(places, speeds, 0.38, label=f"bnnrt, {precision}", color=colour)
            axes.bar_label(drawn, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="the floor")
        axes.set_ylabel(f"Speed over the {floor} floor")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(f"{device}, by network and batch")
    panels[0].legend(frameon=False, fontsize=8)
    labels = [f"{r['network']}, {r['batch']:,}" for r in rows]
    panels[-1].set_xticks(range(len(rows)), labels, fontsize=8, rotation=25, ha="right")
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
    return re.sub(r"\bnan\b[%×]?", "–", "\n".join(f"| {' | '.join(line)} |" for line in lines))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.2f}×" if theirs < 10 * ours else f"{theirs / ours:.0f}×"


def _mean(ratios: Iterable[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}×"
