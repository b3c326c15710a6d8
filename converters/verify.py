"""Checks a converted model against its source, layer by layer and then end to end.

Comparing final outputs is both too strict and too weak: one bit that rounding flips can change most of a deep network's
predictions, and one wrong weight can change almost none. So the converted graph is cut at every result of ours, and
each layer reads the source's own tensors. A bit may then differ only if the source itself gives it either way when the
value that it is taken from moves by a rounding error.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
import onnx_ir as ir

from bnnrt import nodes
from bnnrt.converters.graphs import RANDOM, input_at, op_of
from bnnrt.converters.inputs import Kind, generated
from bnnrt.converters.record import Origin, Record
from bnnrt.converters.source_runner import SourceRunner
from bnnrt.converters.tensors import Extent
from bnnrt.converters.views import as_image
from bnnrt.errors import BnnrtError
from bnnrt.layers import Array, Encoding, Form, Port
from bnnrt.packing import decode, encode
from bnnrt.progress import track
from bnnrt.runtimes.model import Backend, Model, accept


class Bound(NamedTuple):
    """Rounding errors, as shares of a tensor's rms or of the value itself, whichever is larger."""

    before_sign: float
    stored: float


FLOAT32_BOUND = Bound(1e-5, 1e-4)
FLOAT16_BOUND = Bound(1e-2, 2e-2)
_CHUNK_ELEMENTS = 1 << 24  # of the source's tensors at a time
_MAX_CHUNK_ROWS = 128
_FEW_VALUES = 8
_PEAK = 10  # a Winograd form's largest error over its rms error: it gathers in the corners of a tile


@dataclass
class Check:
    """One result of one layer, or one graph output that the host computes."""

    layer: str
    op: str
    kind: str  # "bits" or "values"
    elements: int = 0
    rounded: int = 0  # bits that differ within rounding
    wrong: int = 0
    fault: str | None = None

    @property
    def problem(self) -> str | None:
        return self.fault or (
            f"{self.wrong} of {self.elements} {self.kind} differ from the source's" if self.wrong else None
        )


@dataclass
class Verification:
    checks: list[Check]
    backend: str
    rows: int = 0
    matching_rows: int = 0  # whose final outputs are the source's, within rounding
    source_accuracy: float | None = None
    accuracy: float | None = None

    @property
    def failures(self) -> list[str]:
        return [f"{check.op} {check.layer!r}: {check.problem}" for check in self.checks if check.problem]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}


class _Result(NamedTuple):
    name: str
    port: Port
    origin: Origin
    check: Check
    form: Form | None


class Verifier:
    def __init__(self, source: ir.Model, converted: ir.Model, load: Callable[[ir.Model], Model], half: bool) -> None:
        """`source` must be runnable. `half` says that the backend may use half precision in a float32 model."""
        record = Record.of(converted)
        if record is None:
            raise BnnrtError("the converted model has lost the metadata that ties it to its source: convert it again")
        self._results = list(_results(converted.graph, record))
        origins = [result.origin for result in self._results]
        known = ir.convenience.create_value_mapping(source.graph)
        shown = [name for origin in origins for name in (origin.source, origin.tap) if name]
        ports = [str(value.name) for value in (*converted.graph.inputs, *converted.graph.outputs)]
        if missing := [name for name in (*ports, *shown, *record.plus_signs) if name not in known]:
            raise BnnrtError(f"the converted model is not of this source, which has no tensor {missing[0]!r}")
        _require_repeatable(source.graph)
        self._source = SourceRunner(source, shown, record.plus_signs)

        half = (
            half
            or any(origin.tap_dtype == "float16" for origin in origins)
            or any(r.port.encoding is Encoding.FLOAT16 for r in self._results)
        )
        self._bound = FLOAT16_BOUND if half else FLOAT32_BOUND
        self._host_checks = {
            str(value.name): Check(str(value.name), "output", "values")
            for value in converted.graph.outputs
            if value.name not in record.origins and value.dtype is not None and value.dtype.is_floating_point()
        }
        self._cut, self.whole = load(_cut(converted)), load(converted.clone())
        elements = sum(result.port.pixels * result.port.channels for result in self._results) + sum(
            math.prod(size or 1 for size in info.shape[1:]) for info in self._source.inputs
        )
        self._rows = self._source.fixed_batch or int(np.clip(_CHUNK_ELEMENTS // elements, 2, _MAX_CHUNK_ROWS))

    def run(
        self, inputs: Mapping[str, Any] | None, labels: Array | None, deployed: Model | None = None
    ) -> Verification:
        """`deployed` is a model that must equal the converted one bit for bit, such as one compiled from it earlier."""
        chunks = self._generated() if inputs is None else self._given(inputs, labels)
        checks = [result.check for result in self._results] + list(self._host_checks.values())
        twins = {
            info.name: Check(info.name, "compiled output", "values") for info in (deployed.outputs if deployed else ())
        }
        verification = Verification(checks + list(twins.values()), self.whole.backend.value)
        theirs, ours = [], []
        for feeds, rows in track(chunks, "Verifying", len(chunks)):
            expected = self._source.run(feeds)
            self._check_layers(feeds, expected)
            outputs = self.whole.run(feeds)
            for name, found in (deployed.run(feeds) if deployed else {}).items():
                twins[name].elements += found.size
                twins[name].wrong += int(np.count_nonzero((found != outputs[name]) & (outputs[name] == outputs[name])))
            verification.rows += rows
            verification.matching_rows += self._matching(outputs, expected, _rows(feeds), rows)
            first = self.whole.outputs[0].name
            if labels is not None:
                theirs.append(expected[first][:rows])
                ours.append(outputs[first][:rows])
        if labels is not None:
            verification.source_accuracy, verification.accuracy = (
                accuracy(np.concatenate(y), labels) for y in (theirs, ours)
            )
        return verification

    def _generated(self) -> list[tuple[dict[str, Array], int]]:
        repeats = range(-(-16 // self._rows) if self._source.fixed_batch else 1)
        return [
            (generated(self._source.inputs, self._rows, kind, seed), self._rows)
            for kind in get_args(Kind)
            for seed in repeats
        ]

    def _given(self, inputs: Mapping[str, Any], labels: Array | None) -> list[tuple[dict[str, Array], int]]:
        """Slices of the rows, and how many of each are real: the last is filled up if the source's batch is fixed."""
        arrays = accept(self._source.inputs, inputs)
        total, fixed = _rows(arrays), self._source.fixed_batch
        if total == 0 or any(array.ndim and len(array) != total for array in arrays.values()):
            raise BnnrtError("the inputs must have the same number of rows, and at least one")
        if labels is not None and (labels.dtype.kind not in "buif" or labels.shape[:1] != (total,)):
            raise BnnrtError(f"the labels are {labels.dtype}{list(labels.shape)}, not numbers for {total} rows")
        chunks = []
        for first in range(0, total, self._rows):
            rows = min(self._rows, total - first)
            taken = np.arange(first, first + fixed) % total if fixed else slice(first, first + rows)
            chunks.append(({name: array[taken] if array.ndim else array for name, array in arrays.items()}, rows))
        return chunks

    def _check_layers(self, feeds: dict[str, Array], expected: dict[str, Array]) -> None:
        images = {result.name: _image(result, expected[result.origin.source]) for result in self._results}
        tensors = feeds | expected
        given = {_fed(r.name): encode(images[r.name], r.port) for r in self._results}
        shapes = {info.name: info.shape[1:] for info in self._cut.inputs}
        got = self._cut.run_whole(
            {
                name: x.reshape(-1, *shapes[name]) if name in given else x
                for name, x in (feeds | given).items()
                if name in shapes
            }
        )
        for result in self._results:
            wanted, found, check = images[result.name], decode(got[result.name], result.port), result.check
            check.elements += wanted.size
            if not result.port.encoding.packed:
                check.wrong += int(np.count_nonzero(~self._close(found, wanted, self._bound_of(result))))
            elif (differ := (found != wanted) & np.isfinite(wanted)).any():
                low, high = self._range(result, tensors)
                wrong = np.count_nonzero(differ & ((found < np.minimum(low, high)) | (found > np.maximum(low, high))))
                check.wrong, check.rounded = (
                    check.wrong + int(wrong),
                    check.rounded + int(np.count_nonzero(differ) - wrong),
                )
        for name, check in self._host_checks.items():
            check.elements += expected[name].size
            check.wrong += int(np.count_nonzero(~self._close(got[name], expected[name])))

    def _range(self, result: _Result, tensors: dict[str, Array]) -> list[Array]:
        """The source's activations when the value that they are taken from is a rounding error lower, and higher."""
        origin = result.origin
        assert origin.tap and origin.tap_extent
        tap = tensors[origin.tap]
        image = as_image(tap, Extent(*origin.tap_extent), origin.tap_channels_last).astype(np.float64)
        error = self._bound_of(result).before_sign * _sizes(np.nan_to_num(image, posinf=0, neginf=0))
        error = (error if origin.tap_channels_last else error.transpose(0, 3, 1, 2)).reshape(tap.shape)
        with np.errstate(over="ignore"):
            nudged = [(tap + nudge).astype(tap.dtype) for nudge in (-error, error)]
        return [_image(result, tensor) for tensor in self._source.rerun(origin.source, origin.tap, nudged, tensors)]

    def _bound_of(self, result: _Result) -> Bound:
        if result.form is None or self.whole.backend is Backend.CPU:  # which sums directly
            return self._bound
        largest = _PEAK * result.form.error(half=self._bound is FLOAT16_BOUND)
        return Bound(*(max(own, largest) for own in self._bound))

    def _close(self, found: Array, wanted: Array, bound: Bound | None = None) -> Array:
        if wanted.dtype.kind != "f":
            return found == wanted
        finite = np.isfinite(wanted)
        sizes = np.abs(wanted, where=finite, out=np.zeros(wanted.shape), dtype=np.float64)
        error = (bound or self._bound).stored * np.maximum(sizes, np.sqrt(np.mean(sizes**2)) if sizes.size else 0)
        with np.errstate(invalid="ignore"):
            return ~finite | (np.abs(found.astype(np.float64) - wanted) <= error)

    def _matching(self, outputs: dict[str, Array], expected: dict[str, Array], batch: int, rows: int) -> int:
        matches = np.ones(batch, bool)
        for name, found in outputs.items():
            close = self._close(found, expected[name])
            matches &= close.reshape(batch, -1).all(1) if close.shape[:1] == (batch,) else close.all()
        return int(matches[:rows].sum())


def accuracy(scores: Array, labels: Array) -> float:
    """Top-1. Scores may already be class numbers, and labels may be one-hot."""
    if len(labels) != len(scores):
        raise BnnrtError(f"there are {len(labels)} labels for {len(scores)} rows of output")
    scores, labels = scores.reshape(len(scores), -1), labels.reshape(len(labels), -1)
    predicted = scores[:, 0] if scores.dtype.kind in "iu" else scores.argmax(1)
    return float((predicted == (labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1))).mean())


def compare_constants(converted: ir.Model, fresh: ir.Model, verification: Verification) -> None:
    """Catches what inputs may never reach, such as a threshold far out in a tail, by converting the source anew."""
    layers = {node.name: nodes.to_layer(node) for node in fresh.graph if nodes.is_portable(node)}
    checks = {check.layer: check for check in verification.checks if check.op != "output"}
    for node in filter(nodes.is_portable, converted.graph):
        layer, wanted = nodes.to_layer(node), layers.get(node.name)
        if wanted != layer or wanted is None:  # another release may fuse differently
            continue
        for what, found, right in (
            ("weights", layer.weights, wanted.weights),
            ("thresholds or scales", layer.table.T, wanted.table.T),
        ):
            if found is not None and right is not None:
                same = (
                    found == right
                    if found.dtype.kind == "i"
                    else np.isclose(found, right, rtol=1e-5, atol=1e-6, equal_nan=True)
                )
                if not same.all():
                    checks[
                        str(node.name)
                    ].fault = f"its {what} for channel {np.argwhere(~same)[0][0]} are not the source's"


def _require_repeatable(graph: ir.Graph) -> None:
    for node in graph:
        if op_of(node).startswith(RANDOM) or (op_of(node) == "Dropout" and _is_true(input_at(node, 2))):
            raise BnnrtError(
                f"cannot verify a model that draws random numbers, as {node.op_type} {node.name!r} does: "
                "call model.eval() before exporting it, or convert it with --no-verify"
            )


def _is_true(flag: ir.Value | None) -> bool:
    stored = ir.convenience.get_const_tensor(flag) if flag else None
    return stored is not None and bool(stored.numpy().all())


def _sizes(image: Array) -> Array:
    """What each value's rounding error is a share of: itself, or its channel's rms if that is larger.

    A gamma folded into the weights can make channels differ a millionfold. But a channel of few distinct values may
    hold nothing except sums that cancel, and then the whole tensor's rms is the better guide.
    """
    columns = np.sort(image.reshape(-1, image.shape[-1]), axis=0)
    squares, distinct = np.mean(columns**2, axis=0), np.count_nonzero(np.diff(columns, axis=0), axis=0) + 1
    return np.maximum(np.abs(image), np.sqrt(np.maximum(squares, squares.mean() * (distinct < _FEW_VALUES))))


def _rows(feeds: Mapping[str, Array]) -> int:
    return next((len(array) for array in feeds.values() if array.ndim), 1)


def _results(graph: ir.Graph, record: Record) -> Iterator[_Result]:
    for node in filter(nodes.is_portable, graph):
        layer = nodes.to_layer(node)
        for value, port in zip(node.outputs, layer.results, strict=True):
            if value.name not in record.origins:
                raise BnnrtError(f"the converted model does not say what {value.name!r} stands for: convert it again")
            check = Check(str(node.name), node.op_type, "bits" if port.encoding.packed else "values")
            yield _Result(str(value.name), port, record.origins[str(value.name)], check, layer.form)


def _image(result: _Result, tensor: Array) -> Array:
    """The source's tensor as ours should be: [rows, height, width, channels], with bits as −1, 0 and 1."""
    port, origin = result.port, result.origin
    top, bottom, left, right = origin.padding
    extent = Extent(port.channels, top + port.height + bottom, left + port.width + right)
    if math.prod(tensor.shape[1:]) != math.prod(extent):
        raise BnnrtError(f"the converted model is not of this source, whose {origin.source!r} has another shape")
    image = as_image(tensor, extent, origin.channels_last)[:, top : top + port.height, left : left + port.width]
    return np.round(image / np.float32(origin.scale)) if port.encoding.packed else image.astype(np.float32)


def _fed(name: str) -> str:
    return f"{name}/from source"


def _cut(converted: ir.Model) -> ir.Model:
    """The model with every result of ours as an output, and with a new input in its place for whatever reads it."""
    model = converted.clone()
    graph = model.graph
    for value in [value for node in graph if nodes.is_portable(node) for value in node.outputs]:
        if uses := list(value.uses()):
            fed = ir.Value(name=_fed(str(value.name)), type=value.type, shape=value.shape)
            graph.inputs.append(fed)
            for use in uses:
                use.node.replace_input_with(use.idx, fed)
        if not value.is_graph_output():
            graph.outputs.append(value)
    return model
