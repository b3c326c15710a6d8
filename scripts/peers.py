"""What bnnrt is measured against: cuDNN and cuBLAS, through PyTorch."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch.nn import functional

from bnnrt.models import zoo

Work = Callable[[], object]
Shape = tuple[int, ...]

torch.backends.cudnn.benchmark = True


class Product(NamedTuple):
    """A convolution, padded by half its window, a matrix product, or with no weights both products of attention."""

    image: Shape  # one sample's
    weights: Shape
    stride: int


def versions() -> str:
    cudnn = torch.backends.cudnn.version()
    return f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def microseconds(works: Sequence[Work], groups: int = 11) -> float:
    """The median time of a CUDA graph that holds all the work, over groups of five replays as for bnnrt."""
    for work in (*works, *works):
        work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for work in works:
            work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(groups):
        start.record()
        for _ in range(5):
            graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / 5)
    return statistics.median(times)


def fp16_floor(network: str, batch: int) -> float:
    """A network's convolutions and matrix products alone, in half precision. Everything else is taken as free."""
    return _floor(products(network), batch)


def frame_floor(network: str, height: int, width: int) -> float:
    """The same for one frame, through a network whose convolutions all keep its size."""
    return _floor([own._replace(image=(own.image[0], height, width)) for own in products(network)], 1)


def _floor(products: Sequence[Product], batch: int) -> float:
    works = {product: in_fp16(product, batch) for product in dict.fromkeys(products)}
    time = microseconds([works[product] for product in products])
    del works
    torch.cuda.empty_cache()
    return time


def in_fp16(product: Product, batch: int) -> Work:
    image, weights, stride = product
    if not weights:
        return functools.partial(functional.scaled_dot_product_attention, *(signs(batch, *image) for _ in range(3)))
    if len(weights) == 2:
        return functools.partial(functional.linear, signs(batch, *image), signs(*weights))
    depth = max(4, weights[1])  # cuDNN's fast kernels take no fewer channels
    x, w = signs(batch, *image[1:], depth), signs(weights[0], *weights[2:], depth)
    return _conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), stride)


def convolution(batch: int, side: int, inputs: int, channels: int, size: int, stride: int) -> dict[str, float]:
    """cuDNN's time in each arithmetic, channels-last, with no bias or activation."""
    times = {}
    for name, dtype in (("fp32", torch.float), ("tf32", torch.float), ("fp16", torch.half)):
        torch.backends.cudnn.allow_tf32 = name == "tf32"
        x = torch.randn(batch, max(4, inputs), side, side, device="cuda", dtype=dtype)
        w = torch.randn(channels, max(4, inputs), size, size, device="cuda", dtype=dtype)
        times[name] = microseconds([_conv2d(x, w, stride)] * 4) / 4
    return times


def int8_product(rows: int, columns: int, depth: int) -> float:
    a, b = (signs(count, depth).to(torch.int8) for count in (rows, columns))
    return microseconds([functools.partial(torch._int_mm, a, b.T)])


def _conv2d(x: torch.Tensor, w: torch.Tensor, stride: int) -> Work:
    x, w = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, w))
    return functools.partial(functional.conv2d, x, w, stride=stride, padding=w.shape[2] // 2)


def signs(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.half).sign_()


@functools.cache
def products(network: str) -> list[Product]:
    """Each Conv, Gemm and MatMul of a network from the zoo."""
    model = zoo.network(network)
    for name, value in list(model.graph.initializers.items()):
        if value.const_value and value.const_value.size > 64:  # inference needs only its shape, and copies all it gets
            model.graph.inputs.append(model.graph.initializers.pop(name))
    graph = onnx.shape_inference.infer_shapes(ir.to_proto(model)).graph
    shapes = {
        info.name: tuple(axis.dim_value for axis in info.type.tensor_type.shape.dim)
        for info in (*graph.input, *graph.value_info)
    }

    def stride(node: onnx.NodeProto) -> int:
        return next((own.ints[0] for own in node.attribute if own.name == "strides"), 1)

    def product(node: onnx.NodeProto) -> Product | None:
        image, weights = shapes[node.input[0]][1:], shapes[node.input[1]]
        if node.op_type != "MatMul":
            return Product(image, weights, stride(node))
        if len(weights) == 2:
            return Product(image, weights[::-1], 1)
        return None if makers[node.input[0]] == "Cast" else Product(image, (), 1)  # attention counts at its queries

    makers = {name: node.op_type for node in graph.node for name in node.output}
    return [own for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul") and (own := product(node))]
