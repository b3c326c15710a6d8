"""What exporters write beside the layers themselves, none of which may cost a binary layer or the free batch."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import bnnrt
from support.networks import FLOAT, Net, assert_matches, convert_and_compare, ops


def batch_of(conversion):
    axis = conversion.model.graph.input[0].type.tensor_type.shape.dim[0]
    return axis.dim_param or axis.dim_value


def kinds(conversion):
    return [layer.op for layer in conversion.report.layers]


def conv(net, x, inputs=4, outputs=4):
    return net.Conv(x, net.signs(outputs, inputs, 3, 3), pads=[1] * 4)


@pytest.mark.parametrize(
    "between",
    [
        lambda n, x: n.Resize(x, "", "", [1, 4, 12, 12]),
        lambda n, x: n.Resize(x, "", "", [1, 4, 9, 7], mode="linear"),
        lambda n, x: n.Slice(x, [0, 1], [10**9, 5], [0, 2]),
        lambda n, x: n.Tile(x, [1, 1, 2, 1]),
        lambda n, x: n.Expand(x, [1, 4, 6, 6]),
        lambda n, x: n.Mul(x, n.Expand(n.GlobalAveragePool(x), [1, 4, 6, 6])),
    ],
)
def test_sizes_that_name_a_fixed_batch_do_not_keep_it_fixed(between):
    net = Net(4, 6, 6, batch=1)
    y = conv(net, net.sign(between(net, conv(net, net.sign(net.x)))))
    assert batch_of(convert_and_compare(net, y)) == "batch"


@pytest.mark.parametrize("batch", [1, 2])
def test_attention_does_not_keep_the_batch_fixed(batch):
    net = Net(5, 16, batch=batch)
    heads = net.Reshape(net.MatMul(net.sign(net.x), net.signs(16, 48) / 8), [batch, 5, 3, 2, 8])
    heads = net.Transpose(heads, perm=[2, 0, 3, 1, 4])
    q, k, v = (net.Squeeze(net.Slice(heads, [i], [i + 1], [0]), [0]) for i in range(3))
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v)
    tokens = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [batch * 5, 16])
    y = net.Reshape(net.Gemm(net.sign(net.Add(tokens, 0.0123)), net.signs(16, 3)), [batch, 15])
    conversion = convert_and_compare(net, y, rows=6)
    assert (kinds(conversion).count("BinaryFC"), batch_of(conversion)) == (2, "batch")


@pytest.mark.parametrize(
    "mix",
    [
        lambda n, y: n.Reshape(n.Transpose(y), [2, 6]),
        lambda n, y: n.Reshape(n.Softmax(n.Reshape(y, [3, 4])), [2, 6]),
        lambda n, y: n.Slice(y, [-1], [-(2**63)], [0], [-1]),
        lambda n, y: n.Gather(y, [1, 0]),
        lambda n, y: n.Transpose(n.Gather(n.Transpose(y), [1, 0], axis=1)),
        lambda n, y: n.MatMul(y, n.Transpose(y)),
        lambda n, y: n.Transpose(n.Slice(y, [0], [2], [1])),
    ],
)
def test_rows_that_change_places_keep_the_batch_fixed(mix):
    net = Net(16, batch=2)
    assert batch_of(convert_and_compare(net, mix(net, net.MatMul(net.sign(net.x), net.signs(16, 6))), rows=6)) == 2


def test_a_batch_stays_fixed_if_freeing_it_would_cost_a_layer():
    net = Net(5, 16, batch=1)
    y = net.MatMul(net.sign(net.Transpose(net.x, perm=[1, 0, 2])), net.signs(16, 3))
    conversion = convert_and_compare(net, net.Transpose(y, perm=[1, 0, 2]))
    assert (kinds(conversion), batch_of(conversion)) == (["BinaryFC"], 1)


def test_an_embedding_does_not_keep_the_batch_fixed():
    net = Net(5, batch=1)
    tokens = net.Gather(net.rng.normal(size=(3, 16)), net.Cast(net.Clip(net.x, 0, 2), to=TensorProto.INT64))
    assert batch_of(convert_and_compare(net, net.MatMul(net.sign(tokens), net.signs(16, 3)))) == "batch"


def test_a_batch_that_only_claims_to_vary_is_fixed_by_its_name():
    net = Net(4, 2, 2)
    source = net.model(net.MatMul(net.Reshape(net.sign(net.x), [1, 16]), net.signs(16, 3)))
    with pytest.raises(bnnrt.BnnrtError, match="add --shape N=SIZE"):
        bnnrt.convert(source)
    conversion = bnnrt.convert(source, shapes={"N": 1})
    assert (kinds(conversion), batch_of(conversion)) == (["BinaryFC"], "batch")


@pytest.mark.parametrize(("rule", "pads"), [("SAME_UPPER", [2, 1, 2, 2]), ("SAME_LOWER", [2, 2, 2, 1])])
def test_same_padding_with_a_dilation(rule, pads):
    def network(**padding):
        net = Net(4, 7, 7)
        weights = net.signs(5, 4, 3, 2)
        return net.model(net.Conv(net.sign(net.x), weights, kernel_shape=[3, 2], dilations=[2, 3], **padding))

    conversion = bnnrt.convert(network(auto_pad=rule))
    assert kinds(conversion) == ["BinaryConv"]
    assert_matches(network(pads=pads), conversion.model, Net(4, 7, 7).inputs(3))


def test_a_last_pool_window_that_would_start_in_the_padding():
    net = Net(4, 5, 5)
    x = net.MaxPool(conv(net, net.sign(net.x)), kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    assert ops(convert_and_compare(net, conv(net, net.sign(x)))) == ["PackBits", "BinaryConv", "BinaryConv"]


def test_a_squeeze_that_is_an_if():
    net = Net(4, 6, 1, batch=1)
    x = conv(net, net.sign(net.x))

    def branch(op_type, *inputs):
        node = helper.make_node(op_type, [x, *inputs], [op_type])
        return helper.make_graph([node], op_type, [], [helper.make_tensor_value_info(op_type, FLOAT, None)])

    is_one = net.Equal(net.Gather(net.Shape(x), [3]), [1])
    x = net.If(is_one, then_branch=branch("Squeeze", net.constant([3])), else_branch=branch("Identity"))
    conversion = convert_and_compare(net, net.Conv(net.sign(x), net.signs(3, 4, 3)))
    assert (kinds(conversion), batch_of(conversion)) == (["BinaryConv"] * 2, "batch")
    assert "If" not in ops(conversion)


def test_shapes_are_followed_through_an_op_that_is_a_function():
    net = Net(16, opset=13)
    x = net.cast(net.GreaterOrEqual(net.x, 0))
    source = net.model(net.MatMul(x, net.signs(16, 3)))
    del source.graph.value_info[:]
    assert ops(bnnrt.convert(source)) == ["PackBits", "BinaryFC"]


def test_a_sign_written_into_uninitialised_memory():
    net = Net(16, batch=2)
    x = net.Where(net.GreaterOrEqual(net.x, 0), 1, net.rng.normal(size=(2, 16)))
    y = net.MatMul(net.Where(net.Less(net.x, 0), -1, x), net.signs(16, 3))
    conversion = convert_and_compare(net, y, rows=6)
    assert (ops(conversion), batch_of(conversion)) == (["PackBits", "BinaryFC"], "batch")


def test_a_fill_that_shows_at_zero_is_kept():
    net = Net(16, batch=2)
    x = net.Where(net.Greater(net.x, 0), 1, net.rng.normal(size=(2, 16)))
    y = net.MatMul(net.Where(net.Less(net.x, 0), -1, x), net.signs(16, 3))
    assert convert_and_compare(net, y, rows=40).report.layers[0].reason == "its input is not binary"


def test_weights_that_are_also_an_output():
    net = Net(16)
    weights = net.Sign(net.rng.normal(size=(16, 3)))
    assert kinds(convert_and_compare(net, net.MatMul(net.sign(net.x), weights), weights)) == ["BinaryFC"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "prelu",
    [
        lambda n, x, a: n.Sub(n.Relu(x), n.Mul(n.Relu(n.Neg(x)), a)),
        lambda n, x, a: n.Where(n.Greater(x, 0), x, n.Mul(x, a)),
        lambda n, x, a: n.Add(n.Max(x, 0), n.Mul(n.Min(x, 0), a)),
    ],
)
def test_a_prelu_of_several_nodes_is_fused(prelu, dtype):
    net = Net(4, 6, 6, dtype=dtype)
    y = prelu(net, conv(net, net.sign(net.x)), net.rng.uniform(-0.5, 0.5, (4, 1, 1)))
    assert ops(convert_and_compare(net, y)) == ["PackBits", "BinaryConv"]


def test_a_function_that_is_a_prelu_only_near_zero_stays():
    net = Net(64)
    x = net.MatMul(net.sign(net.x), net.signs(64, 8))
    y = net.Sub(net.Clip(x, 0, 6), net.Mul(net.Relu(net.Neg(x)), 0.25))
    assert "PRelu" not in convert_and_compare(net, y).report.layers[0].fused


def test_a_sign_takes_the_layout_of_the_layer_that_reads_it():
    net = Net(16)
    x = net.Reshape(net.MatMul(net.sign(net.x), net.signs(16, 36)), [-1, 4, 3, 3])
    conversion = convert_and_compare(net, conv(net, net.sign(x)))
    assert kinds(conversion) == ["BinaryFC", "BinaryConv"]
    assert not {"Less", "Where", "UnpackBits"} & set(ops(conversion))


def test_a_view_of_the_hosts_result_keeps_what_the_host_needs():
    net = Net(4, 6, 6)
    y = net.Flatten(net.LRN(conv(net, net.sign(net.x)), size=3))
    assert ops(convert_and_compare(net, y)) == ["PackBits", "BinaryConv", "LRN", "Flatten"]


def test_a_boolean_input_is_bits():
    net = Net(16)
    source = net.model(net.MatMul(net.Sub(net.Mul(net.cast(net.x), 2), 1), net.signs(16, 3)))
    source.graph.input[0].type.tensor_type.elem_type = TensorProto.BOOL
    conversion = bnnrt.convert(source)
    assert kinds(conversion) == ["BinaryFC"]
    assert_matches(source, conversion.model, net.inputs(9) > 0)


def test_a_long_run_of_rearranged_bits():
    net = Net(4, 2, 2)
    x = net.sign(net.x)
    for _ in range(30):  # the paths to the sign double each time
        x = net.Slice(net.Concat(x, x, axis=1), [1], [5], [1])
    assert kinds(convert_and_compare(net, conv(net, x))) == ["BinaryConv"]


def test_a_sign_of_a_sigmoid():
    net = Net(16)
    x = net.Sub(net.Mul(net.cast(net.Greater(net.Sigmoid(net.x), 0.6)), 2), 1)
    assert ops(convert_and_compare(net, net.MatMul(x, net.signs(16, 3)))) == ["PackBits", "BinaryFC"]


def test_a_notch_between_the_points_looked_at_is_no_step():
    net = Net(16)
    notch = net.And(net.Greater(net.x, 1.2499), net.Less(net.x, 1.2501))
    y = net.MatMul(net.Where(notch, -1, net.sign(net.x)), net.signs(16, 3))
    source, x = net.model(y), np.full((1, 16), 1.25, np.float32)
    assert_matches(source, bnnrt.convert(source).model, x)


def test_a_layer_does_not_take_the_name_of_a_node_that_stays():
    net = Net(16)
    x = net.Where(net.Less(net.x, 0), -1, 1, name="sign")
    conversion = convert_and_compare(net, net.Softsign(net.MatMul(x, net.signs(16, 3)), name="sign:0.pack"))
    assert len({node.name for node in conversion.model.graph.node}) == 3


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda n, x: n.ConvTranspose(x, n.signs(4, 2, 3, 3), group=2), "it has groups"),
        (lambda n, x: n.Conv(n.Unsqueeze(x, [1]), n.signs(2, 1, 3, 3, 3)), "three spatial axes"),
        (lambda n, x: n.MatMul(n.signs(3, 6), x), "first operand"),
    ],
)
def test_strict_refuses_binary_weights_in_a_geometry_that_is_not_ours(layer, reason):
    net = Net(4, 6, 6)
    source = net.model(layer(net, net.sign(net.x)))
    with pytest.raises(bnnrt.BnnrtError, match=f"stays float.*{reason}"):
        bnnrt.convert(source, strict=True)


def test_strict_refuses_a_binary_layer_inside_a_branch():
    net = Net(16)
    node = helper.make_node("MatMul", [net.sign(net.x), net.constant(net.signs(16, 16))], ["y"], "inner")
    nodes = {"then_branch": node, "else_branch": helper.make_node("Neg", [net.x], ["other"])}
    branches = {
        name: helper.make_graph([node], name, [], [helper.make_tensor_value_info(node.output[0], FLOAT, None)])
        for name, node in nodes.items()
    }
    y = net.If(net.Greater(net.ReduceSum(net.x, keepdims=0), 0), **branches)
    with pytest.raises(bnnrt.BnnrtError, match="'inner' stays float: it lies inside an If"):
        bnnrt.convert(net.model(y), strict=True)


@pytest.mark.parametrize(
    ("equation", "weights_first"),
    [("btd,od->bto", False), ("...d, do -> ...o", False), ("od,btd->bot", True), ("bdt,do->bot", False)],
)
def test_an_einsum_with_a_matrix_is_a_layer(equation, weights_first):
    net = Net(12, 12)
    operands = [net.sign(net.x), net.signs(12, 12)]
    y = net.Einsum(*operands[:: -1 if weights_first else 1], equation=equation, name="mixer")
    conversion = convert_and_compare(net, net.MatMul(net.sign(y), net.signs(12, 3)))
    assert kinds(conversion) == ["BinaryFC"] * 2
    assert conversion.report.layers[0].name == "mixer"


@pytest.mark.parametrize("equation", ["btd,td->btd", "btd,td->b", "btd,od->bo", "bdd,od->bo"])
def test_any_other_einsum_stays_with_the_reason(equation):
    net = Net(12, 12)
    y = net.Einsum(net.sign(net.x), net.signs(12, 12), equation=equation)
    assert "not the product" in convert_and_compare(net, y).report.layers[0].reason


@pytest.mark.parametrize(
    "shortcut",
    [
        lambda n, x: n.AveragePool(n.Pad(x, [0] * 8), kernel_shape=[2, 2], strides=[2, 2]),
        lambda n, x: n.AveragePool(n.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3], strides=[2, 2]),
    ],
)
def test_a_padded_and_repeated_shortcut_as_pytorch_writes_it(shortcut):
    net = Net(4, 6, 6)
    x = conv(net, net.sign(net.x))
    y = net.Conv(net.sign(x), net.signs(8, 4, 3, 3), pads=[1] * 4, strides=[2, 2])
    y = net.Add(y, net.Tile(net.Expand(shortcut(net, x), [1] * 4), [1, 2, 1, 1]))
    assert ops(convert_and_compare(net, y)) == ["PackBits", "BinaryConv", "BinaryConv"]


def test_tensorflows_dense_on_tokens_keeps_its_bits_packed():
    net = Net(5, 16)
    x = net.x
    for name in ("first", "second"):
        product = net.MatMul(net.Reshape(net.sign(x), [-1, 16]), net.signs(16, 16), name=name)
        x = net.Add(net.Reshape(product, [-1, 5, 16]), net.rng.normal(size=16))
    conversion = convert_and_compare(net, x)
    assert ops(conversion) == ["PackBits", "BinaryFC", "BinaryFC"]
    assert [layer.name for layer in conversion.report.layers] == ["first", "second"]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_sequence_that_is_convolved_as_a_row_and_pooled_as_a_column(pool):
    net = Net(4, 1, 15)
    x = net.Reshape(net.Conv(net.sign(net.x), net.signs(8, 4, 1, 3)), [-1, 8, 13, 1])
    x = getattr(net, pool)(x, kernel_shape=[2, 1], strides=[2, 1], pads=[0, 0, 1, 0])
    y = net.Conv(net.Reshape(net.sign(x), [-1, 8, 1, 7]), net.signs(3, 8, 1, 3))
    assert not convert_and_compare(net, y).report.host_ops


@pytest.mark.parametrize(("low", "inputs"), [(-1, "ternary"), (0, "{0, 1}")])
def test_a_quantiser_of_standard_ops(low, inputs):
    net = Net(16, batch=1)
    low, zero, high = (net.Cast(number, to=TensorProto.INT8) for number in (low, 0, 1))
    x = net.x
    for _ in range(2):
        levels = net.DequantizeLinear(net.Clip(net.QuantizeLinear(x, 0.5, zero), low, high), 0.5, zero)
        x = net.MatMul(levels, net.signs(16, 16) / 4)
    conversion = convert_and_compare(net, x, rows=40)
    assert (ops(conversion), batch_of(conversion)) == (["PackBits", "BinaryFC", "BinaryFC"], "batch")
    assert conversion.report.layers[1].inputs == inputs
