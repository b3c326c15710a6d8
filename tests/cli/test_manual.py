"""The examples in the README and the manual. Words after a code block's language say what it needs."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import bnnrt
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda
from bnnrt.runtimes.tensorrt import RTX, edition
from support import ROOT

TOPS = ("bnnrt", "converters", "plugins", "models", "scripts")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTERPRETERS = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}
NEEDS = {
    "builder": ("a TensorRT that builds for any GPU", lambda: edition() == RTX),
    "engine": ("the full TensorRT and a GPU", lambda: find_spec("tensorrt") and cuda.has_gpu()),
    "setup": ("a clean clone: .ci/run runs it", lambda: False),
}
NETWORK = """
import torch
class Network(torch.nn.Conv2d):
    def forward(self, x):
        return torch.nn.functional.conv2d(x.sign(), self.weight.sign(), stride=4).mean((2, 3))
network = Network(3, 32, 3)
"""


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```(sh|python)(.*)\n((?s:.*?))^```", page.read_text("utf-8"), re.MULTILINE)
        for index, (language, needs, code) in enumerate(blocks):
            marks = [pytest.mark.gpu] * ("gpu" in needs.split())
            yield pytest.param(language, set(needs.split()) - {"gpu"}, code, id=f"{page.stem}-{index}", marks=marks)


@pytest.mark.parametrize(("language", "needs", "code"), list(examples()))
def test_an_example_runs(language, needs, code, tmp_path):
    code = NETWORK + code if "network" in needs else code
    for need in needs - {"network"}:
        what, present = NEEDS.get(need, (need, lambda need=need: shutil.which(need) or find_spec(need)))
        if not present():
            pytest.skip(f"needs {what}")
    shutil.copy(EXAMPLE, tmp_path / "trained.onnx")
    bnnrt.convert(EXAMPLE, verify=False).save(tmp_path / "converted.onnx")
    np.save(tmp_path / "images.npy", np.random.default_rng(0).random((4, 1, 28, 28), np.float32))
    np.save(tmp_path / "labels.npy", np.arange(4))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        [*INTERPRETERS[language], code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text("utf-8"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors


def test_every_path_that_the_docs_and_the_source_name_exists():
    sources = (path for top in TOPS for path in (ROOT / top).rglob("*") if path.suffix in (".py", ".cuh", ".cpp", ".h"))
    pattern = re.compile(rf"(?<![\w/.$-])(?:{'|'.join(TOPS)}|docs|tests)/[\w/.-]*(?:\.(?:py|cuh|cpp|h|md|toml)\b|/`)")
    named = {name.rstrip("`") for path in (*PAGES, *sources) for name in pattern.findall(path.read_text("utf-8"))}
    assert len(named) > 40
    assert not [name for name in named if not (ROOT / name).exists()]
