"""The 8-bit floor: each of a network's products in whichever of int8, fp8 and fp16 is fastest, and all else free.

PyTorch has no 8-bit convolution, so those go through cuDNN's graph API. cuDNN compiles many of their plans, which takes
far longer than timing them. So workers build the plans side by side, and take turns on the GPU.
"""

import contextlib
import functools
import math
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.synchronize import Lock
from typing import Any

import cudnn
import peers
import torch
from peers import Product, Work
from torch.nn import functional

from bnnrt.core.layers import round_up

PLANS = 6  # the first that build, in the order of cuDNN's heuristics
# PyTorch's type, cuDNN's, that of the sums, and the fewest channels that cuDNN takes.
KINDS = {
    "int8": (torch.int8, cudnn.data_type.INT8, cudnn.data_type.INT32, 4),
    "fp8": (torch.float8_e4m3fn, cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, 16),
}
_UNSUPPORTED = (cudnn.cudnnGraphNotSupportedError, RuntimeError)

_gpu: Lock


def floors(batches: Mapping[str, int]) -> Iterator[tuple[str, float]]:
    """For each of these networks of the zoo. A layer that several have is timed once."""
    context = multiprocessing.get_context("spawn")
    _share(context.Lock())
    with ProcessPoolExecutor(min(16, len(os.sched_getaffinity(0))), context, _share, (_gpu,)) as pool:

        @functools.cache
        def narrow(product: Product, batch: int) -> dict[str, Future[float]]:
            return {
                kind: pool.submit(_convolution, product, batch, kind) for kind in KINDS if len(product.weights) == 4
            }

        @functools.cache
        def fastest(product: Product, batch: int) -> float:
            times = _in_pytorch(product, batch) | {kind: own.result() for kind, own in narrow(product, batch).items()}
            print(batch, *product, {kind: round(time, 1) for kind, time in times.items()}, flush=True)
            return min(times.values())

        for network, batch in batches.items():
            for product in peers.products(network):
                narrow(product, batch)
        for network, batch in batches.items():
            yield network, sum(fastest(product, batch) for product in peers.products(network))


def _share(lock: Lock) -> None:
    global _gpu
    _gpu = lock
    torch.set_num_threads(1)


def _microseconds(work: Work) -> float:
    """Four to a graph, so that little of a graph's own launch is counted."""
    return peers.microseconds([work] * 4, groups=3) / 4


def _in_pytorch(product: Product, batch: int) -> dict[str, float]:
    with _gpu:
        works = {"fp16": peers.in_fp16(product, batch)}
        if len(product.weights) == 2:
            works |= _matrix_products(batch * math.prod(product.image[:-1]), *product.weights)
        times = {kind: _microseconds(work) for kind, work in works.items()}
        del works
        torch.cuda.empty_cache()
    return times


def _matrix_products(rows: int, columns: int, depth: int) -> dict[str, Work]:
    columns, depth = round_up(columns, 16), round_up(depth, 16)  # cuBLAS takes only such sizes
    a, b = peers.signs(rows, depth), peers.signs(columns, depth).T
    fp8, scales = torch.float8_e4m3fn, [torch.ones((), device="cuda")] * 2
    return {
        "int8": functools.partial(torch._int_mm, a.to(torch.int8), b.to(torch.int8)),
        "fp8": functools.partial(torch._scaled_mm, a.to(fp8), b.to(fp8), *scales, out_dtype=fp8, use_fast_accum=True),
    }


@functools.cache
def _handle() -> int:
    torch.zeros(1, device="cuda")  # starts CUDA now, not during this worker's turn
    return cudnn.create_handle()


def _convolution(product: Product, batch: int, kind: str) -> float:
    """The best plan that gives the right result, channels-last and 8-bit in and out. Infinite if cuDNN has none."""
    dtype, stored, summed, least = KINDS[kind]
    handle, (channels, depth, *window) = _handle(), product.weights
    image, filters = (
        torch.randn(count, *extent, max(least, depth)).sign().permute(0, 3, 1, 2)
        for count, extent in ((1, product.image[1:]), (channels, window))
    )
    geometry = {"padding": [size // 2 for size in window], "stride": [product.stride] * 2, "dilation": [1, 1]}
    wanted = functional.conv2d(image, filters, **geometry)[0].permute(1, 2, 0).clamp(-127, 127)

    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=summed, compute_data_type=summed, handle=handle)
    x = graph.tensor([batch, *image.shape[1:]], list(image.stride()), stored)
    w = graph.tensor(list(filters.shape), list(filters.stride()), stored)
    y = graph.conv_fprop(x, w, **geometry)
    y.set_output(True).set_data_type(stored)
    plans = _built_plans(graph)

    def best() -> float:
        buffers = {
            x: image.permute(0, 2, 3, 1).to(dtype).cuda().view(torch.int8).repeat(batch, 1, 1, 1),
            w: filters.permute(0, 2, 3, 1).to(dtype).cuda().view(torch.int8),
            y: torch.empty(batch, *wanted.shape, dtype=torch.int8, device="cuda"),
        }
        size = max(map(graph.get_workspace_size_plan_at_index, plans))
        workspace, expected = torch.empty(size + 1, dtype=torch.int8, device="cuda"), wanted.cuda()

        def run(plan: int) -> None:
            cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
            graph.execute_plan_at_index(buffers, workspace, plan, handle)

        def is_right(plan: int) -> bool:
            buffers[y].zero_()
            with contextlib.suppress(*_UNSUPPORTED):  # a plan may refuse only now
                run(plan)
            found = buffers[y][-1].view(dtype).float().clamp(-127, 127)
            return torch.allclose(found, expected, rtol=0.07)  # fp8 rounds by up to a sixteenth

        works = [functools.partial(run, plan) for plan in plans if is_right(plan)]
        return _microseconds(min(works, key=lambda work: peers.microseconds([work], groups=1))) if works else math.inf

    with _gpu:
        time = best() if plans else math.inf
        torch.cuda.empty_cache()
    return time


def _built_plans(graph: Any) -> list[int]:
    graph.validate()
    try:
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
    except _UNSUPPORTED:
        return []
    plans: list[int] = []
    for plan in range(graph.get_execution_plan_count()):
        with contextlib.suppress(*_UNSUPPORTED):
            graph.build_plan_at_index(plan)
            plans.append(plan)
        if len(plans) == PLANS:
            break
    return plans
