"""The zoo's trained residual network keeps its accuracy, on all of Fashion-MNIST's test images."""

import numpy as np
import onnxruntime
import pytest

import bnnrt
from bnnrt.converters.graph.write import serialise
from bnnrt.models import fashion_mnist, zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not fashion_mnist.FOLDER.is_dir(),
        reason="needs Debian's dataset-fashion-mnist, or BNNRT_FASHION_MNIST to name a folder of its files",
    ),
]


@pytest.fixture(scope="module")
def source():
    return serialise(zoo.network("fashion-react"))


def accuracy(model):
    images, labels = fashion_mnist.load("t10k")
    return (np.concatenate([model(some) for some in np.split(images, 200)]).argmax(1) == labels).mean()


def test_the_source_is_accurate(source):
    session = onnxruntime.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
    assert accuracy(lambda images: session.run(None, {"input": images})[0]) >= 0.91


def test_the_converted_model_is_accurate(source):
    assert accuracy(bnnrt.load(source, "cpu")) >= 0.91


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_each_precision_is_accurate_on_native(source, precision):
    assert accuracy(bnnrt.load(source, "native", precision=precision)) >= 0.91
