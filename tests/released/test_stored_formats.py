"""What earlier releases stored must still open, and compute the same. Never regenerate these files."""

import numpy as np
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.plugins.specialiser.program import Program
from bnnrt.runtimes import cuda
from bnnrt.runtimes.manifest import read_manifest
from support import ROOT, STORED

RANGES = {"images": {"height": (2, 6, 32), "width": (2, 8, 32)}}  # for the model that has none


@pytest.fixture(params=STORED, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def assert_computes(model, stored):
    sample = np.load(stored / "sample.npz")  # the outputs are ONNX Runtime's, on the source
    for size in ["", "2"][: len(sample) // 2]:
        np.testing.assert_allclose(model(sample[f"x{size}"]), sample[f"y{size}"], rtol=1e-4, atol=1e-5)


def test_a_converted_model_runs_verifies_and_compiles(stored):
    assert_computes(bnnrt.load(stored / "converted.onnx", "cpu"), stored)
    assert bnnrt.verify(stored / "source.onnx", stored / "converted.onnx", backend="cpu").failures == []
    assert bnnrt.inspect(bnnrt.compile(stored / "converted.onnx", arch="sm_89"))["architectures"] == ["sm_89"]


def test_a_compiled_model_opens_whole(stored):
    assert bnnrt.inspect(stored / "compiled.onnx")["architectures"] == ["sm_89", "sm_90"]
    (node,) = filter(nodes.is_compiled, read(stored / "compiled.onnx").graph)
    program, words = compiler.program_of(node), node.attributes["program"].as_tensor().numpy()
    if program.varies:  # its formulas may come out in another order
        assert (Program.decode(program.encode()), program.encode().size) == (program, words.size)
    else:
        np.testing.assert_array_equal(program.encode(), words)


def test_the_library_takes_a_compiled_model_into_an_engine(stored, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    built = bnnrt.build(stored / "compiled.onnx", tmp_path / "model.plan", arch="sm_89", shapes=RANGES.get(stored.name))
    assert built.plugins == [nodes.FUSED_LAYERS]


@pytest.mark.parametrize(("folder", "version"), [("format-1", 1), ("format-2/tokens", 2)])
def test_a_manifest_opens_whole(folder, version):
    manifest = read_manifest(path := ROOT / "tests/fixtures" / folder / "model.plan.json")
    assert (manifest.manifest_version, manifest.encode()) == (version, path.read_bytes())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_a_compiled_model_runs(stored, backend):
    if cuda.gpu().sm not in (89, 90):
        pytest.skip("the stored model holds code for sm_89 and sm_90")
    assert_computes(bnnrt.load(stored / "compiled.onnx", backend), stored)
