"""Seeded random graphs whose arithmetic is exact, so that any right conversion gives the source's very values.

Every tensor holds multiples of a power of two, its grain, up to a bound. While bound / grain fits the type's digits,
no sum or product rounds, in whatever order it is taken. A step that would not fit is undone and drawn again.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from support.networks import SIGNS, Net

QONNX = "qonnx.custom_op.general"

# Each has the size of its nonzero levels.
SPELLINGS = [
    *((spelling, 0.5 if name == "scaled" else 1) for name, spelling in SIGNS.items()),
    (lambda n, x: n.Where(n.Greater(x, 0), 1, -1), 1),
    (lambda n, x: n.Where(n.LessOrEqual(x, 0), -1, 1), 1),
    (lambda n, x: n.Where(n.GreaterOrEqual(0, x), -2, 2), 2),
    (lambda n, x: n.Where(n.Not(n.Less(x, 0.5)), 1, 0), 1),
    (lambda n, x: n.cast(n.GreaterOrEqual(x, 0)), 1),
    (lambda n, x: n.Sub(1, n.Mul(n.cast(n.Less(x, 0)), 2)), 1),
    (lambda n, x: n.Add(x, n.Sub(n.Sign(x), x)), 1),
    (lambda n, x: (lambda c: n.Add(n.Sub(n.sign(x), c), c))(n.Clip(x, -1, 1)), 1),
    (lambda n, x: (lambda s: n.Where(n.Equal(s, 0), 1, s))(n.Sign(x)), 1),
]
# ONNX Runtime cannot run these, so each has a standard twin for the reference.
QUANTISERS = [
    (lambda n, x: n.BipolarQuant(x, 0.5, domain=QONNX), lambda n, x: n.Mul(n.sign(x), 0.5), 0.5),
    (lambda n, x: n.Quant(x, 1, 0, 2, signed=1, narrow=1, domain=QONNX), SIGNS["rounded"], 1),
    (lambda n, x: n.IntQuant(x, 1, 0, 1, signed=0, narrow=0), lambda n, x: n.cast(n.Greater(x, 0.5)), 1),
    (
        lambda n, x: n.MultiThreshold(x, np.full((1, 1), 0.25), out_scale=1.0, out_bias=-0.5, domain=QONNX),
        SIGNS["scaled"],
        0.5,
    ),
]


class Unfit(Exception):
    """The step's geometry is impossible, or its arithmetic might round."""


@dataclass(frozen=True)
class Tensor:
    name: str
    channels: int
    sizes: tuple  # of the spatial axes: none, one or two
    last: bool  # whether the channels are the last axis
    grain: float
    bound: float

    @property
    def shape(self):
        return (*self.sizes, self.channels) if self.last else (self.channels, *self.sizes)

    @property
    def axis(self):
        return 1 + len(self.sizes) * self.last


def need(condition):
    if not condition:
        raise Unfit


def grain_of(values):
    return next(2.0**-digits for digits in range(-4, 12) if not (np.asarray(values) * 2.0**digits % 1).any())


class Graph(Net):
    """With `standard`, the same seed gives the same function with no QONNX op in it."""

    def __init__(self, seed, standard=False):
        super().__init__(seed=seed)
        self.modern = seed % 1000 >= 150  # with few bits, gates and picked channels too
        self.dtype = np.dtype(self.pick(*[np.float32] * 8, *[np.float16] * 3, np.float64))
        self.opset, self.batch = self.pick(13, 14, 17, 18, 21), self.pick("N", "N", "N", 1, 1, 2)
        self.standard, self.quantised = standard, self.chance(0.2) and self.dtype != np.float64
        self.ports, self.outputs, self.signed = [], [], True
        self.binary = []  # each binary layer's name, with that of the bits that it reads
        self.rounded = []  # the outputs of Softmax and the like, which are the only inexact tensors

        # ONNX Runtime has no windows in float64, and those layers stay the host's.
        axes = 0 if self.dtype == np.float64 else self.pick(0, 1, 2, 2, 2)
        sizes = tuple(self.pick(4, 7, 8, 10, 13) for _ in range(axes))
        t = self.port(self.pick(1, 3, 4, 9) if axes else self.pick(7, 32, 65, 130), sizes, axes and self.chance(0.4))
        steps = [self.layer] * 4 + [self.shortcut, self.shortcut, self.branches, self.host, self.host, self.joined]
        steps += [self.float_layer, self.pool, self.activation, self.relaid]
        steps += [self.gated, self.gated, self.partial, self.partial, self.two_slopes] * self.modern
        for _ in range(self.pick(2, 3, 4, 5)):
            t = self.attempt(self.pick(*steps), t)
            if self.chance(0.2) and self.nodes:
                self.outputs.append(t.name)
        self.outputs.append(self.ending(self.attempt(self.head, t)))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def attempt(self, step, t):
        lists = self.nodes, self.constants, self.ports, self.outputs, self.binary
        lengths = [len(own) for own in lists]
        for _ in range(12):
            try:
                return step(t)
            except Unfit:
                for own, length in zip(lists, lengths, strict=True):
                    del own[length:]
        return t

    def maybe(self, share, step, t):
        return self.attempt(step, t) if self.chance(share) else t

    def made(self, t, name, **changes):
        t = replace(t, name=name, **changes)
        digits = 11 if self.dtype == np.float16 else 20
        need(t.bound + 2 <= t.grain * 2**digits and t.bound < 2**10)  # the 2 is for x + (sign(x) − x)
        need(min(t.shape) > 0 and math.prod(t.shape) < 6000)
        return t

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), [self.batch, *shape])
            for name, dtype, shape in self.ports
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self.outputs)]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        imports = [helper.make_opsetid("", self.opset)] + [helper.make_opsetid(QONNX, 1)] * self.quantised
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def feeds(self, rows):
        """Small numbers, so that many sums land on a threshold. The first row is black."""
        feeds = {}
        for name, dtype, shape in self.ports:
            whole = self.rng.integers(0 if dtype.kind in "ub" else -8, 2 if dtype.kind == "b" else 9, (rows, *shape))
            whole[0] *= rows == 1
            feeds[name] = (whole / 4 if dtype.kind == "f" else whole).astype(dtype)
        return feeds

    # Inputs, outputs and layouts

    def port(self, channels, sizes, last):
        dtype = np.dtype(self.pick(*[self.dtype] * 9, np.float16, np.float64, np.uint8, np.int8, np.int64, np.bool_))
        t = Tensor(f"x{len(self.ports)}", channels, sizes, bool(last), *((0.25, 2) if dtype.kind == "f" else (1, 8)))
        self.ports.append((t.name, dtype, t.shape))
        if dtype == self.dtype:
            return t
        if dtype.kind in "fi" and self.chance(0.3):
            return self.made(t, self.cast(self.Sign(t.name)), grain=1, bound=1)
        t = self.made(t, self.cast(t.name))
        return self.made(t, self.Sub(self.Div(t.name, 2), 2), grain=0.5, bound=2) if dtype.kind == "u" else t

    def head(self, t):
        if t.sizes and self.chance(0.5):
            return self.binary_layer(self.flattened(self.bits(t)), flat=True)
        return self.layer(self.flattened(self.maybe(0.5, self.global_pool, t)) if self.chance(0.7) else t)

    def ending(self, t):
        match self.pick(*["plain"] * 6, "smooth", "smooth", "cast", "label", "bits"):
            case "smooth":
                self.rounded.append(self.pick(self.Softmax, self.Softmax, self.LogSoftmax, self.Tanh)(t.name))
                return self.rounded[-1]
            case "cast":
                return self.Cast(t.name, to=self.pick(onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32))
            case "label":
                self.outputs.append(t.name)
                return self.ArgMax(t.name, axis=t.axis, keepdims=self.pick(0, 1))
            case "bits":
                return self.bits(t).name
        return self.Identity(t.name) if self.chance(0.2) or not self.nodes else t.name

    def laid(self, t, last):
        if t.last == last or not t.sizes:
            return t
        rank = len(t.sizes) + 2
        perm = [0, *range(2, rank), 1] if last else [0, rank - 1, *range(1, rank - 1)]
        return self.made(t, self.Transpose(t.name, perm=perm), last=last)

    def relaid(self, t):
        if len(t.sizes) == 2 and self.chance(0.4):
            t = replace(t, sizes=(math.prod(t.sizes),))
            return self.made(t, self.Reshape(t.name, [0, *t.shape]))
        if len(t.sizes) == 1 and self.chance(0.5):
            return self.made(t, self.Unsqueeze(t.name, [2 - t.last]), sizes=(1, *t.sizes))
        return self.laid(t, not t.last)

    def flattened(self, t):
        features = math.prod(t.shape)
        match self.pick("flatten", "rows", "features", "computed", "squeeze") if t.sizes else "flat":
            case "flat":
                return t
            case "rows":
                y = self.Reshape(t.name, [0 if self.batch == "N" else self.batch, -1])
            case "features":
                y = self.Reshape(t.name, [-1, features])
            case "computed":
                y = self.Reshape(t.name, self.Concat(self.Gather(self.Shape(t.name), [0]), [-1], axis=0))
            case "squeeze" if features == t.channels:
                y = self.Squeeze(t.name, [axis + 2 - t.last for axis in range(len(t.sizes))])
            case _:
                y = self.Flatten(t.name)
        return self.made(t, y, channels=features, sizes=(), last=False)

    # Elementwise steps

    def column(self, t, *options):
        """A constant for each channel, or one for all."""
        shape = self.pick((), *[(t.channels, *[1] * (0 if t.last else len(t.sizes)))] * 3)
        return self.rng.choice(options, shape)

    def scaled(self, t, name, factors):
        grain, bound = t.grain * min(grain_of(factors), 1), t.bound * max(np.abs(factors).max(), 1)
        return self.made(t, name, grain=grain, bound=bound)

    def shifted(self, t, name, terms):
        return self.made(t, name, grain=min(t.grain, grain_of(terms)), bound=t.bound + np.abs(terms).max())

    def norm(self, t):
        """Some gammas are negative or zero."""
        gammas, betas = self.pick((1, 1, -1), (1, 1, 0.5, 2, -1, -0.5, 0), (1, 1.5, -0.75)), (0, 0, 0.5, -0.5, 1, -2)
        if self.chance(0.3) or (t.last and self.chance(0.5)):
            gamma, beta = self.column(t, *gammas), self.column(t, *betas)
            t = self.scaled(t, self.Mul(*self.pick((t.name, gamma), (gamma, t.name))), gamma)
            return self.shifted(t, self.pick(self.Add, self.Sub)(t.name, beta), beta)
        gamma, beta, mean = (self.rng.choice(options, t.channels) for options in (gammas, betas, (-2, -1, 0, 0, 1, 2)))
        deviation, first = self.pick(1, 2), self.laid(t, False)
        y = self.BatchNormalization(
            first.name, gamma, beta, mean, np.full(t.channels, deviation**2 - 0.25), epsilon=0.25
        )
        return self.laid(self.shifted(self.scaled(self.shifted(first, y, mean), y, gamma / deviation), y, beta), t.last)

    def activation(self, t):
        match self.pick("relu", "clip", "leaky", "prelu", "rprelu"):
            case "relu":
                return self.shifted(t, self.Sub(self.Relu(t.name), 1), 1)
            case "clip":
                return self.made(t, self.Clip(t.name, -2, 3), grain=min(t.grain, 1), bound=3)
            case "leaky":
                need(self.dtype != np.float64)
                return self.scaled(t, self.LeakyRelu(t.name, alpha=0.25), 0.25)
            case "rprelu":
                shift = self.column(t, -1, 0.5, 1)
                t = self.shifted(t, self.Add(t.name, shift), shift)
        need(self.dtype != np.float64)
        slopes = self.column(t, 0.5, 0.5, 0.25, 1, -0.5)
        return self.shifted(self.scaled(t, y := self.Sub(self.PRelu(t.name, slopes), 0.5), slopes), y, 0.5)

    def two_slopes(self, t):
        need(self.dtype != np.float64)
        right, left = self.column(t, 1, 0.5, 2, -1, 0), self.column(t, 0.25, 1, -0.5, 0)
        y = self.Where(self.Greater(t.name, 0), self.Mul(t.name, right), self.Mul(t.name, left))
        return self.scaled(t, y, np.append(right, left))

    def levels(self, t):
        """The weights that follow may have two planes, unless these have more."""
        low, high = self.pick((0, 3), (0, 3), (-2, 1), (0, 2), (1, 2), (0, 7), (-7, 7))
        scale, offset = self.pick(1, 0.5, 2), self.pick(0, 0, 0, 0.5, 0.25)
        y = self.Mul(self.Add(self.Round(self.Clip(self.Div(t.name, scale), low, high)), offset), scale)
        self.signed, self.planes = False, (high - low).bit_length()
        return self.made(t, y, grain=scale * (offset or 1), bound=scale * (max(high, -low) + offset))

    def bits(self, t):
        self.signed, self.planes = True, 2  # only signs are padded with one of their own
        if self.modern and self.chance(0.5):
            return self.levels(t)
        if self.quantised and self.chance(0.7):
            *twins, size = self.pick(*QUANTISERS)
            spelling = twins[self.standard]
        else:
            spelling, size = self.pick(*SPELLINGS)
        return self.made(t, spelling(self, t.name), grain=size, bound=size)

    # Windows and products

    def pool(self, t, kinds=("MaxPool", "MaxPool", "AveragePool")):
        need(t.sizes)
        kind, first, axes = self.pick(*kinds), self.laid(t, False), len(t.sizes)
        window, stride, pad = self.pick((2, 2, 0), (2, 1, 0), (2, 2, 1), *[(3, 2, 1), (3, 2, 0)] * (kind == "MaxPool"))
        ceil = not pad and self.chance(0.3)
        need(min(t.sizes) >= window)
        sizes = tuple((size + 2 * pad - window + ceil * (stride - 1)) // stride + 1 for size in t.sizes)
        attributes = {"kernel_shape": [window] * axes, "strides": [stride] * axes, "pads": [pad] * 2 * axes}
        if kind == "MaxPool":
            return self.laid(
                self.made(first, self.MaxPool(first.name, ceil_mode=ceil, **attributes), sizes=sizes), t.last
            )
        y = self.AveragePool(first.name, ceil_mode=ceil, count_include_pad=pad and self.pick(0, 1), **attributes)
        return self.laid(self.made(first, y, sizes=sizes, grain=t.grain / 2**axes), t.last)

    def global_pool(self, t):
        pixels, mean = math.prod(t.sizes), self.chance(0.6)
        need(t.sizes and not (mean and pixels & (pixels - 1)))
        pooled = {"sizes": (1,) * len(t.sizes), "grain": t.grain / pixels if mean else t.grain}
        if not t.last and self.chance(0.7):
            return self.made(t, (self.GlobalAveragePool if mean else self.GlobalMaxPool)(t.name), **pooled)
        axes = [axis + 2 - t.last for axis in range(len(t.sizes))]
        return self.made(t, self.reduced("ReduceMean" if mean else "ReduceMax", t.name, axes), **pooled)

    def reduced(self, op_type, x, axes):
        reduce = getattr(self, op_type)
        return reduce(x, axes) if self.opset >= 18 else reduce(x, axes=axes)

    def padded(self, t, before, after, *fill, **mode):
        spatial = [[0, *side, 0] if t.last else [0, 0, *side] for side in (before, after)]
        sizes = tuple(map(sum, zip(t.sizes, before, after, strict=True)))
        return self.made(t, self.Pad(t.name, spatial[0] + spatial[1], *fill, **mode), sizes=sizes)

    def conv(self, t, width, weights_of, same):
        """`weights_of` takes a shape, and gives the weights' values and their tensor."""
        axes, last = len(t.sizes), t.last
        kernel = np.array([self.pick(1, 2, 3, 3, 3, 5) for _ in t.sizes])
        stride = np.array([1 if same else self.pick(1, 1, 2, 3) for _ in t.sizes])
        dilation = np.array([self.pick(1, 1, 1, 2) for _ in t.sizes])
        reach, geometry = (kernel - 1) * dilation, {"strides": stride.tolist(), "dilations": dilation.tolist()}
        before = self.rng.integers(0, (reach if same else np.minimum(reach, 2)) + 1)
        after = reach - before if same else self.pick(before, self.rng.integers(0, 3, axes))
        sizes = (np.array(t.sizes) + before + after - reach - 1) // stride + 1
        match self.pick("implicit", "implicit", "explicit", "explicit", "auto"):
            case "explicit":
                t = self.laid(t, last and self.chance(0.5))
                t = self.padded(t, before.tolist(), after.tolist(), self.pick(0, 1, -1) * t.grain * self.signed)
            case "auto" if dilation.max() == 1:
                geometry["auto_pad"] = rule = self.pick("SAME_UPPER", "SAME_LOWER", *["VALID"] * (not same))
                sizes = (np.array(t.sizes) - reach * (rule == "VALID") - 1) // stride + 1
            case _:
                geometry["pads"] = [*before.tolist(), *after.tolist()]
        groups = self.pick(1, 1, 1, 1, 2, 3, t.channels)
        width = width or groups * (self.pick(1, 2) if groups > 3 else self.pick(3, 8, 11, 16, 33))
        need(t.channels % groups == width % groups == 0)
        t, (values, weights) = self.laid(t, False), weights_of((width, t.channels // groups, *kernel.tolist()))
        bias = [self.rng.integers(-4, 5, width) / 2] * self.pick(0, 1)
        y = self.Conv(t.name, weights, *bias, group=groups, **geometry)
        return self.summed(t, y, values, bias, sizes=tuple(sizes.tolist())), last

    def dense(self, t, width, weights_of):
        width, last = width or self.pick(2, 5, 10, 32, 37, 70), t.last
        t, (values, weights) = self.laid(t, True), weights_of((width, t.channels))
        if t.sizes or self.chance(0.5):
            return self.summed(t, self.MatMul(t.name, self.Transpose(weights)), values, []), last
        bias, alpha, transposed = [self.rng.integers(-4, 5, width) / 2], self.pick(1.0, 1.0, 0.5), self.pick(0, 1)
        y = self.Gemm(t.name, weights if transposed else self.Transpose(weights), *bias, alpha=alpha, transB=transposed)
        return self.summed(replace(t, grain=t.grain * alpha), y, values, bias), last

    def summed(self, t, name, weights, bias, **changes):
        bound = t.bound * np.abs(weights).reshape(len(weights), -1).sum(1).max()
        t = self.made(t, name, channels=len(weights), grain=t.grain * grain_of(weights), bound=bound, **changes)
        return self.shifted(t, name, bias) if bias else t

    def product(self, t, weights_of, width, same, flat=False):
        """The result, with its layout restored, and the node that multiplies."""
        convolves = t.sizes and not flat and self.chance(0.7 if t.last else 0.95)
        y, last = self.conv(t, width, weights_of, same) if convolves else self.dense(t, width, weights_of)
        node = self.nodes[-1]
        return self.laid(y, last), node

    def few_bit_weights(self, shape):
        column = (shape[0], *[1] * (len(shape) - 1))
        levels = self.pick((-1, 1), (0, 1), *[(-1, 0, 1), (-2, -1, 0, 1), (-3, -1, 1, 3)] * (self.planes < 3))
        offsets = self.rng.choice((0, 0.25, -0.5) if len(levels) == 2 else (0,), column)
        values = (self.rng.choice(levels, shape) + offsets) * self.rng.choice((1, 0.5, -1), column)
        return values, self.constant(values)

    def binary_weights(self, shape):
        if self.modern and math.prod(shape[1:]) > 3 and self.chance(0.5):
            return self.few_bit_weights(shape)
        signs, alphas = self.signs(*shape), self.pick((1,), (1,), (0.5,), (0.5, 1, 2), (0.25, 0.75))
        alpha = self.rng.choice(alphas, (shape[0], *[1] * (len(shape) - 1)))
        latent = signs * self.rng.integers(1, 8, shape) / 8
        match self.pick("stored", "stored", "sign", "estimator"):
            case "stored":
                return signs * alpha, self.constant(signs * alpha)
            case "sign" if self.quantised and not self.standard:
                return signs * alpha, self.BipolarQuant(latent, alpha, domain=QONNX)
            case "sign":
                return signs * alpha, self.Mul(self.Sign(latent), alpha)
        return signs * alpha, self.Mul(self.Add(latent, self.Sub(self.Sign(latent), latent)), alpha)

    def float_weights(self, shape):
        values = self.rng.integers(-3, 4, shape) / 2
        return values, self.constant(values)

    def binary_layer(self, bits, width=None, same=False, flat=False):
        t, node = self.product(bits, self.binary_weights, width, same, flat)
        node.name = f"binary_{len(self.binary)}"
        self.binary.append((node.name, bits.name))
        return t

    def float_layer(self, t, width=None, same=False):
        return self.maybe(0.5, self.norm, self.product(t, self.float_weights, width, same)[0])

    # Blocks

    def layer(self, t, width=None, same=False):
        def pool(t):
            return self.pool(t, ["MaxPool"])

        pools = 0 if same else 0.2
        bits = self.maybe(0.15, self.moved, self.maybe(pools, pool, self.bits(t)))
        if self.chance(0.05):
            self.outputs.append(bits.name)
        t = self.maybe(pools, pool, self.binary_layer(bits, width, same))
        return self.maybe(0.2, self.activation, self.maybe(0.6, self.norm, t))

    def added(self, a, b):
        y = self.pick(self.Add, self.Add, self.Add, self.Sum, self.Sub)(*self.pick((a.name, b.name), (b.name, a.name)))
        return self.made(a, y, grain=min(a.grain, b.grain), bound=a.bound + b.bound)

    def concatenated(self, *parts):
        y = self.Concat(*(part.name for part in parts), axis=self.pick(parts[0].axis, -1 if parts[0].last else 1))
        grain, bound = min(part.grain for part in parts), max(part.bound for part in parts)
        return self.made(parts[0], y, channels=sum(part.channels for part in parts), grain=grain, bound=bound)

    def shortcut(self, t):
        kind = self.pick("plain", "plain", "pad", "repeat", "project", "pool")
        width = t.channels * (1 if kind in ("plain", "pool") else 2)
        need(width < 100)
        y = self.layer(t, width, same=True)
        match kind:
            case "pad":
                pads, first = np.zeros((2, len(t.shape) + 1), int), self.pick(0, t.channels // 2)
                pads[:, t.axis] = first, t.channels - first
                t = self.made(t, self.Pad(t.name, pads.ravel().tolist()), channels=width)
            case "repeat":
                t = self.concatenated(t, t)
            case "project":
                t = self.float_layer(t, width, same=True)
            case "pool":
                t, y = self.pool(t), self.pool(y)
                need(t.sizes == y.sizes)
        return self.maybe(0.4, self.activation, self.added(y, t))

    def branches(self, t):
        """Two layers, on the same bits or each on its own."""
        bits, width = self.bits(t), self.pick(4, 6, 16)
        a = self.maybe(0.5, self.norm, self.binary_layer(bits, width, same=True))
        b = self.binary_layer(bits, width, same=True) if self.chance(0.6) else self.layer(t, width, same=True)
        match self.pick("add", "concat", "dense", "output"):
            case "add":
                return self.added(a, b)
            case "output":
                self.outputs.append(b.name)
                return a
            case "dense":
                return self.concatenated(t, a, b)
        return self.concatenated(a, b)

    def gated(self, t):
        y, kind = self.layer(t, t.channels, same=True), self.pick("channels", "pixels", "sample", "whole")
        factor = self.made(t, self.Clip(t.name, -1, 1), grain=min(t.grain, 1), bound=1)
        if kind in ("channels", "sample"):
            factor = self.global_pool(factor)
        if kind in ("pixels", "sample"):
            factor = self.made(factor, self.ReduceSum(factor.name, [t.axis]), channels=1, bound=t.channels)
        product = self.Mul(*self.pick((y.name, factor.name), (factor.name, y.name)))
        return self.made(y, product, grain=y.grain * factor.grain, bound=y.bound * factor.bound)

    def partial(self, t):
        """MeliusNet's improvement, or ShuffleNet's unit."""
        need(t.channels > 1)
        cut = int(self.rng.integers(1, t.channels))
        kept, rest = (
            self.made(t, self.Slice(t.name, [first], [last], [t.axis]), channels=last - first)
            for first, last in ((0, cut), (cut, t.channels))
        )
        y = self.layer(self.pick(t, rest), rest.channels, same=True)
        return self.maybe(0.5, self.moved, self.concatenated(kept, self.added(y, rest) if self.chance(0.6) else y))

    def joined(self, t):
        """With another of the model's inputs."""
        other = self.port(t.channels, t.sizes, t.last)
        other = self.layer(other, t.channels, same=True) if self.chance(0.5) else other
        return self.pick(self.added, self.concatenated)(t, other)

    def moved(self, t):
        """Nodes that only move values, and so leave bits as bits."""
        match self.pick("gather", "reverse", "shuffle", "identity"):
            case "gather":
                return self.made(t, self.Gather(t.name, self.rng.permutation(t.channels).tolist(), axis=t.axis))
            case "reverse":
                return self.made(t, self.Slice(t.name, [-1], [-(2**31)], [self.pick(1, len(t.shape))], [-1]))
            case "shuffle":
                need(t.channels % 2 == 0 and not t.last)
                halves = self.Reshape(t.name, [0, 2, t.channels // 2, *t.sizes])
                swapped = self.Transpose(halves, perm=[0, 2, 1, *range(3, 3 + len(t.sizes))])
                return self.made(t, self.Reshape(swapped, [0, *t.shape]))
        return self.made(t, self.pick(self.Identity, self.Dropout)(t.name))

    def host(self, t):
        match self.pick("move", "floor", "abs", "gate", "centre", "edge", "slice", "resize", "through"):
            case "floor":
                return self.made(t, self.Floor(t.name), grain=1, bound=t.bound + 1)
            case "abs":
                return self.shifted(t, self.Sub(self.Abs(t.name), 1), 1)
            case "gate":
                gate = self.cast(self.Greater(self.global_pool(t).name if t.sizes else t.name, 1))
                return self.scaled(t, self.Mul(t.name, self.Add(gate, 1)), 2)
            case "centre":
                y = self.Sub(t.name, self.reduced("ReduceMax", t.name, [t.axis]))
                return self.shifted(replace(t, bound=2 * t.bound), self.Add(y, 2), 2)
            case "edge":
                need(t.sizes and min(t.sizes) > 1)
                return self.padded(t, [1] * len(t.sizes), [1] * len(t.sizes), mode=self.pick("edge", "reflect"))
            case "slice":
                return self.made(t, self.Slice(t.name, [1], [t.channels], [t.axis]), channels=t.channels - 1)
            case "resize":
                need(t.sizes)
                repeats = [1, *replace(t, channels=1, sizes=(2,) * len(t.sizes)).shape]
                y = self.Resize(t.name, "", self.Cast(repeats, to=onnx.TensorProto.FLOAT), mode="nearest")
                return self.made(t, y, sizes=tuple(2 * size for size in t.sizes))
            case "through":
                other = self.pick(onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT)
                return self.made(t, self.cast(self.Neg(self.Cast(t.name, to=other))))
        return self.moved(t)
