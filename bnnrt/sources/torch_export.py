"""Exports a PyTorch module with a batch that varies, and holds the export against the module."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
import torch

from bnnrt.converters.graph import prune
from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.ranges import Range, Shapes, sizes_of_input
from bnnrt.core.sessions import open_session, reported
from bnnrt.sources.torch_taps import Tapped

_OPSET, _BATCH = 17, "batch"
_BY_HAND = "export it with torch.onnx.export(dynamo=True), or if it is Brevitas's with export_qonnx, and pass that"

Ranges = Mapping[str, Mapping[int, Range]]  # by input and axis


def exported(module: torch.nn.Module, example: Any, shapes: Shapes) -> onnx.ModelProto:
    """An axis but the batch varies if `shapes` gives it a range, in its input's shape."""
    if any(isinstance(own, torch.jit.ScriptModule) for own in module.modules()):
        raise BnnrtError("the module holds TorchScript, which hides its inner results: pass its torch.onnx.export")
    tapped = Tapped(module, example)
    ranges = {name: _ranges(name, x.ndim, shapes) for name, x in tapped.inputs.items()}
    rows = next((len(x) for x in tapped.inputs.values() if x.ndim), 0)
    batched = [name for name, x in tapped.inputs.items() if x.shape[:1] == (rows,)]
    with _in_inference(tapped):
        outputs = list(tapped.run(list(tapped.inputs.values()), lambda *_: None))
        if not outputs:
            raise BnnrtError("the module returns no tensor")
        outputs = [f"{name}_out" if name in tapped.inputs else name for name in outputs]
        axes = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in ranges.items()}
        for name in batched:
            axes[name][0] = _BATCH
        traced = _traced(tapped, outputs, axes)
        session = open_session(traced, optimise=False)

        def require_equal(batch: int, sizes: Ranges) -> None:
            tensors = {}
            for name, x in tapped.inputs.items():
                least = {axis: own.least for axis, own in sizes.get(name, {}).items()}
                tensors[name] = _like(x, least | {0: batch} if name in batched else least)
            feeds = {own.name: tensors[own.name].cpu().numpy() for own in session.get_inputs()}
            with reported():
                results = session.run(None, feeds)  # as a list, since two taps may be one tensor
            tapped.require_equal(list(tensors.values()), results[: len(outputs)], results[len(outputs) :])

        try:
            require_equal(3 if rows == 2 else 2, {})
            fixed = None
        except BnnrtError:  # as after len(x). The converter may still prove that the batch can vary
            require_equal(fixed := rows, {})
        if any(ranges.values()):
            require_equal(rows, ranges)
    return _without_taps(traced, len(outputs), fixed)


def _ranges(name: str, rank: int, shapes: Shapes) -> dict[int, Range]:
    sizes = sizes_of_input(name, shapes[name], rank) if name in shapes else {}
    return {axis: own for axis, own in sizes.items() if isinstance(own, Range)}


@contextlib.contextmanager
def _in_inference(module: torch.nn.Module) -> Iterator[None]:
    """Without cuDNN, whose TF32 would look like a fault. The tracer's warnings are of what the comparison settles."""
    modes = {own: own.training for own in module.modules()}
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        module.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # it has no export
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_attention)
        for own, mode in modes.items():
            own.training = mode


def _traced(tapped: Tapped, outputs: list[str], axes: Mapping[str, Mapping[int, str]]) -> bytes:
    """Unfolded, so that a batch norm rounds as it does in the module."""
    file = io.BytesIO()
    try:
        torch.onnx.export(
            tapped,
            tuple(tapped.inputs.values()),
            file,
            input_names=list(tapped.inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    except Exception as error:  # its exceptions share no other base
        raise BnnrtError(f"PyTorch cannot trace the module ({one_line(error)[:200]}): {_BY_HAND}") from error
    return file.getvalue()


def _like(example: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """With noise, since an example of zeros would hide a lost sign. Other whole numbers than pixels may be indices."""
    x, generator = example.cpu(), torch.Generator().manual_seed(0)
    for axis, size in sizes.items():
        x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    if x.dtype == torch.uint8:
        x = torch.randint(256, x.shape, generator=generator, dtype=x.dtype)
    elif x.is_floating_point():
        x = x + torch.randn(x.shape, generator=generator).to(x.dtype)
    return x.to(example.device)


def _without_taps(traced: bytes, outputs: int, batch: int | None) -> onnx.ModelProto:
    """And with the names that the module's own export would have."""
    model = ir.from_proto(onnx.load_model_from_string(traced))
    for _ in model.graph.outputs[outputs:]:
        model.graph.outputs.pop()
    prune(model.graph)
    for node in model.graph:
        node.name = node.name and node.name.replace("/_tapped/", "/").replace("/_tapped.", "/")
    for value in (*model.graph.inputs, *model.graph.outputs) if batch else ():
        value.shape = value.shape and ir.Shape([batch if own == _BATCH else own for own in value.shape])
    return ir.to_proto(model)
