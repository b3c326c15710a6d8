"""Model repositories, and a real Triton server on this machine's loopback."""

import contextlib
import copy
import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import bnnrt
from bnnrt.models import EXAMPLE
from support.networks import Net, PixelNet, uint8_classifier

grpc = pytest.importorskip("tritonclient.grpc")
InferenceServerException = pytest.importorskip("tritonclient.utils").InferenceServerException

SERVER = os.environ.get("BNNRT_TRITONSERVER")
needs_server = pytest.mark.skipif(not SERVER, reason="BNNRT_TRITONSERVER does not name a Triton server")
ODD_NAMES = ['in "put"/a b\\c', "out\n} ünï"]


@pytest.fixture(scope="module")
def converted():
    return bnnrt.convert(EXAMPLE, verify=False).model


def config_of(deployment):
    return text_format.Parse((deployment.folder / "config.pbtxt").read_bytes(), grpc.model_config_pb2.ModelConfig())


def odd_model():
    """Its tensors have awkward names, and its output has no axis but the batch."""
    net = Net(8)
    model = net.model(net.ReduceSum(net.MatMul(net.sign(net.x), net.signs(8, 3)), [1], keepdims=0))
    model.graph.input[0].name = model.graph.node[0].input[0] = ODD_NAMES[0]
    model.graph.output[0].name = model.graph.node[-1].output[0] = ODD_NAMES[1]
    return model


def engine(folder, converted, **changes):
    """An RTX engine whose manifest claims the full TensorRT. Only its config is ever read."""
    pytest.importorskip("tensorrt_rtx")
    profiles = [(1, 8, 16), (17, 32, 64), (100, 100, 100)]
    manifest = bnnrt.build(converted, folder / "e.plan", arch="sm_89", batch=profiles, plugin_library="separate")
    (folder / "e.plan.json").write_text(json.dumps(manifest.to_dict() | {"runtime": "tensorrt"} | changes))
    return folder / "e.plan"


@contextlib.contextmanager
def serving(deployment, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        "--allow-http=0",
        "--allow-metrics=0",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--exit-on-error=0",
    ]
    command = [SERVER, *shlex.split(deployment.shell_command)[1:], *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            patience = time.monotonic() + 120
            while "Started GRPCInferenceService" not in log.read_text():
                assert server.poll() is None and time.monotonic() < patience, log.read_text()
                time.sleep(0.2)
            yield lambda: grpc.InferenceServerClient(f"127.0.0.1:{port}")
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


def infer(client, model, name, array, output):
    given = grpc.InferInput(name, array.shape, "UINT8" if array.dtype == np.uint8 else "FP32").set_data_from_numpy(
        array
    )
    return client.infer(model, [given], client_timeout=60).as_numpy(output)


@needs_server
@pytest.mark.slow
def test_sixteen_callers_and_two_models_in_one_server(converted, tmp_path):
    repository = tmp_path / "repository"
    bnnrt.deploy(odd_model(), repository, "python", name="odd", cpu=True)
    deployment = bnnrt.deploy(
        converted, repository, "python", name="digits", cpu=True, max_batch=32, queue_delay_us=1000
    )
    images = np.random.default_rng(0).integers(0, 2, (300, 1, 28, 28)).astype(np.float32)
    expected = bnnrt.load(converted, "cpu")(images)

    with serving(deployment, tmp_path / "log") as connect:

        def call(caller):
            client = connect()
            for request in range(caller, 5000, 16):
                rows = slice(request % 297, request % 297 + 1 + request % 3)
                np.testing.assert_array_equal(infer(client, "digits", "image", images[rows], "logits"), expected[rows])

        client = connect()
        for name, malformed in (("image", images[:1, :, 1:].copy()), ("picture", images[:1]), ("image", images[:33])):
            with pytest.raises(InferenceServerException):
                infer(client, "digits", name, malformed, "logits")
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(call, range(16)))
        (counts,) = client.get_inference_statistics("digits").model_stats
        assert counts.inference_stats.success.count == 5000 > 2 * counts.execution_count

        x = images[:4, 0, 0, :8] - 0.5
        np.testing.assert_array_equal(
            infer(client, "odd", ODD_NAMES[0], x, ODD_NAMES[1])[:, 0], bnnrt.load(odd_model(), "cpu")(x)
        )


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_a_uint8_image_stays_uint8_in_the_config(backend, tmp_path):
    model = engine(tmp_path, uint8_classifier()) if backend == "tensorrt" else uint8_classifier()
    (image,) = config_of(bnnrt.deploy(model, tmp_path / "out", backend, name="m", cpu=backend != "tensorrt")).input
    assert (image.data_type, image.dims) == (grpc.model_config_pb2.TYPE_UINT8, [12, 16, 3])


@needs_server
def test_a_server_takes_uint8(tmp_path):
    source, pixels = uint8_classifier(), PixelNet(12, 16, 3).inputs(5)
    deployment = bnnrt.deploy(source, tmp_path / "repository", "python", name="m", cpu=True)
    with serving(deployment, tmp_path / "log") as connect:
        served = infer(connect(), "m", "x", pixels, source.graph.output[0].name)
    np.testing.assert_array_equal(served, bnnrt.load(source, "cpu")(pixels))


@needs_server
def test_the_server_reads_the_other_backends_configs(converted, tmp_path):
    """It has neither backend, so it gets as far as looking for each. A config that it cannot parse stops sooner."""
    repository = tmp_path / "a repository's $HOME"
    bnnrt.deploy(odd_model(), repository, "onnxruntime", name="hosted", arch="sm_89")
    broken = bnnrt.deploy(odd_model(), repository, "onnxruntime", name="broken", cpu=True).folder / "config.pbtxt"
    broken.write_text("no_such_field: 1")
    with serving(bnnrt.deploy(engine(tmp_path, converted), repository, name="built"), tmp_path / "log") as connect:
        reasons = {model.name: model.reason for model in connect().get_model_repository_index().models}
    assert "backend library for backend 'onnxruntime'" in reasons["hosted"]
    assert "backend library for backend 'tensorrt'" in reasons["built"]
    assert not reasons["broken"]


def test_the_config_for_onnx_runtime(cli, converted, tmp_path):
    onnx.save(converted, tmp_path / "digits.onnx")
    options = ["--arch", "sm_89", "--gpus", "0, 2", "--instances", 3, "--max-batch", 64, "--mount", "/models"]
    assert cli("deploy", "digits.onnx", "--triton", "out", *options).endswith(
        "tritonserver --model-repository=/models\n"
    )
    config = config_of(bnnrt.Deployment(tmp_path / "out/digits", []))
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("onnxruntime", 64, True)
    assert [(list(group.gpus), group.count) for group in config.instance_group] == [([0, 2], 3)]
    assert [list(tensor.dims) for tensor in (*config.input, *config.output)] == [[1, 28, 28], [10]]
    assert config.model_operations.op_library_filename == ["/models/libbnnrt.so"]
    assert (tmp_path / "out/libbnnrt.so").read_bytes() == bnnrt.library_path().read_bytes()
    assert bnnrt.inspect(tmp_path / "out/digits/1/model.onnx")["architectures"] == ["sm_89"]


def test_the_config_for_an_engine(converted, tmp_path):
    deployment = bnnrt.deploy(engine(tmp_path, converted, version_compatible=True), tmp_path / "out")
    config = config_of(deployment)
    assert (config.backend, config.max_batch_size, config.instance_group[0].profile) == ("tensorrt", 64, ["0", "1"])
    assert deployment.command[2:] == [
        f"--backend-config=tensorrt,plugins={tmp_path}/out/libbnnrt_loader.so",
        "--backend-config=tensorrt,version-compatible=true",
    ]
    assert bnnrt.deploy(converted, tmp_path / "out", cpu=True).command == deployment.command
    assert config_of(bnnrt.deploy(tmp_path / "e.plan", tmp_path / "out", max_batch=16)).instance_group[0].profile == [
        "0"
    ]
    assert "a runtime that allows host code" in bnnrt.inspect(tmp_path / "e.plan")["needs"]
    with pytest.raises(bnnrt.BnnrtError, match="is for sm_89, not sm_90"):
        bnnrt.deploy(tmp_path / "e.plan", tmp_path / "out", arch="sm_90")
    with pytest.raises(bnnrt.BnnrtError, match="--plugin-library separate"):
        bnnrt.deploy(engine(tmp_path, converted, plugin_library="embedded"), tmp_path / "out")


def test_an_engines_float64_is_served_as_float32(tmp_path, caplog):
    net = Net(8, dtype=np.float64)
    config = config_of(bnnrt.deploy(engine(tmp_path, net.model(net.Sin(net.x))), tmp_path / "out"))
    assert {tensor.data_type for tensor in (*config.input, *config.output)} == {grpc.model_config_pb2.TYPE_FP32}
    assert "serves 'x' as float32" in caplog.text
    assert bnnrt.inspect(tmp_path / "e.plan")["inputs"][0]["dtype"] == "float64"


def test_a_version_that_would_not_be_served_is_refused(cli):
    cli("deploy", EXAMPLE, "--triton", "out", "--cpu", "--model-version", 2)
    cli.refuses("--model-version 3", "deploy", EXAMPLE, "--triton", "out", "--cpu")


@pytest.mark.parametrize("files", [["1/model.onnx"], ["1/model.plan", "config.pbtxt"], ["1/model.py"]])
def test_someone_elses_model_is_left_alone(cli, tmp_path, files):
    (tmp_path / "out/digits/1").mkdir(parents=True)
    for name in files:
        (tmp_path / "out/digits" / name).write_text("theirs")
    cli.refuses("bnnrt did not deploy", "deploy", EXAMPLE, "--triton", "out", "--cpu")


def test_what_is_left_of_our_own_model_is_replaced(converted, tmp_path):
    folder = bnnrt.deploy(engine(tmp_path, converted), tmp_path / "out", version=2).folder
    shutil.rmtree(folder / "2")
    bnnrt.deploy(converted, tmp_path / "out", "python", name="e", cpu=True)
    (folder / "config.pbtxt").unlink()
    assert config_of(bnnrt.deploy(converted, tmp_path / "out", name="e", cpu=True)).backend == "onnxruntime"


def test_weights_may_be_constant_nodes(converted, tmp_path):
    model = copy.deepcopy(converted)
    while model.graph.initializer:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    assert bnnrt.inspect(bnnrt.deploy(model, tmp_path, cpu=True).folder / "1/model.onnx")["stage"] == "converted"


def test_another_backend_leaves_nothing_behind(converted, tmp_path):
    plan, repository = engine(tmp_path, converted), tmp_path / "out"
    for model, options, files in (
        (plan, {}, {"model.plan", "model.plan.json"}),
        (converted, {"backend": "python", "cpu": True}, {"model.onnx", "model.py"}),
        (converted, {"cpu": True}, {"model.onnx"}),
    ):
        deployment = bnnrt.deploy(model, repository, name="digits", **options)
        assert {path.name for path in deployment.folder.glob("1/*")} == files
    assert deployment.command == ["tritonserver", f"--model-repository={repository}"]


def test_what_would_break_the_rest_of_a_repository_is_warned_of(converted, tmp_path, caplog):
    def warnings(model, **options):
        caplog.clear()
        bnnrt.deploy(model, tmp_path, cpu=True, **options)
        return caplog.text

    assert warnings(converted) == warnings(converted, version=2, max_batch=8) == warnings(converted, name="twin") == ""
    assert "the tensors have changed" in warnings(odd_model(), version=3)
    assert f"twin expects the repository at {tmp_path}, not /models" in warnings(converted, name="far", mount="/models")
    (tmp_path / "twin/1/model.plan.json").write_text("{}")
    assert "not the manifest of an engine" in warnings(converted, name="far")


def test_a_scalar_is_refused(cli):
    """Triton would refuse the config, and then not start at all."""
    net = Net(8)
    onnx.save(net.model(net.ReduceSum(net.MatMul(net.sign(net.x), net.signs(8, 3)), keepdims=0)), "total.onnx")
    cli.refuses("Triton takes no scalars", "deploy", "total.onnx", "--triton", "out", "--cpu")


@pytest.mark.parametrize("stage", ["converted", "compiled"])
def test_weights_of_the_wrong_shape_are_refused(cli, converted, stage):
    model = bnnrt.compile(converted, arch="sm_89") if stage == "compiled" else copy.deepcopy(converted)
    weights = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[:-1], weights.name))
    onnx.save(model, "short.onnx")
    cli.refuses("weights", "deploy", "short.onnx", "--triton", "out", *["--cpu"] * (stage == "converted"))
    cli.refuses("weights", "inspect", "short.onnx")


def test_names_survive_and_rows_that_mix_are_not_batched(tmp_path, caplog):
    config = config_of(bnnrt.deploy(odd_model(), tmp_path, cpu=True))
    assert [config.input[0].name, config.output[0].name] == ODD_NAMES
    net = Net(8)
    mixing = net.model(net.Softmax(net.MatMul(net.sign(net.x), net.signs(8, 3)), axis=0))
    config = config_of(bnnrt.deploy(mixing, tmp_path, cpu=True))
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.input[0].dims) == (0, False, [-1, 8])
    assert "Dynamic batching is off" in caplog.text


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("cannot name a model", ["--name", "../up"]),
        ("to a shell unquoted", ["--cpu", "--backend", "python", "--mount", "/my models"]),
        ("not a list of numbers", ["--gpus", "all"]),
        ("--instances must count from 1", ["--instances", "0"]),
        ("--model-version must .* be below", ["--model-version", 10**20]),
        ("neither --arch nor", ["--cpu", "--backend", "tensorrt"]),
        ("past this model's limit", ["--arch", "sm_89", "--max-batch", "999999999"]),
    ],
)
def test_what_cannot_be_served_is_refused(cli, tmp_path, cause, options):
    cli.refuses(cause, "deploy", EXAMPLE, "--triton", "out", *options)
    assert not (tmp_path / "out").exists()
