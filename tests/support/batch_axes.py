"""Models whose inputs may differ in their rows."""

import onnx_ir as ir

from bnnrt.converters.graph.write import serialise
from bnnrt.core import nodes
from bnnrt.core.layers import Step
from support.layer_cases import CASES

ADDING = next(layer for layer in CASES.values() if Step.SHORTCUT in layer.steps and layer.values)


def marked(model, *axes):
    """With the mark of independent rows, as 0.1.0 stored models whatever their inputs' batch axes."""
    for value, axis in zip(model.graph.inputs, axes, strict=True):
        value.shape = ir.Shape([axis, *value.shape[1:]])
    model.metadata_props[nodes.INDEPENDENT_ROWS_KEY] = "1"
    return serialise(model)
