"""Seeded layers of every kind, with sizes that fall on both sides of a vector, a word, a panel and a tile."""

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Border, Encoding, Op, Port, Reduce, Shortcut, Slide, Step, Window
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
