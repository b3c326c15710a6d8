"""The random graphs, with a height and a width that vary, and with layers that upsample."""

import numpy as np
import onnx

from support.random_graphs import Graph, need


class VaryingGraph(Graph):
    """It is drawn for one size, and has no step that only suits that one."""

    def __init__(self, seed, standard=False):
        self.axes = {}  # by input, the places of those that vary
        super().__init__(seed, standard)

    def port(self, channels, sizes, last):
        need(not self.ports or sizes == ())
        self.axes[f"x{len(self.ports)}"] = [axis + 1 - bool(last) for axis in range(len(sizes))]
        return super().port(channels, sizes, last)

    def model(self):
        model = super().model()
        for value in model.graph.input:
            for axis, name in zip(self.axes[value.name], ("first", "second"), strict=False):
                value.type.tensor_type.shape.dim[1 + axis].dim_param = name
        return model

    def feeds_at(self, rows, sizes):
        ports = self.ports
        self.ports = [
            (name, dtype, [dict(zip(self.axes[name], sizes, strict=False)).get(*own) for own in enumerate(shape)])
            for name, dtype, shape in ports
        ]
        feeds, self.ports = self.feeds(rows), ports
        return feeds

    def head(self, t):
        return self.layer(self.flattened(self.global_pool(t)) if t.sizes and self.chance(0.5) else t)

    def global_pool(self, t):
        """A mean would round."""
        need(t.sizes)
        axes, pooled = [axis + 2 - t.last for axis in range(len(t.sizes))], (1,) * len(t.sizes)
        plain = not t.last and self.chance(0.5)
        return self.made(
            t, self.GlobalMaxPool(t.name) if plain else self.reduced("ReduceMax", t.name, axes), sizes=pooled
        )

    def relaid(self, t):
        if len(t.sizes) == 2 and self.chance(0.5):
            target = [0, -1, t.channels] if t.last else [0, t.channels, -1]
            return self.made(t, self.Reshape(t.name, target), sizes=(t.sizes[0] * t.sizes[1],))
        return super().relaid(t) if len(t.sizes) < 2 else self.laid(t, not t.last)

    def moved(self, t):
        match self.pick("gather", "reverse", "repeat", "shuffle"):
            case "gather":
                return self.made(t, self.Gather(t.name, self.rng.permutation(t.channels).tolist(), axis=t.axis))
            case "repeat":
                need(t.sizes and not t.last)
                factors = [self.pick(1, 2, 3) for _ in t.sizes]
                y = self.Resize(t.name, "", self.Cast([1, 1, *factors], to=onnx.TensorProto.FLOAT), mode="nearest")
                return self.made(t, y, sizes=tuple(np.multiply(t.sizes, factors).tolist()))
            case "shuffle":
                need(len(t.sizes) == 2 and t.channels % 4 == 0 and not t.last and self.dtype == np.float32)
                y = self.DepthToSpace(t.name, blocksize=2, mode=self.pick("CRD", "DCR"))
                return self.made(t, y, channels=t.channels // 4, sizes=tuple(2 * size for size in t.sizes))
        return self.made(t, self.Slice(t.name, [-1], [-(2**31)], [self.pick(1, len(t.shape))], [-1]))

    def layer(self, t, width=None, same=False):
        """One that must keep the sizes keeps them at every size."""
        if same:
            return self.maybe(0.6, self.norm, self.binary_layer(self.bits(t), width, same))
        return self.transposed(t) if t.sizes and self.chance(0.25) else super().layer(t, width)

    def transposed(self, t):
        last, t, width = t.last, self.bits(self.laid(t, False)), self.pick(3, 8, 20)
        kernel, stride, dilation = np.transpose(
            [self.pick((2, 2, 1), (4, 2, 1), (3, 2, 1), (3, 1, 2), (3, 3, 1), (1, 2, 1), (2, 3, 2)) for _ in t.sizes]
        )
        before, after, more = self.rng.integers(0, [kernel, kernel, stride])
        values, weights = self.binary_weights((width, t.channels, *kernel.tolist()))
        bias = [self.rng.integers(-4, 5, width) / 2] * self.pick(0, 1)
        y = self.ConvTranspose(
            t.name,
            self.Transpose(weights, perm=[1, 0, *range(2, values.ndim)]),
            *bias,
            strides=stride.tolist(),
            dilations=dilation.tolist(),
            pads=[*before.tolist(), *after.tolist()],
            output_padding=more.tolist(),
        )
        sizes = (np.array(t.sizes) - 1) * stride + (kernel - 1) * dilation + 1 + more - before - after
        return self.laid(self.maybe(0.5, self.norm, self.summed(t, y, values, bias, sizes=tuple(sizes.tolist()))), last)
