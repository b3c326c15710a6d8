"""Puts a strided first layer in the form that its kernels want. That depends on the layer alone.

Its first scale is made positive, so that a max-pool may come before it. Filters that are split into halves are brought
into a half's range by powers of two, and a launch before the layer's own finds the range of each sample.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import Layer, Step
from bnnrt.core.packing import filters, pack
from bnnrt.plugins.specialiser.kernels import stem_conv
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.schedule import Schedule


def normalise_stems(schedule: Schedule) -> Schedule:
    return schedule.with_layers(lambda layer: _normalised(layer, Problem(layer, schedule.precision)))


def _normalised(layer: Layer, problem: Problem) -> Layer:
    if not layer.op.has_weights or layer.form or not stem_conv.applies(problem):
        return layer
    splits = stem_conv.splits(problem)
    if layer.steps[:1] != (Step.SCALE,):
        if not splits:
            return layer
        table = np.vstack([np.ones(layer.channels, np.float32), layer.table.reshape(-1, layer.channels)])
        layer = replace(layer, steps=(Step.SCALE, *layer.steps), table=table)
    weights, flips = filters(layer), np.where(layer.table[0] < 0, np.float32(-1), np.float32(1))
    exponents = np.frexp(np.abs(weights).max((1, 2, 3)))[1] if splits else np.zeros(layer.channels, int)
    scaled = np.ldexp(weights * flips[:, None, None, None], -exponents[:, None, None, None])
    table = np.vstack([np.ldexp(layer.table[0] * flips, exponents), layer.table[1:]])
    return replace(layer, weights=scaled if weights.dtype == np.float32 else pack(scaled > 0), table=table)
