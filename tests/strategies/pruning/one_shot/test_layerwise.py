from collections import Counter

import pytest
import torch
from torch import nn

from strategies.pruning.one_shot import layerwise
from strategies.pruning.one_shot.layerwise import LayerInputs, Layerwise
from strategies.pruning.one_shot.sensitivity import OutputError
from strategies.pruning.one_shot.solvers import alps
from utilities.calls import Arguments
from utilities.seeding import seeded

KEYS = ("0.weight", "4.weight")


@pytest.fixture
def batches(monkeypatch):
    """Each of the 12 has 256 places, and a layer wants twice 256 rows."""
    small = {"ENOUGH_ROWS": 256, "ROWS_PER_INPUT": 1, "LEAST_VALUES": 1, "LEAST_BATCHES": 1}
    for name, value in small.items():
        monkeypatch.setattr(layerwise, name, value)
    with seeded(0):
        return [Arguments((images,)) for images in torch.randn(48, 3, 8, 8).split(4)]


def test_batches_start_only_at_the_first_layer_that_needs_them(batches):
    layers = nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    model, started, seen = nn.Sequential(*layers), Counter(), []
    fitter = Layerwise(model, KEYS, batches[:2], lambda: batches)
    for watched in (model, fitter.dense):
        watched.register_forward_pre_hook(lambda module, _: started.update([module]))

    def solver(problem, budget):
        seen.append((list(started.values()), problem))
        return alps(problem, budget)

    for key in KEYS:
        allowed = torch.ones_like(model.get_parameter(key), dtype=torch.bool)
        fitter.prune(key, solver, allowed, allowed.numel() // 2, None)
    assert [(counts, p.n_rows) for counts, p in seen] == [([2, 2], 256), ([12, 12], 48)]
    images = torch.cat([batch.tensors[0] for batch in batches])
    own, dense = (m[:4](images).detach() for m in (model, fitter.dense))
    torch.testing.assert_close(seen[1][1].products[0], own.T @ own)
    torch.testing.assert_close(seen[1][1].correlations[0], fitter.dense[4].weight @ dense.T @ own)


@pytest.mark.parametrize(
    ("stride", "numbers"), [(1, [0, 8]), ((1, 2), [0, 2, 4, 8]), (4, list(range(12)))]
)
def test_the_batches_are_spread_and_a_stride_takes_more(batches, stride, numbers):
    model = nn.Sequential(nn.Conv2d(3, 8, 1, stride))
    assert LayerInputs(model, {KEYS[0]: "0"}, batches, True, ()).batch_numbers(KEYS[0]) == numbers


def test_many_small_batches_share_eight_gradients_and_estimate_the_error():
    with seeded(0):
        model, inputs = nn.Sequential(nn.Linear(6, 200)), torch.randn(64, 6)
        change = torch.randn(1, 200, 6)
    error = OutputError(model, [Arguments((row,)) for row in inputs.split(1)])
    assert len(error._gradients[KEYS[0]]) == 8
    exact = float((inputs @ change[0].T).square().sum())
    assert error.of(KEYS[0], change) == pytest.approx(exact, rel=0.15)


def test_a_quarter_of_a_wide_convolutions_filters_estimate_the_error_of_all():
    with seeded(0):
        model, inputs = nn.Sequential(nn.Conv2d(2, 512, 3)), torch.randn(16, 2, 5, 5)
        change = torch.randn(512, 2, 3, 3)
    error = OutputError(model, [Arguments((batch,)) for batch in inputs.split(2)])
    rows = error.rows(KEYS[0], change.movedim(1, -1).flatten(1)[None])
    assert rows.shape == (1, 128, 18)
    exact = float(nn.functional.conv2d(inputs, change).square().sum())
    assert error.of(KEYS[0], rows) == pytest.approx(exact, rel=0.15)
