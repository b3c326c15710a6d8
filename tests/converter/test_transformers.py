"""Attention, LayerNorm and sequence-first layouts."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnnrt
from bnnrt.compiler import fused_of
from bnnrt.converters.prepare import moves
from bnnrt.converters.prepare.read import read
from support.networks import SIGNS, Net, assert_matches, ops

HEADS, DEPTH = 4, 8
WIDTH = HEADS * DEPTH
SCORES = [-1, HEADS, 6, 6]


def project(net, x, width=WIDTH):
    return net.Add(net.MatMul(net.sign(x), net.signs(WIDTH, width) / 4), net.rng.integers(-4, 5, width) / 4)


def sizes(net, x, *others):
    """A shape with the batch as −1, and the number of tokens for None."""
    parts = (net.Gather(net.Shape(net.x), [1]) if size is None else [size] for size in others)
    return net.Reshape(x, net.Concat(*parts, axis=0))


def in_heads(net, x):
    return net.Transpose(sizes(net, x, -1, None, HEADS, DEPTH), perm=[0, 2, 1, 3])


def joined(net, x):
    return sizes(net, net.Transpose(x, perm=[0, 2, 1, 3]), -1, None, WIDTH)


def apart(net, sign, between):
    q, k, v = (sign(net, in_heads(net, project(net, net.x))) for _ in range(3))
    return joined(net, net.MatMul(between(net, net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v))


def signed_first(net, sign, between):
    q, k, v = (in_heads(net, sign(net, project(net, net.x))) for _ in range(3))
    return joined(net, net.MatMul(between(net, net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v))


def fused_qkv(net, sign, between):
    all_three = net.Transpose(
        sizes(net, project(net, net.x, 3 * WIDTH), -1, None, 3, HEADS, DEPTH), perm=[2, 0, 3, 1, 4]
    )
    q, k, v = (net.Gather(all_three, net.Squeeze([i], [0])) for i in range(3))
    scores = net.MatMul(sign(net, q), sign(net, net.Transpose(k, perm=[0, 1, 3, 2])))
    return joined(net, net.MatMul(between(net, scores), sign(net, v)))


def by_einsum(net, sign, between):
    shifts = net.rng.integers(-2, 3, (HEADS, 1, DEPTH)) / 2
    q, k, v = (sign(net, net.Add(in_heads(net, project(net, net.x)), shifts)) for _ in range(3))
    scores = net.Einsum(q, k, equation="b h i d, b h j d -> b h i j")
    return joined(net, net.Einsum(between(net, scores), v, equation="bhij,bhjd->bhid"))


def sequence_first(net, sign, between):
    x = net.Transpose(net.x, perm=[1, 0, 2])
    q, k, v = (net.Transpose(sizes(net, project(net, x), None, -1, DEPTH), perm=[1, 0, 2]) for _ in range(3))
    scores = net.MatMul(sign(net, q), net.Transpose(sign(net, k), perm=[0, 2, 1]))
    attention = sizes(net, between(net, sizes(net, scores, -1, HEADS, None, None)), -1, None, None)
    mixed = sizes(net, net.Transpose(net.MatMul(attention, sign(net, v)), perm=[1, 0, 2]), None, -1, WIDTH)
    return net.Transpose(net.Add(project(net, mixed), x), perm=[1, 0, 2])


def positive(net, scores):
    return net.cast(net.Greater(net.Div(scores, 4), 0))


def masked(net, scores):
    padding = net.cast(net.Less(net.Gather(net.x, net.Squeeze([0], [0]), axis=2), -1))
    return positive(net, net.Add(scores, net.Mul(net.Unsqueeze(padding, [1, 2]), -1e4)))


def near_the_largest(net, scores):
    shares = net.Softmax(net.Mul(scores, 0.37))
    return net.cast(net.Greater(shares, net.Mul(net.ReduceMax(shares, axes=[-1]), 0.25)))


def rounded_shares(net, scores):
    return net.Mul(net.Round(net.Clip(net.Div(net.Softmax(scores), 0.1234), 0, 1)), 0.125)


def checked(net, y, backend="cpu", **options):
    source = net.model(y)
    conversion = bnnrt.convert(source, **options)
    onnx.checker.check_model(conversion.model, full_check=True)
    for tokens in (1, 8, 45) if net.shape[0] == "tokens" else net.shape[:1]:
        net.shape = tokens, WIDTH
        assert_matches(source, conversion.model, net.inputs(6), backend)
    return conversion


LAYOUTS = [apart, signed_first, fused_qkv, by_einsum, sequence_first]
BETWEEN = [positive, masked, near_the_largest, rounded_shares, SIGNS["bare"]]


@pytest.mark.parametrize("between", range(len(BETWEEN)))
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_both_products_convert_and_merge_however_they_are_spelt(layout, between):
    sign = list(SIGNS.values())[(len(BETWEEN) * layout + between) % len(SIGNS)]
    net = Net(["tokens", 8, 11][(layout + between) % 3], WIDTH)
    fixed, masks = net.shape[0] != "tokens", BETWEEN[between] is masked
    conversion = checked(net, LAYOUTS[layout](net, sign, BETWEEN[between]), strict=True)
    assert ops(conversion).count("BinaryMatMul") == 2
    assert set(conversion.report.host_ops) <= ({"Gather", "Less", "Cast", "Unsqueeze", "Mul"} if masks else set())
    assert bnnrt.load(conversion.model, "cpu").signature.independent_rows
    if fixed:
        groups = fused_of(read(bnnrt.compile(conversion.model, arch="sm_89")))
        assert sum("attention's" in group["why"] for group in groups) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
@pytest.mark.parametrize("index", range(len(LAYOUTS)))
def test_a_block_is_verified_on_the_gpu(index, precision):
    net = Net(70, WIDTH)
    x = net.Add(LAYOUTS[index](net, Net.sign, BETWEEN[index]), net.x)
    source = net.model(project(net, net.LayerNormalization(x, *net.rng.normal(size=(2, WIDTH)))))
    assert bnnrt.verify(source, bnnrt.compile(source, precision=precision)).failures == []


def test_a_fixed_batch_is_freed():
    net = Net(5, WIDTH, batch=2)
    conversion = checked(net, apart(net, Net.sign, positive))
    assert ops(conversion) == ["PackBits", *["BinaryFC"] * 3, *["BinaryMatMul"] * 2]
    assert conversion.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_one_head_needs_no_axis():
    net = Net("tokens", WIDTH)
    q, k, v = (net.sign(project(net, net.x)) for _ in range(3))
    conversion = checked(net, net.MatMul(positive(net, net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v))
    assert ops(conversion)[:6] == ["PackBits", *["BinaryFC"] * 3, *["BinaryMatMul"] * 2]


def test_float_attention_stays_as_it_is_written():
    net = Net(6, WIDTH)
    conversion = checked(net, apart(net, lambda _, x: x, lambda _, scores: net.Softmax(scores)))
    assert conversion.report.host_ops == {"MatMul": 2, "Softmax": 1, "Transpose": 5, "Reshape": 1}


def unless_high(net, largest):
    return net.Where(net.Less(net.Abs(net.Sub(largest, 0.7512)), 0.2), 0.0512, 0.2512)


@pytest.mark.parametrize(
    "between",
    [
        lambda n, x: positive(n, n.Add(x, np.triu(np.full((6, 6), -100), 1))),
        lambda n, x: n.cast(n.Greater(p := n.Softmax(x), n.Sub(n.ReduceMax(p, axes=[-1]), 0.1234))),
        lambda n, x: n.cast(n.Greater(p := n.Softmax(x), n.Mul(m := n.ReduceMax(p, axes=[-1]), unless_high(n, m)))),
        lambda n, x: positive(n, n.Reshape(n.Add(n.Reshape(x, [-1, 2, 6, 6]), np.eye(6) * [[[2]], [[-4]]]), SCORES)),
        lambda n, x: n.Reshape(positive(n, n.Add(n.Reshape(x, [-1, 2, 12, 6]), np.eye(12, 6) * 4)), SCORES),
        lambda n, x: n.cast(n.Greater(n.Softmax(x, axis=2), 0.1234)),
        lambda n, x: positive(n, n.Add(x, n.Transpose(x, perm=[0, 1, 3, 2]))),
    ],
)
def test_the_host_computes_what_else_lies_between_the_products(between):
    net = Net(6, WIDTH)
    conversion = checked(net, apart(net, Net.sign, between))
    assert ops(conversion).count("BinaryMatMul") == 2
    assert conversion.report.host_ops


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scores_that_are_also_an_output_are_masked_by_a_layer_of_their_own(backend):
    net, shown = Net(7, WIDTH), []
    source = net.model(apart(net, Net.sign, lambda n, scores: shown.append(scores) or masked(n, scores)), *shown)
    conversion = bnnrt.convert(source)
    assert ops(conversion).count("Pointwise") == 1
    assert "Pointwise" not in [node.op_type for node in bnnrt.compile(conversion.model, arch="sm_89").graph.node]
    assert_matches(source, conversion.model, net.inputs(5), backend)


def test_heads_may_share_their_values():
    net = Net(6, WIDTH)
    q, k = (net.sign(in_heads(net, project(net, net.x))) for _ in range(2))
    v = net.sign(net.Transpose(net.Reshape(project(net, net.x, 2 * DEPTH), [0, 0, 2, DEPTH]), perm=[0, 2, 1, 3]))
    scores = net.Reshape(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), [-1, 2, 12, 6])
    assert ops(checked(net, net.MatMul(positive(net, scores), v))).count("BinaryMatMul") == 2


@pytest.mark.parametrize("equation", ["nthd,nshd->nhts", "bhid,bhjd->bhij"])
@pytest.mark.parametrize("keys", [(1, DEPTH), (HEADS, 1)])
def test_an_einsum_that_broadcasts_is_the_hosts(equation, keys):
    net = Net(6, WIDTH)
    q, k = (net.Reshape(net.sign(project(net, net.x, h * d)), [0, 0, h, d]) for h, d in ((HEADS, DEPTH), keys))
    if equation.startswith("b"):
        q, k = (net.Transpose(x, perm=[0, 2, 1, 3]) for x in (q, k))
    assert checked(net, net.Einsum(q, k, equation=equation)).report.host_ops["Einsum"] == 1


def test_scaled_scores_that_cancel_round_as_their_terms_do():
    net = Net(6, WIDTH)
    q, k, v = (net.sign(project(net, net.x)) for _ in range(3))
    scores = net.MatMul(net.Mul(q, 0.3), net.Transpose(net.Mul(k, 0.7), perm=[0, 2, 1]))
    conversion = bnnrt.convert(net.model(net.MatMul(net.sign(scores), v)))
    assert (ops(conversion).count("BinaryMatMul"), conversion.verification.passed) == (2, True)


def swapped(net, x):
    return net.Transpose(x, perm=[1, 0, 2])


def shuffled_twice(net):
    """Two such shuffles undo each other if there are two rows."""
    x = swapped(net, project(net, swapped(net, net.x)))
    for _ in range(2):
        x = net.Reshape(swapped(net, x), [-1, 2, WIDTH])
    return x


def test_moves_cancel_only_if_they_do_at_every_batch():
    net = Net(2, WIDTH)
    assert checked(net, shuffled_twice(net)).report.host_ops["Transpose"] == 2


def test_verify_catches_a_wrong_layout(monkeypatch):
    monkeypatch.setattr(moves, "PROBES", [0])
    net = Net(2, WIDTH)
    with pytest.raises(bnnrt.VerificationError, match="rows differ"):
        bnnrt.convert(net.model(shuffled_twice(net)))


def test_a_length_that_is_cut_short_still_varies():
    net = Net("tokens", WIDTH)
    x = swapped(net, net.Slice(net.x, [0], [5], [1]))
    assert checked(net, swapped(net, net.MatMul(x, net.rng.normal(size=(WIDTH, WIDTH))))).report.host_ops["Slice"] == 1


def test_keep_float_names_a_sequence_first_result():
    net = Net(6, WIDTH)
    y = net.MatMul(net.sign(swapped(net, net.x)), net.signs(WIDTH, WIDTH))
    assert checked(net, swapped(net, y), keep_float=y).report.layers[0].reason == "--keep-float names it"


def test_heads_that_are_mixed_before_their_signs_are_packed_where_they_lie():
    def rotated(net, x):
        return net.sign(net.Add(x, net.Gather(x, [*range(1, DEPTH), 0], axis=3)))

    net = Net("tokens", WIDTH)
    assert ops(checked(net, apart(net, rotated, positive))).count("BinaryMatMul") == 2


def test_keep_float_names_a_product():
    net = Net(6, WIDTH)
    y = apart(net, Net.sign, positive)
    name = [node.name for node in net.nodes if node.op_type == "MatMul"][-1]
    layers = checked(net, y, keep_float=name).report.layers
    assert [(layer.source_op, layer.op) for layer in layers[3:]] == [("MatMul", "BinaryMatMul"), ("MatMul", "MatMul")]
    assert (layers[3].inputs, layers[4].reason) == ("±1 by ±1", "--keep-float names it")


def test_verify_catches_a_threshold_of_the_scores():
    net = Net(9, WIDTH)
    source = net.model(apart(net, Net.sign, positive))
    model = bnnrt.convert(source).model
    scores = next(node for node in model.graph.node if node.op_type == "BinaryMatMul")
    table = next(own for own in model.graph.initializer if own.name == scores.input[-1])
    rows = numpy_helper.to_array(table).copy()
    rows[0, 2] += 2
    table.CopyFrom(numpy_helper.from_array(rows, table.name))
    assert scores.name in bnnrt.verify(source, model, backend="cpu").failures[0]


@pytest.mark.parametrize(
    ("op", "rows"), [("LayerNormalization", 1), ("LayerNormalization", 2), ("RMSNormalization", 1)]
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_norm_takes_the_next_sign(op, rows, turned):
    def turn(x):
        return swapped(net, x) if turned else x

    net = Net("tokens", WIDTH, opset=23)
    x = turn(net.x)
    x = getattr(net, op)(net.Add(project(net, x), x), *net.rng.normal(size=(rows, WIDTH)), epsilon=1e-3)
    conversion = checked(net, turn(net.Add(project(net, x), x)))
    assert ops(conversion) == ["PackBits", "BinaryFC", "RowNorm", "BinaryFC"]
