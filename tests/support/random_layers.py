"""Seeded layers of every kind, with sizes that fall on both sides of a vector, a word, a panel and a tile."""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import (
    ANY,
    BROADCAST,
    UNIT_WINDOW,
    Border,
    Encoding,
    Op,
    Port,
    Reduce,
    Shortcut,
    Shuffle,
    Slide,
    Spread,
    Step,
    Window,
)
from support.layer_cases import (
    AFFINE,
    EVERY_STEP,
    F16,
    F32,
    FLAGS,
    GATED,
    SIGN,
    SIGNS,
    TERNARY,
    U8,
    UINT2,
    about,
    make,
    on_pixels,
)

PACKED = [own for own in Encoding if own.packed]


def random_layer(seed, modern=False):
    """A `modern` one may have several planes, zero points, a gate, picks or a border."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def slide(length, dilation):
        size, reach = pick(1, 1, 2, 3, 3, 5), dilation * pick(0, 0, 1, 2)
        after = max(pick(0, reach), (size - 1) * dilation + 1 - reach - length)
        return Slide(size, pick(1, 1, 1, 2, 4), dilation, reach, after)

    def pool(*extent):
        """It has a tap inside the image at every place."""
        sizes = [min(length, pick(1, 2, 3, 9)) for length in extent]
        return Window(*(Slide(size, pick(1, 2), 1, pick(0, size // 2), pick(0, size // 2)) for size in sizes))

    def floats(channels, *extent):
        return Port(pick(F32, F32, F16), channels, *extent, pick(True, False))

    def packed(channels):
        return Port(pick(*PACKED) if modern else pick(SIGNS, SIGNS, FLAGS, TERNARY), channels, *extent)

    def build(**epilogue):
        if kind == "pixels":
            return on_pixels(image, channels, window, seed=seed, **epilogue)
        layer = make(op, image, channels, window, seed=seed, **core, **epilogue)
        return (
            about(layer, pick(0, 2, 0.5, -0.37), pick(0, 1, 1.5, None))
            if modern and op.is_binary and pick(0, 1)
            else layer
        )

    extent = pick((1, 1), (2, 3), (7, 7), (9, 20), (1, 700), (30, 1), (33, 21))
    window = Window(*(slide(length, pick(1, 1, 1, 2, 9)) for length in extent))
    kind, channels = pick("binary", "binary", "groups", "direct", "pixels", "pool"), pick(1, 10, 16, 48, 67, 128, 300)
    if kind in ("binary", "groups"):
        groups = pick(2, 3, 20) if kind == "groups" else 1
        channels = channels if groups == 1 else groups * pick(1, 1, 2, 12, 32)
        image = packed(groups * pick(1, 5, 16, 32, 40) if groups > 1 else pick(1, 9, 16, 32, 50, 192))
        op, core = Op.BINARY_CONV, {"groups": groups, "pad_value": pick(0, 0, 1, -1)}
        if modern:
            core["coding"] = pick(*(own for own in PACKED if own.planes * image.encoding.planes <= 4))
    elif kind == "direct":
        op, image, core = Op.DIRECT_CONV, floats(pick(1, 3, 8, 21), *extent), {"float_weights": pick(True, False)}
    elif kind == "pixels":
        image = Port(U8, pick(1, 3, 9), *extent, pick(True, False))
    else:
        widths = [pick(3, 16, 32, 45) for _ in range(pick(1, 1, 3))]
        image = tuple(pick(floats(n, *extent), floats(n, *extent), packed(n)) for n in widths)
        op, core, channels = Op.POINTWISE, {"reduce": pick(*Reduce)}, sum(widths)
        window = pick(UNIT_WINDOW, pool(*extent))
        if modern and pick(0, 1):
            picks = pick(range(channels // 3, channels), rng.integers(0, channels, 40).tolist())
            core["picks"], channels = tuple(picks), len(picks)
        if modern and pick(0, 1):
            sides = (Slide(before=min(pick(0, 1, 4), own - 1), after=min(pick(0, 2), own - 1)) for own in extent)
            core["border"], window = pick(*list(Border)[1:]), Window(*sides)
    height, width = window.outputs(*extent)
    steps, first = pick(SIGN, AFFINE, EVERY_STEP), pick(0, 0, channels // 3)
    source = pick(channels, channels, 16, 5)
    shortcut = pick(
        Shortcut(floats(source, height, width), first, channels - first),
        Shortcut(floats(source, 2 * height, width), 0, channels - first, Window(Slide(2, 2)), pick(*Reduce)),
    )
    if modern and pick(0, 1):
        skipped = pick(1, 16, 20)
        shortcut = Shortcut(floats(channels + 20, height, width), -skipped, skipped + channels)
    if modern and kind != "pixels" and pick(0, 1):
        steps, core["gate"] = GATED, floats(pick(1, channels), *pick((1, 1), (height, width)))
    return build(
        steps=steps,
        bits=pick(*PACKED) if modern else pick(SIGNS, TERNARY),
        values=None if steps == SIGN else pick(F32, F32, F16),
        channels_last=pick(True, False),
        pool=pick(UNIT_WINDOW, pool(height, width)) if Step.SIGN in steps else UNIT_WINDOW,
        shortcut=shortcut if Step.SHORTCUT in steps else None,
    )


def _picker(seed):
    rng = np.random.default_rng(seed)
    return lambda *options: options[rng.integers(len(options))]


def upsampling(seed):
    """A transposed convolution, a pixel shuffle, or pixels that are repeated."""
    pick = _picker(seed)
    extent, channels = pick((2, 3), (1, 90), (7, 7), (19, 12)), pick(1, 7, 16, 48)
    shuffle = Shuffle(*(Spread(pick(1, 2, 2, 3), *pick((0, 0), (1, 0), (0, 1)) * (own > 1)) for own in extent))
    epilogue = {"steps": pick(AFFINE, EVERY_STEP), "values": pick(F32, F16), "channels_last": pick(True, False)}
    if pick(0, 1):
        groups, window = pick(1, 1, 2), Window(*(pick(Slide(), Slide(2, 1, 1, 1, 1)) for _ in extent))
        image, coding = Port(pick(SIGNS, TERNARY, UINT2), groups * pick(3, 40), *extent), pick(SIGNS, TERNARY)
        core = {"groups": groups, "coding": coding, "shuffle": shuffle}
        return make(Op.BINARY_CONV_TRANSPOSE, image, groups * channels, window, seed=seed, **core, **epilogue)
    image = Port(pick(F32, F16, SIGNS, UINT2), channels * pick(1, shuffle.phases), *extent)
    return make(Op.POINTWISE, image, channels, seed=seed, shuffle=shuffle, **epilogue)


def attention(seed):
    """Either of its products. The scores may have a mask for the keys, or for both."""
    pick = _picker(seed)
    heads, depth, queries, keys = pick(1, 3, 12, 33), pick(1, 8, 32, 64, 100), pick(1, 5, 40), pick(1, 31, 64, 65, 197)

    def packed(*sizes):
        return Port(pick(SIGNS, FLAGS, TERNARY), *sizes)

    options = {"groups": heads, "seed": seed, "values": pick(F32, F16), "steps": pick(AFFINE, EVERY_STEP)}
    if pick(0, 1):
        inputs = packed(heads, queries, keys), packed(heads * depth, 1, keys)
        return make(Op.BINARY_MAT_MUL, inputs, heads * depth, **options)
    if options["steps"] == EVERY_STEP and pick(0, 1, 1):
        mask = Port(F32, pick(1, heads), pick(1, queries), keys, False)
        options["shortcut"] = Shortcut(mask, 0, heads, Window(BROADCAST if mask.height == 1 else Slide()))
    inputs = packed(heads * depth, 1, queries), packed(heads * depth, 1, keys)
    return make(Op.BINARY_MAT_MUL, inputs, heads, scores=True, channels_last=pick(True, False), **options)


def varying(layer):
    """With every height and width left open, but for those of one pixel."""

    def opened(port):
        return port and port._replace(height=ANY if port.height > 1 else 1, width=ANY if port.width > 1 else 1)

    def result(port):
        return port and (port._replace(height=ANY, width=ANY) if layer.varies else port)

    shortcut = layer.shortcut and layer.shortcut._replace(port=opened(layer.shortcut.port))
    layer = replace(layer, inputs=tuple(map(opened, layer.inputs)), gate=opened(layer.gate), shortcut=shortcut)
    return replace(layer, values=result(layer.values), bits=result(layer.bits), values_shape=())


def resized(layer, height, width):
    """Written for another input, or None where one of its windows does not fit that."""

    def like(port, extent):
        return port and port._replace(height=extent[0], width=extent[1])

    def beside(port, extent):
        return port and like(port, [new if old > 1 else 1 for old, new in zip(port.extent, extent, strict=True)])

    layer = replace(layer, inputs=tuple(beside(port, (height, width)) for port in layer.inputs), values_shape=())
    extent, pooled = layer.extent, layer.pool.outputs(*layer.extent)
    if min(*extent, *pooled) < 1 or (layer.border and not layer.window.only_pads(layer.inputs[0], layer.border)):
        return None
    if added := layer.shortcut:
        seen = [size * slide.stride for size, slide in zip(extent, added.window, strict=True)]
        layer = replace(layer, shortcut=added._replace(port=like(added.port, seen)))
    return replace(
        layer, gate=beside(layer.gate, extent), values=like(layer.values, extent), bits=like(layer.bits, pooled)
    )
