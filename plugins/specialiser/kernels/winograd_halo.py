"""plugins/cuda/kernels/winograd_halo.cuh, which is the form `f2` in half precision on sm_90."""

import numpy as np

from bnnrt.core.layers import Array, Form, Slide, Window
from bnnrt.plugins.specialiser.kernels import Kernel
from bnnrt.plugins.specialiser.kernels.halo_conv import HaloTile, Pipeline, even_slices
from bnnrt.plugins.specialiser.kernels.winograd import winograd_layer
from bnnrt.plugins.specialiser.problems.product import Math
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.target import Target


def applies(problem: Winograd, target: Target) -> bool:
    return target.wgmma and problem.layer.form is Form.F2 and problem.math is Math.HALF and bool(_tile(problem, target))


def kernel(problem: Winograd, target: Target) -> Kernel:
    tile = _tile(problem, target)
    assert tile
    return _pipeline(problem).kernel("WinogradHalo", winograd_layer(problem), tile, target)


def arranged_filters(problem: Winograd) -> Array:
    """Within a part, K runs over the filter's columns, then slices, then points."""
    pipeline, depth = _pipeline(problem), problem.layer.inputs[0].channels
    padded = np.pad(problem.filters, [(0, 0)] * 3 + [(0, -depth % (16 * pipeline.slices))])
    by_slice = padded.reshape(*padded.shape[:3], pipeline.parts, pipeline.slices, 16).transpose(1, 3, 2, 4, 0, 5)
    taps = by_slice.reshape(pipeline.channels, pipeline.parts, 12, -1).swapaxes(1, 2)
    return pipeline.arranged(taps.reshape(pipeline.channels, 12, -1))


def _tile(problem: Winograd, target: Target) -> HaloTile | None:
    """As many teams as have registers for four points' sums."""
    return _pipeline(problem).fitted(target, *(32, 3) if problem.layer.channels <= 32 else (64, 2))


def _pipeline(problem: Winograd) -> Pipeline:
    layer = problem.layer
    (image,), (y, x), height = layer.inputs, layer.window, layer.extent[0]
    window = Window(Slide(4, 2, 1, y.before, y.after + height % 2), x)
    return Pipeline(image, window, layer.channels, 1 + len(layer.table), even_slices(image, 2))
