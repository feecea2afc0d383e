"""The rates that a Pruner sets under IMP."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from prunelab import Pruner
from tests.support.own_loop import network, sgd, train

# The shape of a phase of 10 steps: one of warm-up, then a linear decay.
LINEAR = np.array([0, *(1 - step / 9 for step in range(9))])


def rates(model, optimizer, n_steps=10, scheduler=None, **settings):
    pruner = Pruner(model, optimizer, strategy="IMP", n_steps=n_steps, **settings)
    return np.array(train(model, optimizer, pruner, range(n_steps), scheduler)).T


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"retrain_schedule": "LLR"}, 0.1 * LINEAR),
        ({"retrain_schedule": "LLR", "n_steps": 20, "n_phases": 2}, [*0.1 * LINEAR] * 2),
        ({"retrain_schedule": "LLR", "rate_history": np.array([0.3, 0.2])}, 0.3 * LINEAR),
        ({"retrain_schedule": "linear"}, 0.1 * LINEAR),
        ({"retrain_schedule": "linear", "retrain_schedule_init": 0.05}, 0.05 * LINEAR),
        ({"retrain_schedule": "constant", "retrain_schedule_warmup": 0}, [0.1] * 10),
        ({"retrain_schedule": "FT", "rate_history": [0, 0.3, 0.02]}, [0.02] * 10),
        ({"retrain_schedule": "LRW", "rate_history": [0.3, 0.2, 0.1], "n_steps": 2}, [0.2, 0.1]),
    ],
)
def test_each_phase_follows_its_schedule(settings, expected):
    assert rates(model := network(), sgd(model), **settings)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("small", "history", "share"),
    [
        (0.5, None, math.sqrt(0.25 / 1.25) / math.sqrt(0.5)),  # the damage decides
        (0.001, None, 0.1),  # the training counts as ten times the retraining
        (0.001, [0.1] * 40, 0.25),
    ],
)
def test_allr_restarts_as_high_as_the_damage_or_the_length_calls_for(small, history, share):
    model = nn.Linear(16, 4, bias=False)
    model.weight.data = torch.tensor([1.0, small]).repeat(4, 8)
    found = rates(model, sgd(model), goal_sparsity=0.5, rate_history=history)[0]
    assert found == pytest.approx(0.1 * share * LINEAR)


def test_groups_keep_the_ratio_of_their_initial_rates_and_get_them_back():
    model, held = network(), torch.tensor(0.25)
    groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].weight}]
    optimizer = torch.optim.SGD(groups, held)
    pruner = Pruner(model, optimizer, strategy="IMP", n_steps=10, retrain_schedule="LLR")
    optimizer.add_param_group({"params": model[2].bias, "lr": 0.01})
    found = np.array(train(model, optimizer, pruner, range(10)))
    assert found == pytest.approx(np.outer(LINEAR, [0.05, 0.25, 0.01]))
    pruner.finish()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.05, 0.25, 0.01])
    assert optimizer.param_groups[1]["lr"] is held


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 100),
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 100),
    ],
)
def test_a_scheduler_is_overridden_with_one_warning(schedule, caplog):
    optimizer = sgd(model := network())
    found = rates(model, optimizer, scheduler=schedule(optimizer), retrain_schedule="LLR")
    assert found[0] == pytest.approx(0.1 * LINEAR)
    assert caplog.text.count("LLR overrides it") == 1


def test_the_dense_steps_follow_the_scheduler_and_become_the_history(caplog):
    optimizer = sgd(model := network())
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    found = rates(model, optimizer, 6, scheduler, n_steps_dense=4, retrain_schedule="LRW")
    assert found[0].tolist() == [0.1, 0.05, 0.025, 0.0125, 0.025, 0.0125]
    assert "WARNING" not in caplog.text


def test_the_last_rate_stays_past_the_end(caplog):
    optimizer = sgd(model := network())
    pruner = Pruner(model, optimizer, strategy="IMP", n_steps=10, retrain_schedule="LLR")
    assert np.ravel(train(model, optimizer, pruner, range(13))[9:]) == pytest.approx([0.1 / 9] * 4)
    assert caplog.text.count("has passed n_steps=10") == 1
    assert "overrides" not in caplog.text


def test_gradual_pruning_leaves_the_rates_alone():
    optimizer = sgd(model := network())
    pruner = Pruner(model, optimizer, n_steps=3)
    found = train(model, optimizer, pruner, range(3), lr_scheduler.ExponentialLR(optimizer, 0.5))
    pruner.finish()
    assert found == [[0.1], [0.05], [0.025]] and optimizer.param_groups[0]["lr"] == 0.0125
