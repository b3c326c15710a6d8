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
    _require_traceable(module)
    tapped = Tapped(module, example)
    ranges = {name: _ranges(name, x.ndim, shapes) for name, x in tapped.inputs.items()}
    rows = next((len(x) for x in tapped.inputs.values() if x.ndim), 0)
    batched = [name for name, x in tapped.inputs.items() if x.shape[:1] == (rows,)]
    with _borrowed(module), _in_inference(tapped):
        outputs = list(tapped.run(list(tapped.inputs.values()), lambda *_: None))
        if not outputs:
            raise BnnrtError("the module returns no tensor")
        axes = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in ranges.items()}
        for name in batched:
            axes[name][0] = _BATCH
        traced = _traced(tapped, outputs, axes)
        session = open_session(traced.SerializeToString(), optimise=False)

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


def _require_traceable(module: torch.nn.Module) -> None:
    if any(isinstance(own, torch.jit.ScriptModule) for own in module.modules()):
        raise BnnrtError("the module holds TorchScript, which hides its inner results: pass its torch.onnx.export")
    for name, own in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(own) or own.is_meta:
            raise BnnrtError(f"the module's {name!r} has no values yet: load its weights first")


def _ranges(name: str, rank: int, shapes: Shapes) -> dict[int, Range]:
    sizes = sizes_of_input(name, shapes[name], rank) if name in shapes else {}
    return {axis: own for axis, own in sizes.items() if isinstance(own, Range)}


@contextlib.contextmanager
def _borrowed(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what `forward` and `train` do to it: BinaryNet's layers write their signs over their latent weights.

    A deep copy would not do, since its closures would still call the original.
    """
    tensors = [*module.parameters(), *module.buffers()]
    tables = [table for own in module.modules() for table in (vars(own), own._parameters, own._buffers)]
    entries: list[tuple[Any, dict[str, Any]]] = [(table, dict(table)) for table in (*tables, *map(vars, tensors))]
    contents = [(own, own.data, own.requires_grad) for own in tensors]
    try:
        for own in tensors:
            with torch.inference_mode(own.is_inference()):  # the new data must be of the old one's kind
                own.data = own.data.clone()
        yield
    finally:
        for own, data, requires_grad in contents:
            with torch.inference_mode(own.is_inference()):
                own.data = data
                own.requires_grad_(requires_grad)
        for table, before in entries:
            table.clear()
            table.update(before)


@contextlib.contextmanager
def _in_inference(module: torch.nn.Module) -> Iterator[None]:
    """Without cuDNN, whose TF32 would look like a fault. The tracer's warnings are of what the comparison settles."""
    try:
        module.eval()
    except NotImplementedError as error:  # as torch.export's modules do
        raise BnnrtError(f"the module has no eval mode ({one_line(error)}): {_BY_HAND}") from error
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it has no export
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_attention)


def _traced(tapped: Tapped, outputs: list[str], axes: Mapping[str, Mapping[int, str]]) -> onnx.ModelProto:
    """Unfolded, so that a batch norm rounds as it does in the module, and with the names of the module's own export."""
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
    traced = onnx.load_model_from_string(file.getvalue())
    for node in traced.graph.node:
        node.name = node.name.replace("/_tapped/", "/").replace("/_tapped.", "/")
    return traced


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


def _without_taps(traced: onnx.ModelProto, outputs: int, batch: int | None) -> onnx.ModelProto:
    model = ir.from_proto(traced)
    for _ in model.graph.outputs[outputs:]:
        model.graph.outputs.pop()
    prune(model.graph)
    for value in (*model.graph.inputs, *model.graph.outputs) if batch else ():
        value.shape = value.shape and ir.Shape([batch if own == _BATCH else own for own in value.shape])
    return ir.to_proto(model)
