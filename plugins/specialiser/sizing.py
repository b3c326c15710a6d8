"""Gives a run's layers their sizes, as expressions over its inputs' axes, and says what those must satisfy."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bnnrt.core.errors import BnnrtError
from bnnrt.core.expressions import ELEMENTS, axis, equal, less, minimum, varies
from bnnrt.core.layers import ANY, Border, Layer, Op, Port, Slide
from bnnrt.core.sizes import Extent, extent_in, sized
from bnnrt.plugins.specialiser.program import Check
from bnnrt.plugins.specialiser.schedule import Call

Shapes = Mapping[Hashable, tuple[int, ...]]  # less the batch
LIKELY_LENGTH = 256  # of an axis of which nothing is known
_LARGEST_SCALE = 1 << 16  # of a likely size that is too small for the windows


class Sized(NamedTuple):
    calls: list[Call]
    checks: list[Check]
    equalities: frozenset[frozenset[int]]  # pairs of sizes, which the checks hold equal
    axes: Collection[int] = ()  # of the inputs


def general(calls: Sequence[Call], usual: Shapes, scale: int = 1) -> Sized:
    """For every size. `usual` has the likely shapes of those inputs for which one is known."""
    made = {key for call in calls for key in call.results}
    inputs = list(dict.fromkeys(key for call in calls for key in call.operands if key not in made))
    axes: list[int] = []

    def measured(key: Hashable, port: Port) -> Extent:
        likely = extent_in(port, usual[key]) if key in usual else (LIKELY_LENGTH, LIKELY_LENGTH)
        height, width = (own or scale * max(1, size) for own, size in zip(port.extent, likely, strict=True))
        if port.extent == (ANY, ANY):
            first = 1 - port.channels_last
            axes.extend([axis(inputs.index(key), first, height), axis(inputs.index(key), first + 1, width)])
            return axes[-2], axes[-1]
        if ANY in port.extent:
            axes.append(axis(inputs.index(key), ELEMENTS, port.depth * height * width))
        return extent_in(port, axes[-1:])

    found = _sized(calls, measured)
    fits = all(int(holds) for call in found.calls for holds in _windows_fit(call.layer))
    return found._replace(axes=set(axes)) if fits or scale > _LARGEST_SCALE else general(calls, usual, 4 * scale)


def fixed(calls: Sequence[Call], shapes: Shapes) -> list[Call]:
    return _sized(calls, lambda key, port: extent_in(port, shapes.get(key, ()))).calls


def _sized(calls: Sequence[Call], measured: Callable[[Hashable, Port], Extent]) -> Sized:
    shapes: dict[Hashable, tuple[int, ...]] = {}
    done, checks, equalities = [], dict[int, str](), set[frozenset[int]]()
    for layer, operands, results in calls:
        reads = zip(operands, layer.operands, strict=True)
        extents = [extent_in(port, shapes[key]) if key in shapes else measured(key, port) for key, port in reads]
        if layer.varies and layer.form:  # those kernels take one size
            layer = replace(layer, op=Op.DIRECT_CONV, form=None)
        layer, name = (
            sized(layer, extents),
            f"the {layer.op} that makes {str(getattr(results[0], 'name', results[0]))!r}",
        )
        pairs = [(a, b) for a, b in _equal_sizes(layer) if a != b]
        equalities.update(map(frozenset, pairs))
        for holds, fault in (
            *((holds, f"the input is too small for a window of {name}") for holds in _windows_fit(layer)),
            *((equal(a, b), f"the operands of {name} differ in height or width") for a, b in pairs),
            *((holds, f"the gate of {name} differs in height or width") for holds in _gate_fits(layer)),
        ):
            if not holds:
                raise BnnrtError(fault)
            checks.setdefault(holds, fault)
        done.append(Call(_unified(layer), operands, results))
        shapes.update(zip(results, layer.result_shapes, strict=True))
    return Sized(done, [Check(*own) for own in checks.items() if varies(own[0])], frozenset(equalities))


def _windows_fit(layer: Layer) -> Iterator[int]:
    ports, image = (*layer.operands, *layer.results), layer.inputs[0]
    sizes = *(size for port in ports for size in port.extent), *layer.window.outputs(*image.extent), *layer.extent
    yield from (less(0, size) for size in sizes)
    if layer.border in (Border.REFLECT, Border.WRAP):
        for slide, length in zip(layer.window, image.extent, strict=True):
            yield less(max(slide.before, slide.after), length + (layer.border is Border.WRAP))


def _equal_sizes(layer: Layer) -> Iterator[tuple[int, int]]:
    first, *others = layer.inputs
    if layer.op is not Op.BINARY_MAT_MUL:
        yield from (pair for port in others for pair in zip(first.extent, port.extent, strict=True))
    elif not layer.scores:
        yield first.width, others[0].width
    if added := layer.shortcut:
        axes = zip(added.window, added.port.extent, layer.extent, strict=True)
        yield from ((slide.outputs(length), size) for slide, length, size in axes if slide.stride)
    if layer.values:
        yield from zip(layer.values.extent, layer.extent, strict=True)
    if layer.bits:
        yield from zip(layer.bits.extent, layer.pool.outputs(*layer.extent), strict=True)


def _gate_fits(layer: Layer) -> Iterator[int]:
    for own, size in zip(layer.gate.extent, layer.extent, strict=True) if layer.gate else ():
        yield minimum(1, equal(own, 1) + equal(own, size))


def _unified(layer: Layer) -> Layer:
    """Sizes that must be equal become one, so that a kernel sees that they are."""
    first, added = layer.inputs[0], layer.shortcut
    if layer.op is not Op.BINARY_MAT_MUL:
        layer = replace(
            layer, inputs=tuple(own._replace(height=first.height, width=first.width) for own in layer.inputs)
        )
    if added:
        axes = zip(added.window, added.port.extent, layer.extent, strict=True)
        height, width = (size if slide == Slide() else length for slide, length, size in axes)
        layer = replace(layer, shortcut=added._replace(port=added.port._replace(height=height, width=width)))
    return layer
