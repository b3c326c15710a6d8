"""plugins/cuda/kernels/winograd_halo.cuh, which is the form `f2` in half precision on sm_90."""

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
    return _pipeline(problem).arranged(problem.filters.transpose(1, 2, 0, 3))


def _tile(problem: Winograd, target: Target) -> HaloTile | None:
    columns = 32 if problem.layer.channels <= 32 else 64
    return next(filter(None, (_pipeline(problem).fitted(target, columns, 2, halos) for halos in (3, 2))), None)


def _pipeline(problem: Winograd) -> Pipeline:
    (image,), (y, x), height = problem.layer.inputs, problem.layer.window, problem.layer.extent[0]
    window = Window(Slide(4, 2, 1, y.before, y.after + height % 2), x)
    return Pipeline(image, window, problem.layer.channels, even_slices(image, 2), stage_taps=4)
