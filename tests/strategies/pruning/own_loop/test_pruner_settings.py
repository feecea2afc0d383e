import pytest
import torch
from torch import nn

from prunelab import InputError, Pruner
from tests.support.own_loop import network, sgd


def refusal(model=None, optimizer=None, **settings):
    model = network() if model is None else model
    with pytest.raises(InputError) as error:
        Pruner(model, optimizer or sgd(model), **{"n_steps": 20} | settings).start()
    return str(error.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"goal_sparsity": 90},
        {"goal_sparsity": 1},
        {"n_phases": 0},
        {"allocation": "unifrom"},
        {"pattern": "4:2"},
        {"pattern": "2:4", "goal_sparsity": 0.9},
        {"pattern": "2:4", "allocation": "erk"},
        {"retrain_schedule": "ALR"},
        {"retrain_schedule": "LLR", "retrain_schedule_init": 0.1},
        {"retrain_schedule": "linear", "retrain_schedule_warmup": 1},
    ],
    ids=str,
)
def test_a_mistake_gets_the_message_of_the_command_line(cli, settings):
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    assert cli(f"--dataset digits --strategy IMP {flags}").code == 2
    # The command line's list of allocations goes on with `error`, which needs calibration data.
    wanted = " ".join(cli.last.err.replace("--", "").split())
    assert refusal(strategy="IMP", **settings).rstrip(".").replace("=", " ") in wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsity": 0.9}, "no setting 'sparsity'. Did you mean goal_sparsity?"),
        ({"strategy": "STR"}, "Choose from: GMP, IMP."),
        ({"n_steps": None}, "n_steps is required."),
        ({"n_steps": 2.5}, "n_steps=2.5: It should be a valid integer"),
        ({"n_steps": 1}, "n_steps=1 must hold two intervals"),
        ({"pruning_interval": 6, "n_steps_dense": 9}, "less n_steps_dense=9 must hold two"),
        ({"n_steps_dense": 20}, "leaves nothing of n_steps=20"),
        ({"retrain_schedule": "ALLR"}, "GMP does not use retrain_schedule"),
        ({"pattern": "channel"}, "Use prunelab.prune"),
        ({"pattern": "2:7"}, "left to prune: 0.weight (the inputs are no multiple of 7)"),
        ({"layer_floor": 0.2}, "allows a goal_sparsity of at most 0.8"),
        ({"exclude": "heda"}, "Did you mean head?"),
        ({"strategy": "IMP", "pruning_interval": 2}, "IMP does not use pruning_interval"),
        ({"strategy": "IMP", "n_phases": 21}, "a step for each of n_phases=21"),
        ({"strategy": "IMP", "retrain_schedule": "FT"}, "FT needs the rates of the training"),
        ({"strategy": "IMP", "rate_history": [0, 0]}, "no rate above 0"),
        (
            {"strategy": "IMP", "retrain_schedule": "LRW", "n_steps_dense": 5},
            "a phase of 15 steps is longer than the training's 5",
        ),
    ],
)
def test_bad_settings_are_refused(settings, message):
    assert message in refusal(**settings)


def test_a_model_or_optimizer_that_does_not_fit_is_refused():
    model = network()
    assert "Module, not SGD" in refusal(sgd(model), model)
    assert "Optimizer, not str" in refusal(model, "sgd")
    assert "holds no parameter of this model" in refusal(model, sgd(network()))
    assert "LayerNorm has no convolution" in refusal(nn.LayerNorm(3))
    assert "no values yet" in refusal(nn.LazyLinear(3))
    assert "initial rate, which is 0" in refusal(model, sgd(model, 0.0), strategy="IMP")
    rateless = torch.optim.Optimizer(model.parameters(), {"lr": None})
    assert "has no lr" in refusal(model, rateless, strategy="IMP")
