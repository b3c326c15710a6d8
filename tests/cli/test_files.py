"""An output replaces only what it should, and the cache is never needed."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.core.files import replacing
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.kernels.pointwise import weightless
from bnnrt.plugins.specialiser.target import Target
from support.layer_cases import CASES
from support.networks import Net

COMMANDS = {"convert": ["convert", "model.onnx"], "run": ["run", "model.onnx", "--input", "x.npy", "--backend", "cpu"]}
DEPLOY = ["deploy", "model.onnx", "--triton", "models", "--cpu"]
each_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(autouse=True)
def sources(tmp_path):
    net = Net(8)
    onnx.save(net.model(net.MatMul(net.sign(net.x), net.signs(8, 2))), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", net.inputs(3))


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@each_command
@pytest.mark.parametrize("exists", [True, False])
def test_an_output_is_written_through_its_links(cli, command, exists):
    (target := Path("store/blob")).parent.mkdir()
    if exists:
        target.write_text("old")
    Path("store/latest").symlink_to("blob")
    Path("link").symlink_to("store/latest")
    cli(*command, "-o", "link")
    cli(*command, "-o", "plain")
    assert (Path("link").readlink(), Path("store/latest").readlink()) == (Path("store/latest"), Path("blob"))
    assert target.read_bytes() == Path("plain").read_bytes()


def test_a_links_name_chooses_the_format(cli):
    Path("y.npy").symlink_to("blob")
    cli(*COMMANDS["run"], "-o", "y.npy")
    assert np.load("blob").shape == (3, 2)


@each_command
@pytest.mark.parametrize("old", [0o600, 0o664, 0o444, 0o755], ids=oct)
def test_an_output_keeps_its_mode(cli, command, old):
    cli(*command, "-o", "out")
    assert mode("out") == mode("x.npy")  # as the umask has it
    Path("out").chmod(old)
    cli(*command, "-o", "out")
    assert mode("out") == old


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_an_output_keeps_its_owner(cli):
    Path("out").touch()
    os.chown("out", 1234, 5678)
    cli(*COMMANDS["convert"], "-o", "out")
    assert (Path("out").stat().st_uid, Path("out").stat().st_gid) == (1234, 5678)


def test_a_draft_is_private_and_lies_beside_the_links_target(tmp_path):
    (target := tmp_path / "store/blob").parent.mkdir()
    target.touch(0o600)
    (tmp_path / "link").symlink_to(target)
    with replacing(tmp_path / "link") as draft:
        draft.write_text("new")
        assert (draft.parent, mode(draft), target.read_text()) == (target.parent.resolve(), 0o600, "")


@each_command
@pytest.mark.parametrize(
    ("target", "cause"),
    [("fifo", "not a regular file"), (".", "is a folder"), ("link", "loop"), ("nowhere/out", "no folder")],
)
def test_a_link_to_no_regular_file_is_refused(cli, command, target, cause):
    os.mkfifo("fifo")
    Path("link").symlink_to(target)
    cli.refuses(cause, *command, "-o", "link")
    assert Path("link").is_symlink()
    assert Path("fifo").is_fifo()


def test_deploy_keeps_links_and_modes(cli):
    cli(*DEPLOY)
    (config := Path("models/model/config.pbtxt")).rename("config")
    config.symlink_to("../../config")
    Path("config").chmod(0o640)
    cli(*DEPLOY, "--max-batch", 7)
    assert config.is_symlink()
    assert "max_batch_size: 7" in Path("config").read_text()
    assert mode("config") == 0o640


# The signal arrives when a draft is whole, and has not yet taken its place.
SIGNALLED = """
import os, pathlib, bnnrt.cli
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), {number})
bnnrt.cli.main()
"""


@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        (signal.SIGTERM, [*COMMANDS["convert"], "-o", "out"]),
        (signal.SIGHUP, [*COMMANDS["run"], "-o", "out"]),
        (signal.SIGTERM, ["compile", "model.onnx", "--arch", "sm_89", "-o", "out"]),
        (signal.SIGTERM, DEPLOY),
    ],
    ids=["convert", "run", "cache", "deploy"],
)
def test_a_signal_leaves_no_draft(tmp_path, number, arguments):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "out").write_text("old")
    before, command = files(), [sys.executable, "-c", SIGNALLED.format(number=int(number)), *arguments]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"BNNRT_CACHE": "cache"},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # nohup would pass on its own choice
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (128 + number, b"")
    assert files() == before


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_a_programs_own_handling_of_signals_stays(tmp_path, handler):
    previous = signal.signal(signal.SIGTERM, handler)
    with replacing(tmp_path / "out"):
        during = signal.getsignal(signal.SIGTERM)
    assert signal.signal(signal.SIGTERM, previous) is handler
    assert (during is handler) == (handler is not signal.SIG_DFL)


@pytest.mark.parametrize("cache", ["/proc", "x.npy/cache"], ids=["read-only", "cannot be made"])  # even for root
def test_compile_needs_no_cache(cli, monkeypatch, cache):
    cli("compile", "model.onnx", "--arch", "sm_89", "-o", "with.onnx")
    monkeypatch.setenv("BNNRT_CACHE", cache)
    cli("compile", "model.onnx", "--arch", "sm_89", "-o", "without.onnx")
    assert Path("without.onnx").read_bytes() == Path("with.onnx").read_bytes()


def test_compile_needs_no_home(tmp_path, monkeypatch):
    expected = bnnrt.compile(tmp_path / "model.onnx", arch="sm_89")
    for name in ("BNNRT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert bnnrt.compile(tmp_path / "model.onnx", arch="sm_89") == expected


def test_another_build_of_nvrtc_has_entries_of_its_own(tmp_path, monkeypatch):
    def rebuilt(*arguments):
        cubin, log = real(*arguments)
        return cubin.replace(b", V13.", b", V13_"), log

    real, sources = nvrtc.compile_source, [weightless(CASES["pack"]).source]
    monkeypatch.setenv("BNNRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "toolchain", nvrtc.toolchain.__wrapped__)
    first = nvrtc.cubins(sources, Target(89))
    monkeypatch.setattr(nvrtc, "compile_source", rebuilt)
    assert nvrtc.cubins(sources, Target(89)) != first
    assert len(list((tmp_path / "cache").iterdir())) == 2
