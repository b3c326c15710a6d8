"""Checks a converted model against its source, layer by layer and then end to end.

Comparing final outputs is both too strict and too weak: one bit that rounding flips can change most of a deep network's
predictions, and one wrong weight can change almost none. So the converted graph is cut at every result of ours, and
each layer reads the source's own tensors. A bit may then differ only if the source itself gives it either way when the
value that it is taken from moves by a rounding error.

Then the whole model runs as `load` runs it. A row that differs from the source's is counted, and is a failure unless
rounding explains it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import RANDOM, input_at, op_of
from bnnrt.converters.graph.inputs import Kind, generated
from bnnrt.converters.graph.source_runner import SourceRunner, has_halves
from bnnrt.converters.record import Record
from bnnrt.converters.trace.tensors import Extent
from bnnrt.converters.trace.views import as_image
from bnnrt.converters.verify import rounding
from bnnrt.converters.verify.pieces import Jump, Model, Pieces, Result, extent_of
from bnnrt.converters.verify.rounding import FLOAT16_BOUND, FLOAT32_BOUND, Bound
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend, TensorInfo, accept
from bnnrt.core.layers import Array, Encoding, Layer, Op, Step, ceil_div, round_up
from bnnrt.core.progress import track

_CHUNK_ELEMENTS = 1 << 24  # of the source's tensors at a time
_TENSOR_ELEMENTS = 1 << 21  # of one of them, which is compared in float64
_MAX_CHUNK_ROWS = 128
_MAX_FIXED_ROWS = 32  # where the source takes them a few at a time
_PROBES = 2  # the sizes at which generated inputs run, where those vary
_PEAK = 10  # a Winograd form's largest error over its rms error: it gathers in the corners of a tile
_SHAKES = 4  # one may happen to leave a sum as it was
_MARGIN = 4  # two runs that differ by rounding alone may differ this many times less than a third does
_FICKLE_SHARE = 0.25  # if optimising changes more of the source's rows than this, it may change any

Tensors = dict[str, Array]
Loader = Callable[[ir.Model], Model]


@dataclass
class Check:
    """One result of one layer, or one graph output."""

    layer: str
    op: str
    kind: str  # "bits", "values" or "rows"
    elements: int = 0
    rounded: int = 0  # bits or rows that differ within rounding
    wrong: int = 0
    fault: str | None = None

    @property
    def problem(self) -> str | None:
        differ = f"{self.wrong} of {self.elements} {self.kind} differ from the source's"
        return self.fault or (differ if self.wrong else None)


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


class _Chunk(NamedTuple):
    """Rows that run together. The last of the user's may be filled up, to suit a source whose batch is fixed."""

    feeds: Tensors
    rows: int
    real: int

    def marked(self, mask: Array) -> Array:
        """The rows in which a mask is set anywhere. That is all of them, if the rows are not its first axis."""
        return np.broadcast_to(self._by_row(mask).any(1), self.rows)

    def tally(self, mask: Array, excused: Array) -> int:
        """How often a mask is set outside those rows."""
        counts = np.count_nonzero(self._by_row(mask), axis=1)
        return int(counts[~excused if len(counts) == self.rows else [not excused.any()]].sum())

    def _by_row(self, mask: Array) -> Array:
        return mask.reshape(self.rows if mask.ndim and len(mask) % self.rows == 0 else 1, -1)


class Verifier:
    def __init__(
        self,
        source: ir.Model,
        converted: ir.Model,
        load: Loader,
        half: bool,
        load_whole: Loader | None = None,
        written: ir.Model | None = None,
    ) -> None:
        """`source` must be runnable. `half` says that the backend may use half precision in a float32 model.

        The whole model runs through `load_whole`, against the source as `written`, where those are not the same.
        """
        record = Record.of(converted)
        if record is None:
            raise BnnrtError("the converted model has lost the metadata that ties it to its source: convert it again")
        known = ir.convenience.create_value_mapping(source.graph)
        shown = [name for origin in record.origins.values() for name in (origin.source, origin.tap) if name]
        ports = [str(value.name) for value in (*converted.graph.inputs, *converted.graph.outputs)]
        if missing := [name for name in (*ports, *shown, *record.plus_signs) if name not in known]:
            raise BnnrtError(f"the converted model is not of this source, which has no tensor {missing[0]!r}")
        _require_repeatable(source.graph)

        self._pieces = Pieces(converted, record, load)
        results = self._pieces.results
        self._jumps = [
            j for j in self._pieces.jumps if all(x in known for x in (*j.inputs, j.name) if isinstance(x, str))
        ]
        shown += [result.operand for result in results if _is_product(result.layer) and result.operand in known]
        shown += [name for jump in self._jumps for name in (*jump.inputs, jump.name) if isinstance(name, str)]
        hosted = [str(value.name) for value in self._pieces.hosted if value.name in known]
        self._source = SourceRunner(source, shown + hosted, record.plus_signs)
        altered = written or record.plus_signs or has_halves(source.graph)
        self._written = SourceRunner(written or source, []) if altered else None
        self._only_rearranged = bool(record.rearranged) and not has_halves(source.graph)
        self._optimised = functools.cache(lambda: SourceRunner(source, [], record.plus_signs, optimise=True))
        self.whole = (load_whole or load)(converted.clone())

        half = half or any(r.origin.tap_dtype == "float16" or r.port.encoding is Encoding.FLOAT16 for r in results)
        self._bound = FLOAT16_BOUND if half else FLOAT32_BOUND
        self._checks = {
            r.name: Check(str(r.node.name), r.node.op_type, "bits" if r.port.encoding.packed else "values")
            for r in results
        }
        self._host_checks = [Check(name, "output", "values") for name in hosted]
        self._whole_checks = [Check(info.name, "whole model's output", "rows") for info in self.whole.outputs]
        self._least: dict[str, float] = {}  # for a result whose sums have cancelled, the size of their terms

        self._source_batch, self._varies = self._source.fixed_batch or 1, bool(record.probes)
        # Shapes of the inputs' rows. Generated inputs take the first probes that the source runs, and all the sizes.
        self.probes: Sequence[Mapping[str, Sequence[int]]] = record.probes
        self.sizes: Sequence[Mapping[str, Sequence[int]]] = ()
        self._inputs = self.whole.inputs
        self._independent_rows = converted.metadata_props.get(nodes.INDEPENDENT_ROWS_KEY) == "1"
        self._fixed_batch = next((info.shape[0] for info in self._inputs if info.shape), None)

    def run(
        self, inputs: Mapping[str, Any] | None, labels: Array | None, deployed: Model | None = None
    ) -> Verification:
        """`deployed` is a model that must equal the converted one bit for bit, such as one compiled from it earlier."""
        chunks = self._generated() if inputs is None else self._given(inputs, labels)
        twins = [Check(info.name, "compiled output", "values") for info in (deployed.outputs if deployed else ())]
        checks = [*self._checks.values(), *self._host_checks, *self._whole_checks, *twins]
        verification, first = Verification(checks, self.whole.backend.value), self.whole.outputs[0].name
        theirs, ours = [], []
        for chunk in track(chunks, "Verifying", len(chunks)):
            source = chunk.feeds | self._source.run(chunk.feeds)
            written = self._written.run(chunk.feeds) if self._written else source
            outputs = self.whole.run(chunk.feeds)
            verification.rows += chunk.real
            verification.matching_rows += self._check(chunk, source, written, outputs)
            for check, found in zip(twins, deployed.run(chunk.feeds).values() if deployed else (), strict=True):
                check.elements += found.size
                check.wrong += int(np.count_nonzero(rounding.differs(found, outputs[check.layer], 0)))
            if labels is not None:
                theirs.append(written[first].reshape(chunk.rows, -1)[: chunk.real])
                ours.append(outputs[first].reshape(chunk.rows, -1)[: chunk.real])
        if labels is not None:
            verification.source_accuracy = accuracy(np.concatenate(theirs), labels)
            verification.accuracy = accuracy(np.concatenate(ours), labels)
        return verification

    def _rows(self, inputs: list[TensorInfo]) -> int:
        """Of a chunk, for inputs of these sizes."""
        if self._fixed_batch:
            return self._fixed_batch
        sizes = [math.prod(size or 1 for size in info.shape[1:]) for info in inputs]
        if self._varies:
            batch = [info._replace(shape=(None, *info.shape[1:])) if info.shape else info for info in inputs]
            shown = self._source.run(generated(batch, self._source_batch, "normal"))
            sizes += [tensor.size // self._source_batch for tensor in shown.values()]
        else:
            sizes += [result.port.pixels * result.port.channels for result in self._pieces.results]
            sizes += [2 * jump.elements for jump in self._jumps]
            if not self._pieces.results:  # no layer of ours needs many rows, and the host's tensors are all the work
                sizes += self._pieces.elements
        most = _MAX_FIXED_ROWS if self._source.fixed_batch or self._varies else _MAX_CHUNK_ROWS
        rows = max(2, min(_CHUNK_ELEMENTS // sum(sizes), _TENSOR_ELEMENTS // max(sizes), most))
        return round_up(rows, self._source_batch)

    def _generated(self) -> list[_Chunk]:
        chunks = []
        probed = itertools.islice(self._source.probed(self.probes), _PROBES) if self.probes or not self.sizes else ()
        for sized in (*probed, *([info.sized(own[info.name]) for info in self._source.inputs] for own in self.sizes)):
            rows, shapes = self._rows(sized), {info.name: info.shape[1:] for info in sized}
            inputs = [info._replace(shape=info.shape[:1] + shapes[info.name]) for info in self._inputs]
            seeds = range(ceil_div(16, rows) if self._fixed_batch else 1)
            chunks += [
                _Chunk(generated(inputs, rows, kind, seed), rows, rows) for kind in get_args(Kind) for seed in seeds
            ]
        return chunks

    def _given(self, inputs: Mapping[str, Any], labels: Array | None) -> list[_Chunk]:
        arrays = accept(self._source.inputs, inputs)
        counts = {name: len(array) for name, array in arrays.items() if array.ndim}
        total, even = max(counts.values(), default=1), len(set(counts.values())) < 2
        if 0 in counts.values():
            raise BnnrtError("the inputs must have at least one row")
        if labels is not None and (labels.dtype.kind not in "buif" or labels.shape[:1] != (total,)):
            raise BnnrtError(f"the labels are {labels.dtype}{list(labels.shape)}, not numbers for {total} rows")
        if not even:  # they have several batch axes, or else running them says what is wrong
            self.whole.run(arrays)
            return [_Chunk(arrays, total, total)]
        chunks = []
        most = self._rows([info._replace(shape=arrays[info.name].shape) for info in self._inputs])
        for first in range(0, total, most):
            real = min(most, total - first)
            rows = round_up(real, self._source_batch)
            taken = slice(first, first + rows) if rows == real else np.arange(first, first + rows) % total
            chunks.append(_Chunk({name: x[taken] if x.ndim else x for name, x in arrays.items()}, rows, real))
        return chunks

    def _check_pieces(self, chunk: _Chunk, source: Tensors, cut: Tensors) -> Array:
        """Returns the rows in which a bit differs."""
        flipped, unfed = np.zeros((2, chunk.rows), bool)
        rounded_by_host = functools.cache(lambda: self._rounded_by_host(chunk, source, cut))

        def count(check: Check, name: str, wrong: Array) -> None:
            jumped = wrong.any() and name in self._pieces.after_jumps
            check.elements += wrong.size
            check.wrong += chunk.tally(wrong, unfed | rounded_by_host() if jumped else unfed)

        for result in self._pieces.results:
            wanted, check = result.image(source[result.origin.source]), self._checks[result.name]
            compare = self._compare_bits if result.port.encoding.packed else self._compare_values
            rounded, wrong = compare(result, result.decoded(cut[result.name]), wanted, source)
            count(check, result.name, wrong)
            check.rounded += chunk.tally(rounded, unfed)
            flipped |= chunk.marked(rounded | wrong)
            if result.port.encoding is Encoding.SIGNS:  # a float16 Sign may make 0 of NaN, which no bit can pass on
                unfed |= self._reach(chunk.marked(wanted == 0))
        for check in self._host_checks:
            count(check, check.layer, self._apart(check.layer, cut, source) & np.isfinite(source[check.layer]))
        return self._reach(flipped)

    def _check(self, chunk: _Chunk, source: Tensors, written: Tensors, outputs: Tensors) -> int:
        """Returns how many rows give the source's outputs."""
        cut = self._pieces.run(chunk.feeds, source)
        explained, explanations = self._check_pieces(chunk, source, cut), self._explanations(chunk, source, cut)
        matching = np.arange(chunk.rows) < chunk.real
        for check in self._whole_checks:
            name, found = check.layer, outputs[check.layer]
            if found.shape != written[name].shape and self.whole.backend is not Backend.TENSORRT:
                check.fault = f"its shape is {list(found.shape)}, and the source's {list(written[name].shape)}"
            differing = self._rows_apart(chunk, name, outputs, written) & (np.arange(chunk.rows) < chunk.real)
            unexplained = differing & self._rows_apart(chunk, name, outputs, source)
            while (unexplained := unexplained & ~explained).any() and (more := next(explanations, None)) is not None:
                explained |= self._reach(more)
            if self._only_rearranged and (moved := differing & self._rows_apart(chunk, name, source, written)).any():
                unexplained |= moved & ~self._reach(self._near_thresholds(chunk, source, self._pieces.results))
            check.elements += chunk.real
            check.wrong += int(unexplained.sum())
            check.rounded += int(differing.sum() - unexplained.sum())
            matching &= ~differing
        return int(matching.sum())

    def _compare_values(self, result: Result, found: Array, wanted: Array, source: Tensors) -> tuple[Array, Array]:
        share = self._bound_of(result).stored
        wrong = rounding.differs(found, wanted, share) & np.isfinite(wanted)
        if wrong.any() and (terms := self._uncancelled(result, result.origin.source, source)) is not None:
            self._least[result.name] = least = float(rounding.sizes(terms).min())
            wrong &= rounding.differs(found, wanted, share, least)
            if wrong.any() and not result.layer.op.is_binary:
                wrong &= rounding.outside(found, *self._shaken(result, source))
        return np.zeros((), bool), wrong

    def _compare_bits(self, result: Result, found: Array, wanted: Array, source: Tensors) -> tuple[Array, Array]:
        """Where they differ within rounding, and where beyond it."""
        wrong = differ = (found != wanted) & np.isfinite(wanted)
        if wrong.any():
            wrong = wrong & rounding.outside(found, *self._range(result, source))
        if wrong.any() and (terms := self._uncancelled(result, str(result.origin.tap), source)) is not None:
            wrong = wrong & rounding.outside(found, *self._range(result, source, terms))
        return differ & ~wrong, wrong

    def _explanations(self, chunk: _Chunk, source: Tensors, cut: Tensors) -> Iterator[Array]:
        """Rows that rounding may have changed although no bit of the pieces differed. Each costs more than the last."""

        def any_apart(outputs: Tensors) -> Array:
            return np.any([self._rows_apart(chunk, c.layer, outputs, source, _MARGIN) for c in self._whole_checks], 0)

        # The pieces are each right, so where they disagree with the source in a chain, their rounding has grown.
        yield any_apart(self._pieces.chained(chunk.feeds, cut))
        fickle = any_apart(self._optimised().run(chunk.feeds))
        yield fickle | (fickle.mean() > _FICKLE_SHARE)

        def is_exact(result: Result) -> bool:
            whole_sums = result.layer.op.is_binary and len(result.layer.operands) == 1 and not result.layer.is_few_bit
            return whole_sums or result.origin.tap in self._pieces.unsummed

        # The host fuses its own nodes in the whole model, where their results cannot be seen.
        results = self._pieces.results if self._pieces.has_host_nodes else ()
        yield self._near_thresholds(chunk, source, itertools.filterfalse(is_exact, results))

    def _near_thresholds(self, chunk: _Chunk, source: Tensors, results: Iterable[Result]) -> Array:
        """The rows in which rounding could change a bit of those results, or a sign of the host's."""
        packed = (self._range(result, source) for result in results if result.port.encoding.packed)
        rows = np.zeros(chunk.rows, bool)
        for low, high in itertools.chain((self._jump_range(jump, source) for jump in self._jumps), packed):
            if (rows := rows | chunk.marked(low != high)).all():
                break
        return rows

    def _reach(self, rows: Array) -> Array:
        """The rows that a change to these can reach."""
        return rows if self._independent_rows else np.full(rows.shape, rows.any())

    def _range(self, result: Result, source: Tensors, like: Array | None = None) -> list[Array]:
        """The source's activations when the value that they are taken from is a rounding error lower, and higher.

        The error is that of the tensor `like`, if one is given.
        """
        origin = result.origin
        assert origin.tap and origin.tap_extent
        before = source[origin.tap]
        extent = extent_of(before, Extent(*origin.tap_extent), origin.tap_channels_last)
        image = as_image(before if like is None else like, extent, origin.tap_channels_last)
        error = self._bound_of(result).before_sign * rounding.channel_sizes(image)
        error = (error if origin.tap_channels_last else error.transpose(0, 3, 1, 2)).reshape(before.shape)
        nudged = rounding.nudged(before, error)
        if result.port.encoding.planes > 1:  # no threshold gives NaN a middle level
            nudged = [np.where(np.isnan(x), x.dtype.type(far), x) for x, far in zip(nudged, (-1e4, 1e4), strict=True)]
        return [result.image(tensor) for tensor in self._source.rerun(origin.source, origin.tap, nudged, source)]

    def _jump_range(self, jump: Jump, source: Tensors) -> list[Array]:
        before = source[jump.moved]
        error = (FLOAT16_BOUND if before.dtype == np.float16 else self._bound).before_sign * rounding.sizes(before)
        return [jump(source | {jump.moved: x}) for x in rounding.nudged(before, error)]

    def _rounded_by_host(self, chunk: _Chunk, source: Tensors, cut: Tensors) -> Array:
        """The rows in which a sign of the host's gives other results than in the source, all within rounding."""
        rows = np.zeros(chunk.rows, bool)
        for jump in self._jumps:
            (low, high), found = self._jump_range(jump, source), cut[jump.name]
            if found.shape != low.shape:  # its rows are not its first axis, and the source took a batch at a time
                rows |= chunk.marked(low != high)
            else:
                differ = rounding.differs(found, source[jump.name], 0)
                rows |= chunk.marked(differ) & ~chunk.marked(differ & rounding.outside(found, low, high))
        return self._reach(rows)

    def _uncancelled(self, result: Result, name: str, source: Tensors) -> Array | None:
        """A tensor after the layer, with random signs on its input. Sums that cancel still round as their terms do."""
        if not _is_product(result.layer) or result.operand not in source:
            return None
        x = source[result.operand]
        scrambled = np.where(np.random.default_rng(0).integers(0, 2, x.shape, bool), x, -x)
        return self._source.rerun(name, result.operand, [scrambled], source)[0]

    def _shaken(self, result: Result, source: Tensors) -> tuple[Array, Array]:
        """A float layer's least and greatest values, as its input moves by rounding errors.

        A sigmoid or a clip makes large sums small, but near zero it passes on all of their error.
        """
        x, rng = source[result.operand], np.random.default_rng(0)
        error = self._bound_of(result).before_sign * np.abs(np.where(np.isfinite(x), x, 0))
        inputs = [own for _ in range(_SHAKES) for own in rounding.nudged(x, error * rng.choice((-1, 1), x.shape))]
        values = [result.image(own) for own in self._source.rerun(result.origin.source, result.operand, inputs, source)]
        return np.min(values, 0), np.max(values, 0)

    def _bound_of(self, result: Result) -> Bound:
        if result.layer.form is None or self.whole.backend is Backend.CPU:  # which sums directly
            return self._bound
        largest = _PEAK * result.layer.form.error(half=self._bound is FLOAT16_BOUND)
        return Bound(*(max(own, largest) for own in self._bound))

    def _apart(self, name: str, found: Tensors, wanted: Tensors, margin: float = 1) -> Array:
        if found[name].size != wanted[name].size:
            return np.ones(wanted[name].shape, bool)
        bound = FLOAT16_BOUND if wanted[name].dtype == np.float16 else self._bound
        share, least = bound.stored / margin, self._least.get(name, 0)
        return rounding.differs(found[name].reshape(wanted[name].shape), wanted[name], share, least)

    def _rows_apart(self, chunk: _Chunk, name: str, found: Tensors, wanted: Tensors, margin: float = 1) -> Array:
        return chunk.marked(self._apart(name, found, wanted, margin))


def _is_product(layer: Layer) -> bool:
    return layer.op.has_weights or layer.op is Op.BINARY_MAT_MUL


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
    checks = {check.layer: check for check in verification.checks if check.kind != "rows" and check.op != "output"}
    for node in filter(nodes.is_portable, converted.graph):
        layer, wanted = nodes.to_layer(node), layers.get(node.name)
        if wanted != layer or wanted is None:  # another release may fuse differently
            continue
        # So may it leave a channel as it is, where this one mirrors it for the sake of NaN.
        alike = _below(layer) == _below(wanted)
        for what, found, right in (
            ("weights", layer.weights, wanted.weights),
            ("thresholds or scales", layer.table.T, wanted.table.T),
        ):
            if found is not None and right is not None:
                tolerance = 0 if found.dtype.kind == "i" else 1e-5
                close = np.isclose(found, right, tolerance, tolerance / 10, equal_nan=True)
                same = close.reshape(len(found), -1).all(1)
                if (wrong := np.flatnonzero(np.resize(alike, same.shape) & ~same)).size:
                    checks[
                        str(node.name)
                    ].fault = f"its {what} for channel {wrong[0] % len(alike)} are not the source's"
        zeros = layer.zero_points, wanted.zero_points
        if zeros[0] is not None and zeros[1] is not None and not np.allclose(zeros[0], zeros[1], 1e-5, 1e-5):
            checks[str(node.name)].fault = "its zero points are not the source's"


def _below(layer: Layer) -> Array:
    return next((rows[-2] for step, rows in layer.epilogue() if step is Step.SIGN), np.zeros(layer.channels))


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
