"""The transcendental steps, against the bound that docs/ops.md states."""

import numpy as np
import pytest

from bnnrt.core.curves import curve
from bnnrt.core.layers import Op, Port, Step
from bnnrt.core.library import CPU_KERNELS, cpu_kernels
from bnnrt.core.nodes import model_of
from bnnrt.runtimes.ort import CpuModel
from support.gpu_harness import here, launcher
from support.layer_cases import F32, make, run

CURVES = [step for step in Step if step.is_curve]
SIZES = np.concatenate([np.linspace(0, 20, 20_000), np.geomspace(1e-30, 1e30, 4_000)])
VALUES = np.concatenate([SIZES, -SIZES, [np.nan] * 48]).astype(np.float32).reshape(-1, 1, 1, 48)


def layer_of(step):
    return make(Op.POINTWISE, Port(F32, 48), steps=(step,), values=F32)


def assert_within_bound(step, found):
    expected = curve(step, VALUES).astype(np.float64)
    scale = {Step.SIGMOID: 1, Step.TANH: np.abs(expected), Step.HARD_SWISH: 0}.get(step, np.abs(VALUES))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(VALUES))
    assert not (np.abs(found - expected) > 1e-6 * scale).any()


@pytest.mark.parametrize("step", CURVES)
def test_on_the_cpu_where_every_instruction_set_gives_the_same_bits(step, monkeypatch):
    results = []
    for name in CPU_KERNELS[CPU_KERNELS.index(cpu_kernels()) :]:
        monkeypatch.setenv("BNNRT_CPU", name)
        results += run(CpuModel(model_of(layer_of(step))), [VALUES])
        np.testing.assert_array_equal(results[-1], results[0])
    assert_within_bound(step, results[0])


@pytest.mark.gpu
@pytest.mark.parametrize("step", CURVES)
def test_on_the_gpu(step):
    assert_within_bound(step, *launcher(layer_of(step), here())([VALUES]))
