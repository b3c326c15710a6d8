"""Drivers for CUDA 12, through a stand-in for libcuda. Run as a program, this file replays a stored program."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.prepare.read import read
from bnnrt.core import toolkits
from bnnrt.core.library import check, library
from bnnrt.models import EXAMPLE
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes.cuda import Gpu
from support import ROOT


@pytest.fixture
def under(tmp_path):
    """Runs Python beside the driver for that version of CUDA."""

    def run(version, *arguments):
        source = ROOT / "tests/support/native/old_driver.cpp"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-DCUDA_VERSION={version}"]
        subprocess.run(["c++", *flags, f"-I{ROOT}/plugins/native", source, "-o", tmp_path / "libcuda.so.1"], check=True)
        preloaded = f"{tmp_path}/libcuda.so.1 {os.environ.get('LD_PRELOAD', '')}"
        return subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"LD_PRELOAD": preloaded},
            cwd=ROOT / "tests",
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture(scope="module")
def compiled():
    return read(bnnrt.compile(EXAMPLE, arch="sm_90"))


def as_from(cuda, compiled):
    model = compiled.clone()
    (program,) = compiler.programs(model)
    node = next(node for node in model.graph if "program" in node.attributes)
    node.attributes["program"] = ir.AttrTensor("program", ir.tensor(replace(program, cuda=cuda).encode()))
    return model


def replayed(under, version, model, folder):
    np.save(folder / "program.npy", compiler.programs(model)[0].encode())
    return under(version, "-m", "hosts.test_drivers", folder / "program.npy")


def test_a_program_records_the_cuda_that_compiled_it(compiled):
    (program,) = compiler.programs(compiled)
    assert {b"release 13." in cubin for cubin in program.targets[0].cubins} == {program.cuda == 13}


def test_the_bindings_choose_the_nvrtc_where_both_are_installed():
    script = "from bnnrt.plugins.specialiser import nvrtc; nvrtc.version(); print(nvrtc.nvrtc.nvrtcVersion()[1])"
    assert int(subprocess.check_output([sys.executable, "-c", script])) == toolkits.CUDA


@pytest.mark.parametrize(("cuda", "version", "driver"), [(12, 2, 525), (13, 1, 580)])
def test_the_driver_that_a_model_needs(compiled, cuda, version, driver):
    (program,) = compiler.programs(model := as_from(cuda, compiled))
    assert (program.cuda, program.encode()[1]) == (cuda, version)
    facts = bnnrt.inspect(serialise(model))
    assert facts["min_driver"] == driver
    assert f"NVIDIA driver {driver} or later" in facts["needs"]


def test_an_engine_needs_the_driver_of_its_programs(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = serialise(as_from(12, read(bnnrt.compile(EXAMPLE, arch="sm_89"))))
    manifest = bnnrt.build(model, tmp_path / "model.plan", arch="sm_89")
    assert (manifest.min_driver, manifest.program_version) == (525, 2)
    assert "NVIDIA driver 525 or later" in bnnrt.inspect(tmp_path / "model.plan")["needs"]


def test_a_program_from_a_later_cuda_is_refused(compiled):
    with pytest.raises(bnnrt.BnnrtError, match="compiled with CUDA 14"):
        Program.decode(replace(compiler.programs(compiled)[0], cuda=14).encode())


def test_a_gpu_that_nvrtc_lacks_is_named(monkeypatch):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 90]))
    with pytest.raises(bnnrt.BnnrtError, match=r"NVRTC 1\d\.\d+ cannot compile for sm_120"):
        nvrtc.cubins(["// in no cache"], Target(120))


@pytest.mark.parametrize(
    ("version", "later_launch", "later_node"),
    [(12020, ["launch"], ["waiting node"]), (12030, ["overlapping launch"], ["node", "edge"])],
)
def test_launches_overlap_only_where_a_graph_can_hold_that(
    under, compiled, tmp_path, version, later_launch, later_node
):
    (code,) = compiler.programs(compiled)[0].targets
    later = sum(launch.min_batch == 1 for launch in code.launches) - 1
    done = replayed(under, version, as_from(12, compiled), tmp_path)
    assert done.stdout.splitlines() == 3 * ["launch", *later * later_launch] + ["node", *later * later_node]


def test_the_library_refuses_code_that_the_driver_cannot_run(under, compiled, tmp_path):
    done = replayed(under, 12060, as_from(13, compiled), tmp_path)
    assert "compiled with CUDA 13, and this NVIDIA driver runs up to CUDA 12.6" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(("version", "fits"), [(12040, False), (13000, True)])
@pytest.mark.skipif(toolkits.CUDA != 13, reason="needs cuda-bindings 13")
def test_doctor_tells_whether_the_driver_fits(under, version, fits):
    findings = json.loads(under(version, "-m", "bnnrt", "doctor", "--json").stdout)["findings"]
    gpu, combination = (own for own in findings if own["component"] in ("GPU", "CUDA"))
    assert gpu["ok"] == combination["ok"] == fits
    assert f"CUDA 13: cuda-bindings {toolkits.BINDINGS}" in combination["found"]
    assert f"runs up to CUDA {version // 1000}.{version % 1000 // 10}" in combination["found"]
    cures = " ".join(own["fix"] or "" for own in findings)
    assert ("'.[cu12]'" in cures) == ("'.[cudnn-cu12]'" in cures) == (not fits)
    assert ("pip uninstall -y tensorrt-rtx-cu13 " in cures) == (not fits and bool(find_spec("tensorrt_rtx")))


def test_on_arm_an_onnx_runtime_for_cuda_13_costs_only_its_backend(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("onnxruntime.cuda_version", "13.0", raising=False)
    monkeypatch.setattr("bnnrt.runtimes.cuda.driver_version", lambda: "12.6")
    monkeypatch.setattr("bnnrt.runtimes.cuda.gpu", lambda: Gpu("Orin", 87, None))
    findings = {own.component: own for own in bnnrt.doctor()}
    assert "onnxruntime" not in findings["CUDA"].found
    assert "no onnxruntime-gpu for CUDA 12" in findings["cuDNN"].fix


@pytest.mark.skipif(toolkits.CUDA != 13, reason="needs cuda-bindings 13")
def test_a_gpu_that_is_passed_over_for_its_driver_is_mentioned_once(under, tmp_path):
    onnx.save(bnnrt.convert(EXAMPLE, verify=False).model, tmp_path / "converted.onnx")
    script = "import sys, bnnrt; print(*(bnnrt.load(sys.argv[1]).backend for _ in range(2)))"
    done = under(12040, "-c", script, tmp_path / "converted.onnx")
    assert done.stdout == "cpu cpu\n"
    assert done.stderr.count("The GPU is not used") == done.stderr.count("`cu12` extra") == 1


if __name__ == "__main__":
    words, executor, replay = np.load(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
    check(library().bnnrt_open(words.ctypes.data, words.size, ctypes.byref(executor)))
    check(library().bnnrt_open_replay(executor, 1, ctypes.byref(replay)))
    addresses = (ctypes.c_void_p * 2)(256, 512)  # which nothing reads
    for _ in range(4):
        check(library().bnnrt_replay(replay, addresses, addresses, 1024, None))
