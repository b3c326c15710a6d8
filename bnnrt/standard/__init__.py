"""A converted model in standard ops alone, for a host that cannot load our library.

Each layer is written as plugins/reference.py computes it, on float32 images. An image passes from one layer to the next
as it is, so a tensor is only laid out, or packed, where the host's own nodes or the caller read it.
"""

import onnx_ir as ir

from bnnrt.converters.graph import prune
from bnnrt.converters.graph.write import stamp_versions
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Layer, Port
from bnnrt.core.sessions import open_session
from bnnrt.standard import ports
from bnnrt.standard.cores import core
from bnnrt.standard.steps import epilogue
from bnnrt.standard.wires import Wire, Writer


def standardised(converted: ir.Model) -> ir.Model:
    if any(map(nodes.is_compiled, converted.graph)):
        raise BnnrtError("a compiled model holds GPU code in place of its layers: export the converted model")
    model = converted.clone()
    graph, writer = model.graph, Writer(model.graph)
    images: dict[tuple[ir.Value, Port], Wire] = {}
    for node in list(filter(nodes.is_portable, graph)):
        layer = _checked(node)
        given = list(zip(nodes.operands(node, layer), layer.operands, strict=True))
        for value, port in given:
            if (value, port) not in images:
                images[value, port] = ports.decoded(Wire(writer, value, port.encoding.dtype), port)
        operands = [images[key] for key in given]
        results = epilogue(layer, core(layer, operands[: len(layer.inputs)]), operands)
        for old, port, shape, result in zip(node.outputs, layer.results, layer.result_shapes, results, strict=True):
            image = ports.rounded(result, port)
            new = ports.encoded(image, port, shape).value
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            images[new, port] = image
    graph.sort()
    prune(graph)
    stamp_versions(model)
    for key in [key for key in model.metadata_props if key.startswith(f"{nodes.DOMAIN}.")]:
        del model.metadata_props[key]
    return model


def _checked(node: ir.Node) -> Layer:
    """By the library too, whose parser is the stricter: a damaged node must not become a model that runs."""
    layer = nodes.to_layer(node)
    try:
        open_session(ir.to_proto(nodes.model_of(layer)).SerializeToString(), optimise=False)
    except BnnrtError as error:
        raise BnnrtError(f"node {node.name!r} is not a valid {nodes.DOMAIN} {node.op_type}: {error}") from error
    return layer
