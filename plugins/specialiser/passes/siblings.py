"""Binary layers that read the same bits, and whose values are only concatenated, become one wider layer.

ReActNet doubles its channels so. The wide layer rounds where the parts were stored, and then takes the concatenation's
steps, so it gives the same bits.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Op, Step
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule


def merge_siblings(schedule: Schedule) -> Schedule:
    """It takes a group for each layer."""
    writers = {group.calls[0].results[0]: group for group in schedule.groups}
    for joining in list(schedule.groups):
        (concat,) = joining.calls
        if not _only_concatenates(concat) or not all(
            key in writers and schedule.is_private(key) for key in concat.operands
        ):
            continue
        parts = [writers[key].calls[0] for key in concat.operands]
        rounded = parts[0].layer.results[0].encoding is Encoding.FLOAT16
        if _are_alike(parts) and rounded == (concat.layer.steps[:1] == (Step.ROUND,)):
            wide = Group((_merged(parts, concat),), why=f"{len(parts)} layers on the same bits are concatenated")
            schedule = schedule.replacing([joining, *(writers[key] for key in concat.operands)], wide)
            for key in concat.operands:
                schedule = schedule.storing(key, None)
    return schedule


def _only_concatenates(call: Call) -> bool:
    layer = call.layer
    return (
        layer.op is Op.POINTWISE
        and len(layer.inputs) > 1
        and layer.window == UNIT_WINDOW
        and not (layer.shortcut or layer.gate or layer.picks or layer.shuffle)
    )


def _are_alike(parts: list[Call]) -> bool:
    layer, operands, _ = parts[0]
    whole = not layer.shortcut or (layer.shortcut.first, layer.shortcut.span) == (0, layer.channels)
    repeats = not layer.shortcut or layer.channels % layer.shortcut.port.channels == 0
    plain = layer.op.is_binary and layer.groups == 1 and not (layer.bits or layer.gate)
    return (
        plain
        and whole
        and repeats
        and all(
            own.layer == layer and own.layer.zero_points is None and list(own.operands) == list(operands)
            for own in parts
        )
    )


def _merged(parts: list[Call], concat: Call) -> Call:
    part, last = parts[0].layer, concat.layer
    later = last.steps[1:] if Step.ROUND in part.steps else last.steps
    tables = [own.layer.table.reshape(-1, part.channels) for own in parts]
    layer = replace(
        part,
        channels=last.channels,
        steps=(*part.steps, *later),
        shortcut=part.shortcut and part.shortcut._replace(span=last.channels),
        values=last.values,
        values_shape=last.values_shape,
        bits=last.bits,
        pool=last.pool,
        weights=np.concatenate([np.asarray(own.layer.weights) for own in parts]),
        table=np.vstack([np.hstack(tables), last.table.reshape(-1, last.channels)]),
    )
    return Call(layer, parts[0].operands, concat.results)
