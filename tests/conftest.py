import os
from pathlib import Path

import pytest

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
