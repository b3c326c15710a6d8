"""A step that an implementation does not know is an error, and is never skipped."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Step
from bnnrt.core.nodes import model_of
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.kernels.pointwise import weightless
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes.ort import CpuModel
from support.layer_cases import CASES, operands_of

LAYER = CASES["pack"]
UNKNOWN = max(Step) + 1


def test_the_reference():
    with pytest.raises(AssertionError, match="unreachable"):
        reference.run(replace(LAYER, steps=(*LAYER.steps, UNKNOWN)), operands_of(LAYER, 1))


def test_the_cpu_kernels():
    model = model_of(LAYER)
    model.graph[0].attributes["steps"] = ir.AttrInt64s("steps", [*map(int, LAYER.steps), UNKNOWN])
    with pytest.raises(BnnrtError, match=f"'steps' holds {UNKNOWN}"):
        CpuModel(model)


def test_the_gpu_kernels():
    source = weightless(LAYER, False).source.replace("Step::kEnd", "Step(99), Step::kEnd")
    with pytest.raises(RuntimeError, match="does not know this step"):
        nvrtc.compile_source(source, Target.parse("sm_89"))


@pytest.mark.parametrize("step", [Step.AFFINE, Step.ROUND])
def test_no_model_may_store_a_step_of_the_specialisers(step):
    rows = np.ones((LAYER.rows(step), LAYER.channels), np.float32)
    model = model_of(replace(LAYER, steps=(*LAYER.steps, step), table=np.vstack([LAYER.table, rows])))
    with pytest.raises(BnnrtError, match=f"it has the step {step}"):
        nodes.to_layer(model.graph[0])
