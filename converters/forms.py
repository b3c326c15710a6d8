"""Makes a converted model's float 3×3 layers WinogradConv or DirectConv, once the GPU and the precision are known.

Nothing is folded or classified again: the model's record tells which layers are float.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from bnnrt.converters import prepare
from bnnrt.converters.fuse import Plan
from bnnrt.converters.fuse.demand import Findings
from bnnrt.converters.graph.write import stamp_versions
from bnnrt.converters.recognise import FLOAT_INPUT, curves, weights
from bnnrt.converters.recognise.products import Product, Regions, direct, reads_pixels, suits_direct
from bnnrt.converters.recognise.signs import Recogniser
from bnnrt.converters.recognise.winograd import Candidate, Decision, Picker, obstacle
from bnnrt.converters.record import Record
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Linear, Tensor
from bnnrt.core import nodes
from bnnrt.core.layers import Form, Op


def choose_forms(model: ir.Model, pick: Picker) -> ir.Model:
    """Decides anew for the layers that are ours, in place, and then for the host's."""
    if (record := Record.of(model)) is None:
        return model
    reports = {report.name: report for report in record.layers if report.winograd}
    layers = {node: nodes.to_layer(node) for node in model.graph if nodes.is_portable(node) and node.name in reports}
    layers = {node: layer for node, layer in layers.items() if layer.window.suits_winograd and not layer.reads_uint8}
    for node, layer in layers.items():
        name, in_tower = str(node.name), any(other in layers for other in (*node.successors(), *node.predecessors()))
        form, why = pick(Candidate.of(name, layer, in_tower, layer.op))
        if form:
            node.op_type, node.attributes["form"] = Op.WINOGRAD_CONV.value, ir.AttrString("form", form.value)
        reports[name] = replace(reports[name], op=node.op_type, form=form and form.value, winograd=why)
    replace(record, layers=[reports.get(own.name, own) if own.winograd else own for own in record.layers]).store(model)
    return add_winograd(model, pick)


def add_winograd(model: ir.Model, pick: Picker) -> ir.Model:
    """A copy in which those of the host's layers that `pick` takes are ours, with the small layers beside them."""
    record = Record.of(model)
    if record is None or record.probes or not record.leaves_3x3:  # no size that varies can be traced again
        return model
    model, squeezed = nodes.unsqueezed(model).clone(), nodes.squeezed_outputs(model.graph)
    declared, reports = prepare.declared_shapes(model.graph), {report.name: report for report in record.layers}
    prepare.infer_shapes(model.graph)
    trace = Trace(model.graph)
    trace = Trace(model.graph, trace.misplaced) if trace.misplaced else trace
    curves.mark(trace)

    reasons = {own: str(reports[own.name].reason) for own in trace.linears if own.name in reports}
    signs = {own: weights.recognise(own.weights) for own, why in reasons.items() if why.startswith(FLOAT_INPUT)}
    floats = [own for own, why in reasons.items() if why.startswith(weights.NOT_BINARY) or own in signs]
    able = [own for own in floats if reports[own.name].winograd and not obstacle(own) and not reads_pixels(own)]
    small, regions = {own for own in floats if suits_direct(own, own in signs)}, Regions(trace)
    products = {own: direct(own, signs.get(own)) for own in floats if own in small or own in able}

    def planned(forms: Mapping[Linear, Form | None]) -> Plan:
        taken = [replace(p, form=forms.get(own)) for own, p in products.items() if own in forms or own in small]
        apart = regions.apart(taken, forms)
        cores: dict[Tensor, Product] = {p.linear: p for p in taken if p.linear not in apart}
        return Plan(trace, Findings(cores, Recogniser(trace, cores, lambda _: True)))  # the host's Sign kept its zero

    candidates, towers = planned(dict.fromkeys(able, Form.F2X2)).layers, regions.towers(able)

    def decided(linears: Iterable[Linear], op: Op | None = None) -> dict[Linear, Decision]:
        return {own: pick(Candidate.of(own.name, candidates[own], own in towers, op)) for own in linears}

    def forms() -> dict[Linear, Form | None]:
        return {own: decision.form for own, decision in decisions.items() if decision.takes}

    decisions = decided(able)
    plan = planned(forms())
    if drawn_in := [own for own in able if own in plan.layers and not decisions[own].takes]:  # by their neighbours
        decisions |= decided(drawn_in, Op.DIRECT_CONV)
        plan = planned(forms())
    for own, (form, why) in decisions.items():
        reports[own.name] = replace(reports[own.name], form=form and form.value, winograd=why)
    for own in filter(plan.layers.__contains__, products):
        reports[own.name] = replace(reports[own.name], op=plan.layers[own].op.value, fused=plan.fused[own])

    plan.write()
    prepare.restore_shapes(model.graph, declared)
    nodes.add_squeezes(model.graph, squeezed)
    model.graph.opset_imports[nodes.DOMAIN] = nodes.version(model.graph)
    layers = [reports[report.name] for report in record.layers]
    formless = [own.name for own, form in forms().items() if not form]
    replace(record, origins=record.origins | plan.origins, layers=layers, direct=record.direct + formless).store(model)
    stamp_versions(model)
    return model
