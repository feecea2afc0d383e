"""Step-by-step agreement with traces of the authors' code, in float64."""

import pytest
import torch

from tests.support import intended
from tests.support.replay import TRACES, doubles, network, replay

TOLERANCE = TRACES["abs_tolerance"]
CASES = TRACES["cases"]


def assert_layers(model, name, expected):
    for layer, values in zip(model[::2], expected, strict=True):
        torch.testing.assert_close(getattr(layer, name), doubles(values), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_trace(case):
    expected = intended(case, "expected")
    weights = case.get("pretrained_weights", TRACES["initial_weights"])
    model = network(weights, case.get("pretrained_biases"))
    strategy, steps, snapshots = replay(case["config"], model)

    assert steps["lr"] == pytest.approx(expected["lr"], abs=TOLERANCE)
    assert steps["loss"] == pytest.approx(expected["loss"], abs=TOLERANCE)
    assert_layers(model, "weight", expected["final_weights"])
    assert sum(int((layer.weight == 0).sum()) for layer in model[::2]) == expected["n_zero"]
    if "final_biases" in expected:
        assert_layers(model, "bias", expected["final_biases"])
    if "n_zero_after_epoch" in expected:
        assert [s["n_zero_weights"] for s in snapshots[1:]] == expected["n_zero_after_epoch"]
    phases = zip(strategy.summary.get("phases", []), expected.get("phases", []), strict=True)
    for phase, wanted in phases:
        found = {
            "pruned_fraction": phase["pruned_fraction"],
            "n_zero": phase["pruned"]["n_zero_weights"],
            "norm_drop": phase["pruned"]["norm_drop"],
            "relative_norm_drop": phase["pruned"]["relative_norm_drop"],
            "peak": phase["peak_learning_rate"],
        }
        assert found == pytest.approx(wanted, abs=TOLERANCE)


@pytest.mark.parametrize(
    "case", [c for c in CASES if "pretrained_weights" in c], ids=lambda case: case["id"]
)
def test_dense_training_reaches_the_pretrained_weights(case):
    keys = ("n_epochs", "learning_rate", "momentum", "weight_decay")
    model = network(TRACES["initial_weights"], case.get("initial_biases"))
    replay({key: case["config"][key] for key in keys}, model)
    assert_layers(model, "weight", case["pretrained_weights"])
