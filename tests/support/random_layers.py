"""Seeded layers of every kind, with sizes that fall on both sides of a vector, a word, a panel and a tile."""

import numpy as np

from bnnrt.core.layers import UNIT_WINDOW, Op, Port, Reduce, Shortcut, Slide, Step, Window
from support.layer_cases import AFFINE, EVERY_STEP, F16, F32, FLAGS, SIGN, SIGNS, TERNARY, U8, make, on_pixels


def random_layer(seed):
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
        return Port(pick(SIGNS, SIGNS, FLAGS, TERNARY), channels, *extent)

    def build(**epilogue):
        if kind == "pixels":
            return on_pixels(image, channels, window, seed=seed, **epilogue)
        return make(op, image, channels, window, seed=seed, **core, **epilogue)

    extent = pick((1, 1), (2, 3), (7, 7), (9, 20), (1, 700), (30, 1), (33, 21))
    window = Window(*(slide(length, pick(1, 1, 1, 2, 9)) for length in extent))
    kind, channels = pick("binary", "binary", "groups", "direct", "pixels", "pool"), pick(1, 10, 16, 48, 67, 128, 300)
    if kind in ("binary", "groups"):
        groups = pick(2, 3, 20) if kind == "groups" else 1
        channels = channels if groups == 1 else groups * pick(1, 1, 2, 12, 32)
        image = packed(groups * pick(1, 5, 16, 32, 40) if groups > 1 else pick(1, 9, 16, 32, 50, 192))
        op, core = Op.BINARY_CONV, {"groups": groups, "pad_value": pick(0, 0, 1, -1)}
    elif kind == "direct":
        op, image, core = Op.DIRECT_CONV, floats(pick(1, 3, 8, 21), *extent), {"float_weights": pick(True, False)}
    elif kind == "pixels":
        image = Port(U8, pick(1, 3, 9), *extent, pick(True, False))
    else:
        widths = [pick(3, 16, 32, 45) for _ in range(pick(1, 1, 3))]
        image = tuple(pick(floats(n, *extent), floats(n, *extent), packed(n)) for n in widths)
        op, core, channels = Op.POINTWISE, {"reduce": pick(*Reduce)}, sum(widths)
        window = pick(UNIT_WINDOW, pool(*extent))
    height, width = window.outputs(*extent)
    steps, first = pick(SIGN, AFFINE, EVERY_STEP), pick(0, 0, channels // 3)
    source = pick(channels, channels, 16, 5)
    shortcut = pick(
        Shortcut(floats(source, height, width), first, channels - first),
        Shortcut(floats(source, 2 * height, width), 0, channels - first, Window(Slide(2, 2)), pick(*Reduce)),
    )
    return build(
        steps=steps,
        bits=pick(SIGNS, TERNARY),
        values=None if steps == SIGN else pick(F32, F32, F16),
        channels_last=pick(True, False),
        pool=pick(UNIT_WINDOW, pool(height, width)) if Step.SIGN in steps else UNIT_WINDOW,
        shortcut=shortcut if Step.SHORTCUT in steps else None,
    )
