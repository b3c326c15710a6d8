"""Chooses, for each float 3×3 layer, between Winograd's forms and the host's cuDNN."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bnnrt.converters.recognise.winograd import Candidate, Decision, Picker, Rule
from bnnrt.core.layers import Encoding, Form, Layer, Op, Port
from bnnrt.plugins.specialiser.kernels import winograd
from bnnrt.plugins.specialiser.target import Precision, Target

TABLE = Path(__file__).with_name("winograd_times.json")  # scripts/benchmark_float.py writes it
TOWER = "tower"  # F(4×4) between two others, where it has one transform of its own rather than two
CUDNN, DIRECT = "cudnn", "direct"
_NAMES = {CUDNN: "cuDNN", DIRECT: Op.DIRECT_CONV}

Times = Mapping[str, float]  # microseconds for each form, TOWER, CUDNN and DIRECT
Stopwatch = Callable[[Candidate, Precision], Times]


def layer_of(candidate: Candidate, form: Form) -> Layer:
    """A layer of the candidate's shape, to measure or to fit."""
    image, channels = candidate.image, candidate.channels
    values = Port(image.encoding, channels, *candidate.window.outputs(image.height, image.width))
    normal = np.random.default_rng(0).standard_normal((channels, 3, 3, image.channels), np.float32)
    weights = normal / math.sqrt(9 * image.channels)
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
        rival = DIRECT if candidate.op is Op.DIRECT_CONV and times[DIRECT] < times[CUDNN] else CUDNN
        figures = f"{own[best]:.0f} µs against {_NAMES[rival]}'s {times[rival]:.0f} {where}"
        if rule is Rule.AUTO:
            return Decision(best if own[best] < times[rival] else None, figures)
        return Decision(best, figures if rule is Rule.ALWAYS else f"the filters of {rule} do not fit in shared memory")

    def _nearest(self, candidate: Candidate) -> tuple[Times, str]:
        """The narrower side sets how much of the time is transforms, so channels count for more than pixels."""
        channels, side = min(candidate.channels, candidate.image.channels), math.sqrt(candidate.image.pixels)

        def distance(row: Mapping[str, Any]) -> float:
            return 3 * abs(math.log(row["channels"] / channels)) + abs(math.log(row["side"] / side))

        row = min(_table()["layers"], key=distance)
        times = {**row[self.precision], CUDNN: row[CUDNN][host_arithmetic(candidate.image, self.precision)]}
        return times, f"at {row['batch']} × {row['side']}×{row['side']} × {row['channels']}"


def as_recorded(forms: Mapping[str, str]) -> Picker:
    """Repeats the choices of an earlier `compile`."""
    return lambda candidate: Decision(Form(forms[candidate.name]) if candidate.name in forms else None, "as compiled")


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())
