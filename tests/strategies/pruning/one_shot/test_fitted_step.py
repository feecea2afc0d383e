"""A `--method` under every pattern and allocation, in OneShot and as a step of IMP and BIMP."""

import pytest
import torch
from torch import nn

import prunelab
from tests.support.cli import interrupted, without_timings
from tests.support.own_models import loader, net, samples

SMALL = "--dataset digits --arch SimpleCNN --limit_train 96 --limit_test 20 --batch_size 32"


class Lopsided(nn.Module):
    """The branch with the far larger weights hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.vital, self.idle = (
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)) for _ in range(2)
        )
        for parameter in self.idle.parameters():
            parameter.data *= 10

    def forward(self, features):
        return self.vital(features) + 1e-5 * self.idle(features)


def one_shot(model, inputs, **settings):
    return prunelab.prune(model, inputs, strategy="OneShot", **settings)


@pytest.mark.parametrize("method", ["alps", "magnitude"])
def test_error_allocation_spends_the_weights_where_they_matter(method):
    model, inputs = Lopsided(), torch.randn(128, 16)
    kept = {}
    for allocation in ("global", "error"):
        masks = one_shot(
            model, inputs, goal_sparsity=0.6, method=method, allocation=allocation
        ).masks
        kept[allocation] = [
            sum(int(mask.sum()) for key, mask in masks.items() if branch in key)
            for branch in ("vital", "idle")
        ]
    assert sum(kept["error"]) == sum(kept["global"]) == 2048 - round(0.6 * 2048)
    assert kept["global"][0] < 50 and kept["error"][1] < 50


def test_error_allocation_keeps_the_floor():
    settings = {"goal_sparsity": 0.6, "allocation": "error", "layer_floor": 0.25}
    masks = one_shot(Lopsided(), torch.randn(128, 16), **settings).masks
    assert [int(mask.sum()) for key, mask in masks.items() if "idle" in key] == [128, 128]


def test_error_allocation_narrows_the_idle_branch():
    settings = {"pattern": "channel", "target_flops": 0.65, "allocation": "error"}
    pruned = one_shot(Lopsided(), torch.randn(128, 16), **settings).model
    assert (pruned.vital[0].out_features, pruned.idle[0].out_features) == (32, 8)


def test_channels_that_repeat_others_go_at_almost_no_cost():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4))
    model[0].weight.data[8:], inputs = 2 * model[0].weight.data[:8], torch.randn(256, 8)
    errors = {}
    for method in ("alps", "magnitude"):
        pruned = one_shot(model, inputs, pattern="channel", method=method).model
        assert pruned[2].weight.shape == (4, 8)
        errors[method] = (pruned(inputs) - model(inputs)).norm() / model(inputs).norm()
    assert errors["alps"] < 0.03 < 0.1 < errors["magnitude"]


def test_one_shot_for_channels_resumes(cli):
    command = f"{SMALL} --n_epochs 1 --strategy OneShot --pattern channel --allocation error"
    unbroken = cli.json(command)
    assert unbroken["final"]["flops_share"] <= 0.5
    command += " --out_dir broken"
    cli.json(f"{SMALL} --n_epochs 1 --out_dir broken")
    assert interrupted(cli, command, step=2)
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.parametrize("method", ["alps", "sparsegpt", "wanda"])
def test_n_of_m_is_reached_in_equal_shares_over_the_phases(method):
    settings = {"pattern": "1:4", "n_phases": 2, "n_epochs_per_phase": 0, "method": method}
    result = prunelab.prune(net(), samples()[0], **settings)
    assert [p["pruned"]["modular_sparsity"] for p in result.metrics["phases"]] == [0.5, 0.75]
    for key in result.masks:
        assert (result.model.get_parameter(key).view(-1, 4) != 0).sum(1).eq(1).all()


@pytest.mark.parametrize("goal", [{"goal_sparsity": 0.8}, {"pattern": "channel"}])
def test_imp_without_retraining_is_one_shot(goal):
    settings = {"method": "alps", "allocation": "error", **goal}
    imp = prunelab.prune(net(), loader(), n_epochs_per_phase=0, **settings).metrics
    assert imp["weights_sha256"] == one_shot(net(), loader(), **settings).metrics["weights_sha256"]


def test_allr_sees_the_norm_of_the_weights_that_went():
    result = prunelab.prune(net(), loader(), n_epochs_per_phase=0)
    gone = torch.cat([net().get_parameter(key)[~mask] for key, mask in result.masks.items()])
    assert result.metrics["pruned"]["norm_drop"] == pytest.approx(gone.norm().item())


@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_bimp_fits_in_each_phase_and_resumes_to_the_same_result(cli, pattern):
    command = f"{SMALL} --strategy BIMP --n_epochs 3 --method alps --pattern {pattern}"
    unbroken = cli.json(command)
    assert len(unbroken["phases"]) == 2 and all(p["pruning_time"] for p in unbroken["phases"])
    command += " --out_dir broken"
    assert interrupted(cli, command, step=5)
    resumed = cli.json(command)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert without_timings(resumed["phases"]) == without_timings(unbroken["phases"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--strategy IMP --method alps --criterion taylor", "both choose the weights"),
        ("--strategy IMP --calibration_size 64", "reads no samples"),
        ("--strategy IMP --method alps --rewind_epoch 0", "would undo the fit"),
        ("--strategy GMP --allocation error", "measured on a trained model"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{SMALL} {flags}")


def test_channels_that_only_an_excluded_layer_reads_are_not_free():
    settings = {"pattern": "channel", "target_flops": 0.65, "allocation": "error"}
    pruned = one_shot(Lopsided(), torch.randn(128, 16), exclude="vital.2", **settings).model
    assert (pruned.vital[0].out_features, pruned.idle[0].out_features) == (32, 8)
