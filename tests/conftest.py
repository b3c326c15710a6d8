import contextvars
import math
import os
import re
from pathlib import Path

import pytest

from bnnrt.cli import main
from bnnrt.core.errors import BnnrtError
from bnnrt.core.library import CPU_KERNELS, cpu_kernels
from bnnrt.runtimes import cuda


def pytest_collection_modifyitems(items):
    if not cuda.has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_generate_tests(metafunc):
    if "corpus_case" in metafunc.fixturenames:
        corpus = os.environ.get("BNNRT_CORPUS")
        absent = pytest.param(None, marks=pytest.mark.skip(reason="BNNRT_CORPUS does not name a folder of test models"))
        cases = [pytest.param(path, id=path.name) for path in sorted(Path(corpus).iterdir())] if corpus else [absent]
        metafunc.parametrize("corpus_case", cases)


class CommandLine:
    """Runs `bnnrt` in this process, in an empty folder."""

    def __init__(self, folder, monkeypatch, capfd):
        self._folder, self._monkeypatch, self._capfd = folder, monkeypatch, capfd
        monkeypatch.chdir(folder)
        monkeypatch.setattr("bnnrt.core.progress._LOG_SECONDS", math.inf)  # or a busy machine would print more lines

    def attempt(self, *arguments):
        self._monkeypatch.setattr("sys.argv", ["bnnrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            contextvars.copy_context().run(main)
        return stopped.value.code, *self._capfd.readouterr()

    def __call__(self, *arguments):
        status, output, error = self.attempt(*arguments)
        assert status == 0, error
        return output

    def refuses(self, cause, *arguments):
        before = self._files()
        status, output, error = self.attempt(*arguments)
        assert (status, output, error.count("\n")) == (2, "", 1), error
        assert re.search(cause, error)
        assert self._files() == before

    def _files(self):
        return {path: path.read_bytes() for path in self._folder.rglob("*") if path.is_file()}


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    return CommandLine(tmp_path, monkeypatch, capfd)


@pytest.fixture(params=CPU_KERNELS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("BNNRT_CPU", request.param)
    try:
        assert cpu_kernels() == request.param
    except BnnrtError:
        pytest.skip(f"this CPU lacks {request.param}")
