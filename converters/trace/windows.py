"""The geometry of convolutions and pools, from the several ways in which ONNX spells it."""

from collections.abc import Sequence

import onnx_ir as ir

from bnnrt.converters.graph import attribute
from bnnrt.converters.graph.lengths import Length
from bnnrt.core.layers import SAME, Slide, Window, ceil_div


def window_of(node: ir.Node, sizes: Sequence[int], lengths: Sequence[int], outputs: Sequence[int]) -> Window | None:
    """For one or two spatial axes of these `lengths`, which give these `outputs`. One axis is taken as the width."""
    rank = len(sizes)
    strides, dilations = attribute(node, "strides", [1] * rank), attribute(node, "dilations", [1] * rank)
    pads, auto_pad = attribute(node, "pads", [0] * 2 * rank), attribute(node, "auto_pad", "NOTSET")
    slides = []
    for axis, length in enumerate(lengths):
        slide = Slide(sizes[axis], strides[axis], dilations[axis], pads[axis], pads[rank + axis])
        span = (slide.size - 1) * slide.dilation + 1
        if isinstance(length, Length):
            slides.append(_at_any_length(node, slide))
            crops = auto_pad.startswith("SAME") and slide.stride > span + 2  # ONNX Runtime then pads by less than 0
            if crops or min(pads) < 0 or slides[-1].outputs(length) != outputs[axis]:
                return None
            continue
        if auto_pad.startswith("SAME"):
            total = max(0, (ceil_div(length, slide.stride) - 1) * slide.stride + span - length)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            slide = slide._replace(before=before, after=total - before)
        if attribute(node, "ceil_mode"):  # the last window hangs over the edge, but must start inside the image
            if (outputs[axis] - 1) * slide.stride - slide.before >= length:
                return None
            overhang = (outputs[axis] - 1) * slide.stride + span - length - slide.before
            slide = slide._replace(after=max(slide.after, overhang))
        if min(slide.before, slide.after) < 0 or slide.outputs(length) != outputs[axis] or outputs[axis] < 1:
            return None
        slides.append(slide)
    return Window(*[Slide()] * (2 - rank), *slides)


def _at_any_length(node: ir.Node, slide: Slide) -> Slide:
    reach, rule = (slide.size - 1) * slide.dilation, attribute(node, "auto_pad", "NOTSET")
    if not rule.startswith("SAME"):
        most = min(slide.after + slide.stride - 1, reach)  # lets any last window that starts inside hang over
        return slide._replace(after=max(slide.after, most)) if attribute(node, "ceil_mode") else slide
    less, more = (reach // 2, reach - reach // 2) if slide.stride == 1 else (0, SAME if reach else 0)
    return slide._replace(before=less, after=more) if rule == "SAME_UPPER" else slide._replace(before=more, after=less)


def with_padding(window: Window, padding: Window) -> Window:
    def padded(own: Slide, more: Slide) -> Slide:
        return own._replace(before=own.before + more.before, after=own.after + more.after)

    return Window(padded(window.y, padding.y), padded(window.x, padding.x))
