"""Building engines with a real TensorRT. The RTX edition does that without a GPU."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import bnnrt
from bnnrt import nodes
from bnnrt.layers import Op
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda

rtx = pytest.mark.skipif(
    bool(find_spec("tensorrt")) or not find_spec("tensorrt_rtx"), reason="needs tensorrt_rtx as the builder"
)


@rtx
def test_two_engines_in_one_process(cli, tmp_path):
    plugins = {"--merge": ["FusedLayers"], "--no-merge": ["BinaryConv", "BinaryFC", "DirectConv"]}
    for flag, expected in plugins.items():
        cli("build", EXAMPLE, "-o", "digits.plan", "--arch", "sm_89", "--batch", "1:8:64", flag)
        engine, manifest = (
            (tmp_path / "digits.plan").read_bytes(),
            json.loads((tmp_path / "digits.plan.json").read_text()),
        )
        assert bnnrt.library_path().read_bytes() in engine
        assert manifest["plugins"] == expected
        assert manifest["batch"] == {"min": 1, "opt": 8, "max": 64}
        assert manifest["inputs"] == [{"name": "image", "dtype": "float32", "shape": [-1, 1, 28, 28]}]
        assert (manifest["architectures"], manifest["engine_bytes"]) == (["sm_89"], len(engine))


@rtx
@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("cannot build for sm_90", ["--arch", "sm_90"]),
        ("MIN <= OPT <= MAX", ["--arch", "sm_89", "--batch", "8:4:16"]),
        ("past this model's limit", ["--arch", "sm_89", "--batch", "1:1:999999999"]),
    ],
)
def test_what_cannot_be_built_is_refused(cli, cause, options):
    cli.refuses(cause, "build", EXAMPLE, "-o", "digits.plan", *options)


@rtx
def test_a_corpus_model_builds(corpus_case, tmp_path):
    converted = bnnrt.convert(corpus_case / "model.onnx", verify=False).model
    manifest = bnnrt.build(converted, tmp_path / "model.plan", arch="sm_89")
    assert manifest["engine_bytes"] == (tmp_path / "model.plan").stat().st_size
    assert manifest["inputs"][0]["shape"][0] == -1


@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt_lean")
def test_the_lean_runtime_finds_every_creator():
    """In a process of its own, since two editions of TensorRT cannot share one."""
    script = """
import sys, tensorrt_lean as trt
registry = trt.get_plugin_registry()
assert registry.load_library(sys.argv[1])
for creator in registry.all_creators:
    found = registry.get_creator(creator.name, "1", "bnnrt")
    print(*([found.name, *(field.name for field in found.field_names)] if found else []))
"""
    listed = subprocess.run(
        [sys.executable, "-c", script, bnnrt.library_path()], check=True, capture_output=True, text=True
    )
    assert set(listed.stdout.splitlines()) - {""} == {f"{op} program" for op in (*Op, nodes.FUSED_LAYERS)}


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("tensorrt"), reason="needs the full TensorRT, which runs engines")
def test_an_engine_gives_the_cpus_results(tmp_path):
    import tensorrt as trt

    bnnrt.build(EXAMPLE, tmp_path / "digits.plan", batch=(1, 8, 64))
    runtime = trt.Runtime(logger := trt.Logger())
    runtime.engine_host_code_allowed = True
    context = runtime.deserialize_cuda_engine((tmp_path / "digits.plan").read_bytes()).create_execution_context()
    images = np.random.default_rng(0).integers(0, 2, (21, 1, 28, 28)).astype(np.float32)
    expected = bnnrt.load(EXAMPLE, "cpu")(images)
    cuda.gpu().enter()
    stream, given, scores = cuda.Stream(), cuda.Buffer(images.nbytes), cuda.Buffer(expected.nbytes)
    stream.upload(given, images)
    context.set_input_shape("image", images.shape)
    context.set_tensor_address("image", given.address)
    context.set_tensor_address("logits", scores.address)
    assert context.execute_async_v3(stream.handle), logger
    np.testing.assert_array_equal(stream.download(scores, expected.shape, expected.dtype), expected)
