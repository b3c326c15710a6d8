"""The C++ programs in examples/, built by their own CMake files."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import bnnrt
from bnnrt.models import EXAMPLE
from support import ROOT

ONNXRUNTIME, TENSORRT_INCLUDE = os.environ.get("BNNRT_ONNXRUNTIME"), os.environ.get("BNNRT_TENSORRT_INCLUDE")

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def build(example, target, folder, **settings):
    options = [f"-D{name}={value}" for name, value in settings.items()]
    configure = ["cmake", "-GUnix Makefiles", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", *options]
    subprocess.run([*configure, "-S", ROOT / "examples" / example, "-B", folder], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", target], check=True)


@pytest.mark.skipif(not ONNXRUNTIME, reason="BNNRT_ONNXRUNTIME does not name a folder of ONNX Runtime for C++")
def test_a_converted_model_runs_in_onnx_runtime(tmp_path):
    build("onnxruntime", "run_model", tmp_path, CMAKE_PREFIX_PATH=ONNXRUNTIME)
    bnnrt.convert(EXAMPLE, verify=False).save(converted := tmp_path / "converted.onnx")
    images = np.random.default_rng(0).random((5, 1, 28, 28), np.float32)

    def run(samples):
        samples.tofile(tmp_path / "samples")
        command = [tmp_path / "run_model", bnnrt.library_path(), converted, tmp_path / "samples"]
        return subprocess.run(command, capture_output=True, text=True)

    done, truncated = run(images), run(images.ravel()[1:])
    assert done.returncode == 0, done.stderr
    expected = bnnrt.load(converted, backend="cpu")(images)
    np.testing.assert_array_equal(np.loadtxt(done.stdout.splitlines(), np.float32), expected, strict=True)
    assert (truncated.returncode, truncated.stdout) == (1, "")
    assert "whole samples" in truncated.stderr


@pytest.mark.skipif(not TENSORRT_INCLUDE, reason="BNNRT_TENSORRT_INCLUDE does not name the TensorRT and CUDA headers")
def test_the_example_for_an_engine_compiles(tmp_path):
    """It is not linked, so its libraries need only names."""
    libraries = {"NVINFER": "nvinfer", "CUDART": "cudart"}
    build("tensorrt", "run_engine.o", tmp_path, CMAKE_INCLUDE_PATH=TENSORRT_INCLUDE, **libraries)
    assert b"createInferRuntime" in next(tmp_path.rglob("run_engine.cpp.o")).read_bytes()
