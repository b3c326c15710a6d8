"""Schedules of a few layers, for the tests of the specialiser's passes."""

import random

from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels import rolling_plans
from bnnrt.plugins.specialiser.schedule import Schedule
from bnnrt.plugins.specialiser.target import Precision, Target
from support.layer_cases import operands_of

TURING, HOPPER = Target.parse("sm_75"), Target.parse("sm_90")


def after(calls, *rewrites, outputs=(), targets=(HOPPER,), precision=Precision.FP16):
    """The first layer's operands go in. The last one's results come out, and `outputs` too."""
    schedule = Schedule.of(calls, calls[0].operands, [*calls[-1].results, *outputs], targets, precision)
    for rewrite in rewrites:
        schedule = rewrite(schedule)
    return schedule


def families(schedule):
    return [(group.family, len(group.calls)) for group in schedule.groups]


def computed(calls, samples=3):
    """The last layer's results, by the reference."""
    tensors = dict(zip(calls[0].operands, operands_of(calls[0].layer, samples), strict=True))
    for layer, reads, writes in calls:
        tensors |= zip(writes, reference.run(layer, [tensors[key] for key in reads]), strict=True)
    return [tensors[key] for key in calls[-1].results]


def take_any_plan(monkeypatch, seed=0):
    """Makes the longest blocks that fit, whatever they cost, in a seeded way and from the smallest batches."""
    monkeypatch.setattr(rolling_plans, "cycles", lambda layout: 1 + random.Random(f"{seed}{layout.rolling}").random())
    monkeypatch.setattr(rolling_plans, "cycles_apart", lambda *_: 100)
    monkeypatch.setattr(rolling_plans, "first_batch", lambda _: 1 + seed % 2)
