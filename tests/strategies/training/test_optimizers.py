from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from models.registry import ARCHITECTURES
from models.structure.layers import levels_from_the_end
from strategies.training.optimizers import build_optimizer, optimized_parameters, set_rate, training
from tests.support.drills import drills_except
from tests.support.steps import settings_of
from utilities.settings.common import OPTIMIZERS

WEIGHT, GRADIENT = torch.tensor([[3.0, -4.0]]), torch.tensor([[0.6, 0.8]])


def steps(n, weight=WEIGHT, gradient=GRADIENT, rate=0.1, **given):
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = weight.clone(), torch.ones(1)
    optimizer = build_optimizer(layer, settings_of(**given))
    set_rate(optimizer, rate)
    for _ in range(n):
        layer.weight.grad, layer.bias.grad = gradient.clone(), torch.ones(1)
        optimizer.step()
    return layer.weight.detach(), layer.bias.item()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ("adam", WEIGHT - 0.1 * (GRADIENT + 0.5 * WEIGHT).sign()),
        ("adamw", WEIGHT * 0.95 - 0.1 * GRADIENT.sign()),
        ("rmsprop", WEIGHT - 0.1 * (GRADIENT + 0.5 * WEIGHT).sign() / 0.1**0.5),
        ("lars", WEIGHT - 0.1 * 0.001 * 5 / (1 + 0.5 * 5) * (GRADIENT + 0.5 * WEIGHT)),
    ],
)
def test_the_first_step_with_decay(optimizer, expected):
    torch.testing.assert_close(
        steps(1, optimizer=optimizer, momentum=0.9, weight_decay=0.5)[0], expected
    )


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_lars_first_step_has_the_same_length_whatever_the_gradient(scale):
    weight, _ = steps(1, gradient=scale * GRADIENT, rate=10, optimizer="lars")
    assert float((weight - WEIGHT).norm()) == pytest.approx(10 * 0.001 * 5, rel=1e-4)


def test_lars_takes_plain_steps_at_zero_norms_and_on_biases():
    zero, options = torch.zeros(1, 2), {"optimizer": "lars", "momentum": 0.9}
    torch.testing.assert_close(steps(1, weight=zero, **options)[0], -0.1 * GRADIENT)
    torch.testing.assert_close(steps(1, zero, zero, **options)[0], zero)
    assert steps(2, weight_decay=0.5, **options)[1] == pytest.approx(1 - 0.1 - 0.19)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_groups_hold_each_parameter_once_with_its_rate_and_decay(optimizer):
    model = ARCHITECTURES["ResNet20"]((3, 32, 32), 10)
    settings = settings_of(
        optimizer=optimizer,
        weight_decay=0.1,
        no_decay="['norms', 'biases']",
        rate_multipliers="{'head': 4, 'layer3.*.conv2': 0.1}",
        layer_decay=0.5,
        frozen="[layer1.0]",
    )
    built = build_optimizer(model, settings)
    set_rate(built, 2.0)
    names = {parameter: name for name, parameter in model.named_parameters()}
    found = {
        names[p]: (g["lr"], g["weight_decay"]) for g in built.param_groups for p in g["params"]
    }
    assert len(found) == len(optimized_parameters(built))
    assert set(found) == {name for name in names.values() if not name.startswith("layer1.0.")}
    assert found["linear.weight"] == (8, 0.1)
    assert found["linear.bias"] == (8, 0)
    assert found["layer3.2.conv2.weight"] == (0.1, 0.1)
    assert found["layer3.1.bn1.weight"] == (0.5, 0)
    assert found["conv1.weight"] == (2 * 0.5**10, 0.1)


def test_levels_of_a_transformer_and_of_a_network_without_blocks():
    vit = nn.Module()
    vit.token, vit.embed = nn.Parameter(torch.zeros(1)), nn.Linear(1, 1, bias=False)
    vit.blocks = nn.Sequential(
        *(nn.Sequential(nn.LayerNorm(1, bias=False), nn.Linear(1, 1, bias=False)) for _ in range(2))
    )
    vit.norm, vit.head = nn.LayerNorm(1, bias=False), nn.Linear(1, 1, bias=False)
    for model, expected in (
        (vit, [3, 3, 2, 2, 1, 1, 0, 0]),
        (ARCHITECTURES["Simple"]((1, 8, 8), 2), [1, 1, 0, 0]),
    ):
        levels = levels_from_the_end(model)
        assert [levels[parameter] for parameter in model.parameters()] == expected


@pytest.mark.parametrize("optimizer", drills_except(["adamw"], OPTIMIZERS))
def test_every_optimizer_learns_at_its_default_rate_and_keeps_pruned_weights_zero(cli, optimizer):
    final = cli.json(
        "--dataset digits --n_epochs 16 --strategy BIMP --goal_sparsity 0.5 "
        f"--optimizer {optimizer}"
    )["final"]
    assert final["test"]["accuracy"] > 0.85
    assert final["n_zero_weights"] == round(0.5 * final["n_prunable_weights"])


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--trainable biases", lambda key: key == "linear.bias"),
        ("--trainable norms --frozen layer1", lambda key: "bn" in key and "layer1" not in key),
        ("--trainable weights --frozen head --optimizer adamw", lambda key: "conv" in key),
    ],
)
def test_all_but_the_trainable_set_stays_bitwise_unchanged(cli, flags, changed):
    size = "--limit_train 40 --limit_test 10 --n_epochs 1"
    directory = Path(cli.json(f"--dataset digits --arch ResNet20 {size} {flags}")["run_dir"])
    before, after = (load_file(directory / f"{name}.safetensors") for name in ("initial", "model"))
    assert {k for k in before if not torch.equal(before[k], after[k])} == set(
        filter(changed, before)
    )


def test_no_mode_or_flag_is_left_behind_after_an_exception():
    model = ARCHITECTURES["ResNet20"]((3, 32, 32), 10).eval()
    with (
        pytest.raises(KeyError),
        training(model, build_optimizer(model, settings_of(trainable="head"))),
    ):
        raise KeyError
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module.training for module in model.modules())


def test_imp_inherits_the_optimizer_and_will_not_give_its_rates_to_another(cli):
    source = cli.json("--dataset digits --n_epochs 1 --optimizer adamw --no_decay biases")[
        "run_dir"
    ]
    config = cli.json(f"--strategy IMP --checkpoint {source}")["config"]
    assert (config["optimizer"], config["no_decay"], config["weight_decay"]) == (
        "adamw",
        ["biases"],
        0.05,
    )
    assert "source's adamw" in cli.refusal(f"--strategy IMP --checkpoint {source} --optimizer sgd")
