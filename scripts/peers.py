"""What bnnrt is measured against: cuDNN and cuBLAS, through PyTorch."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import torch
from torch.nn import functional

Work = Callable[[], object]
Shape = tuple[int, ...]

torch.backends.cudnn.benchmark = True


def versions() -> str:
    cudnn = torch.backends.cudnn.version()
    return f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def microseconds(works: Sequence[Work]) -> float:
    """The median time of a CUDA graph that holds all the work, over groups of five replays as for bnnrt."""
    for work in (*works, *works):
        work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for work in works:
            work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(11):
        start.record()
        for _ in range(5):
            graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / 5)
    return statistics.median(times)


def fp16_floor(source: Path, batch: int) -> float:
    """A network's convolutions and matrix products alone, in half precision. Everything else is taken as free."""

    @functools.cache
    def work(image: Shape, weights: Shape, stride: int) -> Work:
        if len(weights) == 2:
            return functools.partial(functional.linear, _signs(batch, *image), _signs(*weights))
        depth = max(4, weights[1])  # cuDNN's fast kernels take no fewer channels
        return _conv2d(_signs(batch, depth, *image[-2:]), _signs(weights[0], depth, *weights[-2:]), stride)

    time = microseconds([work(*product) for product in _products(source)])
    work.cache_clear()
    torch.cuda.empty_cache()
    return time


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
    a, b = (_signs(count, depth).to(torch.int8) for count in (rows, columns))
    return microseconds([functools.partial(torch._int_mm, a, b.T)])


def _conv2d(x: torch.Tensor, w: torch.Tensor, stride: int) -> Work:
    x, w = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, w))
    return functools.partial(functional.conv2d, x, w, stride=stride, padding=w.shape[2] // 2)


def _signs(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.half).sign_()


@functools.cache
def _products(source: Path) -> list[tuple[Shape, Shape, int]]:
    """A sample's shape, the weights' and the stride, for each Conv and Gemm of a network from the zoo."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(source)).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info):
        shapes.setdefault(info.name, tuple(axis.dim_value for axis in info.type.tensor_type.shape.dim[1:]))

    def stride(node: onnx.NodeProto) -> int:
        return next((own.ints[0] for own in node.attribute if own.name == "strides"), 1)

    linears = (node for node in graph.node if node.op_type in ("Conv", "Gemm"))
    return [(shapes[node.input[0]], shapes[node.input[1]], stride(node)) for node in linears]
