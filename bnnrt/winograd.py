"""Chooses, for each float 3×3 layer, among Winograd's forms, DirectConv and the host's cuDNN."""

import functools
import json
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bnnrt.converters.recognise.winograd import Candidate, Decision, Direct, Picker, Rule
from bnnrt.core.layers import Encoding, Form, Layer, Op, Port, Slide, Window
from bnnrt.plugins.specialiser.kernels import halo_conv, winograd, winograd_halo
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.target import Precision, Target

TABLE = Path(__file__).with_name("winograd_times.json")  # scripts/benchmark_float.py writes it
TOWER = "tower"  # F(4×4) between two others, where it has one transform of its own rather than two
CUDNN, DIRECT = "cudnn", "direct"
_NAMES = {CUDNN: "cuDNN", DIRECT: Op.DIRECT_CONV}
_SAME = Window(*[Slide(3, 1, 1, 1, 1)] * 2)  # of the table's layers
_MARGIN = 0.98  # of DirectConv's time, which a form must beat: it rounds more, and has one tile for every batch
_SHALLOW = 32  # input channels, at which any kernel of DirectConv keeps its filters in shared memory

Times = Mapping[str, float]  # microseconds for each form, TOWER, CUDNN and DIRECT
Stopwatch = Callable[[Candidate, Precision], Times]


def layer_of(candidate: Candidate, form: Form) -> Layer:
    """A layer of the candidate's shape, to measure or to fit."""
    image, channels = candidate.image, candidate.channels
    values = Port(image.encoding, channels, *candidate.window.outputs(image.height, image.width))
    normal = np.random.default_rng(0).standard_normal((channels, 3, 3, image.channels), np.float32)
    weights = (normal / math.sqrt(9 * image.channels)).astype(image.encoding.dtype).astype(np.float32)
    table = np.zeros((0, channels), np.float32)
    return Layer(
        Op.WINOGRAD_CONV, (image,), channels, candidate.window, values=values, form=form, weights=weights, table=table
    )


def host_arithmetic(image: Port, precision: Precision) -> str:
    """What cuDNN would compute the layer in."""
    return "fp16" if image.encoding is Encoding.FLOAT16 else "tf32" if precision is Precision.FP16 else "fp32"


@dataclass(frozen=True)
class Chooser:
    """A `Picker`. With no targets it serves `convert`, which has no GPU in mind."""

    rule: Rule
    precision: Precision = Precision.EXACT
    targets: Sequence[Target] = ()
    stopwatch: Stopwatch | None = None

    def __call__(self, candidate: Candidate) -> Decision:
        rule = Rule.ALWAYS if candidate.op is Op.WINOGRAD_CONV and not self.rule.insists else self.rule
        if rule is Rule.NEVER:
            return Decision(None, "--winograd never")
        if candidate.varies:
            return (Direct if rule.insists else Decision)(None, "its size varies, and a form is for one size")
        if rule is Rule.AUTO and not self.targets:
            return Decision(None, "`compile` decides")
        forms = [
            form for form in Form if all(winograd.fits(form, candidate.image, self.precision, t) for t in self.targets)
        ]
        if rule.value in forms:
            return Decision(Form(rule), f"--winograd {rule}")
        unmeasured = [target.arch for target in self.targets if target.arch != _table()["arch"]]
        if rule is Rule.AUTO and unmeasured and not self.stopwatch:
            return Decision(None, f"it has not been measured on {unmeasured[0]}; --tune does that")

        times, where = (
            (self.stopwatch(candidate, self.precision), "here") if self.stopwatch else self._nearest(candidate)
        )
        own = {form: times[TOWER if form is Form.F4X4 and candidate.in_tower else form] for form in forms}
        best = min(forms, key=own.__getitem__)
        rival = DIRECT if rule is Rule.AUTO and candidate.op else CUDNN  # a layer of ours never goes back to the host
        direct, theirs = times.get(DIRECT, math.inf), times.get(rival, math.inf)
        against = f" against {_NAMES[rival]}'s {theirs:.0f}" if rival in times else ""
        figures = f"{own[best]:.0f} µs{against} {where}"
        if rule is not Rule.AUTO:
            unfit = f"the filters of {rule} do not fit in shared memory"
            return Decision(best, figures if rule is Rule.ALWAYS else unfit)
        beats_direct = own[best] < _MARGIN * direct
        if rival == CUDNN and direct < theirs and not beats_direct:
            return Direct(None, f"{_NAMES[DIRECT]}'s {direct:.0f} µs{against} and {best}'s {own[best]:.0f} {where}")
        return Decision(best if beats_direct and own[best] < theirs else None, figures)

    def _nearest(self, candidate: Candidate) -> tuple[Times, str]:
        """The narrower side sets how much of the time is transforms, so channels count for more than pixels."""
        image = candidate.image
        channels, side = min(candidate.channels, image.channels), math.sqrt(image.pixels)

        def distance(row: Mapping[str, Any]) -> float:
            return 3 * abs(math.log(row["channels"] / channels)) + abs(math.log(row["side"] / side))

        row = min(_table()["layers"], key=distance)
        times = {**row[self.precision], CUDNN: row[CUDNN][host_arithmetic(image, self.precision)]}

        def as_measured(kernel: Callable[..., object], precision: Precision) -> bool:
            """An op's kernels are far apart, so the time of one says nothing of another."""
            square = Port(Encoding.FLOAT32, row["channels"], row["side"], row["side"])
            measured = kernel(square, square.channels, _SAME, precision, Target.parse(_table()["arch"]))
            return all(kernel(*candidate[1:4], precision, target) == measured for target in self.targets)

        # DirectConv multiplies a half-precision model as it is, in either precision.
        direct = Precision.FP16 if image.encoding is Encoding.FLOAT16 else self.precision
        if times.pop(DIRECT, None) and (image.channels <= _SHALLOW or as_measured(_direct_kernel, direct)):
            times[DIRECT] = row[direct][DIRECT]
        if not as_measured(_stages_f2, self.precision):
            times[Form.F2] = math.inf
        return times, f"at {row['batch']} × {row['side']}×{row['side']} × {row['channels']}"


def as_recorded(forms: Mapping[str, str], direct: Container[str] = ()) -> Picker:
    """Repeats the choices of an earlier `compile`."""

    def pick(candidate: Candidate) -> Decision:
        form = Form(forms[candidate.name]) if candidate.name in forms else None
        return (Direct if candidate.name in direct else Decision)(form, "as compiled")

    return pick


@functools.cache
def _direct_kernel(image: Port, channels: int, window: Window, precision: Precision, target: Target) -> type:
    weights = np.broadcast_to(np.float32(1), (channels, 3, 3, image.channels))
    layer = Layer(Op.DIRECT_CONV, (image,), channels, window, weights=weights)
    return type(tiles.choose(Problem(layer, precision), target)[0][1])


def _stages_f2(image: Port, channels: int, window: Window, precision: Precision, target: Target) -> bool:
    problem = Winograd(Layer(Op.WINOGRAD_CONV, (image,), channels, window, form=Form.F2), precision)
    return image.channels >= halo_conv.SHALLOWEST and winograd_halo.applies(problem, target)


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())
