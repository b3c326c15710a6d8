"""A conversion's options, given to a model that is past that stage. None may pass as if it had acted."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from bnnrt.converters.convert import Options
from bnnrt.converters.recognise.winograd import Rule
from bnnrt.converters.record import Record
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.ranges import Shapes, Sizes
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes.manifest import Manifest
from bnnrt.sizing import sizes_of

_TOO_LATE = "--shape, --zero and --keep-float act on a source model, and this one is already converted"


def take(model: ir.Model, options: Options) -> None:
    """Adds the ranges to the model's record, and refuses whatever else is new."""
    record = Record.of(model)
    own = Options.of(record.options) if record else Options()
    if (options.zero, options.keep_float) not in ((own.zero, own.keep_float), (Options.zero, ())):
        raise BnnrtError(_TOO_LATE)
    if options.winograd not in (Rule.AUTO, own.winograd) and not _can_follow(model, record, options.winograd):
        raise BnnrtError(f"--winograd {options.winograd} comes too late for this model: start again from its source")
    if shapes := _new(options.shapes, own):
        if record is None:
            raise BnnrtError(_TOO_LATE)
        _require_only_ranges(sizes_of(model), shapes)
        kept = {name: entry for name, entry in own.shapes.items() if name not in shapes}
        replace(record, options=record.options | {"shapes": kept | shapes}).store(model)


def require_built_with(manifest: Manifest, options: Options, precision: Precision | None) -> None:
    own = Options.of(manifest.options) if manifest.options else Options()
    sizes, shapes = manifest.size_ranges, _new(options.shapes, own)
    same_ranges = all(sizes.asked(*entry) for entry in shapes.items()) and sizes.given(shapes) == sizes
    same_others = replace(options, shapes={}) in (Options(), replace(own, shapes={}))
    if not (same_ranges and same_others) or precision not in (None, manifest.precision):
        raise BnnrtError("the engine is built already, and its options cannot change: start again from the ONNX model")


def picked(sizes: Sizes, options: Options) -> tuple[Options, Shapes]:
    """Takes out the shapes that give one size to axes that vary. To `bench`, those only say what to time."""
    asked = {name: sizes.asked(name, entry).values() for name, entry in options.shapes.items()}
    picks = [name for name, own in asked.items() if own and all(isinstance(size, int) for size in own)]
    others = {name: entry for name, entry in options.shapes.items() if name not in picks}
    return replace(options, shapes=others), {name: options.shapes[name] for name in picks}


def _can_follow(model: ir.Model, record: Record | None, rule: Rule) -> bool:
    if any(map(nodes.is_compiled, model.graph)):
        return False
    return not (record and (record.probes and record.leaves_3x3 if rule.insists else record.forms))


def _new(shapes: Shapes, own: Options) -> dict[str, Any]:
    return {name: entry for name, entry in shapes.items() if own.shapes.get(name) != entry}


def _require_only_ranges(sizes: Sizes, shapes: Shapes) -> None:
    if not sizes.ranges:
        raise BnnrtError(_TOO_LATE)
    for name, entry in shapes.items():
        if not (asked := sizes.asked(name, entry)):
            raise BnnrtError(f"--shape: {name!r} names nothing that varies here, as {next(iter(sizes.ranges))} does")
        if axis := next((axis for axis, size in asked.items() if isinstance(size, int)), None):
            raise BnnrtError(f"only a source model's axes can be fixed, and this one is converted: give {axis} a range")
