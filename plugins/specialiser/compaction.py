"""Compact shortcuts: where an image is only ever read through a 2×2 pool, its producer stores the pooled one.

That is a quarter of the traffic on both sides, and gives the same bits: the producer pools the values as they would
have been stored, and a mean stays float32.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

from bnnrt.layers import UNIT_WINDOW, Encoding, Op, Reduce
from bnnrt.plugins.specialiser.calls import Call
from bnnrt.plugins.specialiser.operands import pools
from bnnrt.plugins.specialiser.problem import POOL_2X2, Compacted


def compacted(calls: Sequence[Call], outputs: Container[Hashable]) -> list[Call]:
    readers: dict[Hashable, list[int]] = {}
    for index, call in enumerate(calls):
        for key in call.operands:
            readers.setdefault(key, []).append(index)
    result: dict[int, Call] = dict(enumerate(calls))
    for index in range(len(calls)):
        if index not in result or not _can_pool(result[index]):
            continue
        layer, operands, (key, *bits) = result[index]
        if key in outputs or len(readers.get(key, ())) != 1:
            continue
        (at,) = readers[key]
        reader, values = result[at].layer, layer.values
        assert values
        pooled = values._replace(height=values.height // 2, width=values.width // 2)
        if reader.shortcut and reader.shortcut.window == POOL_2X2 and result[at].operands[-1] == key:
            reduce = reader.shortcut.reduce
            pooled = pooled if reduce is Reduce.MAX else pooled._replace(encoding=Encoding.FLOAT32)
            shortcut = reader.shortcut._replace(port=pooled, window=UNIT_WINDOW, reduce=Reduce.MAX)
            result[at] = result[at]._replace(layer=replace(reader, shortcut=shortcut))
        elif _is_bare_pool(result[at]) and reader.values and reader.values.encoding is values.encoding:
            reduce, pooled, key = reader.reduce, reader.values, result.pop(at).results[0]
        else:
            continue
        result[index] = Call(Compacted(**vars(layer), compact=pooled, compact_reduce=reduce), operands, [key, *bits])
    return list(result.values())


def _can_pool(call: Call) -> bool:
    layer = call.layer
    even = all(size % 2 == 0 for size in layer.extent)
    return layer.op.has_weights and not layer.form and layer.values is not None and even and not pools(layer)


def _is_bare_pool(call: Call) -> bool:
    layer = call.layer
    return layer.op is Op.POINTWISE and len(layer.inputs) == 1 and layer.window == POOL_2X2 and not layer.steps
