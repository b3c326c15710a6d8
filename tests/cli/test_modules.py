"""PyTorch's modules and programs, in place of a file."""

import dataclasses

import numpy as np
import pytest

import bnnrt

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def straight_through(x):
    return x + (x.sign() - x).detach()


class SignFunction(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.sign()


def assigned(x):
    x = x.clone()
    x.data = x.data.sign()
    return x


def through_numpy(x):
    return x + torch.from_numpy(np.sign(x.detach().numpy()) - x.detach().numpy())


class Block(nn.Module):
    def __init__(self, sign, channels):
        super().__init__()
        self.sign, self.norm = sign, nn.BatchNorm2d(channels)
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3))
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(100, 400)

    def forward(self, x):
        y = self.norm(functional.conv2d(self.sign(x), self.weight.sign(), padding=1))
        y += x
        return y


class Network(nn.Module):
    def __init__(self, *signs, channels=16, flatten=nn.Flatten()):  # noqa: B008
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.flatten = nn.Conv2d(3, channels, 3), flatten
        self.blocks = nn.Sequential(*(Block(sign, channels) for sign in signs))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(channels, 10))

    def forward(self, image):
        return self.head(self.flatten(self.blocks(self.stem(image)).mean((2, 3), keepdim=True)))


EXAMPLE, IMAGES = torch.zeros(1, 3, 10, 10), torch.randn(7, 3, 10, 10, generator=torch.Generator().manual_seed(1))


def assert_computes(model, module, x=IMAGES):
    np.testing.assert_allclose(model(x.numpy()), module.eval()(x).detach().numpy(), atol=1e-4)


@pytest.mark.parametrize("sign", [straight_through, SignFunction.apply, lambda x: torch.where(x >= 0, 1.0, -1.0)])
@pytest.mark.parametrize("example", [EXAMPLE, (IMAGES[:2],), {"image": EXAMPLE.numpy()}])
def test_a_module_converts_for_any_batch(sign, example):
    module = Network(sign, sign)
    conversion = bnnrt.convert(module, example=example, strict=True)
    assert [own.name for own in conversion.report.layers if not own.reason] == [
        f"/blocks/blocks.{n}/Conv" for n in (0, 1)
    ]
    model = bnnrt.load(conversion.model, "cpu")
    assert [(own.name, own.shape) for own in (*model.inputs, *model.outputs)] == [
        ("image", (None, 3, 10, 10)),
        ("output", (None, 10)),
    ]
    assert_computes(model, module)


def test_every_function_takes_one(tmp_path):
    module = Network(straight_through)
    assert_computes(bnnrt.load(module, "cpu", example=EXAMPLE), module)
    assert bnnrt.verify(module, bnnrt.convert(module, example=EXAMPLE).model, example=EXAMPLE, backend="cpu").passed
    assert bnnrt.inspect(bnnrt.compile(module, example=EXAMPLE, arch="sm_89"))["stage"] == "compiled"
    assert bnnrt.inspect(module, example=EXAMPLE)["stage"] == "source"
    assert bnnrt.bench(module, "cpu", example=EXAMPLE, batch=4, seconds=0).batch == 4
    pytest.importorskip("tritonclient")
    assert bnnrt.deploy(module, tmp_path, example=EXAMPLE, cpu=True).folder == tmp_path / "model"


def test_the_module_is_left_as_it_was():
    module = Network(straight_through).train()
    module.blocks[0].norm.eval()
    before = [own.training for own in module.modules()], {k: v.tolist() for k, v in module.state_dict().items()}
    bnnrt.convert(module, example=EXAMPLE)
    assert before == (
        [own.training for own in module.modules()],
        {k: v.tolist() for k, v in module.state_dict().items()},
    )
    assert not any(own._forward_hooks for own in module.modules())


def test_what_forward_and_train_do_to_the_module_is_undone():
    class Overwriting(nn.Linear):
        def forward(self, x):
            self.weight.org, self.calls = self.weight.data.clone(), self.calls + 1
            self.weight.data.sign_()
            return super().forward(straight_through(x))

        def train(self, mode=True):
            self.weight.requires_grad = self.learns = mode
            return super().train(mode)

    module = Overwriting(16, 4).train()
    module.register_buffer("calls", torch.zeros(()))
    module.register_buffer("spread", module.weight.std())  # no leaf, as a training step may leave it
    weight, latent, address = module.weight, module.weight.tolist(), module.weight.data_ptr()
    assert bnnrt.convert(module, example=torch.zeros(1, 16)).report.layers[0].op == "BinaryFC"
    assert module.weight is weight
    assert (weight.tolist(), weight.data_ptr(), vars(weight), module.calls.item()) == (latent, address, {}, 0)
    assert module.training and module.learns and weight.requires_grad


@pytest.mark.parametrize(("made", "handed"), [(True, True), (False, True), (True, False)])
def test_inference_mode(made, handed):
    with torch.inference_mode(made):
        module = Network(straight_through)
    with torch.inference_mode(handed):
        model = bnnrt.load(module, "cpu", example=EXAMPLE)
    with torch.inference_mode():
        assert_computes(model, module)


@pytest.mark.parametrize("lost", [assigned, through_numpy])
def test_a_lost_sign_is_caught_where_it_is(lost):
    with pytest.raises(bnnrt.BnnrtError, match=r"differs from it in .*'blocks\.1\.norm'"):
        bnnrt.convert(Network(straight_through, lost, straight_through), example=EXAMPLE)


def test_bits_that_rounding_flips_are_no_fault():
    module = Network(*[straight_through] * 16, channels=32)
    assert bnnrt.inspect(module, example=torch.zeros(1, 3, 96, 96))["stage"] == "source"


def test_a_batch_that_the_trace_took_for_a_constant():
    module = Network(straight_through, flatten=lambda x: x.view(len(x), -1))
    assert_computes(bnnrt.load(module, "cpu", example=EXAMPLE), module)


def test_a_range_frees_an_axis():
    module, shapes = Network(straight_through), {"image": (3, (4, 10, 40), 10)}
    model = bnnrt.load(module, "cpu", example=EXAMPLE, shapes=shapes)
    assert_computes(model, module, torch.cat([IMAGES, IMAGES], 2))
    module = Network(straight_through, flatten=lambda x: x.flatten(1))
    module.stem.register_forward_hook(lambda _, x, y: y / int(x[0].shape[2]))
    with pytest.raises(bnnrt.BnnrtError, match=r"differs from it in .*'stem'"):
        bnnrt.convert(module, example=EXAMPLE, shapes=shapes)


def test_attention_and_layers_that_work_in_place():
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module, tokens = nn.Sequential(nn.ReLU(inplace=True), *layers), torch.randn(5, 6, 8)
    given = tokens.clone()
    model = bnnrt.load(module, "cpu", example=given[:1])
    assert given.equal(tokens)
    assert bnnrt.convert(module, example=given[:1]).report.layers[0].name == "/1/MatMul"
    assert_computes(model, module, tokens)


def test_several_inputs_and_outputs():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4)

        def forward(self, ids, scale=1.0, *, mask):
            y = self.table(ids) * scale
            return {"masked": y * mask, "parts": (y.sum(1), None)}

    module, ids, mask = Both(), torch.arange(15).view(5, 3) % 9, torch.rand(5, 3, 1)
    model = bnnrt.load(module, "cpu", example={"ids": ids[:1], "scale": 2.0, "mask": mask[:1]})
    got, wanted = model(ids=ids.numpy(), mask=mask.numpy()), module(ids, 2.0, mask=mask)
    assert list(got) == ["masked", "parts_0"]
    np.testing.assert_allclose(got["masked"], wanted["masked"].detach().numpy())


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, more=None):
        return self.function(x) if more is None else self.function(x, more)


def test_tensors_within_an_argument_are_inputs():
    module = Calling(lambda x, more: x + more["pair"][0] * more["gain"] - more["pair"][1])
    zeros = np.zeros((2, 3), np.float32)[::-1]
    model = bnnrt.load(module, "cpu", example=(zeros, {"gain": 3, "pair": [zeros, zeros]}))
    x, first, second = np.arange(36, dtype=np.float32).reshape(3, 4, 3)
    np.testing.assert_array_equal(model(x=x, more_pair_0=first, more_pair_1=second), x + 3 * first - second)


@pytest.mark.parametrize(
    ("packed", "names"),
    [
        (lambda a, b: {"y_0": a, "y": [b]}, ["y_0", "y_0_out"]),
        (lambda a, b: {"output": {"y": a}, "y": b}, ["output_y", "y"]),
        (lambda a, b: {"x": a, "x_out": b}, ["x_out", "x_out_out"]),
        (lambda a, b: {3: a, "": b}, ["output_3", "output"]),
        (dataclasses.make_dataclass("Found", ["boxes", "scores"]), ["boxes", "scores"]),
    ],
)
def test_each_output_gets_a_name_of_its_own(packed, names):
    got = bnnrt.load(Calling(lambda x: packed(2 * x, 3 * x)), "cpu", example=torch.zeros(1, 1))(np.ones((1, 1)))
    assert {name: y.item() for name, y in got.items()} == dict(zip(names, (2, 3), strict=True))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (lambda: nn.LazyLinear(4), "'weight' has no values yet"),
        (lambda: nn.Linear(10, 4, device="meta"), "'weight' has no values yet"),
        (lambda: Calling(torch.Tensor.bfloat16), "'output' is bfloat16"),
        (lambda: Calling(functional.dropout), "random numbers"),
        (lambda: torch.export.export(nn.ReLU(), (EXAMPLE,)).module(), "no eval mode .*dynamo=True"),
    ],
)
def test_a_module_that_cannot_be_taken(module, cause):
    with pytest.raises(bnnrt.BnnrtError, match=cause):
        bnnrt.convert(module(), example=EXAMPLE)


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (None, "needs example inputs"),
        ((1, 3, 10, 10), "example does not fit the module's forward"),
        ("image", "example must be a tensor"),
        (np.array(["image"]), "no usable tensor for 'image'"),
        (EXAMPLE.bfloat16(), "the input 'image' is bfloat16"),
        (EXAMPLE[:0], "empty tensor"),
        ({"x": EXAMPLE}, "example does not fit"),
        (EXAMPLE[:, :2], "the module fails on example: RuntimeError"),
    ],
)
def test_a_wrong_example(example, cause):
    with pytest.raises(bnnrt.BnnrtError, match=cause):
        bnnrt.convert(Network(straight_through), example=example)


def test_an_onnx_program():
    pytest.importorskip("onnxscript")
    module = Network(straight_through).eval()
    program = torch.onnx.export(module, (IMAGES[:2],), dynamo=True, dynamic_shapes=[{0: "batch"}])
    before = str(program.model)
    assert_computes(bnnrt.load(program, "cpu"), module)
    assert str(program.model) == before


@pytest.mark.gpu
def test_a_module_on_the_gpu():
    module = Network(straight_through, straight_through).cuda().eval()
    model = bnnrt.load(module, example=EXAMPLE)
    assert model.backend == "native"
    torch.testing.assert_close(model(IMAGES.cuda()).cpu(), module.cpu()(IMAGES).detach(), atol=1e-4, rtol=0)
