"""Calls with NumPy arrays like those of an earlier call, which a pipelined model does not check again."""

import numpy as np
import pytest

import bnnrt
from bnnrt.core.nodes import model_of
from bnnrt.runtimes import pipeline
from bnnrt.runtimes.pipelined import PipelinedModel
from support.batch_axes import ADDING, marked
from support.layer_cases import operands_of
from support.networks import Net


class StandIn(PipelinedModel):
    """The CPU, behind the same interface."""

    timer = _pool = None

    def __init__(self, source, monkeypatch):
        self._cpu = bnnrt.load(source, "cpu")
        super().__init__(self._cpu.signature)
        monkeypatch.setattr(pipeline, "run", self._run_parts)

    def run_whole(self, feeds):
        return self._cpu.run_whole(feeds)

    def _run_parts(self, enqueue, parts, pool):
        for inputs, outputs in parts:
            assert len(set(map(len, (*inputs.values(), *outputs.values())))) == 1
            for name, dtype, shape in self.inputs:
                x = inputs[name]
                assert (x.dtype, x.shape[1:], x.flags.c_contiguous) == (dtype, shape[1:], True)
                assert 0 < x.nbytes <= pipeline._SLOT_BYTES
            for name, y in self.run_whole(inputs).items():
                outputs[name][...] = y


@pytest.fixture(params=["stand-in", pytest.param("native", marks=pytest.mark.gpu)])
def load(request, monkeypatch):
    return lambda source: bnnrt.load(source, "native") if request.param == "native" else StandIn(source, monkeypatch)


def network(outputs=1, squeeze=False):
    net = Net(1000)
    signs = net.sign(net.Squeeze(net.x) if squeeze else net.x)
    return net, net.model(*(net.MatMul(signs, net.signs(1000, 5 + i)) for i in range(outputs)))


def assert_like_the_cpu(model, source, calls):
    """The results are compared at the end, so none may be overwritten."""
    on_cpu = bnnrt.load(source, "cpu")
    for inputs, found in [(inputs, model(*inputs)) for inputs in calls]:
        np.testing.assert_equal(found, on_cpu(*inputs), strict=True)


@pytest.mark.parametrize(("outputs", "squeeze"), [(1, False), (2, False), (1, True)])
def test_later_calls_give_what_a_first_would(load, outputs, squeeze):
    net, source = network(outputs, squeeze)
    kinds = [np.array, np.asfortranarray, np.float64, lambda x: x[::-1], lambda x: x.astype(">f4")]
    calls = [kind(net.inputs(rows)) for rows in (3, 1, 0, 4200) for kind in kinds for _ in range(2)]
    assert_like_the_cpu(load(source), source, [(x,) for x in (*calls, *net.inputs(3))])


def test_one_row_still_serves_all(load):
    source, batches = marked(model_of(ADDING), "N", "M"), [operands_of(ADDING, 6, seed) for seed in range(2)]
    assert_like_the_cpu(load(source), source, [(x, y[:rows]) for rows in (6, 1) for x, y in batches])


def test_a_shape_is_checked_once_and_a_wrong_call_every_time(load, monkeypatch):
    net, source = network()
    model, x, checked = load(source), net.inputs(2), []
    monkeypatch.setattr(model, "run", lambda *arguments, run=model.run: checked.append(arguments) or run(*arguments))
    y = model(x)
    np.testing.assert_array_equal(model(x.copy()), y)
    assert len(checked) == 1
    assert model(x, out=(out := np.zeros_like(y))) is out
    for _ in range(2):
        with pytest.raises(bnnrt.BnnrtError, match="has the shape"):
            model(x.reshape(4, 500))
        with pytest.raises(bnnrt.BnnrtError, match="2 inputs were given"):
            model(x, [1.0])
