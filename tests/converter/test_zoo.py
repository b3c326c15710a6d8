import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.converters.graph.inputs import generated
from bnnrt.converters.graph.write import serialise
from bnnrt.models import zoo
from support.gpu_harness import variants

BINARY_LAYERS = {"mlp-mnist": 4, "vgg-cifar": 8, "resnet14-cifar": 14, "alexnet": 7, "vgg16": 15, "resnet18": 18}
BINARY_LAYERS |= {"birealnet18": 16, "birealnet18-u8": 16, "reactnet-a": 31, "fashion-react": 16}
BINARY_LAYERS |= {"vgg-cifar-w1a2": 8, "vgg-cifar-w2a2": 8, "real2bin18": 16, "bibert-base": 96}


@pytest.mark.slow
@pytest.mark.parametrize("name", BINARY_LAYERS)
def test_a_network_is_all_ours_and_its_signs_are_mixed(name):
    conversion = bnnrt.convert(serialise(zoo.network(name)), strict=True, verify=False)
    assert sum(layer.reason is None for layer in conversion.report.layers) == BINARY_LAYERS[name]
    assert conversion.report.host_ops == {}

    graph = conversion.model.graph
    bits = [info for info in graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.INT32]
    graph.output.extend(bits)
    model = bnnrt.load(conversion.model, "cpu")
    outputs = model(generated(model.inputs, 2, "normal"))
    most = 0.98 if name == "reactnet-a" else 0.85  # its signs follow an RPReLU, with no batch norm to centre them
    for info in bits:
        assert 0.15 < np.unpackbits(outputs[info.name].view(np.uint8)).mean() < most, info.name


@pytest.mark.parametrize(("name", "size"), [("birealnet18", (64, 96)), ("sr-x2", (9, 14))])
def test_a_network_may_vary_and_keeps_its_weights(name, size):
    fixed, varying = (serialise(zoo.network(name, varying=own)) for own in (False, True))
    assert (fixed.graph.node, fixed.graph.initializer) == (varying.graph.node, varying.graph.initializer)
    conversion = bnnrt.convert(varying, strict=True, verify=False)
    assert conversion.report.host_ops == {}
    x = np.random.default_rng(0).standard_normal((2, 3, *size), np.float32)
    assert bnnrt.verify(varying, conversion.model, inputs=x, backend="cpu").passed


def test_a_network_with_a_flattened_image_does_not_vary(cli):
    cli.refuses("alexnet takes one size", "zoo", "alexnet", "-o", "any.onnx", "--varying")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
@pytest.mark.parametrize("name", BINARY_LAYERS)
def test_every_batch_variant_is_verified_and_merging_changes_no_bit(name, precision):
    source = serialise(zoo.network(name))
    converted = bnnrt.convert(source, verify=False).model
    compiled = bnnrt.compile(converted, precision=precision)
    assert bnnrt.verify(source, compiled).failures == []

    apart = bnnrt.load(converted, precision=precision, merge=False)
    samples = generated(apart.inputs, 131, "normal")["input"]
    expected = apart(samples)
    for model in variants(compiled):
        np.testing.assert_array_equal(model.run_whole({"input": samples})["logits"], expected)
