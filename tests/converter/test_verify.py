import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnnrt
from support.networks import SIGNS, Net, run_source


@pytest.fixture(scope="module")
def source():
    net = Net(3, 8, 8)
    x = net.x
    for name, inputs, outputs in (("stem", 3, 24), ("middle", 24, 40)):
        sums = net.Conv(x, net.signs(outputs, inputs, 3, 3), pads=[1] * 4, name=name)
        x = net.sign(net.Sub(sums, np.append(200.5, net.rng.normal(size=outputs - 1)).reshape(-1, 1, 1)))
    return net.model(net.MatMul(net.Flatten(x), net.signs(40 * 64, 10), name="head"))


def damaged(source, constant, change):
    model = bnnrt.convert(source, verify=False).model
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == constant)
    array = numpy_helper.to_array(tensor).copy()
    change(array)
    tensor.CopyFrom(numpy_helper.from_array(array, constant))
    return model


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("native", "cuda"))]
)
@pytest.mark.parametrize("layer", ["stem", "middle", "head"])
def test_one_flipped_weight_is_caught_in_its_layer(source, layer, backend):
    def flip(words):
        words[5, 1, 1, 0] ^= 2

    verification = bnnrt.verify(source, damaged(source, f"{layer}.weights", flip), backend=backend)
    assert [check.layer for check in verification.checks if check.wrong] == [layer]
    assert len(verification.failures) == 1


@pytest.mark.parametrize(("channel", "reached"), [(7, True), (0, False)])
@pytest.mark.parametrize("step", [2, -2])
def test_a_threshold_one_step_off_is_caught_even_where_no_input_reaches_it(source, step, channel, reached):
    def move(table):
        table[0, channel] += step

    verification = bnnrt.verify(source, damaged(source, "middle.table", move), backend="cpu")
    assert verification.failures == [
        f"BinaryConv 'middle': its thresholds or scales for channel {channel} are not the source's"
    ]
    assert any(check.wrong for check in verification.checks) == reached


def test_inputs_and_labels_give_accuracy(source):
    x = Net(3, 8, 8).inputs(301)
    (labels,) = (scores.argmax(1) for scores in run_source(source, x).values())
    labels[:43] += 1
    verification = bnnrt.verify(source, inputs=x, labels=labels, backend="cpu")
    assert verification.passed
    assert (verification.rows, verification.matching_rows) == (301, 301)
    assert verification.source_accuracy == verification.accuracy == 258 / 301


@pytest.mark.parametrize("labels", [np.arange(4), np.array(list("abc")), np.array(1)])
def test_labels_that_do_not_fit_the_inputs_are_refused(source, labels):
    with pytest.raises(bnnrt.BnnrtError, match="not numbers for 3 rows"):
        bnnrt.verify(source, inputs=Net(3, 8, 8).inputs(3), labels=labels, backend="cpu")


def test_a_scalar_input_is_given_to_every_row():
    net = Net(16)
    source = net.model(net.Mul(net.MatMul(net.sign(net.x), net.signs(16, 3)), "gain"))
    source.graph.input.append(onnx.helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, []))
    source.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    verification = bnnrt.verify(source, inputs={"x": net.inputs(200), "gain": 2.0}, backend="cpu")
    assert (verification.passed, verification.matching_rows) == (True, 200)


def test_sums_that_cancel_may_round_either_way():
    """With α no power of two, the source's sum of as many +α as −α is a rounding error of either sign."""
    net = Net(200, batch=1)
    sums = net.MatMul(net.sign(net.x), net.signs(200, 64) * net.rng.uniform(0.1, 1, 64))
    source = net.model(net.MatMul(net.sign(sums), net.signs(64, 3)))
    verification = bnnrt.verify(source, backend="cpu")
    assert verification.passed
    assert any(check.rounded for check in verification.checks)


def balanced(net, inputs, outputs):
    halves = np.repeat([[1], [-1]], inputs // 2, axis=0).repeat(outputs, axis=1)
    return net.rng.permuted(halves, axis=0) * net.rng.uniform(0.1, 1, outputs)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("first", [Net.sign, lambda n, x: n.Clip(x, 0, 0.1)])
def test_a_tensor_of_nothing_but_cancelled_sums_is_no_fault(first, signed):
    net = Net(256)
    y = net.MatMul(first(net, net.x), balanced(net, 256, 32), name="first")
    source = net.model(*([] if signed else [y]), net.MatMul(net.sign(y if signed else net.Add(y, 9)), net.signs(32, 3)))
    x = np.abs(net.inputs(20)) + 1
    verification = bnnrt.verify(source, inputs=x, backend="cpu")
    assert verification.passed
    assert signed or verification.matching_rows == 20


@pytest.mark.parametrize(("error", "passes"), [(4e-7, True), (1e-3, False)])
def test_a_sigmoid_keeps_the_rounding_of_large_sums(error, passes):
    def disturb(weights):
        weights *= 1 + np.random.default_rng(0).uniform(-error, error, weights.shape)

    net = Net(64)
    x = net.MatMul(net.sign(net.x), net.signs(64, 64))
    source = net.model(net.Sigmoid(net.MatMul(x, net.rng.normal(size=(64, 256)) * 100, name="gate")))
    checks = bnnrt.verify(source, damaged(source, "gate.weights", disturb), backend="cpu").checks
    assert [check.wrong == 0 for check in checks if check.layer == "gate"] == [passes]


def test_one_flipped_weight_is_caught_among_cancelled_sums():
    def flip(words):
        words[5, 0, 0, 0] ^= 2

    net = Net(256)
    source = net.model(net.MatMul(net.sign(net.x), balanced(net, 256, 32), name="first"))
    verification = bnnrt.verify(source, damaged(source, "first.weights", flip), inputs=np.ones((9, 256)), backend="cpu")
    assert [check.wrong for check in verification.checks if check.layer == "first"] == [9]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", ["where", "greater", "bare", "larq", "dead-zone"])
def test_a_black_row_that_the_source_divides_by_zero_is_no_fault(spelling, dtype):
    net = Net(16, dtype=dtype)
    unit = net.Div(net.x, net.ReduceL2(net.x, axes=[1]))
    assert bnnrt.verify(net.model(net.MatMul(SIGNS[spelling](net, unit), net.signs(16, 3))), backend="cpu").passed


def behind_a_sign_of_the_hosts(dtype):
    net = Net(16, 6, 6, dtype=dtype)
    x = net.Conv(net.sign(net.x), net.signs(16, 16, 1, 1) * net.rng.uniform(0.1, 1))
    x = net.Sign(net.Conv(x, net.signs(16, 8, 3, 3), group=2))
    return net.model(net.Mul(x, net.rng.normal(size=(16, 4, 4)), name="gain"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_sign_of_the_hosts_may_round_either_way(dtype):
    verification = bnnrt.verify(behind_a_sign_of_the_hosts(dtype), backend="cpu")
    assert verification.passed
    assert verification.matching_rows < verification.rows


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_fault_behind_a_sign_of_the_hosts_is_caught(dtype):
    source = behind_a_sign_of_the_hosts(dtype)
    model = damaged(source, source.graph.node[-1].input[1], lambda gains: gains.put(5, gains.flat[5] + 1))
    assert [check.op for check in bnnrt.verify(source, model, backend="cpu").checks if check.problem] == ["output"]


@pytest.mark.parametrize("read", [False, True])
def test_the_host_may_pass_float32_to_its_own_float16_rounding(read):
    net = Net(8, dtype=np.float16)
    y = net.Floor(net.Add(net.MatMul(net.sign(net.x), net.signs(8, 8)), net.x))
    y = net.MatMul(net.sign(net.Slice(y, [1], [8], [1])), net.signs(7, 3)) if read else y
    assert bnnrt.verify(net.model(y), backend="cpu").passed


@pytest.mark.parametrize("seed", range(3))
def test_the_host_reads_float16_results_as_they_are_stored(seed):
    net = Net(64, dtype=np.float16, seed=seed)
    logits = net.MatMul(net.sign(net.x), net.signs(64, 8) * net.rng.uniform(0.1, 1, 8))
    assert bnnrt.verify(net.model(net.Sigmoid(net.Sin(net.Mul(logits, 100)))), backend="cpu").passed


@pytest.mark.parametrize("decide", [lambda n, y: n.ArgMax(y, axis=1), lambda n, y: n.Greater(y, 0)])
def test_a_fault_of_the_hosts_is_caught_behind_an_output_that_is_not_float(decide):
    net = Net(16)
    scores = net.Add(net.Softsign(net.MatMul(net.sign(net.x), net.signs(16, 5) / 4)), net.rng.normal(size=5))
    bias, source = net.constants[-1].name, net.model(decide(net, scores))
    source.graph.output[0].ClearField("type")
    source = onnx.shape_inference.infer_shapes(source)
    assert bnnrt.verify(source, backend="cpu").passed
    assert not bnnrt.verify(source, damaged(source, bias, lambda b: np.negative(b, out=b)), backend="cpu").passed


def test_rounding_that_grows_through_a_softmax_counts_but_is_no_fault():
    net = Net(16)
    logits = net.Add(net.MatMul(net.sign(net.x), net.signs(16, 8) * 0.1234567), 30000)
    verification = bnnrt.verify(net.model(net.Softmax(net.Mul(logits, 1.1))), backend="cpu")
    assert verification.passed
    assert verification.matching_rows < verification.rows


def test_half_precision_rounds_after_every_node():
    """A product that underflows to −0 has the sign +1, though ONNX Runtime keeps it in float32 and gives −1."""
    net = Net(16, dtype=np.float16)
    sums = net.MatMul(net.sign(net.x), net.signs(16, 8))
    source = net.model(net.MatMul(net.sign(net.Mul(net.Mul(sums, 1e-4), 1e-4)), net.signs(8, 3)))
    assert bnnrt.verify(source, backend="cpu").passed


def test_half_precision_weights_round_after_every_node():
    net = Net(16, dtype=np.float16)
    latent = net.rng.normal(size=(16, 3))
    weights = net.Add(latent, net.Sub(np.sign(latent) / 1000, latent))
    assert bnnrt.verify(net.model(net.MatMul(net.sign(net.x), weights)), backend="cpu").passed


def test_the_wrong_pair_of_models_is_refused(source):
    net, converted = Net(4), bnnrt.convert(source, verify=False).model
    with pytest.raises(bnnrt.BnnrtError, match="not of this source"):
        bnnrt.verify(net.model(net.Relu(net.x)), converted, backend="cpu")
    with pytest.raises(bnnrt.BnnrtError, match="already converted"):
        bnnrt.verify(converted, source)
    with pytest.raises(bnnrt.BnnrtError, match="not converted"):
        bnnrt.verify(source, source)


def test_converting_twice_changes_nothing_and_repeats(source):
    before = source.SerializeToString()
    once = bnnrt.convert(source)
    twice = bnnrt.convert(once.model)
    assert source.SerializeToString() == before
    assert twice.model.SerializeToString() == once.model.SerializeToString()
    assert twice.report == once.report
    assert bnnrt.convert(onnx.load_from_string(before)).model == once.model


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_a_compiled_model_is_held_to_the_verified_layers(source, precision):
    def flip(words):
        words[5, 1, 1, 0] ^= 2

    assert bnnrt.verify(source, bnnrt.compile(source, precision=precision)).passed
    assert not bnnrt.verify(source, bnnrt.compile(damaged(source, "head.weights", flip), precision=precision)).passed


@pytest.mark.parametrize(("head", "rows"), [(False, 64), (True, 128)])
def test_the_hosts_large_tensors_take_many_rows_only_for_the_sake_of_our_layers(head, rows):
    net = Net(4, 4, 4)
    x = net.ReduceMax(net.Tile(net.x, [1, 1, 16, 32]), axes=[2, 3], keepdims=0)
    verification = bnnrt.convert(net.model(net.MatMul(net.sign(x), net.signs(4, 3)) if head else x)).verification
    assert verification.rows == 3 * rows
