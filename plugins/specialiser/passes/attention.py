"""Attention's two products share a launch with what lies between them, and the scores are never stored.

Three projections that only make its queries, keys and values, from the same bits, become one wider layer.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import Op
from bnnrt.plugins.specialiser.kernels import attention
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, Tensor

_WHY = "only the product with the values reads attention's scores"


def fuse_attention(schedule: Schedule) -> Schedule:
    for mix in [own for own in schedule.groups if own.calls[0].layer.op is Op.BINARY_MAT_MUL]:
        members = _back_to_scores(schedule, mix)
        calls = tuple(group.calls[0] for group in reversed(members))
        if len(calls) > 1 and attention.can_fuse([call.layer for call in calls]):
            schedule = schedule.replacing(members, fused := Group(calls, "attention", why=_WHY))
            for key in (call.results[0] for call in calls[:-1]):
                schedule = schedule.storing(key, schedule.tensors[key]._replace(home=NULL))
            schedule = _with_one_projection(schedule, fused)
    return schedule


def _back_to_scores(schedule: Schedule, group: Group) -> list[Group]:
    """The group and those before it, if nothing but a softmax lies between it and the scores."""
    layer, (key, *_), _ = group.calls[0]
    if layer.scores:
        return [group]
    writer = next((own for own in schedule.groups if key in own.calls[0].results), None)
    if not writer or not schedule.is_private(key):
        return []
    before = writer.calls[0].layer
    leads = before.scores or (before.op is Op.LINE_SOFTMAX and layer.op is Op.BINARY_MAT_MUL)
    earlier = _back_to_scores(schedule, writer) if leads else []
    return [group, *earlier] if earlier else []


def _with_one_projection(schedule: Schedule, fused: Group) -> Schedule:
    scores, *between, mix = fused.calls
    keys = [*scores.operands[:2], mix.operands[1]]
    writers = [own for key in keys for own in schedule.groups if list(own.calls[0].results) == [key]]
    if [(own.family, len(own.calls)) for own in writers] != [("product", 1)] * 3 or not all(
        map(schedule.is_private, keys)
    ):
        return schedule
    (layer, operands, _), *_ = calls = [own.calls[0] for own in writers]
    plain = layer.op.is_binary and layer.groups == len(operands) == 1 and layer.channels % 32 == 0
    if not plain or any(
        (own.layer, own.operands) != (layer, operands) or own.layer.zero_points is not None for own in calls
    ):
        return schedule
    bits, key = layer.results[0]._replace(channels=3 * layer.channels), keys[0]
    weights = np.concatenate([np.asarray(own.layer.weights) for own in calls])
    wide = replace(
        layer, channels=bits.channels, bits=bits, weights=weights, table=np.hstack([own.layer.table for own in calls])
    )
    merged = Group((Call(wide, operands, [key]),), "product", why="queries, keys and values come from the same bits")
    schedule = schedule.replacing(sorted(writers, key=schedule.groups.index), merged).storing(key, Tensor(bits))
    for old in keys[1:]:
        schedule = schedule.storing(old, None)
    scores = scores._replace(operands=[key, key, *scores.operands[2:]])
    mix = mix._replace(operands=[mix.operands[0], key, *mix.operands[2:]])
    return schedule.replacing([fused], replace(fused, calls=(scores, *between, mix)))
