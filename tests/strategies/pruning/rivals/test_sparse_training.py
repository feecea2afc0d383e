"""RigL, SET and pruning at initialisation, against their rules written out in float64."""

import copy
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.func import functional_call
from torch.nn import functional

import prunelab
from tests.support import weight_layers
from tests.support.steps import flat, random_batch, small_model, updater_of

# 64 images in two batches an epoch, for Simple's 64 x 512 and 512 x 10 weights.
TINY = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 4"
N_WEIGHTS, N_KEPT = 37_888, 3_789
KEYS = ("0.weight", "3.weight")


def started(**given):
    """Begin a run of 8 steps on a float64 model, which the data set's images cannot measure."""
    model = small_model()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    sizes = {"limit_train": 64, "n_epochs": 4, "goal_sparsity": 0.6}
    updater = updater_of(model, **sizes, **given)
    updater.strategy.begin_stage(0)
    return model, updater


def test_rigl_follows_its_rule_step_by_step():
    options = {"momentum": 0.5, "learning_rate": "(Constant, 0.1)", "rewiring_interval": 2}
    model, updater = started(strategy="RigL", **options)
    own, batch = copy.deepcopy(model), random_batch()
    masks = {key: own.get_parameter(key) != 0 for key in KEYS}
    # ERK shares the 222 kept weights as 3 + 1 + 5 + 5 to 10 + 48.
    assert [int(mask.sum()) for mask in masks.values()] == [43, 179]
    first = {key: mask.clone() for key, mask in masks.items()}
    velocities = {key: torch.zeros_like(p) for key, p in own.named_parameters()}
    for t in range(1, 9):
        updater.update(batch, t - 1)
        own.zero_grad()
        functional.cross_entropy(own(batch.images), batch.targets).backward()
        for key, parameter in own.named_parameters():
            weight, velocity = parameter.detach(), velocities[key]
            velocity.mul_(0.5).add_(parameter.grad * masks.get(key, 1))
            weight -= 0.1 * velocity
            if key not in masks or t not in (2, 4):  # step 6 is at three quarters
                continue
            weight, gradient, mask = weight.view(-1), parameter.grad.view(-1), masks[key].view(-1)
            kept = sorted(mask.nonzero().flatten().tolist(), key=lambda n: abs(weight[n]))
            n_moved = int(0.3 / 2 * (1 + math.cos(math.pi * t / 6)) * len(kept))
            free = set(range(len(weight))) - set(kept[n_moved:])
            grown = sorted(free, key=lambda n: abs(gradient[n]))[-n_moved:]
            for n in set(kept[:n_moved]) - set(grown):
                weight[n] = velocity.view(-1)[n] = mask[n] = 0
            for n in set(grown) - set(kept):
                weight[n], mask[n] = 1e-7, True
        torch.testing.assert_close(model.state_dict(), own.state_dict(), rtol=0, atol=1e-12)
    torch.testing.assert_close(updater.strategy.final_masks(), masks)
    assert not any(masks[key].equal(first[key]) for key in KEYS)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop", "lars", "muon"])
def test_set_drops_the_smallest_and_a_new_weight_has_no_past(optimizer):
    options = {"optimizer": optimizer, "momentum": 0.9, "weight_decay": 0.01}
    options |= {"learning_rate": "(Constant, 0.001)"}
    model, updater = started(strategy="SET", rewiring_interval=1, **options)
    static, control = started(
        strategy="PruneAtInit", criterion="random", allocation="erk", **options
    )
    control.update(random_batch(), 0)
    weight, before = model[3].weight, static[3].weight.detach()
    for step in range(5):
        was_kept = weight != 0
        updater.update(random_batch(), step)
        is_kept = weight != 0
        assert int(is_kept.sum()) == 179 and (is_kept & ~was_kept).any()
        if step == 0:  # 0.3 (1 + cos(pi / 6)) / 2 of 179 is 50
            stays = before.abs() > before[was_kept].abs().sort().values[49]
            assert weight[stays].equal(before[stays]) and 35 < (is_kept & ~was_kept).sum() <= 50
        moments = [m for m in updater.stage.optimizer.state[weight].values() if m.dim()]
        assert moments and not any(m[~(is_kept & was_kept)].any() for m in moments)


def test_an_overflowing_gradient_leaves_the_counts_as_they_are():
    _, updater = started(strategy="RigL", rewiring_interval=1, loss_scale=1024)
    batch = random_batch()
    batch.images[0, 0, 0, 0] = math.inf
    updater.update(batch, 0)
    assert [int(weight.count_nonzero()) for weight in updater.strategy.masks.weights] == [43, 179]


@pytest.mark.parametrize("criterion", ["snip", "grasp", "synflow", "magnitude"])
def test_the_masks_at_initialisation_keep_the_best_scores(criterion):
    layers = [nn.Linear(5, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)]
    model, inputs, targets = nn.Sequential(*layers), 3 * torch.randn(24, 5), torch.arange(24) % 3
    options = {"criterion": criterion, "goal_sparsity": 0.5, "n_epochs": 2, "batch_size": 24}
    data = torch.utils.data.TensorDataset(inputs, targets)
    result = prunelab.prune(model, data, strategy="PruneAtInit", **options)

    model.double()
    weights = flat(model.get_parameter(key) for key in KEYS)

    def loss(vector):  # in training mode, so with the batch's statistics
        parts = {KEYS[0]: vector[:40].view(8, 5), KEYS[1]: vector[40:].view(3, 8)}
        return functional.cross_entropy(functional_call(model, parts, inputs.double()), targets)

    gradient = torch.autograd.functional.jacobian(loss, weights)
    hessian = torch.autograd.functional.hessian(loss, weights)
    scores = {"snip": (weights * gradient).abs(), "grasp": weights * (hessian @ gradient)}
    kept = torch.ones(64, dtype=torch.bool)
    for round_ in range(1, 101):
        score = scores.get(criterion, weights.abs())
        if criterion == "synflow":
            one, two = (weights.abs() * kept).split([40, 24])
            one, two = one.view(8, 5), two.view(3, 8)
            score = flat([one * two.sum(0)[:, None], two * one.sum(1)])
        kept[
            score.masked_fill(~kept, -math.inf).argsort(stable=True)[
                : round(64 * (1 - 0.5 ** (round_ / 100)))
            ]
        ] = False
    assert flat(result.masks[key] for key in KEYS).equal(kept)
    assert (flat(result.model.get_parameter(key) for key in KEYS) != 0).equal(kept)


@pytest.mark.parametrize(
    "flags",
    [
        "RigL --rewiring_interval 1 --ema_decay 0.5",
        "SET --rewiring_interval 1 --optimizer adam",
        "PruneAtInit --criterion grasp",
        "PruneAtInit --criterion grasp --arch ViTDigits",
    ],
)
def test_normalised_recurrent_and_attention_layers_get_exactly_the_masks_zeros(cli, flags):
    arch = f"--arch {weight_layers.__file__}:Medley --learning_rate '(Linear, 0.02)'"
    result = cli.json(f"{TINY} {arch} --strategy {flags}")
    masks = load_file(Path(result["run_dir"], "masks.safetensors"))
    final, n_masked = result["final"], sum(int((~mask).sum()) for mask in masks.values())
    assert final["n_zero_weights"] == n_masked == round(0.9 * final["n_prunable_weights"])


def test_a_frozen_layer_keeps_its_first_weights():
    model = nn.Sequential(nn.Linear(5, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))
    data = torch.utils.data.TensorDataset(torch.randn(24, 5), torch.arange(24) % 3)
    result = prunelab.prune(model, data, strategy="SET", goal_sparsity=0.5, rewiring_interval=1)
    assert result.model[0].weight.equal(model[0].weight * result.masks["0.weight"])


@pytest.mark.parametrize(
    ("flags", "flops"),
    [
        ("RigL --rewiring_interval 2", 2 * 32 * (N_WEIGHTS - N_KEPT)),
        ("SET --rewiring_interval 2", 0),
        ("PruneAtInit", 64 * 3 * N_WEIGHTS),
        ("PruneAtInit --criterion grasp --criterion_batches 1", 32 * 12 * N_WEIGHTS),
        ("PruneAtInit --criterion synflow --criterion_rounds 5", 5 * 4 * N_WEIGHTS),
        ("PruneAtInit --criterion random", 0),
    ],
)
def test_choosing_the_masks_is_counted_beside_the_sparse_steps(cli, flags, flops):
    result = cli.json(f"{TINY} --strategy {flags}")
    assert result["training"]["nonzero_flops"] == 4 * 64 * 3 * N_KEPT
    assert result.get("mask_flops", 0) == flops


def test_a_training_that_ends_before_the_first_move_says_so(cli):
    cli.json(f"{TINY} --strategy RigL")
    assert "too short to move any weight" in cli.last.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("RigL --allocation lamp", "first masks are random"),
        ("SET --rewiring_share 30", "write 0.3 or 30%"),
        ("PruneAtInit --criterion snap", "Did you mean snip?"),
        ("PruneAtInit --criterion synflow --criterion_batches 2", "uses no data"),
        ("PruneAtInit --criterion random --criterion_rounds 2", "scores once"),
        ("PruneAtInit --criterion random --allocation lamp", "needs scores"),
        ("PruneAtInit --criterion synflow --arch ViTDigits", "multiplies activations"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{TINY} --strategy {flags}")


def test_a_users_function_comes_before_the_built_in_criterion_of_its_name():
    def snip(weights):
        return {key: torch.arange(w.numel()).view_as(w).float() for key, w in weights.items()}

    data = torch.randn(32, 4), torch.randint(2, (32,))
    settings = {"criterion": snip, "goal_sparsity": 0.5, "n_epochs": 1}
    result = prunelab.prune(nn.Linear(4, 2), data, strategy="PruneAtInit", **settings)
    assert result.masks["weight"].tolist() == [[False] * 4, [True] * 4]
