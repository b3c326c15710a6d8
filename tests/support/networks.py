"""Source models for the converter's tests: small ones by hand, and seeded random ones."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import bnnrt

FLOAT = TensorProto.FLOAT


class Net:
    """Any capitalised method adds that ONNX node. Tensors are names; numbers and arrays become initializers."""

    input_type = None  # if it is not the network's

    def __init__(self, *shape, batch="N", opset=17, seed=0, dtype=np.float32):
        self.rng, self.opset, self.dtype = np.random.default_rng(seed), opset, np.dtype(dtype)
        self.shape, self.batch = shape, batch
        self.nodes, self.constants, self.x = [], [], "x"

    def __getattr__(self, op_type):
        def add(*inputs, name=None, **attributes):
            name = name or f"{op_type}_{len(self.nodes)}"
            given = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, given, [f"{name}:0"], name, **attributes))
            return f"{name}:0"

        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return add

    def constant(self, value):
        """A list holds indices or sizes, and any other value is cast to the network's type."""
        array = np.array(value, np.int64) if isinstance(value, list) else np.asarray(value, self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def signs(self, *shape):
        return self.rng.choice([-1.0, 1.0], shape)

    def sign(self, x):
        return self.Where(self.Less(x, 0), -1, 1)

    def cast(self, x):
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(self.dtype))

    def norm(self, x, channels, spread=1.0, ties=False):
        """Some gammas are negative, zero or tiny. With `ties`, whole sums land exactly on the threshold."""
        gamma = self.rng.uniform(0.5, 1.5, channels) * self.rng.choice([1, 1, 1, 1, -1, -1, 0, 3e-7], channels)
        mean, beta = self.rng.normal(0, spread / 3, channels), self.rng.normal(0, 0.3, channels)
        if ties:
            mean, beta = np.round(mean), beta * self.rng.integers(0, 2, channels) * (gamma == 0)
        return self.BatchNormalization(x, gamma, beta, mean, self.rng.uniform(0.5, 2, channels) * spread**2)

    def model(self, *outputs):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        x = helper.make_tensor_value_info("x", self.input_type or element, [self.batch, *self.shape])
        results = [helper.make_tensor_value_info(name, element, None) for name in dict.fromkeys(outputs)]
        graph = helper.make_graph(self.nodes, "test", [x], results, self.constants)
        imports = [helper.make_opsetid("", self.opset)]
        imports += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports, ir_version=10))

    def inputs(self, rows):
        """Sums of these are exact, and some are zero."""
        return (self.rng.integers(-16, 17, (rows, *self.shape)) / 8).astype(self.dtype)


class PixelNet(Net):
    """Its input is uint8."""

    input_type = TensorProto.UINT8

    def inputs(self, rows):
        return self.rng.integers(0, 256, (rows, *self.shape), np.uint8)


def uint8_classifier():
    net = PixelNet(12, 16, 3)
    x = net.Div(net.Sub(net.cast(net.x), np.array([123.7, 116.3, 103.5])), np.array([58.4, 57.1, 57.4]))
    x = net.Conv(net.Transpose(x, perm=[0, 3, 1, 2]), net.rng.normal(size=(8, 3, 5, 5)), strides=[2, 2], pads=[2] * 4)
    return net.model(net.MatMul(net.Flatten(net.sign(x)), net.signs(8 * 6 * 8, 10)))


# Each takes a Net and a tensor. They differ in what they make of zero.
SIGNS = {
    "where": Net.sign,
    "bare": lambda n, x: n.Sign(x),
    "greater": lambda n, x: n.Sub(n.Mul(n.cast(n.Greater(x, 0)), 2), 1),
    "larq": lambda n, x: n.Sign(n.Add(n.Sign(x), 0.1)),
    "flags": lambda n, x: n.Sign(n.Relu(x)),
    "clipped": lambda n, x: n.sign(n.Clip(x, -1, 1)),
    "straight-through": lambda n, x: (lambda c: n.Add(c, n.Sub(n.sign(x), c)))(n.Clip(x, -1, 1)),
    "dead-zone": lambda n, x: n.Sub(n.cast(n.Greater(x, 0.5)), n.cast(n.Less(x, -0.5))),
    "rounded": lambda n, x: n.Round(n.Clip(x, -1, 1)),
    "scaled": lambda n, x: n.Where(n.GreaterOrEqual(x, 0.25), 0.5, -0.5),
    "inverted": lambda n, x: n.Neg(n.sign(x)),
}
TWO_LEVEL_SIGNS = ("where", "greater", "larq", "clipped", "scaled", "inverted")


def run_source(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    step = session.get_inputs()[0].shape[0]
    parts = [session.run(None, {"x": part}) for part in (np.split(x, len(x) // step) if isinstance(step, int) else [x])]
    return {
        out.name: np.concatenate(column)
        for out, column in zip(session.get_outputs(), zip(*parts, strict=True), strict=True)
    }


def assert_matches(source, model, x, backend="cpu", tolerance=1e-5):
    got, expected = bnnrt.load(model, backend).run({"x": x}), run_source(source, x)
    assert list(got) == list(expected)
    for name, wanted in expected.items():
        np.testing.assert_allclose(got[name], wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), strict=True)


def convert_and_compare(net, *outputs, rows=7, **options):
    source = net.model(*outputs)
    conversion = bnnrt.convert(source, **options)
    onnx.checker.check_model(conversion.model)
    assert_matches(source, conversion.model, net.inputs(rows), tolerance=1e-5 if net.dtype == np.float32 else 4e-3)
    return conversion


def ops(conversion):
    return [node.op_type for node in conversion.model.graph.node]


def feed_forward(seed):
    """A chain of binary layers with every kind of geometry. Returns the net, its outputs and how many are binary."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    channels, size = pick(1, 3, 5), np.array([pick(9, 12, 17), pick(10, 13, 16)])
    net = Net(channels, *size.tolist(), batch=pick("N", "N", 1), seed=seed)
    x, outputs, binary = net.x, [], 0
    if pick(True, False):
        x = net.norm(net.Conv(x, net.signs(19, channels, 3, 3), pads=[1] * 4), channels := 19, 4)
    for _ in range(pick(1, 2, 3)):
        spelling = pick(*(SIGNS if binary else TWO_LEVEL_SIGNS))
        x = SIGNS[spelling](net, x)
        if size.min() > 5 and pick(True, False, False):
            x, size = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), size // 2
        if pick(True, False, False, False):
            outputs.append(x)
        kernel = np.minimum([pick(1, 2, 3, 3), pick(1, 3, 3, 5)], size)
        dilation = np.where(2 * kernel <= size, pick(1, 1, 2), 1)
        stride, pads = np.array([pick(1, 1, 2), pick(1, 1, 2)]), rng.integers(0, 3, 4)
        geometry = {"strides": stride.tolist(), "dilations": dilation.tolist()}
        after = (size + pads[:2] + pads[2:] - (kernel - 1) * dilation - 1) // stride + 1
        match pick("implicit", "explicit", "same"):
            case "explicit":
                fill = pick(0, 1, -1) * (0.5 if spelling == "scaled" else 1)
                x = net.Pad(x, [0, 0, *pads[:2].tolist(), 0, 0, *pads[2:].tolist()], fill)
            case "same" if dilation.max() == 1:
                geometry["auto_pad"], after = pick("SAME_UPPER", "SAME_LOWER"), -(-size // stride)
            case _:
                geometry["pads"] = pads.tolist()
        groups = pick(1, 1, 1, *(count for count in (3, channels) if channels % count == 0))
        width = groups * pick(1, 2) if groups > 3 else groups * pick(7, 16, 33, 43)
        weights = net.signs(width, channels // groups, *kernel) * 2.0 ** rng.integers(-2, 1, (width, 1, 1, 1))
        bias = [rng.integers(-4, 5, width) / 2] * pick(0, 1)
        spread = np.sqrt(weights[0].size) / 2
        shared = net.constant(weights)
        if pick(True, False, False, False):  # the same bits and weights, read by a second layer
            outputs.append(net.Conv(x, shared, group=groups, **geometry))
            binary += 1
        x, channels, size, binary = net.Conv(x, shared, *bias, group=groups, **geometry), width, after, binary + 1
        if size.min() > 3 and pick(True, False):
            window, pad = pick((2, 0), (3, 1))
            x = net.MaxPool(x, kernel_shape=[window] * 2, strides=[2, 2], pads=[pad] * 4)
            size = (size + 2 * pad - window) // 2 + 1
        if pick(True, False, False, False):
            outputs.append(x)
        if pick(True, True, True, False):
            x = net.norm(x, channels, spread, ties=pick(True, False))
    features = channels * int(size.prod())
    x = net.Flatten(net.sign(x))
    x = net.norm(net.MatMul(x, net.signs(features, 37)), 37, np.sqrt(features), ties=True)
    x = net.Gemm(SIGNS[pick(*SIGNS)](net, x), net.signs(5, 37) * 0.3, rng.normal(size=5), transB=1)
    return net, [x, *outputs], binary + 2


def residual(seed):
    """Blocks with every kind of shortcut and activation. Returns the same as `feed_forward`."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def column(low, high):
        return rng.uniform(low, high, (channels, 1, 1))

    channels, size, blocks = pick(8, 13, 32), pick(8, 12), pick(2, 3, 4)
    net = Net(3, size, size, batch=pick("N", "N", 1), seed=seed)
    x, outputs = net.norm(net.Conv(net.x, rng.normal(size=(channels, 3, 3, 3)), pads=[1] * 4), channels, 5), []
    for _ in range(blocks):
        stride, width = pick(1, 1, 2) if size % 2 == 0 else 1, channels * pick(1, 1, 2)
        bits = SIGNS[pick(*TWO_LEVEL_SIGNS)](net, net.Add(x, column(-0.3, 0.3)) if pick(True, False) else x)
        weights = net.signs(width, channels, 3, 3) * rng.uniform(0.1, 1, (width, 1, 1, 1))
        y = net.norm(net.Conv(bits, weights, pads=[1] * 4, strides=[stride] * 2), width, np.sqrt(channels))
        if stride > 1:
            x, size = pick(net.MaxPool, net.AveragePool)(x, kernel_shape=[2, 2], strides=[2, 2]), size // 2
        match pick("pad", "repeat", "project", "dense") if width > channels else "same":
            case "pad":
                first = pick(0, channels // 2)
                x = net.Add(y, net.Pad(x, [0, first, 0, 0, 0, channels - first, 0, 0]))
            case "repeat":
                x = net.Add(net.Concat(x, x, axis=1), y)
            case "project":
                x = net.Add(y, net.norm(net.Conv(x, rng.normal(size=(width, channels, 1, 1))), width, 4))
            case "dense":
                x, width = net.Concat(x, y, axis=1), width + channels
            case _:
                x = net.Add(*pick((x, y), (y, x)))
        channels = width
        match pick("none", "relu", "prelu", "rprelu", "hardtanh"):
            case "relu":
                x = net.Sub(net.Relu(x), 0.4)
            case "prelu":
                x = net.PRelu(x, column(-0.5, 0.5))
            case "rprelu":
                x = net.Add(net.PRelu(net.Add(x, column(-1, 1)), column(0, 0.5)), column(-1, 1))
            case "hardtanh":
                x = net.Clip(x, -1, 1)
        if pick(True, False, False, False):
            outputs.append(x)
    x = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), rng.normal(size=(channels, 6)), rng.normal(size=6))
    return net, [x, *outputs], blocks


def float_3x3(net, x, inputs, outputs, **attributes):
    weights = net.rng.normal(size=(outputs, inputs // attributes.get("group", 1), 3, 3)) / np.sqrt(9 * inputs)
    return net.Conv(x, weights, net.rng.normal(size=outputs), **{"pads": [1] * 4} | attributes)


def tower(channels=24, side=7, dtype=np.float32):
    net = Net(channels, side, side, dtype=dtype)
    x = net.Relu(float_3x3(net, net.x, channels, channels, name="first"))
    y = net.Relu(net.norm(float_3x3(net, x, channels, channels), channels))
    return net, net.Relu(net.Add(float_3x3(net, y, channels, channels), x))


def small_bireal():
    """Two binary layers, "first" and "second", each with a shortcut around it."""
    net = Net(32, 12, 12)
    x = net.x
    for name in ("first", "second"):
        weights = net.rng.choice([-0.125, 0.125], (32, 32, 3, 3))
        x = net.Add(net.Conv(net.Where(net.GreaterOrEqual(x, 0.0), 1.0, -1.0), weights, pads=[1] * 4, name=name), x)
    return net.model(x)
