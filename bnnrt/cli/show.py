"""What the commands print."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from bnnrt.converters.record import Record
from bnnrt.converters.report import LayerReport, Report, share
from bnnrt.converters.verify import Verification
from bnnrt.core.ranges import words
from bnnrt.tools.benchmark import Benchmark, Timing
from bnnrt.tools.diagnosis import Finding
from bnnrt.tools.profile import LayerTime

_LISTED = 12  # layers. More are grouped


def as_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields, indent=2))


def wrote(path: Path) -> None:
    print(f"Wrote {path} ({decimal(path.stat().st_size)}).")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)  # the names are the user's text
    if not console.is_terminal:
        console.width = 10_000  # a line for each row, for grep
    console.print(grid)


def report(report: Report) -> None:
    def row(group: list[LayerReport]) -> tuple[str, ...]:
        layer = group[0]
        now = "unchanged" if layer.op == layer.source_op else layer.op
        inputs = layer.inputs + (f" × {layer.weights} weights" if layer.weights else "")
        inputs += ", Sign(0) as +1" if layer.zero_is_plus else ""
        remarks = "; ".join(filter(None, [_winograd(layer), " ".join(layer.fused)]))
        work = _percent(share(group, report.layers))
        return _few([own.name for own in group], 1), layer.source_op, now, inputs, work, remarks

    groups = report.groups if len(report.layers) > _LISTED else [[layer] for layer in report.layers]
    table(("Layer", "Was", "Now", "Input", "Work", "What it fused"), map(row, groups))
    for group in report.float_groups:
        _advice(*group)
    binary = sum(layer.reason is None for layer in report.layers)
    work = "" if report.binary_share is None else f", with {_percent(report.binary_share)} of the multiply-adds"
    print(f"\n{binary} of {len(report.layers)} layers are binary{work}.", end=" ")
    print(f"Size: {decimal(report.source_bytes)} before, {decimal(report.converted_bytes)} after.")
    if report.host_ops:
        print(f"Left to the host: {', '.join(f'{count} {op}' for op, count in report.host_ops.items())}.")
    if count := len(report.crossings):
        times = {1: "once", 2: "twice"}.get(count, f"{count} times")
        print(f"Data crosses to or from the host {times}, at {_few(list(dict.fromkeys(report.crossings)))}.")
    elif report.layers and not report.host_ops:
        print("Nothing crosses to the host.")
    for note in report.notes:
        print(note)


def _advice(layer: LayerReport, *alike: LayerReport) -> None:
    print(f"\n{layer.complaint}")
    lines = {
        "Weights": layer.weight_levels,
        "Input": layer.input_levels,
        "Stopped at": layer.stopped_at,
        "Cure" if layer.missed else "To binarise": layer.cure,
        "Likewise": _few([repr(own.name) for own in alike]),
    }
    for label, text in lines.items():
        if text:
            print(f"  {label:13}{text}")


def _few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _percent(part: float | None) -> str:
    """Only none is 0%, and only all is 100%."""
    return "" if part is None else f"{part:.0%}" if part in (0, 1) else f"{min(max(part, 0.001), 0.999):.1%}"


def float_layers(compiled: onnx.ModelProto) -> None:
    record = Record.of(ir.from_proto(compiled))
    rows = [(layer.name, layer.op, _winograd(layer)) for layer in (record.layers if record else ()) if layer.winograd]
    if rows:
        table(("Float 3×3 layer", "Now", "Why"), rows)


def _winograd(layer: LayerReport) -> str | None:
    return layer.winograd and f"{f'Winograd {layer.form}' if layer.form else 'no Winograd'}: {layer.winograd}"


def facts(fields: dict[str, Any]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, dict) and "dtype" in value:
            return f"{value['name']} {value['dtype']}{value['shape']}".replace("[-1", "[N").replace(", -1", ", ?")
        if isinstance(value, dict) and "range" in value:
            sizes = ":".join(map(str, value["range"] or ["any"]))
            return f"{value['input']} {value['name'] or 'axis ' + str(value['axis'])} {sizes}"
        if isinstance(value, dict):
            return ", ".join(f"{key}: {text(own)}" for key, own in value.items())
        return "; ".join(map(text, value)) if isinstance(value, list) else str(value)

    for key, value in fields.items():
        if value not in (None, {}, []) and key != "fused":
            print(f"{key.replace('_', ' ').capitalize():28}{_percent(value) if key == 'binary_share' else text(value)}")
    if fused := fields.get("fused"):
        print()
        table(("Fused", "Because"), ((", ".join(own["layers"]), own["why"]) for own in fused))


def findings(findings: Iterable[Finding]) -> None:
    rows = [
        (own.component, "ok" if own.ok else "missing", own.found, own.needed_for, own.fix or "") for own in findings
    ]
    table(("Component", "State", "Found", "Needed for", "To get it"), rows)


def checks(verification: Verification) -> None:
    rows = [
        (check.layer, check.op, f"{check.elements:,} {check.kind}", check.rounded, check.problem or "ok")
        for check in verification.checks
    ]
    table(("Layer", "Op", "Compared", "Within rounding", "Result"), rows)
    print()


def verdict(verification: Verification) -> None:
    layers = "every layer matches" if verification.passed else f"{len(verification.failures)} checks fail"
    rows = f"{verification.matching_rows:,} of {verification.rows:,} inputs give the source's outputs"
    print(f"On the {verification.backend} backend {layers}, and {rows}.")
    if verification.accuracy is not None:
        print(f"Accuracy: {verification.source_accuracy:.2%} before, {verification.accuracy:.2%} after.")


def benchmark(result: Benchmark) -> None:
    def row(label: str, timing: Timing) -> tuple[str, ...]:
        times = (f"{time:,.1f}" for time in (timing.median_us, timing.p90_us, timing.p99_us))
        return label, *times, f"{timing.samples_per_second:,.0f}"

    def layer_row(own: LayerTime) -> tuple[str, ...]:
        return own.name, own.op, f"{own.us:,.1f}", f"{own.floor_us:,.1f}", own.bound, f"{own.floor_us / own.us:.0%}"

    size = f" of {words(result.sizes)}" if result.sizes else ""
    print(f"Batch {result.batch}{size} on {result.device}, {result.precision} precision")
    rows = [row(f"bnnrt, {result.backend} backend", result.timing)]
    rows += [row("bnnrt, a call with NumPy arrays", result.call)] if result.call else []
    rows += [row("source, ONNX Runtime", result.source)] if result.source else []
    table(("Model", "Median µs", "p90", "p99", "Samples/s"), rows)
    if result.source:
        print(f"Speed-up: {result.source.median_us / result.timing.median_us:.1f}×")
    for note in result.notes:
        print(note)
    for headings, times in ((("Layer", "Op"), result.layers), (("Fused layers", "As"), result.fused)):
        if times:
            print()
            table((*headings, "µs", "Floor µs", "Bound by", "Share of floor"), map(layer_row, times))
