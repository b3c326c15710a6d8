"""Where a binary layer's values are averaged over the image, as before a gate, it also stores their sums in strips.

The mean then reads an eighth of the bytes or less, and adds in the order that it would have anyway.
"""

from dataclasses import replace

from bnnrt.core.layers import Op
from bnnrt.plugins.specialiser.kernels.pointwise import strips_of
from bnnrt.plugins.specialiser.schedule import Schedule, Tensor, scratch


def sum_strips(schedule: Schedule) -> Schedule:
    for reader in schedule.groups:
        mean = reader.calls[0]
        strips = strips_of(mean.layer) if reader.family == "weightless" and mean.layer.op is Op.POINTWISE else None
        writer = next((own for own in schedule.groups if own.calls[0].results[0] == mean.operands[0]), None)
        if not strips or not writer or writer.family != "product" or writer.domain_out:
            continue
        (call,), key = writer.calls, scratch(writer.calls[0], "strips")
        if call.layer.op.is_binary and call.layer.values == mean.layer.inputs[0] and not schedule.problem(call).pooled:
            summing = replace(writer, domain_out=key, why="it sums its values for their mean")
            schedule = schedule.replacing([writer], summing).storing(key, Tensor(strips))
            schedule = schedule.replacing([reader], replace(reader, family="pool_strips", domain_in=key))
    return schedule
