"""Whatever is wrong with a compiled model, ONNX Runtime gets an error that names it, and carries on."""

import numpy as np
import onnx_ir as ir
import pytest

from bnnrt import compiler
from bnnrt.core.errors import BnnrtError
from bnnrt.core.nodes import model_of
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor
from bnnrt.runtimes.ort import CudaModel
from support.layer_cases import CASES, assert_same, operands_of, run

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
        ("format version 3", lambda: with_program(lambda words: np.r_[words[:1], np.int32(3), words[2:]])),
        ("the weights are not", with_short_weights),
        ("bnnrt compile --arch", lambda: compiled(80 if cuda.gpu().sm != 80 else 89)),
        ("no GPU code yet", lambda: model_of(LAYER)),
    ],
)
def test_a_faulty_model(cause, make):
    with pytest.raises(BnnrtError, match=cause):
        run(CudaModel(make()), operands_of(LAYER, 2))


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("offsets", [(4, 0), (0, 8), (2, 12)])
def test_tensors_that_a_host_did_not_align(offsets, captured):
    """As in Triton's shared memory. The executor is under every host."""
    cuda.gpu().enter()
    node, stream, (x,) = compiled().graph[0], cuda.Stream(), operands_of(LAYER, 5)
    executor, (y,) = Executor(compiler.program_of(node), compiler.constants_of(node), stream), reference.run(LAYER, [x])
    buffers = [cuda.Buffer(size + 16) for size in (x.nbytes, y.nbytes, executor.program.workspace_bytes(5))]
    read, written, workspace = (b.address + offset for b, offset in zip(buffers, (*offsets, 0), strict=True))
    stream.upload(read, x)
    stream.fill(buffers[1], 0xFF)
    work = cuda.Graph if captured else cuda.Work
    work(stream, lambda: executor.enqueue(5, [read], [written], workspace, stream.handle)).launch()
    assert_same([stream.download(written, y.shape, y.dtype)], [y])
    assert stream.download(written + y.nbytes, (1,), np.dtype(np.int32)) == -1


def test_wrong_and_empty_inputs():
    model = compiled()
    model.graph.inputs[0].shape = ir.Shape([None] * 4)  # so that ONNX Runtime leaves the check to us
    hosted, operands = CudaModel(model), operands_of(LAYER, 2)
    with pytest.raises(BnnrtError, match="elements a sample"):
        run(hosted, [operands[0][:, 1:]])
    assert run(hosted, [operands[0][:0]])[0].shape == (0, *LAYER.bits.shape)
    assert_same(run(hosted, operands), reference.run(LAYER, operands))
