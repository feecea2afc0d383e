import sys

import pytest
import torch
from torch import nn

from models.export.runtimes import Deployment, layer_seconds
from utilities import latency
from utilities.calls import Arguments
from utilities.errors import InputError

FEATURES = torch.ones(2, 8)


@pytest.fixture(autouse=True)
def _without_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)


def test_a_runtime_that_cannot_run_the_model_is_left_out_with_its_reason():
    model = nn.Linear(8, 3)
    deployment = Deployment(model, FEATURES)
    modules = dict(deployment.running_in_each(["openvino", "pytorch"], 4))
    assert list(modules) == ["pytorch"] and modules["pytorch"](FEATURES).equal(model(FEATURES))
    assert "pip install openvino" in deployment.left_out["openvino"]


def test_it_is_an_error_if_no_runtime_runs_the_model():
    deployment = Deployment(nn.Linear(7, 3), FEATURES)
    with pytest.raises(InputError, match=r"openvino: OpenVINO is not.*pytorch: The model fails"):
        list(deployment.running_in_each(["openvino", "pytorch"], 1))


def test_the_fastest_of_each_side_are_compared(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(latency.time, "perf_counter", lambda: now[0])
    calls = [lambda ms=ms: now.append(now.pop() + ms / 1000) for ms in (9, 6, 2, 3)]
    found = latency.compare_latency(calls[:2], calls[2:], Arguments(), seconds=0)
    assert (found.source_ms, found.export_ms, found.speedup) == pytest.approx((6, 2, 3))


def test_each_layer_is_timed_under_its_weights_key(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(latency.time, "perf_counter", lambda: now[0])

    class Slow(nn.Linear):
        def forward(self, features):
            now[0] += self.out_features
            return super().forward(features)

    model = nn.Sequential(Slow(8, 5), nn.ReLU(), Slow(5, 3))
    assert layer_seconds(model, Arguments((FEATURES,)), "pytorch") == {"0.weight": 5, "2.weight": 3}
    assert not model[0]._forward_hooks
