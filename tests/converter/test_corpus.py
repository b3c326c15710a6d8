"""Models as real exporters write them. Each case is a folder with model.onnx, inputs.npz, outputs.npz and case.json."""

import json

import numpy as np
import pytest

import bnnrt
from support.gpu_harness import variants


def assert_outputs(case, outputs):
    facts = json.loads((case / "case.json").read_text())
    for name, expected in np.load(case / "outputs.npz").items():
        assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
        close = np.abs(outputs[name].astype(float) - expected) <= facts["tolerance"] * np.abs(expected).max()
        assert close.reshape(len(close), -1).all(1).sum() >= facts.get("rows_that_must_match", len(close))


def test_on_the_cpu(corpus_case):
    converted, inputs = (
        bnnrt.convert(corpus_case / "model.onnx", verify=False),
        dict(np.load(corpus_case / "inputs.npz")),
    )
    facts = json.loads((corpus_case / "case.json").read_text())
    assert sum(layer.reason is None for layer in converted.report.layers) >= facts["binary_layers"]
    assert_outputs(corpus_case, bnnrt.load(converted.model, "cpu").run(inputs))
    assert bnnrt.verify(corpus_case / "model.onnx", converted.model, inputs=inputs, backend="cpu").failures == []


@pytest.mark.gpu
def test_on_the_gpu(corpus_case):
    converted, inputs = (
        bnnrt.convert(corpus_case / "model.onnx", verify=False),
        dict(np.load(corpus_case / "inputs.npz")),
    )
    compiled = bnnrt.compile(converted.model)
    hosted = bnnrt.load(compiled, "cuda")
    outputs = hosted.run(inputs)
    assert_outputs(corpus_case, outputs)
    assert bnnrt.verify(corpus_case / "model.onnx", compiled, inputs=inputs).failures == []

    replay = hosted.captured({name: np.zeros_like(array) for name, array in inputs.items()})
    for _ in range(3):  # the graph is captured in one of these runs
        replay.run()
    for name, array in inputs.items():
        replay.inputs[name].update_inplace(array)
    replay.run()
    others = [{name: value.numpy() for name, value in replay.outputs.items()}]
    if not converted.report.host_ops:
        others += [bnnrt.load(converted.model, "native", merge=merge).run(inputs) for merge in (True, False)]
        others += [model.run(inputs) for model in variants(compiled)]
    for other in others:
        np.testing.assert_equal(other, outputs)


@pytest.mark.gpu
def test_on_the_gpu_with_winograd(corpus_case):
    converted = bnnrt.convert(corpus_case / "model.onnx", winograd="always", verify=False)
    if not any(layer.form for layer in converted.report.layers):
        pytest.skip("it has no float 3×3 layer")
    compiled, inputs = bnnrt.compile(converted.model), dict(np.load(corpus_case / "inputs.npz"))
    assert_outputs(corpus_case, bnnrt.load(converted.model, "cpu").run(inputs))
    assert_outputs(corpus_case, bnnrt.load(compiled, "cuda").run(inputs))
    assert bnnrt.verify(corpus_case / "model.onnx", compiled, inputs=inputs).failures == []
