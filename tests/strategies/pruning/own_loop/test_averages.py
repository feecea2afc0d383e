"""The averages of a model that a Pruner prunes."""

import copy
import gc
from weakref import WeakSet

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from prunelab import InputError, Pruner


def network():
    return nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10))


def n_zeros(model):
    return sum(int(p.eq(0).sum()) for p in model.parameters())


def test_the_averages_of_the_model_get_its_zeros_and_no_others_do():
    whole, teacher = nn.Sequential(nn.Linear(10, 10), model := network()), network()
    by_hand, of_teacher = copy.deepcopy(model), AveragedModel(teacher)
    moving = AveragedModel(whole, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = Pruner(model, optimizer, n_steps=10, averages=[by_hand])
    early, biases = AveragedModel(model), []
    for step in range(10):
        optimizer.zero_grad()
        whole(torch.randn(4, 10)).square().mean().backward()
        optimizer.step()
        moving.update_parameters(whole)
        of_teacher.update_parameters(teacher)
        for mean, weight in zip(by_hand.parameters(), model.parameters(), strict=True):
            mean.detach().lerp_(weight.detach(), 0.1)
        if step < 3:
            early.update_parameters(model)
            biases.append(model[0].bias.detach().clone())
    assert [n_zeros(m) for m in (moving, early, by_hand, of_teacher)] == [180, 180, 180, 0]
    torch.testing.assert_close(early.module[0].bias, torch.stack(biases).mean(0))
    model.load_state_dict(early.module.state_dict())
    pruner.finish()
    assert early.module[0].weight.ne(0).equal(pruner.masks["0.weight"])


def test_the_average_of_another_model_is_refused():
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    with pytest.raises(InputError, match="the model's parameters"):
        Pruner(model, optimizer, n_steps=10, averages=[nn.Linear(10, 10)])


def test_a_finished_pruner_leaves_pytorchs_class_as_it_was(monkeypatch):
    monkeypatch.setattr(
        "strategies.pruning.own_loop.zeros._watching", set()
    )  # other tests' pruners
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    pruner = Pruner(model, optimizer, n_steps=2)
    assert hasattr(AveragedModel.update_parameters, "__wrapped__")
    for _ in range(2):
        optimizer.step()
    pruner.finish()
    assert not hasattr(AveragedModel.update_parameters, "__wrapped__")


def test_an_abandoned_pruner_leaves_pytorchs_class_as_it_was(monkeypatch):
    monkeypatch.setattr("strategies.pruning.own_loop.zeros._watching", WeakSet())
    model = network()
    Pruner(model, torch.optim.SGD(model.parameters(), 0.1), n_steps=2)
    del model
    gc.collect()
    assert not hasattr(AveragedModel.update_parameters, "__wrapped__")
