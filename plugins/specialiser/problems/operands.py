"""A layer's constants, in the order in which the kernels read them."""

import numpy as np

from bnnrt.core.layers import Array, Encoding, Layer, Slide, Step
from bnnrt.core.packing import filters, pack, unpack
from bnnrt.plugins.specialiser.problems.product import Interior, Losses, Math, Problem, padded_columns


def arranged_filters(problem: Problem) -> Array:
    """Words [block of 8 columns][plane][slice][part][chunk][column][lane]: see mma.cuh and gather.cuh."""
    if problem.math is Math.BITS:
        planes = _bit_planes(problem)
    else:
        planes = [float_parts(filters(problem.layer), problem.math, problem.filter_parts)]
    words = [np.stack([_lane_words(problem, part) for part in parts]) for parts in planes]
    return in_blocks(np.concatenate(words, axis=-1), problem.columns)


def in_blocks(words: Array, columns: int) -> Array:
    """From the words that each lane of a quad multiplies, [part, channel, lane, word]."""
    parts, channels, _, depth = words.shape
    words = np.pad(words, [(0, 0), (0, columns - channels), (0, 0), (0, 0)])
    # In a group of 32, channel 8t + 2j + e is column 2t + e of block j, which gives lane t eight consecutive channels.
    by_axis = words.reshape(parts, -1, 4, 4, 2, 4, depth // 2, 2)  # part, group, t, j, e, lane, slice, chunk
    return np.ascontiguousarray(by_axis.transpose(1, 3, 6, 0, 7, 2, 4, 5))


def _bit_planes(problem: Problem) -> list[list[Array]]:
    """Each with its parts."""
    layer = problem.layer
    assert layer.weights is not None
    planes = [[words] for words in np.split(layer.weights, layer.coding.planes, axis=-1)]
    if layer.groups > 1:
        bits = [unpack(words, layer.inputs[0].channels // layer.groups) for (words,) in planes]
        parts = [[own] for own in (*bits, bits[0] | True)] if problem.planes.masked else [[bits[0], ~bits[0]]]
        planes = [[pack(_across_groups(layer, part)) for part in own] for own in parts]
    copies = 2 if layer.inputs[0].encoding is Encoding.TERNARY else 1
    return [[np.tile(part, copies) for part in parts] for parts in planes]


def _across_groups(layer: Layer, grouped: Array) -> Array:
    dense = np.zeros((*grouped.shape[:3], layer.inputs[0].channels), bool)
    outputs, inputs = layer.channels // layer.groups, grouped.shape[3]
    for group in range(layer.groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        dense[rows, ..., group * inputs : (group + 1) * inputs] = grouped[rows]
    return dense


def float_parts(weights: Array, math: Math, count: int) -> list[Array]:
    rest = weights.astype(np.float32)
    parts = []
    for _ in range(count):
        upper = (rest.view(np.uint32) & 0xFFFF0000).view(np.float32)
        part = rest.astype(np.float16) if math is Math.HALF else upper
        parts.append(part.view(np.uint16) if math is Math.HALF else (upper.view(np.uint32) >> 16).astype(np.uint16))
        rest = rest - part
    return parts


def _lane_words(problem: Problem, part: Array) -> Array:
    """Elements [channel, row, column, depth] to the words that each lane of a quad multiplies: [channel, 4, word]."""
    channels, vector, (outer, run) = len(part), problem.vector, problem.axes
    if (problem.lanes_along_x and vector == 1) or (problem.flat and not problem.layer.inputs[0].channels_last):
        part = part.transpose(0, 3, 1, 2)
    cells = part.reshape(channels, outer, -1)
    k = np.pad(cells, [(0, 0), (0, 0), (0, run * vector - cells.shape[2])]).reshape(channels, -1)
    k = np.pad(k, [(0, 0), (0, 4 * problem.slices * problem.slice_elements - k.shape[1])])
    lanes = k.reshape(channels, -1, 4, vector).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(lanes).reshape(channels, 4, -1).view(np.int32)


def offsets(problem: Problem, math: Math) -> Array:
    """int32 [border class][column]: T of planes.py. A real layer's are floats, and its filters' zero points follow."""
    layer, image, planes = problem.layer, problem.layer.inputs[0], problem.planes
    assert layer.weights is not None
    coding, inputs, zero, zeros = layer.coding, image.channels // layer.groups, *np.split(planes.zero_points, [1])
    words = layer.weights.view(np.uint32).reshape(*layer.weights.shape[:3], coding.planes, -1)
    codes = np.bitwise_count(words).sum(-1, dtype=np.int64) @ (1 << np.array(coding.exponents))
    taps = coding.low * inputs + coding.gain * codes
    rows = _taps_inside(layer.window.y, image.height, problem.interiors[0])
    columns = _taps_inside(layer.window.x, image.width, problem.interiors[1])
    inside = np.einsum("ay,bx,cyx->abc", rows, columns, taps, optimize=True).reshape(-1, layer.channels)
    count = inputs * np.outer(rows.sum(1), columns.sum(1)).reshape(-1, 1)
    outside = taps.sum((1, 2)) - inside - (layer.fan_in - count) * zeros
    table = (image.encoding.low - zero) * (inside - count * zeros) + layer.pad_value * outside
    if planes.real:
        table = np.vstack([table, zeros]).astype(np.float32)
        return np.pad(table, [(0, 0), (0, problem.columns - layer.channels)]).view(np.int32)
    span, plus = image.encoding.gain * image.encoding.thresholds, codes.sum((1, 2))
    table += span * plus if math is Math.XOR_BITS else -span * (layer.fan_in - plus) if layer.groups > 1 else 0
    return less_thresholds(problem, (table * planes.denominator).astype(np.int64))


def less_thresholds(problem: Problem, table: Array) -> Array:
    """Offsets for each channel, as a kernel adds them."""
    table = table - _whole_thresholds(problem)[0] if problem.integer_sign else table
    # A padding column sums -gain * pop(a) <= 0 in the kernel, so its bit stays clear.
    return np.pad(table, [(0, 0), (0, problem.columns - problem.layer.channels)], constant_values=-1).astype(np.int32)


def gaps(problem: Problem) -> Array:
    """The table of a layer that only thresholds whole sums: how far each threshold lies above the first.

    A word has that for both rows of a channel, or where sums are pooled, for two channels four apart.
    """
    thresholds = _whole_thresholds(problem)
    own = np.pad(thresholds - thresholds[0], [(0, 0), (0, problem.columns - problem.layer.channels)])
    other = np.roll(own, -4, axis=1) if problem.pools_sums else own
    return (own + (other << 16)).astype(np.int32)


def _whole_thresholds(problem: Problem) -> Array:
    (low, high), thresholds = problem.planes.reach, problem.layer.table[:-2].astype(np.float64)
    thresholds = np.where(np.isnan(thresholds), np.inf, thresholds * problem.planes.denominator)
    if problem.is_band:  # the first sum inside it, and the first past it. The third row is not read
        middle, radius = -thresholds[0], thresholds[2]
        first = np.floor(middle - radius) + 1
        thresholds = np.array([first, np.maximum(first, middle + radius), first])
    return np.ceil(thresholds).clip(low, high + 1).astype(np.int64)


def _taps_inside(slide: Slide, length: int, interior: Interior | Losses) -> Array:
    if isinstance(interior, Losses):
        before, after = np.divmod(np.arange(interior.classes)[:, None], interior.after + 1)
        return ((np.arange(slide.size) >= before) & (np.arange(slide.size) < slide.size - after)).astype(np.int64)
    starts = np.array(interior.positions()) * slide.stride - slide.before
    seen = starts[:, None] + np.arange(slide.size) * slide.dilation
    return ((seen >= 0) & (seen < length)).astype(np.int64)


def table(layer: Layer) -> Array:
    """float32 [row][column], as steps.cuh reads it. Padding is NaN, which sets no bit."""
    rows: list[Array] = [np.zeros((0, padded_columns(layer.channels)), np.float32)]
    dtype: type[np.floating] = np.float32
    for step, own in layer.epilogue():
        dtype = np.float16 if step is Step.ROUND else dtype
        own = _just_below(own[:-2], dtype) if step is Step.SIGN else own.astype(dtype)
        own = np.pad(own, [(0, 0), (0, rows[0].shape[1] - layer.channels)], constant_values=np.nan)
        rows.append(as_rows(own))
    return np.concatenate(rows)


def as_rows(values: Array) -> Array:
    """Of a float32 table. Halves take the first 16 bytes of each 32."""
    eights = values.reshape(-1, 8).view(np.float32)
    return np.pad(eights, [(0, 0), (0, 8 - eights.shape[1])]).reshape(values.shape)


def _just_below(thresholds: Array, dtype: type[np.floating]) -> Array:
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
        return np.where(nearest < thresholds, nearest, np.nextafter(nearest, dtype(-np.inf)))


def masks(layer: Layer) -> Array:
    """Words [below, invert][column / 32]. With no pool between them, the first holds both."""
    below, invert = next(rows[-2:] != 0 for step, rows in layer.epilogue() if step is Step.SIGN)
    flags = [below, invert] if pools(layer) else [below ^ invert, np.zeros_like(invert)]
    return pack(np.pad(flags, [(0, 0), (0, padded_columns(layer.channels) - layer.channels)]))


def pools(layer: Layer) -> bool:
    return layer.bits is not None and (
        layer.pool.taps != 1 or (layer.bits.height, layer.bits.width) != layer.extent or layer.pool.padded
    )
