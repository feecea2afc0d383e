from collections import Counter

import pytest
import torch
from torch import nn

import prunelab
from models.structure.layers import effective_weights
from tests.support.cli import interrupted
from tests.support.own_models import net, samples
from tests.support.weight_layers import Medley
from utilities.seeding import seeded

SOURCE = "--dataset digits --arch SimpleCNN --n_epochs 2 --limit_test 100"
COMMAND = f"{SOURCE} --strategy OneShot --calibration_size 128"


def test_refitting_beats_magnitude_with_the_same_counts_and_ptq_keeps_the_zeros(cli):
    alps, plain = (
        cli.json(f"{COMMAND} --method {m} --goal_sparsity 0.97") for m in ("alps", "magnitude")
    )
    imp = cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.97 --n_epochs_per_phase 0")
    assert plain["weights_sha256"] == imp["weights_sha256"]
    assert alps["final"]["layer_sparsity"] == plain["final"]["layer_sparsity"]
    assert alps["final"]["test"]["loss"] < 0.7 * plain["final"]["test"]["loss"]
    assert alps["training"]["n_steps"] == 0
    quantized = cli.json(f"--strategy PTQ --pipeline calibrate --checkpoint {alps['run_dir']}")
    assert quantized["quantization"]["mask_sparsity"] == pytest.approx(0.97, abs=1e-4)


def test_it_resumes_after_any_layer(cli):
    command = f"{COMMAND} --arch ResNet20 --limit_train 32 --n_epochs 1 --pattern 2:4"
    unbroken = cli.json(command)
    command += " --out_dir broken"
    n_breaks = 0
    while interrupted(cli, command, step=8):
        n_breaks += 1
    assert n_breaks >= 2 and cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


class Chain(nn.Module):
    """Declared backwards, with a layer that never runs, and with control flow."""

    calls = Counter()  # noqa: RUF012

    def __init__(self, depth):
        super().__init__()
        self.unused = nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))

    def forward(self, values):
        self.calls[len(values)] += 1
        with torch.no_grad():
            for layer in reversed(self.layers):
                values = layer(values).tanh() if values.isfinite().all() else values
        return values


def test_all_layers_cost_one_pass_and_one_that_never_runs_is_named(capsys):
    options, n_passes = {"strategy": "OneShot", "batch_size": 24, "pattern": "1:4"}, []
    for depth in (1, 6):
        Chain.calls.clear()
        result = prunelab.prune(Chain(depth), samples(96)[0], **options)
        n_passes.append(Chain.calls[24])
    assert n_passes[0] == n_passes[1] >= 4 * 2  # four batches, through two models
    errors = result.metrics["one_shot"]["layer_error"]
    assert list(errors) == [*(f"layers.{n}" for n in range(5, -1, -1)), "unused"]
    assert (
        errors["unused"] is None
        and "no calibration input reached them: unused" in capsys.readouterr().err
    )
    assert all((layer.weight.view(-1, 4) != 0).sum(1).eq(1).all() for layer in result.model.layers)
    assert torch.is_grad_enabled()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.medley = nn.ConvTranspose2d(1, 1, 3, padding=1), Medley()
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, images):
        return self.medley(self.attention(self.up(images)[:, 0])[:, None])


def test_every_kind_of_layer_is_fitted():
    with seeded(0):
        model, images = Mixed().eval(), torch.randn(200, 1, 8, 8)
    options = {"strategy": "OneShot", "goal_sparsity": 0.5, "allocation": "uniform"}
    alps, plain = (
        prunelab.prune(model, images, method=m, **options) for m in ("alps", "magnitude")
    )
    assert None not in alps.metrics["one_shot"]["layer_error"].values()
    assert all(alps.masks[k].equal(w != 0) for k, w in effective_weights(alps.model).items())
    fitted, unfitted = ((r.model(images) - model(images)).norm() for r in (alps, plain))
    assert fitted < 0.7 * unfitted


class Skipping(nn.Module):
    """Holds a value across layers in a local variable, or in an attribute."""

    def __init__(self, in_attribute=False, casts=False):
        super().__init__()
        self.in_attribute, self.casts = in_attribute, casts
        with seeded(0):
            self.first, self.second, self.last = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, values):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.casts):
            skip = self.skip = self.first(values)
            hidden = self.second(skip.tanh())
            return self.last(hidden + (self.skip if self.in_attribute else skip))


HALF = {"strategy": "OneShot", "batch_size": 16, "goal_sparsity": 0.5}


def test_an_activation_in_an_attribute_changes_nothing_but_the_time(capsys):
    local = prunelab.prune(Skipping(), samples(96)[0], **HALF)
    assert "keeps state" not in capsys.readouterr().err
    kept = prunelab.prune(Skipping(in_attribute=True), samples(96)[0], **HALF)
    assert "keeps state" in capsys.readouterr().err
    assert kept.metrics["weights_sha256"] == local.metrics["weights_sha256"]


def test_autocast_inside_the_model_stays_there():
    plain, cast = (prunelab.prune(Skipping(casts=c), samples(96)[0], **HALF) for c in (False, True))
    errors = [result.metrics["one_shot"]["layer_error"]["last"] for result in (plain, cast)]
    assert errors[0] != errors[1] == pytest.approx(errors[0], rel=0.2)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("options", [{"method": "wanda"}, {"allocation": "error"}])
def test_a_nan_among_the_samples_is_named(options):
    features = samples(96)[0].clone()
    features[70, 3] = torch.nan
    with pytest.raises(prunelab.InputError, match="give first values that are NaN or infinite"):
        prunelab.prune(Skipping(), features, **HALF | options)


def test_the_summary_has_the_error_of_the_outputs_and_few_samples_get_a_warning(capsys):
    model, features = Skipping(), samples(96)[0]
    result = prunelab.prune(model, features[:4], validation=features[32:], **HALF)
    assert "Calibrating on only 4 samples" in capsys.readouterr().err
    with torch.no_grad():
        own, wanted = result.model(features[32:]), model(features[32:])
    error = float((own - wanted).square().mean() / wanted.var(correction=0))
    assert (found := result.metrics["one_shot"]["output_error"]) == pytest.approx(error, rel=1e-4)
    assert f"{found:.2%} of their variance on validation samples" in str(result)


class Tokenwise(nn.Sequential):
    def forward(self, features, attention_mask=None):
        return super().forward(features)


def test_padding_is_left_out_of_the_fit():
    with seeded(0):
        model, features = Tokenwise(*Skipping().children()), torch.randn(40, 10, 8)
    features[:, 3:] = 5.0
    mask = (torch.arange(10) < 3).expand(40, 10).long()
    padded, bare = (
        prunelab.prune(model, batches, **HALF).model
        for batches in ({"features": features, "attention_mask": mask}, features[:, :3])
    )
    torch.testing.assert_close(padded.state_dict(), bare.state_dict(), atol=1e-4, rtol=0)


def test_a_pruned_source_keeps_its_zeros():
    features = samples()[0]
    first = prunelab.prune(net(), features, strategy="OneShot", goal_sparsity=0.5)
    second = prunelab.prune(first.model, features, strategy="OneShot", goal_sparsity=0.75)
    assert second.metrics["final"]["modular_sparsity"] == 0.75
    assert not any((second.masks[key] & ~mask).any() for key, mask in first.masks.items())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pattern channel --allocation erk", "is defined for weights"),
        ("--pattern 2:4 --goal_sparsity 0.9", "Leave --goal_sparsity out"),
        ("--method alp", "Did you mean alps"),
        ("--distill", "it trains nothing"),
        ("--layer_floor 0.5", "allows a --goal_sparsity of at most"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{COMMAND} {flags}")


class Shared(nn.Module):
    """Its one layer sees other features in each of its two calls."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, rows):
        halves = torch.arange(16) < 8
        return self.layer(0.1 * rows * halves) + self.layer(rows * ~halves)


def test_a_layer_that_runs_twice_is_fitted_to_both_calls():
    model, rows = Shared(), torch.randn(512, 16)
    pruned = prunelab.prune(model, rows, strategy="OneShot", goal_sparsity=0.5).model
    assert (pruned(rows) - model(rows)).norm() < 0.15 * model(rows).norm()
