"""The package, cross-compiled for aarch64 and run by qemu-user. The reference runs outside it, where it is quick."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import bnnrt
from bnnrt.core.layers import Op, Port, Step
from bnnrt.core.nodes import model_of
from bnnrt.core.packing import pack
from bnnrt.models import EXAMPLE
from bnnrt.plugins import reference
from bnnrt.runtimes.ort import CpuModel
from support import ROOT
from support.layer_cases import CASES, F32, SIGNS, assert_same, dense, make, operands_of, run
from support.random_layers import attention, random_layer, upsampling

TOOLS = os.environ.get("BNNRT_AARCH64")
RUN_MODELS = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("bnnrt/lib/libbnnrt.so")
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
found = [onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, x) for model, x in given]
"""
USE_THE_PACKAGE = """
import os, bnnrt
from bnnrt.core.library import CPU_KERNELS
from bnnrt.models import EXAMPLE
found = [CPU_KERNELS, bnnrt.load(bnnrt.convert(EXAMPLE, verify=False).model, backend="cpu")(given)]
for os.environ["BNNRT_CPU"] in ("", "neon", "avx2"):
    found += [own.found for own in bnnrt.doctor() if own.component == "CPU kernels"]
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TOOLS, reason="BNNRT_AARCH64 does not name a folder that .ci/install-aarch64 has filled"),
]


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    site = tmp_path_factory.mktemp("aarch64")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "-Cinstall.strip=false", "--target", site, ROOT]
    subprocess.run(install, check=True, env=os.environ | {"CXX": f"{TOOLS}/bin/c++", "CXXFLAGS": "-Werror"})

    def run_script(script, given):
        """The script reads `given`, and sets `found`."""
        script = f"from pickle import *; given = load(open(0, 'rb'))\n{script}\ndump(found, open(1, 'wb'))"
        command, environment = [f"{TOOLS}/bin/python", "-c", script], os.environ | {"BNNRT_CPU": ""}
        return pickle.loads(subprocess.check_output(command, input=pickle.dumps(given), cwd=site, env=environment))

    return run_script


def assert_runs(emulate, cases):
    """Each case is a layer, its operands and its results, by name."""
    jobs = [
        (ir.to_proto(model_of(layer)).SerializeToString(), {f"x{i}": x for i, x in enumerate(operands)})
        for layer, operands, _ in cases.values()
    ]
    found = emulate(RUN_MODELS, jobs)
    for (name, (*_, expected)), results in zip(cases.items(), found, strict=True):
        try:
            assert_same(results, expected)
        except AssertionError as error:
            error.add_note(f"in the case {name}")
            raise


def test_layers_match_the_reference(emulate):
    layers = CASES | {f"random-{seed}": random_layer(seed, modern=seed >= 200) for seed in range(100, 300)}
    layers |= {f"{draw.__name__}-{seed}": draw(seed) for draw in (upsampling, attention) for seed in range(20)}
    cases = {}
    for index, (name, layer) in enumerate(layers.items()):
        operands = operands_of(layer, 1 + index % 3 + 12 // layer.inputs[0].pixels)
        cases[name] = layer, operands, reference.run(layer, operands)
    for inputs in (31 * 32, 32 * 32, 4097):  # where every bit differs, a byte holds the counts of 31 words
        layer = replace(
            dense(Port(SIGNS, inputs), 33, steps=(), values=F32), weights=pack(np.ones((33, 1, 1, inputs), bool))
        )
        signs = np.float32([-1, -1, 1]).reshape(-1, 1, 1, 1)
        cases[f"opposite-{inputs}"] = layer, [pack(np.tile(signs > 0, inputs))], [np.tile(signs * inputs, 33)]
    assert_runs(emulate, cases)


def test_floats_round_as_on_this_cpu(emulate):
    """On noise, a fused product, a flushed subnormal or a lost NaN would show."""
    rng, cases = np.random.default_rng(0), {}

    def noise(like):
        if like.dtype.kind != "f":
            return like
        values = (3 * rng.standard_normal(like.shape)).astype(like.dtype)
        values[0] *= np.finfo(like.dtype).smallest_normal
        values[1].flat[rng.integers(0, values[1].size, 8)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 6e4, -6e4]
        return values

    curves = {
        step.name: make(Op.POINTWISE, Port(F32, 999), steps=(step,), values=F32) for step in Step if step.is_curve
    }
    for name, layer in (CASES | curves).items():
        if layer.weights is not None and layer.weights.dtype.kind == "f":
            layer = replace(layer, weights=rng.standard_normal(layer.weights.shape, np.float32))
        if any(x.dtype.kind == "f" for x in operands_of(layer, 0)):
            operands = list(map(noise, operands_of(layer, 3)))
            cases[name] = layer, operands, run(CpuModel(model_of(layer)), operands)
    assert_runs(emulate, cases)


def test_the_example_converts_and_runs_on_neon(emulate):
    images = np.random.default_rng(0).random((8, 1, 28, 28), np.float32)
    sets, scores, default, named, refused = emulate(USE_THE_PACKAGE, images)
    assert (*sets, default, named) == ("neon",) * 3
    assert refused.startswith("BNNRT_CPU=avx2 is not neon")
    np.testing.assert_array_equal(scores, bnnrt.load(EXAMPLE, backend="cpu")(images))
