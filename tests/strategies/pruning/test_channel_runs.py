"""Channel pruning through the command line."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from models.description import ModelDescription, build_model
from tests.support.cli import interrupted, snapshots, without_timings
from tests.support.drills import drill
from utilities.store import Run

TINY = "--dataset digits --limit_train 48 --batch_size 16 --limit_test 20 --n_epochs 3"
CHANNEL = f"{TINY} --arch ResNet20 --pattern channel"


def rebuilt(result):
    run = Run(Path(result["run_dir"]))
    model = build_model(ModelDescription(**run.description()))
    model.load_state_dict(run.weights(), strict=True)
    return model.eval()


def multiply_adds(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 1, 8, 8))
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("allocation", ["global", drill("uniform"), drill("lamp")])
def test_the_saved_model_costs_just_under_the_target(cli, allocation):
    result = cli.json(f"{CHANNEL} --strategy IMP --target_flops 0.6 --allocation {allocation}")
    model, dense = rebuilt(result), rebuilt(cli.json(f"{TINY} --arch ResNet20"))
    share = multiply_adds(model) / multiply_adds(dense)
    assert 0.53 < share <= 0.6
    assert result["final"]["flops_share"] == share
    assert result["final"]["theoretical_speedup"] == pytest.approx(1 / share)
    assert all(m.out_channels % 8 == 0 for m in model.modules() if isinstance(m, nn.Conv2d))
    again = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert without_timings(again["final"]["test"]) == without_timings(result["final"]["test"])


def test_the_weakest_units_go_and_allr_measures_what_went(cli):
    old = rebuilt(cli.json(TINY)).requires_grad_(False)
    command = f"{TINY} --strategy IMP --pattern channel --target_flops 0.25"
    new = rebuilt(cli.json(f"{command} --n_epochs_per_phase 0"))
    squares = old.fc1.weight.square().sum(1) + old.fc2.weight.square().sum(0)
    strongest, weakest = squares.argsort(descending=True).split([128, 384])
    assert torch.equal(new.fc1.weight, old.fc1.weight[strongest.sort().values])

    drop = (squares + old.fc1.bias.square())[weakest].sum().sqrt()
    relative = float(drop / nn.utils.get_total_norm(list(old.parameters())))
    share = 384 * (64 + 1 + 10) / sum(p.numel() for p in old.parameters())
    phase = cli.json(command)["phases"][0]
    assert phase["pruned_fraction"] == pytest.approx(share)
    assert phase["peak_learning_rate"] == pytest.approx(0.1 * relative / math.sqrt(share), rel=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy IMP --distill --keep_best --ema_decay 0.5 --optimizer adam",
        "--strategy BIMP --n_epochs 5 --n_epochs_dense 1 --soup 2",
    ],
)
@pytest.mark.parametrize("arch", ["Simple", drill("ResNet20")])
def test_it_resumes_exactly_through_its_changes_of_shape(cli, arch, flags):
    command = f"{CHANNEL} --arch {arch} --n_phases 2 {flags}"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    while interrupted(cli, command, step=2):
        pass
    resumed = cli.json(command)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))
    first, second = (phase["pruned"]["flops_share"] for phase in resumed["phases"])
    assert second <= 0.5 < first <= math.sqrt(0.5)


@pytest.mark.drill
def test_narrowed_and_sparse_runs_chain_both_ways(cli):
    narrow = cli.json(f"{CHANNEL} --strategy IMP --target_flops 0.8")
    sparse = cli.json(f"--strategy IMP --checkpoint {narrow['run_dir']} --goal_sparsity 0.7")
    assert sparse["final"]["flops_share"] == narrow["final"]["flops_share"]
    both = cli.json(f"--strategy IMP --checkpoint {sparse['run_dir']} --pattern channel")
    assert 0.43 < both["final"]["flops_share"] <= 0.5  # of the dense cost, not of the source's
    assert both["final"]["n_zero_weights"] == both["pruned"]["n_zero_weights"] > 0
    masks = load_file(Path(both["run_dir"], "masks.safetensors"))
    assert not any(rebuilt(both).get_parameter(k)[~mask].any() for k, mask in masks.items())
    assert cli.json(f"verify {both['run_dir']}")["identical"]


def test_the_floor_and_exclusions_hold(cli):
    flags = "--target_flops 0.76 --layer_floor 0.6 --exclude layer2 --channel_multiple 2"
    model = rebuilt(cli.json(f"{CHANNEL} --strategy IMP {flags}"))
    assert [block.conv1.out_channels for block in model.layer2] == [32] * 3
    assert min(block.conv1.out_channels for block in model.layer1) == 10
    assert min(block.conv1.out_channels for block in model.layer3) >= 40


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{CHANNEL} --target_flops 0.01", "the least is 0."),
        (f"{CHANNEL} --goal_sparsity 0.5", "takes --target_flops"),
        (f"{CHANNEL} --allocation erk", "defined for weights"),
        (f"{CHANNEL} --rewind_epoch 0", "has none"),
        (f"{TINY} --channel_multiple 2", "without --pattern channel"),
    ],
)
def test_refusals_come_before_the_source_trains(cli, flags, cause):
    assert cause in cli.refusal(f"{flags} --strategy IMP")


@pytest.mark.drill
def test_a_run_of_the_first_release_is_verified_with_its_groups(cli, monkeypatch):
    command = f"{CHANNEL} --strategy IMP --n_epochs 1 --n_epochs_per_phase 0 --target_flops 0.4"
    command += " --allocation uniform"
    assert rebuilt(cli.json(f"{command} --out_dir new")).linear.in_features < 64
    with monkeypatch.context() as patch:
        patch.setattr("runners.base.LAYER_TABLE", "another_key")  # that release recorded none
        old = cli.json(command)
    assert rebuilt(old).linear.in_features == 64
    assert cli.json(f"verify {old['run_dir']}")["identical"]
