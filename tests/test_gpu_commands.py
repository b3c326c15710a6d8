"""The commands that need a GPU."""

import json

import numpy as np
import pytest

import bnnrt
from bnnrt import tuning
from bnnrt.models import EXAMPLE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_bench_times_the_model_its_source_and_its_layers(cli, backend):
    result = json.loads(
        cli("bench", EXAMPLE, "--batch", 256, "--backend", backend, "--layers", "--seconds", 0, "--json")
    )
    assert (result["backend"], result["batch"]) == (backend, 256)
    assert 0 < result["median_us"] <= result["p99_us"]
    assert result["source"]["median_us"] > 0
    assert [layer["op"] for layer in result["layers"]] == ["DirectConv", *["BinaryConv"] * 2, *["BinaryFC"] * 2]
    assert all(layer["us"] > 0 and layer["floor_us"] > 0 for layer in result["layers"])


def test_tuning_changes_no_result_and_is_remembered(monkeypatch):
    converted = bnnrt.convert(EXAMPLE, verify=False).model
    tuned = bnnrt.compile(converted, tune=[8, 300])
    images = np.random.default_rng(0).normal(size=(700, 1, 28, 28))
    model, expected = bnnrt.load(tuned), bnnrt.load(converted)(images)
    for batch in (1, 8, 17, 300, 700):
        np.testing.assert_array_equal(model(images[:batch]), expected[:batch])
    monkeypatch.delattr(tuning, "time_program")
    assert bnnrt.compile(converted, tune=[8, 300]) == tuned


def test_run_names_the_best_backend(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 28, 28)))
    assert "native backend" in cli("run", EXAMPLE, "--input", "x.npy", "-o", "y.npz")


def test_verify_follows_a_model_that_was_compiled_without_wgmma():
    assert bnnrt.verify(EXAMPLE, bnnrt.compile(EXAMPLE, wgmma=False)).failures == []
