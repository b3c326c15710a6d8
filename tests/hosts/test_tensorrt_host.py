"""Each plugin through TensorRT's life cycle, in a host that is compiled against NVIDIA's own headers."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.core.nodes import model_of
from bnnrt.models import EXAMPLE
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes import cuda
from support import ROOT
from support.general_runs import RUNS, any_size
from support.layer_cases import CASES, assert_same, operands_of

INCLUDES = os.environ.get("BNNRT_TENSORRT_INCLUDE")
TYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float16), 3: np.dtype(np.int32)}
MAX_BATCH = 300

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not INCLUDES, reason="BNNRT_TENSORRT_INCLUDE does not name the TensorRT and CUDA headers"),
]


class TensorDesc(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * 8),
        ("type", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )

    @classmethod
    def of(cls, dtype, shape):
        return cls(len(shape), shape, next(code for code in TYPES if TYPES[code] == dtype))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    source, built = ROOT / "tests/support/native/tensorrt_host.cpp", tmp_path_factory.mktemp("host") / "host.so"
    includes = [f"-isystem{folder}" for folder in INCLUDES.split(";")]
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", *includes, source, "-o", built], check=True)
    library = ctypes.CDLL(built)
    library.host_build.restype, library.host_tensor.restype = ctypes.c_char_p, ctypes.POINTER(TensorDesc)
    library.host_workspace_bytes.restype = ctypes.c_size_t
    library.host_another_context.restype = ctypes.c_void_p
    return library


def described(node, batch, samples=None, more_weights=0):
    program = compiler.program_of(node)
    samples = samples or [tensor.shape for tensor in program.inputs]
    inputs = [TensorDesc.of(own.dtype, (batch, *shape)) for own, shape in zip(program.inputs, samples, strict=True)]
    inputs.append(TensorDesc.of(np.int32, (program.constant_words + more_weights,)))
    return (TensorDesc * len(inputs))(*inputs)


def attempt(host, node, words=None, more_weights=0, least=None, largest=None):
    words, engine = compiler.program_of(node).encode() if words is None else words, ctypes.c_void_p()
    failure = host.host_build(
        bytes(bnnrt.library_path()),
        node.op_type.encode(),
        words.ctypes,
        words.size,
        described(node, 1, least, more_weights),
        described(node, MAX_BATCH, largest, more_weights),
        len(node.inputs),
        ctypes.byref(engine),
    )
    return engine, failure


def build(host, node, **profile):
    engine, failure = attempt(host, node, **profile)
    assert failure is None
    return engine


def run(host, engine, node, operands, captured):
    assert host.host_set_shapes(engine, described(node, len(operands[0]), [x.shape[1:] for x in operands])) == 0
    stream, given = cuda.Stream(), [*operands, compiler.constants_of(node)]
    outputs = [host.host_tensor(engine, len(given) + i).contents for i in range(len(node.outputs))]
    results = [np.empty(desc.sizes[: desc.rank], TYPES[desc.type]) for desc in outputs]
    buffers = [cuda.Buffer(array.nbytes) for array in (*given, *results)]
    workspace = cuda.Buffer(host.host_workspace_bytes(engine))
    for buffer in (*buffers, workspace):
        stream.fill(buffer, 0x5B)
    for buffer, array in zip(buffers, given, strict=False):
        stream.upload(buffer.address, array)

    def enqueue():
        addresses = (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers))
        assert host.host_enqueue(engine, addresses, *map(ctypes.c_void_p, (workspace.address, stream.handle))) == 0

    if captured:
        graph = cuda.Graph(stream, enqueue)
        graph.launch()
        graph.launch()
    else:
        enqueue()
    return [
        stream.download(b.address, like.shape, like.dtype)
        for b, like in zip(buffers[len(given) : -1], results, strict=False)
    ]


def check_life_cycle(host, model, operands, expected):
    cuda.gpu().enter()
    compiler.add_gpu_code(model, [Target.parse(cuda.gpu().arch)])
    (node,) = model.graph
    engine = build(host, node)
    for batch, captured in ((MAX_BATCH, True), (1, False), (37, False), (8, True)):
        results = run(host, engine, node, [operand[:batch] for operand in operands], captured)
        assert_same(results, [result[:batch] for result in expected])
    host.host_free(engine)
    return node


@pytest.mark.parametrize(
    "name",
    [
        "winograd",
        "fc-odd",
        "conv-overlapping-pool",
        "residual-half",
        "direct",
        "pack",
        "unpack",
        "max-pool",
        "softmax",
        "log-softmax",
    ],
)
def test_a_plugin_gives_the_references_results(host, name):
    layer = CASES[name]
    operands = operands_of(layer, MAX_BATCH)
    check_life_cycle(host, model_of(layer), operands, reference.run(layer, operands))


def test_merged_layers_give_the_references_results(host):
    model = read(bnnrt.convert(EXAMPLE, verify=False).model)
    image = (np.random.default_rng(0).integers(0, 256, (MAX_BATCH, 1, 28, 28)) / 256).astype(np.float32)
    expected = [image]
    for node in model.graph:
        expected = reference.run(nodes.to_layer(node), expected)
    assert check_life_cycle(host, model, [image], expected).op_type == nodes.FUSED_LAYERS


@pytest.mark.parametrize("usual", [None, (12, 20)])
@pytest.mark.parametrize("name", ["conv-overlapping-pool", "residual-max-padded", "direct-pooled", "upsampling-0"])
def test_one_context_takes_one_size_after_another(host, name, usual, capfd):
    def shapes(*size):
        return [port.shape for port in at_size(*size)[0].layer.operands]

    (at_size, _), ((layer, *_),) = RUNS[name], any_size(name)
    cuda.gpu().enter()
    likely = usual and compiler.Usual({f"x{i}": shape for i, shape in enumerate(shapes(*usual))}, specialised=True)
    compiler.add_gpu_code(model := model_of(layer), [Target.parse(cuda.gpu().arch)], usual=likely)
    engine = build(host, node := model.graph[0], least=shapes(6, 6), largest=shapes(33, 40))
    for size, batch in (((33, 40), MAX_BATCH), ((6, 6), 1), ((12, 20), 9), ((31, 7), 2), ((12, 20), MAX_BATCH)):
        operands = operands_of(at_size(*size)[0].layer, 3)
        rows, expected = np.arange(batch) % 3, reference.run(layer, operands)
        assert_same(run(host, engine, node, [x[rows] for x in operands], batch > 5), [y[rows] for y in expected])
    assert host.host_set_shapes(engine, described(node, 1, [(0, 0, 0)] * len(layer.operands)))
    assert "too small" in capfd.readouterr().err
    host.host_free(engine)


def test_a_uint8_image_comes_as_halves(host):
    layer, (image,) = CASES["uint8"], operands_of(CASES["uint8"], MAX_BATCH)
    cuda.gpu().enter()
    compiler.add_gpu_code(model := model_of(layer), [Target.parse(cuda.gpu().arch)])
    _, node = compiler.with_widened_pixels(model).graph
    engine = build(host, node)
    assert_same(run(host, engine, node, [image.astype(np.float16)], captured=True), reference.run(layer, [image]))
    host.host_free(engine)


def test_eight_contexts_run_one_plugin_at_once(host):
    layer = CASES["conv-overlapping-pool"]
    operands = operands_of(layer, MAX_BATCH)
    expected = reference.run(layer, operands)
    cuda.gpu().enter()
    compiler.add_gpu_code(model := model_of(layer), [Target.parse(cuda.gpu().arch)])
    engine = build(host, model.graph[0])

    def work(seed):
        cuda.gpu().enter()
        context = ctypes.c_void_p(host.host_another_context(engine))
        for batch in np.random.default_rng(seed).integers(1, MAX_BATCH, 20):
            results = run(host, context, model.graph[0], [operand[:batch] for operand in operands], captured=False)
            assert_same(results, [result[:batch] for result in expected])
        host.host_free(context)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    host.host_free(engine)


def test_faults_are_statuses_with_a_reason(host, capfd):
    def compiled(sm):
        compiler.add_gpu_code(model := model_of(CASES["fc-odd"]), [Target.parse(f"sm_{sm}")])
        return model.graph[0]

    def says(cause, failed):
        assert failed
        assert cause in capfd.readouterr().err

    cuda.gpu().enter()
    node = compiled(cuda.gpu().sm)
    words, engine = compiler.program_of(node).encode(), build(host, node)
    says("damaged or truncated", attempt(host, node, words[:-5])[1])
    says("format version 3", attempt(host, node, np.r_[words[:1], np.int32(3), words[2:]])[1])
    says("the weights are not", attempt(host, node, more_weights=1)[1])
    says("past this model's limit", host.host_set_shapes(engine, described(node, 2**31 - 1)))
    assert run(host, engine, node, operands_of(CASES["fc-odd"], 0), captured=False)[0].shape == (0, 1, 1, 3)
    foreign = build(host, compiled(80 if cuda.gpu().sm != 80 else 89))
    says(f"bnnrt compile --arch {cuda.gpu().arch}", host.host_set_shapes(foreign, described(node, 1)))
