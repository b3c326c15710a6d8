"""What earlier releases stored must still open, and compute the same. Never regenerate these files."""

import numpy as np
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.runtimes import cuda
from support import ROOT

pytestmark = pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda folder: folder.name
)


def assert_computes(model, stored):
    sample = np.load(stored / "sample.npz")  # the outputs are ONNX Runtime's, on the source
    np.testing.assert_allclose(model(sample["x"]), sample["y"], rtol=1e-4, atol=1e-5)


def test_a_converted_model_runs_verifies_and_compiles(stored):
    assert_computes(bnnrt.load(stored / "converted.onnx", "cpu"), stored)
    assert bnnrt.verify(stored / "source.onnx", stored / "converted.onnx", backend="cpu").failures == []
    assert bnnrt.inspect(bnnrt.compile(stored / "converted.onnx", arch="sm_89"))["architectures"] == ["sm_89"]


def test_a_compiled_model_opens_whole(stored):
    assert bnnrt.inspect(stored / "compiled.onnx")["architectures"] == ["sm_89", "sm_90"]
    (node,) = filter(nodes.is_compiled, read(stored / "compiled.onnx").graph)
    np.testing.assert_array_equal(compiler.program_of(node).encode(), node.attributes["program"].as_tensor().numpy())


def test_the_library_takes_a_compiled_model_into_an_engine(stored, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert bnnrt.build(stored / "compiled.onnx", tmp_path / "model.plan", arch="sm_89").plugins == [nodes.FUSED_LAYERS]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_a_compiled_model_runs(stored, backend):
    if cuda.gpu().sm not in (89, 90):
        pytest.skip("the stored model holds code for sm_89 and sm_90")
    assert_computes(bnnrt.load(stored / "compiled.onnx", backend), stored)
