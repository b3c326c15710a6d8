"""Where an image is only ever read through a 2×2 pool, its producer stores the pooled one.

That is a quarter of the traffic on both sides, and gives the same bits: the producer pools the values as they would
have been stored, and a mean stays float32 unless its reader would round it.
"""

from dataclasses import replace

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Reduce, Step
from bnnrt.plugins.specialiser.kernels import halo_conv
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.problems.product import POOL_2X2, Pooled
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, Tensor


def store_shortcuts_pooled(schedule: Schedule) -> Schedule:
    """It takes a group for each layer, so it comes before the other passes."""
    for key in [
        call.results[0] for call in schedule.calls if _can_pool(schedule, call.layer) and _keeps_order(schedule, call)
    ]:
        if schedule.is_private(key):
            writer, reader = (own for own in schedule.groups if key in (*own.calls[0].operands, *own.calls[0].results))
            (layer, operands, _), values = reader.calls[0], schedule.tensors[key].layout
            if layer.shortcut and layer.shortcut.window == POOL_2X2 and operands[-1] == key:
                schedule = _take_shortcuts_pool(schedule, writer, reader)
            elif _is_bare_pool(layer) and layer.results[0].encoding is values.encoding:
                schedule = _take_pool_layer(schedule, writer, reader)
    return schedule


def _take_shortcuts_pool(schedule: Schedule, writer: Group, reader: Group) -> Schedule:
    (call,) = reader.calls
    shortcut, values = call.layer.shortcut, schedule.tensors[call.operands[-1]].layout
    assert shortcut
    rounds = shortcut.reduce is Reduce.MAX or Step.ROUND in call.layer.steps[: call.layer.steps.index(Step.SHORTCUT)]
    encoding = values.encoding if rounds else Encoding.FLOAT32
    pooled = values._replace(encoding=encoding, height=values.height // 2, width=values.width // 2)
    as_read = pooled._replace(height=call.layer.extent[0], width=call.layer.extent[1])
    layer = replace(call.layer, shortcut=shortcut._replace(port=as_read, window=UNIT_WINDOW, reduce=Reduce.MAX))
    schedule = schedule.replacing([reader], Group((call._replace(layer=layer),)))
    schedule = schedule.replacing([writer], replace(writer, why="only a shortcut reads its values, through a 2x2 pool"))
    return schedule.storing(call.operands[-1], Tensor(pooled, pooled_by=shortcut.reduce))


def _take_pool_layer(schedule: Schedule, writer: Group, reader: Group) -> Schedule:
    (call,), ((pool, (whole,), (pooled,)),) = writer.calls, reader.calls
    both = Group((call._replace(results=[pooled, *call.results[1:]]),), why="only a 2x2 pool reads its values")
    schedule = schedule.replacing([writer, reader], both).storing(whole, None)
    return schedule.storing(pooled, schedule.tensors[pooled]._replace(pooled_by=pool.reduce))


def _can_pool(schedule: Schedule, layer: Layer) -> bool:
    """A size that varies is even, if the model adds its halves rounded down and up."""
    even = schedule.are_equal((size // 2 for size in layer.extent), ((size + 1) // 2 for size in layer.extent))
    return layer.op.has_weights and not layer.form and layer.values is not None and even and not pools(layer)


def _keeps_order(schedule: Schedule, call: Call) -> bool:
    """Rows that run over a pool's windows have a larger halo, and any other kernel would sum in another order."""
    whole = schedule.problem(call)
    pooled = replace(whole, pooled=Pooled(call.layer.results[0], Reduce.MAX))
    return all(halo_conv.applies(whole, target) == halo_conv.applies(pooled, target) for target in schedule.targets)


def _is_bare_pool(layer: Layer) -> bool:
    return (
        layer.op is Op.POINTWISE
        and len(layer.inputs) == 1
        and layer.window == POOL_2X2
        and not (layer.steps or layer.picks)
    )
