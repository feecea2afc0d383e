import pytest
import torch

from models.loading.weights import find_weight_sets

TRAINED = {"fc.weight": torch.zeros(2, 3), "fc.bias": torch.zeros(2)}
AVERAGE = {key: tensor + 1 for key, tensor in TRAINED.items()}


@pytest.mark.parametrize("name", ["x", "weight"])
def test_an_average_of_something_else_is_no_average_of_the_weights(name):
    sets = find_weight_sets({"model": TRAINED, "loss_average": {name: torch.ones(1)}})
    assert (list(sets.trained), sets.average) == (list(TRAINED), None)


@pytest.mark.parametrize("trained", [TRAINED, None, {f"net.{k}": v for k, v in TRAINED.items()}])
def test_the_average_is_found_behind_that_of_the_loss(trained):
    sets = find_weight_sets({"model": trained, "loss_ema": {"x": torch.ones(1)}, "ema": AVERAGE})
    assert (sets.average_place, sets.average["fc.bias"].tolist()) == ("ema", [1, 1])
