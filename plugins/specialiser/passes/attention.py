"""Attention's two products share a launch with what lies between them, and the scores are never stored."""

from bnnrt.core.layers import Op
from bnnrt.plugins.specialiser.kernels import attention
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Group, Schedule

_WHY = "only the product with the values reads attention's scores"


def fuse_attention(schedule: Schedule) -> Schedule:
    for mix in [own for own in schedule.groups if own.calls[0].layer.op is Op.BINARY_MAT_MUL]:
        members = _back_to_scores(schedule, mix)
        calls = tuple(group.calls[0] for group in reversed(members))
        if len(calls) > 1 and attention.can_fuse([call.layer for call in calls]):
            schedule = schedule.replacing(members, Group(calls, "attention", why=_WHY))
            for key in (call.results[0] for call in calls[:-1]):
                schedule = schedule.storing(key, schedule.tensors[key]._replace(home=NULL))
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
