"""Each node's time on the CPU, as ONNX Runtime's profiler sees it in the whole model, beside its floor: the longer of
its arithmetic and its memory traffic at the rates of layers that suit our kernels perfectly."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt.core import nodes
from bnnrt.core.layers import Array, Encoding, Layer, Op, Port
from bnnrt.core.sessions import open_session, run_session
from bnnrt.tools.profile import LayerTime

_RUNS = 21
_EVENT = "_kernel_time"

Event = dict[str, Any]


def profile_on_cpu(portable: ir.Model, feeds: Mapping[str, Array]) -> Iterator[LayerTime]:
    """The host's nodes too, as it has rewritten them. Their floor counts only their traffic."""
    layers = {node.name: nodes.to_layer(node) for node in portable.graph if nodes.is_portable(node)}
    ideals = _ideal(Op.BINARY_FC, Encoding.SIGNS, 8192), _ideal(Op.DIRECT_CONV, Encoding.FLOAT32, 512)
    binary_rate, float_rate = (_products(*timed) / timed[1]["dur"] for timed in ideals)
    _, copy = _ideal(Op.POINTWISE, Encoding.FLOAT32, 128)
    for name, event in _events(portable, feeds).items():
        layer = layers.get(name)
        arithmetic = _products(layer, event) / (binary_rate if layer.op.is_binary else float_rate) if layer else 0
        floor = max((_traffic(event) / _traffic(copy) * copy["dur"], "memory"), (arithmetic, "arithmetic"))
        yield LayerTime(name, event["args"]["op_name"], event["dur"], *floor)


def _events(model: ir.Model, feeds: Mapping[str, Array]) -> dict[str, Event]:
    """For each node, its run of median length."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(ir.to_proto(nodes.unsqueezed(model)).SerializeToString(), profile=Path(folder))
        for _ in range(_RUNS):
            run_session(session, feeds)
        runs = defaultdict(list)
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            if event["name"].endswith(_EVENT):
                runs[event["name"].removesuffix(_EVENT)].append(event | {"dur": event["dur"] + 0.5})  # it rounds down
    return {name: sorted(own, key=lambda event: event["dur"])[len(own) // 2] for name, own in runs.items()}


def _ideal(op: Op, encoding: Encoding, depth: int) -> tuple[Layer, Event]:
    """A layer of whole panels and no steps, that fits the cache."""
    given, values = Port(encoding, depth), Port(Encoding.FLOAT32, 128)
    weights = np.ones((values.channels, 1, 1, given.depth), encoding.dtype) if op.has_weights else None
    layer = Layer(op, (given,), values.channels, values=values, weights=weights)
    (event,) = _events(nodes.model_of(layer), {"x0": np.ones((1536, *given.shape), encoding.dtype)}).values()
    return layer, event


def _products(layer: Layer, event: Event) -> int:
    ((batch, *_),) = event["args"]["output_type_shape"][0].values()
    return batch * math.prod(layer.extent) * layer.channels * layer.fan_in if layer.op.has_weights else 0


def _traffic(event: Event) -> int:
    return sum(int(event["args"][f"{kind}_size"]) for kind in ("activation", "parameter", "output"))
