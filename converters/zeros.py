"""Tells a zero that arrives at a Sign by design from one that is a rounding accident, by running the source."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graphs import activations, op_of
from bnnrt.converters.inputs import generated
from bnnrt.converters.source_runner import SourceRunner
from bnnrt.converters.tensors import Map
from bnnrt.errors import BnnrtError

_ACCIDENT_RATE = 2e-3  # above what even half precision gives by chance


def zero_arrives(model: ir.Model) -> Callable[[Map], bool]:
    @functools.cache
    def by_design() -> set[str] | None:
        names = [str(value.name) for node in model.graph if op_of(node) == "Sign" for value in activations(node)]
        try:
            runner = SourceRunner(model, names)
            noise = generated(runner.inputs, runner.fixed_batch or 2, "normal")
            black = runner.run({name: np.zeros_like(array) for name, array in noise.items()})
            seen = runner.run(noise)
        except BnnrtError:
            return None
        return {name for name in names if not black[name].all() or (seen[name] == 0).mean() > _ACCIDENT_RATE}

    def arrives(sign: Map) -> bool:
        found = by_design()
        return found is None or any(
            value.name in found for value in activations(sign.node)
        )  # keeping it is never wrong

    return arrives
