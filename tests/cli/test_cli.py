import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnnrt
from bnnrt.cli.commands import app
from bnnrt.models import EXAMPLE
from support.networks import Net, small_bireal

IMAGES = np.random.default_rng(0).integers(0, 2, (3, 1, 28, 28)).astype(np.float32)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "digits.onnx"
    bnnrt.convert(EXAMPLE, verify=False).save(path)
    return path


def test_convert_prints_a_line_for_each_layer(cli):
    lines = cli("convert", EXAMPLE, "-o", "out.onnx").splitlines()
    assert [line.split()[2] for line in lines[1:6]] == [
        "DirectConv",
        "BinaryConv",
        "BinaryConv",
        "BinaryFC",
        "BinaryFC",
    ]
    assert any("every layer matches" in line for line in lines)


def test_convert_as_json(cli, tmp_path):
    report = json.loads(cli("convert", EXAMPLE, "-o", "out.onnx", "--json"))
    assert report["verification"]["passed"]
    assert "MaxPool" in report["layers"][2]["fused"]
    assert report["converted_bytes"] == (tmp_path / "out.onnx").stat().st_size
    assert report["source_bytes"] == EXAMPLE.stat().st_size


def test_the_same_input_gives_the_same_bytes_in_any_process(converted, tmp_path):
    command = [sys.executable, "-m", "bnnrt", "convert", EXAMPLE, "--no-verify", "-o", tmp_path / "again.onnx"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (tmp_path / "again.onnx").read_bytes() == converted.read_bytes()


def test_names_stay_text(cli, tmp_path):
    net, name = Net(8), '[/bold] :smile: "*/ #error'
    onnx.save(net.model(net.MatMul(net.sign(net.x), net.signs(8, 2), name=name)), tmp_path / "odd.onnx")
    assert name in cli("convert", "odd.onnx", "-o", "out.onnx")
    assert "Wrote" in cli("compile", "out.onnx", "-o", "gpu.onnx", "--arch", "sm_89")


@pytest.mark.parametrize(
    "environment", [{"PYTHONIOENCODING": "ascii"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}], ids=["stream", "locale"]
)
def test_every_command_works_on_an_ascii_terminal(tmp_path, environment):
    net = Net(8, 4, 4)
    x = net.Conv(net.x, net.rng.normal(size=(8, 8, 3, 3)), pads=[1] * 4, name="première")
    onnx.save(net.model(net.Conv(net.sign(x), net.signs(2, 8, 3, 3), name="卷积")), tmp_path / "modèle.onnx")
    np.save(tmp_path / "entrée.npy", net.inputs(2))
    commands = [
        *(f"{command.callback.__name__} --help" for command in app.registered_commands),
        "convert modèle.onnx -o ü.onnx",
        "verify modèle.onnx ü.onnx --backend cpu",
        "compile ü.onnx -o ö.onnx --arch sm_89",
        "run ü.onnx --input entrée.npy -o ß.npz --backend cpu",
        "bench modèle.onnx --seconds 0 --backend cpu",
        "deploy ü.onnx --triton dépôt --mount /models --name model --cpu",
        "export --standard ü.onnx -o é.onnx",
        "inspect ö.onnx",
        "doctor",
        "zoo mlp-mnist -o ä.onnx",
        "convert où.onnx -o ü.onnx",
    ]
    script = """
import sys, bnnrt.cli
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        bnnrt.cli.main()
    except SystemExit as stopped:
        print("status", stopped.code)
"""
    command = [sys.executable, "-c", script, *commands]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert re.findall(r"^status (.*)", done.stdout, re.MULTILINE) == ["0"] * (len(commands) - 1) + ["2"], done.stderr
    assert r"\u5377\u79ef" in done.stdout
    assert "bnnrt: cannot read o" in done.stderr


def test_a_failed_verification_exits_with_1(cli, converted, tmp_path):
    model = onnx.load(converted)
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == f"{model.graph.node[2].name}.weights")
    weights.CopyFrom(numpy_helper.from_array(~numpy_helper.to_array(weights), weights.name))
    onnx.save(model, tmp_path / "wrong.onnx")
    status, _, error = cli.attempt("verify", EXAMPLE, "wrong.onnx", "--backend", "cpu")
    assert status == 1
    assert model.graph.node[2].name in error


@pytest.mark.parametrize(
    ("rows", "save"),
    [
        (3, lambda file: np.save(file, IMAGES)),
        (3, lambda file: np.save(file, IMAGES.astype(">f8"))),
        (3, lambda file: np.save(file, IMAGES.astype(np.uint8))),
        (3, lambda file: np.save(file, np.asfortranarray(IMAGES))),
        (3, lambda file: np.savez_compressed(file, IMAGES)),
        (3, lambda file: np.savez(file, image=IMAGES, labels=[1, 2, 3])),
        (3, lambda file: np.savez(file, image=IMAGES, notes={"pickled": True})),
        (1, lambda file: np.save(file, IMAGES[0])),
        (0, lambda file: np.save(file, IMAGES[:0])),
    ],
)
def test_run_takes_inputs_as_people_save_them(cli, converted, tmp_path, rows, save):
    with (tmp_path / "x").open("wb") as file:
        save(file)
    assert "cpu backend" in cli("run", converted, "--input", "x", "-o", "y.npz", "--backend", "cpu")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["logits"], bnnrt.load(converted, "cpu")(IMAGES)[:rows])


def test_bench_compares_with_the_source(cli):
    result = json.loads(cli("bench", EXAMPLE, "--batch", 4, "--backend", "cpu", "--seconds", 0, "--json"))
    assert "CPU" in result["device"]
    assert 0 < result["median_us"] <= result["p99_us"]
    assert result["samples_per_second"] == pytest.approx(4e6 / result["median_us"])
    assert result["source"]["runs"] >= 9


@pytest.mark.parametrize("backend", ["cpu", pytest.param("native", marks=pytest.mark.gpu)])
def test_bench_times_each_layer(cli, converted, backend):
    chosen = ["--backend", backend] if backend == "cpu" else []
    result = json.loads(cli("bench", converted, *chosen, "--batch", 64, "--layers", "--seconds", 0, "--json"))
    assert result["backend"] == backend
    assert [layer["name"] for layer in result["layers"]] == [node.name for node in onnx.load(converted).graph.node]
    assert all(layer["us"] > 0 and layer["floor_us"] > 0 for layer in result["layers"])


def test_zoo_repeats_and_converts(cli, tmp_path):
    for name in ("a.onnx", "b.onnx"):
        cli("zoo", "mlp-mnist", "-o", name)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert "4 of 4 layers are binary" in cli("convert", "a.onnx", "-o", "c.onnx", "--strict")


def test_options_that_come_too_late_are_refused(cli, converted):
    cli.refuses("already converted", "convert", converted, "-o", "out.onnx", "--zero", "plus")
    cli("compile", converted, "-o", "gpu.onnx", "--arch", "sm_89")
    cli.refuses("holds code for sm_89, not sm_80", "compile", "gpu.onnx", "-o", "out.onnx", "--arch", "sm_80")
    cli.refuses(
        "compiled with --precision exact",
        "compile",
        "gpu.onnx",
        "-o",
        "out.onnx",
        "--arch",
        "sm_89",
        "--precision",
        "fp16",
    )
    cli.refuses("runs only on a GPU", "bench", "gpu.onnx", "--backend", "cpu")


def test_inspect_tells_each_stage(cli, converted):
    cli("compile", converted, "-o", "gpu.onnx", "--arch", "sm_89", "--precision", "fp16")
    facts = [json.loads(cli("inspect", path, "--json")) for path in (EXAMPLE, converted, "gpu.onnx")]
    assert [own["stage"] for own in facts] == ["source", "converted", "compiled"]
    assert facts[1]["plugins"] == facts[2]["layers"] == {"DirectConv": 1, "BinaryConv": 2, "BinaryFC": 2}
    assert (facts[2]["architectures"], facts[2]["precision"]) == (["sm_89"], "fp16")
    assert "image float32[N, 1, 28, 28]" in cli("inspect", "gpu.onnx")


@pytest.mark.parametrize("merge", ["--merge", "--no-merge"])
def test_inspect_tells_what_was_fused(cli, merge):
    onnx.save(small_bireal(), "source.onnx")
    cli("compile", "source.onnx", "-o", "gpu.onnx", "--arch", "sm_89", merge)
    fused, text = json.loads(cli("inspect", "gpu.onnx", "--json"))["fused"], cli("inspect", "gpu.onnx")
    assert [own["layers"] for own in fused] == [["first", "second"]] * (merge == "--merge")
    assert ("first, second  the residual stream" in text) == (merge == "--merge")


def test_doctor_notices_two_onnx_runtimes(cli, monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    findings = {own["component"]: own for own in json.loads(cli("doctor", "--json"))["findings"]}
    assert findings["Native library"]["ok"]
    assert "overwritten each other" in findings["ONNX Runtime"]["found"]
    assert "pip uninstall" in cli("doctor")


@pytest.mark.parametrize("remains", ["", "raise ImportError('a library is missing')"])
def test_a_broken_onnx_runtime_is_named(tmp_path, remains):
    def call(*arguments):  # the folder comes first on the path
        return subprocess.run([sys.executable, "-m", "bnnrt", *arguments], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "onnxruntime.py").write_text(remains)
    findings = {own["component"]: own for own in json.loads(call("doctor", "--json").stdout)["findings"]}
    assert not findings["ONNX Runtime"]["ok"]
    refused = call("convert", EXAMPLE, "-o", "out.onnx", "--no-verify")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "ONNX Runtime does not load" in refused.stderr


def test_doctor_tries_the_cache_and_tritons_client(monkeypatch):
    monkeypatch.setenv("BNNRT_CACHE", "/proc")  # a folder that not even root can write to
    monkeypatch.setitem(sys.modules, "tritonclient.grpc.model_config_pb2", None)
    assert {"Kernel cache", "Triton's client"} <= {own.component for own in bnnrt.doctor() if not own.ok}


@pytest.mark.parametrize("major", [12, 13])
def test_doctor_looks_for_the_cudnn_that_onnx_runtime_loads(monkeypatch, tmp_path, major):
    (folder := tmp_path / f"nvidia_cudnn_cu{major}-9.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu{major}\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("onnxruntime.cuda_version", f"{major}.0", raising=False)
    assert f"nvidia-cudnn-cu{major} 9.0" in [own.found for own in bnnrt.doctor()]


def test_a_command_that_converts_on_its_way_warns_of_float_layers(cli, tmp_path):
    net = Net(8)
    hardtanh = net.Clip(net.MatMul(net.x, net.signs(8, 8)), -1, 1)
    onnx.save(net.model(net.MatMul(hardtanh, net.signs(8, 3))), "lost.onnx")
    np.save("x.npy", np.ones(8))
    status, _, warnings = cli.attempt("run", "lost.onnx", "--input", "x.npy", "-o", "y.npz", "--backend", "cpu")
    assert status == 0
    assert "stays float: its input is not binary" in warnings
    assert "is lost in export" in warnings
    cli.refuses("Stopped at Clip .* export has lost it", "convert", "lost.onnx", "-o", "out.onnx", "--strict")


@pytest.mark.parametrize("option", ["--no-merge", "--no-wgmma", "--tune"])
def test_a_compiled_model_cannot_be_compiled_otherwise(cli, converted, option):
    cli("compile", converted, "-o", "compiled.onnx", "--arch", "sm_90")
    cli.refuses(f"{option} comes too late", "compile", "compiled.onnx", "-o", "again.onnx", "--arch", "sm_90", option)


def test_strict_warns_if_no_layer_became_binary(cli):
    net = Net(8)
    onnx.save(net.model(net.MatMul(net.x, net.rng.normal(size=(8, 3)))), "float.onnx")
    status, _, warnings = cli.attempt("convert", "float.onnx", "-o", "out.onnx", "--strict")
    assert (status, "no layer became binary" in warnings) == (0, True)


def test_deploy_does_not_write_through_a_link_to_its_input(cli, converted):
    link = Path("repository/m/1/model.onnx")
    link.parent.mkdir(parents=True)
    link.symlink_to(Path(converted).resolve())
    cli.refuses(
        "refusing to overwrite the input", "deploy", converted, "--triton", "repository", "--name", "m", "--cpu"
    )


@pytest.mark.parametrize(
    "command",
    [
        "convert source.onnx -o out.onnx",
        "compile source.onnx -o out.onnx --arch sm_89",
        "run source.onnx --input x.npy -o y.npz --backend cpu",
        "deploy source.onnx --triton repository --cpu",
    ],
)
def test_a_command_parses_its_source_once(cli, monkeypatch, command):
    net, parsed, parse = Net(8), [], onnx.load_model_from_string
    onnx.save(net.model(net.MatMul(net.sign(net.x), net.signs(8, 3))), "source.onnx")
    np.save("x.npy", np.ones(8))
    monkeypatch.setattr(onnx, "load_model_from_string", lambda content: parsed.append(content) or parse(content))
    cli(*command.split())
    assert parsed == [Path("source.onnx").read_bytes()]
