"""Recognises binary and few-bit activations, however they are spelt, and decides where their bits are taken."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import REARRANGEMENTS, attribute, op_of, setting
from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.recognise import functions, ladders, nans
from bnnrt.converters.recognise.functions import Domain, Function
from bnnrt.converters.recognise.thresholds import Staircase, Survey
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Map, Pad, Pool, Tensor, root_of, tensors_between
from bnnrt.core.layers import UNIT_WINDOW, Array, Encoding, Reduce, Window

# These only pick among their first input's elements.
_SELECTIONS = REARRANGEMENTS | {"DepthToSpace", "Expand", "MaxPool", "SpaceToDepth", "Tile"}


class Core(Protocol):
    """A layer of ours whose raw sums, before its scale and bias, can be thresholded."""

    @property
    def scales(self) -> Array: ...

    @property
    def bias(self) -> Array: ...

    @property
    def reachable(self) -> Domain | None: ...

    def lift(self, sums: Array, channels: slice = ...) -> Array: ...


@dataclass(frozen=True, eq=False)
class Activation:
    """`end` is a staircase of `start`, or of its raw sums if it is a core; then pooled, then padded."""

    function: Function
    staircase: Staircase
    pool: Window
    padding: Window
    pad_value: int
    plus_signs: tuple[Map, ...]  # Sign nodes whose zero is taken as +1
    mirrored: Array | None = None  # the channels in which the source takes NaN as above every threshold

    @property
    def start(self) -> Tensor:
        return self.function.start

    @property
    def end(self) -> Tensor:
        return self.function.end


class Recogniser:
    def __init__(self, trace: Trace, cores: Mapping[Tensor, Core], zero_arrives: Callable[[Map], bool] | None) -> None:
        """`zero_arrives` tells whether a Sign node sees zeros by design. Without it, every Sign's zero is +1."""
        self._trace, self._cores, self._zero_arrives = trace, cores, zero_arrives
        self._found: dict[tuple[Tensor, Tensor], Activation | None] = {}
        self._blurred: set[Tensor] = set()  # whose few values are known only to within rounding

    def activation(self, end: Tensor, may_pad: bool = False) -> Activation | None:
        if not end.is_float:
            return None
        whole = _chain(end, may_pad)
        chain = list(itertools.dropwhile(lambda tensor: not tensor.is_float, whole))
        found = (self._remembered(whole) if whole[0].is_pixels else None) or self._remembered(chain)
        padded = any(isinstance(tensor, Pad) for tensor in chain[1:])
        return found or (self.activation(end) if padded else None)

    def width(self, end: Tensor) -> int | None:
        """In bits, if it has up to 256 evenly spaced levels."""
        if found := self.activation(end):
            return found.staircase.encoding.planes
        start = next(tensor for tensor in _chain(end, may_pad=True) if tensor.is_float)
        if (known := self._levels(start)) is None and start is end:
            return None
        domain = functions.floats(2**14) if known is None else functions.levels(known)
        block = next(Function(start, end, self._trace.opset).blocks(len(domain.grid)))
        try:
            results = block(block.spread(domain.value(domain.grid).astype(start.dtype)))[end]
        except CannotEvaluate:
            return None
        bits = ladders.width(np.unique(results)[None], tolerance(end.dtype))
        return bits if bits and bits > Encoding.UINT4.planes else None

    def _remembered(self, chain: list[Tensor]) -> Activation | None:
        if (ends := (chain[0], chain[-1])) not in self._found:
            try:
                self._found[ends] = self._recognise(chain)
            except CannotEvaluate:
                self._found[ends] = None
        return self._found[ends]

    def _recognise(self, chain: list[Tensor], levels: Array | None = None) -> Activation | None:
        """`levels` are all that the chain's first tensor holds, if that is known."""
        start, end = chain[0], chain[-1]
        function, domains = Function(start, end, self._trace.opset), self._domains(start, levels)
        staircase, survey = self._staircase(function, chain, domains)
        if staircase is None:  # it may yet be a staircase of what follows a bend, such as a PReLU with a negative slope
            bends = [i for i, tensor in enumerate(chain) if tensor.is_float and tensor in survey.bends]
            return self._recognise(chain[bends[0] :]) if bends else None

        pool = next((tensor for tensor in chain[1:] if isinstance(tensor, Pool)), None)
        if pool and _is_needed_as_float(chain[chain.index(pool) :], function, survey, staircase.encoding):
            return self._recognise(chain[chain.index(pool) :])

        finite = len(domains) == 1
        if not finite and (imputed := nans.imputation(function, chain, staircase)):
            return self._recognise(chain[chain.index(imputed) :], nans.few_values(imputed, function, survey))

        signs = tuple(t for t in function.tensors if isinstance(t, Map) and t.node.op_type == "Sign")
        plus_signs: tuple[Map, ...] = ()
        if signs and staircase.encoding is Encoding.TERNARY and self._zero_is_accident(function, staircase, signs):
            rounded = Function(start, end, self._trace.opset, zero_is_plus=True)
            two_levels, _ = self._staircase(rounded, chain, domains)
            if two_levels and two_levels.encoding is Encoding.SIGNS:
                function, staircase, plus_signs = rounded, two_levels, signs

        if finite and start in self._blurred:
            staircase = _between_levels(staircase, domains[0])
        window, mirrored = pool.window if pool else UNIT_WINDOW, None if finite else nans.mirrored(function, staircase)
        activation = Activation(function, staircase, window, UNIT_WINDOW, 0, plus_signs, mirrored)
        pad = next((tensor for tensor in chain[1:] if isinstance(tensor, Pad)), None)
        return self._padded(activation, pad) if pad else activation

    def _padded(self, activation: Activation, pad: Pad) -> Activation | None:
        """The nodes after the pad must make −1, 0 or 1 times the scale of its fill."""
        rest, end = Function(pad, activation.end, self._trace.opset, bool(activation.plus_signs)), activation.end
        codes = rest(rest.spread(np.array([pad.fill], pad.dtype)))[end].astype(np.float32) / activation.staircase.scale
        code = float(np.round(codes.flat[0]))
        is_level = code in (-1, 0, 1) and (np.abs(codes - code) <= tolerance(end.dtype)).all()
        return replace(activation, padding=pad.pixels, pad_value=int(code)) if is_level else None

    def _domains(self, start: Tensor, levels: Array | None) -> list[Domain]:
        """The one that the tensor is known to keep to, or else two of floats to try in turn."""
        if (core := self._cores.get(start)) and core.reachable:
            return [core.reachable]
        if not core and (known := self._levels(start) if levels is None else levels) is not None:
            return [functions.levels(known)]
        # A straight-through estimator breaks down on huge inputs, where x + (1 − x) is 0, and is then tried on fewer.
        return [functions.floats(x) for x in ((65504, 2**7) if start.dtype == np.float16 else (3e38, 2**14))]

    def _staircase(
        self, function: Function, chain: list[Tensor], domains: list[Domain]
    ) -> tuple[Staircase | None, Survey]:
        core, largest, surveys = self._cores.get(function.start), 0.0, []
        for domain in domains:
            survey = Survey(function, domain, core.lift if core else lambda x, channels: x, chain[1:-1])
            staircase, largest = survey.staircase, max(largest, survey.largest)
            if staircase and largest <= 4 * abs(staircase.scale) and not survey.bends:
                return staircase, survey
            surveys.append((survey, largest))
        for own, largest in surveys:
            staircase = None if own.staircase else own.on_any_ladder()
            if staircase and largest <= 4 * staircase.scale * staircase.ladder.reach:
                return staircase, own
        return None, survey

    def _zero_is_accident(self, function: Function, staircase: Staircase, signs: tuple[Map, ...]) -> bool:
        if self._zero_arrives is None:
            return True
        start, core = function.start, self._cores.get(function.start)
        if (core and core.reachable) or root_of(start).value.producer() is None or self._levels(start) is not None:
            return False  # whole sums, and the user's own numbers, hit zero exactly
        if isinstance(start, Map) and any(map(nans.tests_itself, tensors_between(start.parent, start))):
            return False  # so does what stands in for NaN
        low, high = np.nan_to_num(staircase.thresholds.astype(np.float64), nan=1e39, neginf=-1e39)
        sliver = np.abs(high - low) <= 4 * tolerance(start.dtype) * np.maximum(np.minimum(np.abs(low), np.abs(high)), 1)
        return bool(sliver.all()) and not any(map(self._zero_arrives, signs))

    def _levels(self, tensor: Tensor) -> Array | None:
        """The few values that a tensor holds, if it only rearranges activations or is a function of bytes."""
        if isinstance(tensor, Map) or tensor.is_pixels:
            return _of_bytes(tensor, self._trace.opset)
        levels: set[float] = set()
        pending, seen, plain = [tensor.value], set(), True
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            node, view = value.producer(), self._trace.views.get(value)
            if view and isinstance(view.tensor, Map):
                if (found := self.activation(view.tensor)) is None:
                    return None
                # The Sign may stay the host's, which gives its zeros whatever we would have taken them for.
                encoding = Encoding.TERNARY if found.plus_signs else found.staircase.encoding
                levels |= {found.staircase.scale * (level - found.staircase.zero) for level in encoding.levels}
                plain &= found.staircase.is_plain
            elif node is None or (added := added_levels(node)) is None:
                return None
            else:
                levels |= added
                pending += filter(None, node.inputs if node.op_type == "Concat" else node.inputs[:1])
        self._blurred.update(() if plain else [tensor])
        return np.array(sorted(levels))


def _between_levels(staircase: Staircase, domain: Domain) -> Staircase:
    """With each threshold halfway down to the value before it."""
    values, thresholds = domain.value(domain.grid), staircase.thresholds
    below = values[np.maximum(np.searchsorted(values, thresholds) - 1, 0)]
    return staircase._replace(thresholds=(thresholds + below) / 2)


def added_levels(node: ir.Node) -> set[float] | None:
    """The values that a node puts among its input's, if it does no arithmetic."""
    op, mode = op_of(node), attribute(node, "mode")
    if op == "Pad" and mode in (None, "constant"):
        fill = setting(node, "value", 2, 0.0)
        return None if fill is None else {float(np.ravel(fill)[0])}
    nearest = op in ("Resize", "Upsample") and mode in (None, "nearest")
    return set() if nearest or op in _SELECTIONS | {"Pad", "Concat"} else None


def _of_bytes(tensor: Tensor, opset: int) -> Array | None:
    root = root_of(tensor)
    if root.dtype.itemsize > 1:
        return None
    every, blocks = np.arange(256).astype(root.dtype), Function(root, tensor, opset).blocks(256)
    return np.unique(np.hstack([np.unique(block(block.spread(every))[tensor]) for block in blocks]))


def _chain(end: Tensor, may_pad: bool) -> list[Tensor]:
    """The tensors that every path to `end` passes through, back over at most one pad and then one max-pool."""
    chain, may_pool = [end], True
    while True:
        tensor = chain[-1]
        if isinstance(tensor, Map):
            chain.append(tensor.parent)
        elif isinstance(tensor, Pad) and may_pad and not tensor.pads_channels:
            chain.append(tensor.inputs[0])
            may_pad = False
        elif isinstance(tensor, Pool) and may_pool and tensor.reduce is Reduce.MAX:
            chain.append(tensor.inputs[0])
            may_pad = may_pool = False
        else:
            return chain[::-1]


def _is_needed_as_float(from_pool: list[Tensor], function: Function, survey: Survey, encoding: Encoding) -> bool:
    """Whether something else reads the pooled floats, in which case the bits may as well be taken from them."""
    inside, few = set(function.tensors), max(3, len(encoding.levels))
    return any(
        not inside.issuperset(tensor.consumers) and len(survey.levels[tensor]) > few and tensor is not function.end
        for tensor in from_pool
    )
