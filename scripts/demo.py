"""Converts the two trained networks, and compares each with its source on held-out images."""

import onnx
from digits import training_and_held_out

import bnnrt
from bnnrt.cli import show
from bnnrt.converters.graph.write import serialise
from bnnrt.models import EXAMPLE, fashion_mnist, zoo


def converted(title: str, source: onnx.ModelProto) -> onnx.ModelProto:
    print(f"Converting {title}\n")
    conversion = bnnrt.convert(source)
    show.report(conversion.report)
    print()
    return conversion.model


def digits() -> bool:
    """Whether every layer matches on every image."""
    (_, (images, labels)), source = training_and_held_out(), onnx.load(EXAMPLE)
    model = converted(f"{EXAMPLE.name}, trained on MNIST", source)
    print(f"Running {len(images):,} held-out digits")
    show.verdict(verification := bnnrt.verify(source, model, inputs=images, labels=labels))
    print()
    show.benchmark(bnnrt.bench(source, batch=250))
    return verification.passed


def fashion() -> None:
    source = serialise(zoo.network("fashion-react"))
    model = converted("fashion-react, a residual network trained on Fashion-MNIST", source)
    if fashion_mnist.FOLDER.is_dir():
        images, labels = fashion_mnist.load("t10k")
        print(
            f"Accuracy on {len(images):,} test images: {(bnnrt.load(model)(images).argmax(1) == labels).mean():.2%}\n"
        )
    else:
        print("For its accuracy, install Debian's dataset-fashion-mnist, or name its folder in BNNRT_FASHION_MNIST.\n")
    show.benchmark(bnnrt.bench(source, batch=16))


if __name__ == "__main__":
    passed = digits()
    print()
    fashion()
    raise SystemExit(0 if passed else 1)
