"""Whatever is wrong with a compiled model, ONNX Runtime gets an error that names it, and carries on."""

import numpy as np
import onnx_ir as ir
import pytest
from layer_cases import CASES, assert_same, model_of, operands_of, run

from bnnrt import compiler
from bnnrt.errors import BnnrtError
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.ort import CudaModel

pytestmark = pytest.mark.gpu

LAYER = CASES["conv-overlapping-pool"]


def compiled(sm=None):
    compiler.add_gpu_code(model := model_of(LAYER), [Target.parse(f"sm_{sm or cuda.gpu().sm}")])
    return model


def with_program(change):
    model = compiled()
    model.graph[0].attributes["program"] = ir.AttrTensor(
        "program", ir.tensor(change(compiler.program_of(model.graph[0]).encode()))
    )
    return model


def with_short_weights():
    model = compiled()
    weights = model.graph[0].inputs[-1]
    weights.const_value, weights.shape = ir.tensor(weights.const_value.numpy()[:-1]), None
    return model


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("damaged or truncated", lambda: with_program(lambda words: words[:-7])),
        ("damaged or truncated", lambda: with_program(lambda words: words ^ (np.arange(words.size) == 999))),
        ("format version 2", lambda: with_program(lambda words: words + (np.arange(words.size) == 1))),
        ("the weights are not", with_short_weights),
        ("bnnrt compile --arch", lambda: compiled(80 if cuda.gpu().sm != 80 else 89)),
        ("no GPU code yet", lambda: model_of(LAYER)),
    ],
)
def test_a_faulty_model(cause, make):
    with pytest.raises(BnnrtError, match=cause):
        run(CudaModel(make()), operands_of(LAYER, 2))


def test_wrong_and_empty_inputs():
    model = compiled()
    model.graph.inputs[0].shape = ir.Shape([None] * 4)  # so that ONNX Runtime leaves the check to us
    hosted, operands = CudaModel(model), operands_of(LAYER, 2)
    with pytest.raises(BnnrtError, match="elements a sample"):
        run(hosted, [operands[0][:, 1:]])
    assert run(hosted, [operands[0][:0]])[0].shape == (0, *LAYER.bits.shape)
    assert_same(run(hosted, operands), reference.run(LAYER, operands))
