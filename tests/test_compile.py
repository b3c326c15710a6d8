"""GPU code, as far as it can be judged without a GPU."""

import importlib.metadata
import re
import subprocess

import pytest
from layer_cases import CASES, model_of

import bnnrt
from bnnrt import compiler
from bnnrt.converters.read import read
from bnnrt.models import EXAMPLE
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.target import Precision, Target

INSTRUCTIONS = {
    "sm_75": r"BMMA\.88128\.XOR",
    "sm_80": r"BMMA\.168256\.AND",
    "sm_86": r"BMMA\.168256\.AND",
    "sm_89": r"BMMA\.168256\.AND",
    "sm_90": r"BGMMA\.64x\d+x256\.AND",
    "sm_100": "IMMA",
    "sm_120": "IMMA",
}


def disassemble(cubin, folder):
    (path := folder / "kernel.cubin").write_bytes(cubin)
    tool = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    return subprocess.run([tool, "--print-code", path], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_every_kernel_family_compiles_and_binary_layers_use_tensor_cores(arch, tmp_path):
    listings = {}
    for name in ("conv-overlapping-pool", "residual-half", "direct-7x7", "pack", "softmax"):
        compiler.add_gpu_code(model := model_of(CASES[name]), [Target.parse(arch)], Precision.FP16)
        (code,) = compiler.program_of(model.graph[0]).targets
        listings[name] = "".join(disassemble(cubin, tmp_path) for cubin in code.cubins)
    assert re.search(INSTRUCTIONS[arch], listings["conv-overlapping-pool"])
    assert re.search(INSTRUCTIONS[arch], listings["residual-half"])
    assert re.search("HG?MMA", listings["direct-7x7"])


def test_one_model_holds_several_architectures_and_a_second_compile_is_cached(monkeypatch):
    converted = bnnrt.convert(EXAMPLE, verify=False).model
    compiled = bnnrt.compile(converted, arch=["sm_90a", "sm_89"])
    assert compiler.architectures(read(compiled)) == ["sm_89", "sm_90"]
    monkeypatch.delattr(nvrtc, "compile_source")
    assert bnnrt.compile(converted, arch=["sm_89", "sm_90"]) == compiled


def test_a_damaged_cache_entry_is_compiled_again(tmp_path, monkeypatch):
    def program():
        compiler.add_gpu_code(model := model_of(CASES["pack"]), [Target(89)])
        return compiler.program_of(model.graph[0])

    monkeypatch.setenv("BNNRT_CACHE", str(tmp_path))
    first = program()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert program() == first == Program.decode(first.encode())
