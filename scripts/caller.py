"""The benchmark's part for what a caller waits for: a call and its synchronisation, by the wall clock."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import figures
import numpy as np
from figures import Row

import bnnrt
from bnnrt.converters.graph.write import serialise
from bnnrt.core.layers import Array
from bnnrt.core.library import check, library
from bnnrt.models import zoo
from bnnrt.runtimes.model import Model, wall_clock
from bnnrt.runtimes.pipeline import copy_threads
from bnnrt.tools.benchmark import feeds_for, measure

NETWORKS = ("vgg-cifar", "birealnet18")
SECONDS = 0.2


def calls(_: Path, names: Sequence[str]) -> Iterator[tuple[str, Row]]:
    for name in (name for name in NETWORKS if name in names):
        model = bnnrt.load(serialise(zoo.network(name)), "native", precision="fp16")
        for batch in (1, figures.BATCHES[name][-1]):
            yield f"{name} {batch}", {"network": name, "batch": batch} | times(model, feeds_for(model, batch)["input"])


def times(model: Model, samples: Array) -> Row:
    import torch

    stream, arrays = torch.cuda.current_stream(), [samples, -samples]
    expected = [model.run_whole({"input": x})["logits"] for x in arrays]  # with no graph, slices or staging
    pinned = [torch.from_numpy(x).pin_memory() for x in arrays]
    resident = [x.cuda() for x in pinned]
    scratch, staged, turns = torch.empty_like(resident[0]), pinned[0].clone().pin_memory(), itertools.cycle(arrays)

    def on_gpu(x: Any) -> Any:
        y = model(x)
        stream.synchronize()
        return y

    def copy() -> None:
        scratch.copy_(pinned[0], non_blocking=True)
        stream.synchronize()

    def stage(x: Array) -> None:
        check(library().bnnrt_copy(staged.data_ptr(), x.ctypes.data, x.nbytes, copy_threads()))

    stage(arrays[1])
    np.testing.assert_array_equal(staged.numpy(), arrays[1])
    return {
        "kernels": measure(model.timer({"input": samples}), 1, SECONDS).median_us,
        "gpu": checked(on_gpu, resident, expected),
        "numpy": checked(model, arrays, expected),
        "pinned": checked(model, [x.numpy() for x in pinned], expected),
        "copy": measure(wall_clock(copy), 1, SECONDS).median_us,
        "staging": measure(wall_clock(lambda: stage(next(turns))), 1, SECONDS).median_us,
    }


def checked(call: Callable[[Any], Any], inputs: Sequence[Any], expected: Sequence[Array]) -> float:
    """The inputs take turns and the last results are kept, so no call has the addresses of the one before it."""
    turns = itertools.cycle(zip(inputs, expected, strict=True))
    results: collections.deque[tuple[Any, Array]] = collections.deque(maxlen=4)

    def turn() -> None:
        x, wanted = next(turns)
        results.append((call(x), wanted))

    median = measure(wall_clock(turn), 1, SECONDS).median_us
    for y, wanted in results:
        np.testing.assert_array_equal(y if isinstance(y, np.ndarray) else y.cpu().numpy(), wanted, strict=True)
    return median
