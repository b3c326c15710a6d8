"""Brings a source model into the plain form that the later passes and the verifier expect."""

from collections.abc import Collection, Container, Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from bnnrt.converters.graph import ANY_BATCH, attribute, dims, lengths, op_of, prune, varies
from bnnrt.converters.graph.source_runner import has_halves
from bnnrt.converters.graph.write import stamp_versions
from bnnrt.converters.prepare import attention, batch, channels, moves, probes, qonnx, rows_first, squeezes
from bnnrt.converters.prepare.batch import BATCH_NAME
from bnnrt.converters.prepare.fold import UNSURE, Folder
from bnnrt.core import ranges
from bnnrt.core.errors import BnnrtError, one_line

Shapes = ranges.Shapes

OLDEST_OPSET = 7  # the first with NumPy's broadcasting
NEWEST_OPSET = 23  # what ONNX Runtime 1.24 and TensorRT 10 both read


def tidy(model: ir.Model, shapes: Shapes) -> None:
    """Inlines functions, gives everything one name, and fixes the axes that `shapes` sizes. No number changes."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    if graph.opset_imports.setdefault("", 17) < OLDEST_OPSET:
        raise BnnrtError(f"the model has opset {graph.opset_imports['']}: export it with opset {OLDEST_OPSET} or later")
    try:
        common.InlinePass()(model)
        common.NameFixPass()(model)
    except (ir.passes.PassError, ir.passes.PreconditionError, ValueError) as error:
        raise BnnrtError(f"cannot inline the model's functions: {one_line(error.__cause__ or error)}") from error
    if graph.opset_imports[""] > NEWEST_OPSET:
        _lower_opset(graph)
    prune(graph)
    for node in graph:
        _spell_out_padding(node)
    _fix_axes(graph, shapes)


def simplify(model: ir.Model) -> bool:
    """Folds constants, and frees a fixed batch where that is safe. Returns whether rows are independent.

    From here on every shape that is known is numeric, with `ANY_BATCH` for a batch that varies, and a `Length` for
    any other axis that does.
    """
    graph = model.graph
    fold(graph)
    channels.respell(graph)
    squeezes.keep_batch(graph)
    size = batch.common_batch(graph)
    if size and size != ANY_BATCH:
        batch.free_batch(graph, size)
        prune(graph)
    return size is not None


def put_rows_first(graph: ir.Graph) -> list[str]:
    """In a simplified graph. Returns the results of the products that were sequence-first."""
    if products := rows_first.respell(graph):
        _settle(graph)
    return products


def join_heads(graph: ir.Graph, results: Collection[str]) -> None:
    """Respells the products of two activations that have those results."""
    if results:
        attention.respell(graph, results)
        _settle(graph)


def _settle(graph: ir.Graph) -> None:
    Folder(graph).run()
    moves.cancel(graph)


def rearranged(source: ir.Model, shapes: Shapes, results: Collection[str]) -> ir.Model:
    """The source with the products that have those results laid out as the converter laid them out."""
    model = source.clone()
    tidy(model, shapes)
    declared = declared_shapes(model.graph)
    simplify(model)
    turned = put_rows_first(model.graph)
    join_heads(model.graph, set(results).difference(turned))
    restore_shapes(model.graph, declared)
    stamp_versions(model)
    return model


def fold(graph: ir.Graph, only: Container[str] | None = None) -> None:
    _number_batch(graph)
    probes.choose(graph, lambda copy: Folder(copy, only).run())
    Folder(graph, only).run()
    prune(graph)
    for domain in qonnx.DOMAINS:
        if all(node.domain != domain for node in graph):
            graph.opset_imports.pop(domain, None)


def _number_batch(graph: ir.Graph) -> None:
    """Puts `ANY_BATCH` in place of a batch that varies."""
    batch_names = {value.shape[0] for value in graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    for value in graph.inputs:
        if value.shape and isinstance(value.shape[0], ir.SymbolicDim):
            value.meta[BATCH_NAME] = value.shape[0].value
            value.shape = ir.Shape([ANY_BATCH, *value.shape[1:]])
    for value in (value for node in graph for value in node.outputs):
        # Declared shapes go stale, so they serve only where inference has nothing to say, and only if they vary too.
        named = value.shape and value.shape[0] in batch_names and value.shape[0] != ir.SymbolicDim(None)
        value.shape = (
            ir.Shape([ANY_BATCH, *value.shape[1:]]) if named and value.shape else None if batch_names else value.shape
        )


def runnable(source: ir.Model, shapes: Shapes) -> ir.Model:
    """The source as ONNX Runtime can time it. A QONNX model is simplified, and may get a batch that varies."""
    return as_written(source, shapes, {"Einsum"}, simplified=True)


def as_written(source: ir.Model, shapes: Shapes, lowered: Collection[str] = (), simplified: bool = False) -> ir.Model:
    """The source with only QONNX and those ops lowered, which takes its constants to be evaluated."""
    model = source.clone()
    tidy(model, shapes)
    if any(qonnx.is_quantiser(node) or op_of(node) in lowered for node in model.graph):
        declared = declared_shapes(model.graph)
        if simplified:
            simplify(model)
        else:
            fold(model.graph, {"If", *lowered})  # no shape is known after an If
        restore_shapes(model.graph, declared)
    elif has_halves(model.graph):
        Folder(model.graph).run_on_constants()  # in one session it would compute the weights in float32
    stamp_versions(model)
    return model


def declared_shapes(graph: ir.Graph) -> dict[str | None, ir.Shape | None]:
    return {value.name: value.shape for value in (*graph.outputs, *graph.inputs)}


def infer_shapes(graph: ir.Graph) -> None:
    """Gives a model that is folded already the numeric shapes that `simplify` would, and changes no node."""
    _number_batch(graph)
    Folder(graph).infer()


def restore_shapes(graph: ir.Graph, declared: Mapping[str | None, ir.Shape | None]) -> None:
    """Gives each batch a name again. The inputs and outputs keep the names that their axes had."""
    firsts = batch.batches(graph)
    several = len(set(firsts.values())) > 1
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        value.const_value = None  # of quantised weights, whose nodes stay
        old, shape, first = declared.get(value.name), dims(value), firsts.get(value, value)
        if shape is None:
            value.shape = old
            continue
        unnamed = "batch" if not several else f"{first.name}_batch" if first.is_graph_input() else None
        name = ir.SymbolicDim(first.meta.get(BATCH_NAME) or unnamed)
        axes = [name if size == ANY_BATCH else ir.SymbolicDim(None) if varies(size) else size for size in shape]
        for index in (index for index in range(len(shape)) if _is_open(value, index)):
            named = old[index] if old and len(old) == len(shape) else None
            axes[index] = named if isinstance(named, ir.SymbolicDim) else ir.SymbolicDim(None)
        if old and shape and varies(shape[0]) and isinstance(old[0], ir.SymbolicDim) and old[0].value:
            axes[0] = old[0]
        value.shape = ir.Shape(axes)


def _is_open(value: ir.Value, index: int) -> bool:
    """A host would fold the Shape of a tensor whose sizes are all stated."""
    size = (dims(value) or ())[index]
    return isinstance(size, lengths.Length) or (UNSURE in value.meta and not varies(size))


def _lower_opset(graph: ir.Graph) -> None:
    """Stamps an older opset if every node's signature is the same there. Later ones mostly add element types."""

    def signature(op_type: str, opset: int) -> object:
        schema = onnx.defs.get_schema(op_type, min(opset, onnx.defs.onnx_opset_version()))
        parameters = [parameter.name for parameter in (*schema.inputs, *schema.outputs)]
        return parameters, set(schema.attributes) - {"round_mode"}

    standard = [node for node in ir.traversal.RecursiveGraphIterator(graph) if node.domain == ""]
    if all(
        onnx.defs.has(op_type, NEWEST_OPSET)
        and signature(op_type, NEWEST_OPSET) == signature(op_type, graph.opset_imports[""])
        for op_type in {node.op_type for node in standard}
    ):
        graph.opset_imports[""] = NEWEST_OPSET
        for node in standard:
            node.attributes.pop("round_mode", None)  # of casts to a type that the older opset lacks


def _spell_out_padding(node: ir.Node) -> None:
    """PyTorch exports `padding="same"` as auto_pad, which ONNX Runtime refuses together with a dilation."""
    rule, dilations = attribute(node, "auto_pad", ""), attribute(node, "dilations", [1])
    if op_of(node) == "Conv" and rule.startswith("SAME") and max(dilations) > max(attribute(node, "strides", [1])) == 1:
        totals = [(size - 1) * gap for size, gap in zip(attribute(node, "kernel_shape", ()), dilations, strict=False)]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        if totals:
            node.attributes["pads"] = ir.AttrInt64s("pads", less + more if rule == "SAME_UPPER" else more + less)
            del node.attributes["auto_pad"]


def _fix_axes(graph: ir.Graph, shapes: Shapes) -> None:
    known = {name for value in graph.inputs for name in (value.name, *map(str, value.shape or ()))}
    for name in shapes:
        if name not in known:
            raise BnnrtError(
                f"--shape: the model has no input or axis {name!r}; its inputs are {[v.name for v in graph.inputs]}"
            )
    for value in graph.inputs:
        given = shapes.get(str(value.name))
        if value.shape is None and given is None:
            raise BnnrtError(f"input {value.name!r} has no shape: give it with --shape {value.name}=1x3x224x224, say")
        unknown = [ir.SymbolicDim(None)] * (1 if isinstance(given, int) else len(given or ()))
        axes: list[int | ir.SymbolicDim] = [*(unknown if value.shape is None else value.shape)]
        sizes = {} if given is None else ranges.sizes_of_input(str(value.name), given, len(axes))
        for index, axis in enumerate(axes):
            size = sizes.get(index)  # a batch is fixed only by its own name
            if isinstance(axis, int) and axis > 0:
                if size not in (None, axis):
                    raise BnnrtError(f"--shape: axis {index} of input {value.name!r} is {axis}, and cannot be {size}")
                continue
            if size is None and str(axis) in shapes:
                size = ranges.size_of_axis(str(axis), shapes[str(axis)])
                if not index:
                    ranges.refuse_batch_range(str(value.name), size)
            varying = axis if isinstance(axis, ir.SymbolicDim) else ir.SymbolicDim(None)
            axes[index] = size if isinstance(size, int) else varying
        value.shape = ir.Shape(axes)
