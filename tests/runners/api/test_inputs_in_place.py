"""A model that changes its input in place gets what its harmless twin gets."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab


class Normalising(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.in_place = in_place
        self.layers = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, x):
        return self.layers(x.sub_(0.5).div_(0.25) if self.in_place else (x - 0.5) / 0.25)


def own_loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


CALLS = {
    "default": (prunelab.prune, {"goal_sparsity": 0.5}),
    "own loss": (prunelab.prune, {"goal_sparsity": 0.5, "loss": own_loss}),
    "one shot": (prunelab.prune, {"strategy": "OneShot", "goal_sparsity": 0.5}),
    "channels": (prunelab.prune, {"strategy": "OneShot", "pattern": "channel"}),
    "taylor": (
        prunelab.prune,
        {"criterion": "taylor", "n_epochs": 9, "learning_rate": "(Linear, 0.01)"},
    ),
    "quantized": (prunelab.quantize, {"adaquant_steps": 2, "tuning_steps": 2}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_result_and_the_users_data_are_as_for_its_twin(name):
    function, settings = CALLS[name]
    inputs, labels = torch.rand(96, 12), torch.randint(4, (96,))
    kept, results = inputs.clone(), []
    for in_place in (False, True):
        batches = list(zip(inputs.split(16), labels.split(16), strict=True))
        model = Normalising(in_place)
        results.append(function(model, batches[:4], validation=batches[4:], **settings))
        assert torch.equal(inputs, kept)
    twin, found = results
    assert found.metrics["final"]["val"]["loss"] == twin.metrics["final"]["val"]["loss"]
    found.export("found.onnx")
    assert torch.equal(inputs, kept)
    expected = twin.model(kept).detach()
    torch.testing.assert_close(prunelab.load("found.onnx")(kept), expected, atol=0.02, rtol=0)
