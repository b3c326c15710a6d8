"""The commands that need a GPU."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.models import EXAMPLE
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import ort
from bnnrt.tools import tuning
from support.gpu_harness import here
from support.layer_cases import CASES
from support.networks import small_bireal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_bench_times_the_model_its_source_and_its_layers(cli, backend):
    result = json.loads(
        cli("bench", EXAMPLE, "--batch", 256, "--backend", backend, "--layers", "--seconds", 0, "--json")
    )
    assert (result["backend"], result["batch"]) == (backend, 256)
    assert 0 < result["median_us"] <= result["p99_us"]
    assert result["source"]["median_us"] > 0
    assert result["call"]["median_us"] > 0
    assert [layer["op"] for layer in result["layers"]] == ["DirectConv", *["BinaryConv"] * 2, *["BinaryFC"] * 2]
    assert all(layer["us"] > 0 and layer["floor_us"] > 0 for layer in result["layers"])


@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_bench_times_each_block_beside_a_lower_floor_than_its_layers_have(cli, precision):
    onnx.save(small_bireal(), "source.onnx")
    options = "bench", "source.onnx", "--batch", 2048, "--precision", precision, "--layers", "--seconds", 0
    result = json.loads(cli(*options, "--json"))
    (block,) = result["fused"]
    assert (block["name"], block["op"], block["us"] > 0) == ("first..second", "block", True)
    assert 0 < block["floor_us"] < sum(own["floor_us"] for own in result["layers"] if own["op"] == "BinaryConv")
    assert "first..second  block" in cli(*options)


def test_tuning_changes_no_result_and_is_remembered(monkeypatch, caplog):
    converted = bnnrt.convert(EXAMPLE, verify=False).model
    tuned = bnnrt.compile(converted, tune=[8, 300])
    images = np.random.default_rng(0).normal(size=(700, 1, 28, 28))
    model, expected = bnnrt.load(tuned), bnnrt.load(converted)(images)
    for batch in (1, 8, 17, 300, 700):
        np.testing.assert_array_equal(model(images[:batch]), expected[:batch])
    monkeypatch.delattr(tuning, "time_program")
    assert bnnrt.compile(converted, tune=[8, 300]) == tuned
    assert "Tuning left out" not in caplog.text


def tuned_tile(problem):
    return tiles.at(tuning.Tuner([300], [here()])(problem, here()), 300)


def test_the_fastest_candidate_is_left_out_if_its_output_differs(monkeypatch, tmp_path, caplog):
    problem, clock = Problem(CASES["fc"], Precision.EXACT), {}
    default = tiles.at(tiles.choose(problem, here()), 300)
    wrong, right = [tile for tile in tiles.candidates(problem, here(), 300) if tile != default][:2]

    def assemble_alone(layer, target, precision, tile, pooled, assemble=tuning.assemble_alone):
        weights = layer.weights.copy()
        weights[:, 0, 0, 0] ^= tile == wrong
        clock["now"] = {wrong: 1.0, right: 2.0}.get(tile, 3.0)
        return assemble(replace(layer, weights=weights), target, precision, tile, pooled)

    monkeypatch.setenv("BNNRT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "assemble_alone", assemble_alone)
    monkeypatch.setattr(tuning, "time_program", lambda *_: clock["now"])
    for _ in ("measured", "remembered"):
        caplog.clear()
        assert tuned_tile(problem) == right
        assert [str(wrong) in message for message in caplog.messages] == [True]


def test_tuning_needs_no_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BNNRT_CACHE", str(tmp_path / "file/cache"))
    problem = Problem(CASES["fc"], Precision.EXACT)
    default = tiles.at(tiles.choose(problem, here()), 300)
    monkeypatch.setattr(tiles, "candidates", lambda *_: [default])
    assert tuned_tile(problem) == default


def test_the_cuda_backend_times_what_it_cannot_capture(monkeypatch):
    def refuse(model, feeds):
        raise bnnrt.BnnrtError("this session cannot use the graph capture feature")

    monkeypatch.setattr(ort.CudaModel, "captured", refuse)
    assert bnnrt.load(EXAMPLE, "cuda").timer({"image": np.zeros((2, 1, 28, 28), np.float32)})() > 0


def test_run_names_the_best_backend(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 28, 28)))
    assert "native backend" in cli("run", EXAMPLE, "--input", "x.npy", "-o", "y.npz")


def test_verify_follows_a_model_that_was_compiled_without_wgmma():
    assert bnnrt.verify(EXAMPLE, bnnrt.compile(EXAMPLE, wgmma=False)).failures == []
