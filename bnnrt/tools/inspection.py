"""`bnnrt inspect`: what a model or an engine holds, and what it needs to run."""

from collections import Counter
from typing import Any

import onnx_ir as ir

from bnnrt import compiler
from bnnrt.arguments import checked
from bnnrt.converters.convert import is_converted
from bnnrt.converters.explain.totals import crossings
from bnnrt.converters.record import Record
from bnnrt.converters.report import share
from bnnrt.core import nodes
from bnnrt.plugins.specialiser.program import Program
from bnnrt.runtimes.manifest import PluginLibrary, is_engine, read_engine
from bnnrt.runtimes.model import Signature
from bnnrt.sizing import Sized, sizes_of
from bnnrt.sources import AnyModel, model_from, path_of

_DRIVER = "NVIDIA driver {} or later"


@checked
def inspect(file: AnyModel, *, example: Any = None) -> dict[str, Any]:
    """Its `stage` is source, converted, compiled or engine. Nothing in the file is run."""
    if (path := path_of(file)) and is_engine(path):
        _, manifest = read_engine(path)
        later = " or a later one of that major version" if manifest.version_compatible else ""
        needs = [
            f"{manifest.runtime} {manifest.runtime_version}{later}",
            f"a GPU that is {' or '.join(manifest.architectures)}",
            _DRIVER.format(manifest.min_driver),
            *["a runtime that allows host code"] * manifest.holds_host_code,
            *["libbnnrt.so, loaded first"] * (manifest.plugin_library == PluginLibrary.SEPARATE),
        ]
        return {"stage": "engine", **manifest.to_dict(), "needs": needs}

    model = model_from(file, example, name="file")
    compiler.require_intact(model)
    signature, record, archs = Signature.of(model), Record.of(model), compiler.architectures(model)
    facts: dict[str, Any] = {
        "stage": "compiled" if archs else "converted" if is_converted(model) else "source",
        "opset": model.opset_imports.get(""),
        "inputs": [info.to_dict() for info in signature.inputs],
        "outputs": [info.to_dict() for info in signature.outputs],
        "plugins": dict(Counter(node.op_type for node in model.graph if node.domain == nodes.DOMAIN)),
        "host_ops": nodes.host_ops(model.graph),
    }
    if archs or record:
        facts |= {"sizes": sizes.to_list()} if (sizes := sizes_of(model)).ranges else {}
    if record:
        facts |= {"layers": dict(Counter(layer.op for layer in record.layers)), "forms": record.forms}
        facts |= {"direct": record.direct} if record.direct else {}
        facts["binary_share"] = share((layer for layer in record.layers if layer.reason is None), record.layers)
        facts["host_crossings"] = len(crossings(model.graph))
    if not archs:
        return facts | {"needs": ["ONNX Runtime", "libbnnrt.so"] if facts["plugins"] else ["ONNX Runtime"]}
    programs = compiler.programs(model)
    min_driver = compiler.min_driver(programs)
    return facts | {
        "architectures": archs,
        "min_driver": min_driver,
        "precision": compiler.precision_of(model).value,
        "fused": compiler.fused_of(model),
        **_limits(model, programs),
        "needs": [
            f"a GPU that is {' or '.join(archs)}",
            _DRIVER.format(min_driver),
            "libbnnrt.so",
            "onnxruntime-gpu or TensorRT" + ("" if facts["host_ops"] else ", or the native backend"),
        ],
    }


def _limits(model: ir.Model, programs: list[Program]) -> dict[str, int | None]:
    """Where sizes vary, they are those of the usual one, and None without it."""
    if (sizes := sizes_of(model)).ranges:
        programs = list(Sized(model, sizes.usual).programs.values()) if sizes.has_ranges else []
    return {
        "max_batch": min((program.max_batch for program in programs), default=None),
        "workspace_bytes_per_sample": max((program.workspace_per_sample for program in programs), default=None),
    }
