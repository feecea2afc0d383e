"""`--recipe fast`, and its ways of retraining: without labels, on few parameters, for less."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from runners.api.calls import job_for
from runners.resolve.jobs import resolve_job
from runners.resolve.own_data import OwnData
from strategies.tasks.own_loss import OwnLoss
from strategies.training.teachers import LiveTeacher
from tests.support.own_models import loader, net, samples, zero_share
from utilities.data.batch import OwnBatch
from utilities.settings.common import LossSettings

DENSE = {"dataset": "cifar10"}
FAST = {"method": "alps", "retrain_optimizer": "muon", "distill": True, "allocation": "error"}
PAPER = {"method": "magnitude", "retrain_optimizer": None, "distill": False, "allocation": "global"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, FAST | {"retrain_schedule": "linear"}),
        ({"recipe": None}, PAPER | {"retrain_schedule": "ALLR"}),
        ({"distill": False}, FAST | {"distill": False}),
        ({"pattern": "2:4"}, FAST | {"allocation": "global"}),
        ({"criterion": "taylor"}, FAST | {"method": "magnitude", "allocation": "global"}),
        ({"retrain_schedule": "LLR"}, FAST | {"retrain_optimizer": None}),
        ({"retrain_optimizer": "adamw"}, {"retrain_schedule_init": None}),
        ({}, {"retrain_schedule_init": 0.02}),
        ({"n_phases": 2}, {"retrain_schedule_init": None}),
        ({"trainable": "biases,norms"}, {"retrain_schedule_init": None}),
        ({"retrain_schedule_init": 0.5}, FAST | {"retrain_schedule_init": 0.5}),
        ({"distill_mode": "hard"}, {"distill_temperature": 1}),
    ],
)
def test_the_defaults_yield_to_what_is_given(given, expected):
    flags = DENSE | {"strategy": "IMP", "recipe": "fast"} | given
    job = resolve_job(flags)
    assert {key: job.config()[key] for key in expected} == expected
    assert job.source_job.settings.identifying() == resolve_job(DENSE).settings.identifying()


def mean_squares(model, batch):
    return functional.mse_loss(model(batch[0])[:, 0], batch[1].float())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, FAST),
        ({"optimizer": "adamw"}, PAPER),
        ({"criterion": "magnitude"}, PAPER),
        ({"retrain_schedule": "allr"}, PAPER),
        ({"retrain_schedule": "linear", "retrain_schedule_init": 0.01}, FAST),
        ({"loss": mean_squares}, FAST | {"distill": False}),
    ],
)
def test_a_call_is_fast_unless_it_names_a_choice_of_the_paper(given, expected):
    config = prunelab.prune(net(), loader(), n_epochs_per_phase=0, **given).metrics["config"]
    assert {key: config[key] for key in expected} == expected


def small_convolutional(n_samples=200, norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(1, 16, 3), norm(16), nn.ReLU())
    model = nn.Sequential(block, nn.Flatten(), nn.Linear(64, 16))
    return model, (torch.randn(n_samples, 1, 4, 4), torch.arange(n_samples) % 16)


@pytest.mark.parametrize(
    ("built", "given", "is_lean"),
    [
        ({}, {}, True),
        ({}, {"goal_sparsity": 0.7}, False),
        ({}, {"batch_size": 4}, False),  # 50 steps
        ({"n_samples": 20}, {"n_epochs_per_phase": 10}, False),  # for 123 weights
        ({"norm": nn.Identity}, {}, False),
        ({}, {"recipe": "fast"}, False),
        ({}, {"distill_weight": 0.5}, False),
        ({}, {"frozen": "0.*"}, False),
    ],
)
def test_a_deep_cut_with_much_data_skips_the_fit_and_the_search(built, given, is_lean):
    model, data = small_convolutional(**built)
    settings = job_for(
        {"strategy": "IMP", "batch_size": 2} | given, (model, OwnData(data))
    ).config()
    keys = ("method", "retrain_schedule_init", "distill_blocks")
    assert [settings[k] for k in keys] == (
        ["magnitude", 0.02, 30] if is_lean else ["alps", None, 0]
    )


def test_a_call_finds_the_run_that_it_stored_while_its_default_was_fast():
    def call(**given):
        return prunelab.prune(*small_convolutional(), batch_size=2, out_dir="runs", **given).run

    fast, lean = call(recipe="fast"), call()
    assert lean.config()["method"] == "magnitude"
    shutil.rmtree(lean.path)
    fast.write_provenance(fast.provenance() | {"layer_table": 2})
    assert call().name == fast.name and call(force=True).name == lean.name


def test_a_stored_config_names_the_same_run_and_a_share_shortens_the_epochs(cli):
    first = cli.json(
        "--dataset digits --n_epochs 1 --limit_train 128 --limit_test 20 --batch_size 16 --recipe "
        "--strategy IMP --retrain_schedule_init 0.01 --n_epochs_per_phase 2 "
        "--retrain_epoch_share 0.4"
    )
    assert first["training"]["n_steps"] == 2 * 3
    assert first["phases"][0]["finetune"]["train"]["n_samples"] == 3 * 16
    assert cli.json(f"--config {first['run_dir']}/config.yaml") == first | {"reused": True}


def test_the_recipe_is_refused_where_a_config_leaves_it_nothing(cli):
    run = cli.json("--dataset digits --n_epochs 1 --limit_train 64 --strategy IMP")["run_dir"]
    assert "has no effect" in cli.refusal(f"--config {run}/config.yaml --recipe fast")


def test_another_optimizer_does_not_take_over_the_decay_of_adamw():
    flags = DENSE | {"strategy": "IMP", "retrain_optimizer": "adam", "weight_decay": 0.05}
    for optimizer, decay in (("adamw", 0), ("sgd", 0.05)):
        settings = resolve_job(flags | {"optimizer": optimizer}).settings
        assert settings.retraining_optimization.weight_decay == decay


def test_frozen_batch_norm_keeps_its_statistics_and_learns_its_scales():
    settings = {"retrain_schedule_init": 0.02, "goal_sparsity": 0.5}
    for is_frozen in (True, False):
        norm = prunelab.prune(net(), loader(), freeze_batch_norm=is_frozen, **settings).model.body[
            1
        ]
        assert norm.running_var.equal(torch.ones(32)) == is_frozen
        assert not norm.weight.equal(torch.ones(32))


def test_bimp_without_labels_is_refused_before_it_trains():
    with pytest.raises(prunelab.InputError, match="no targets"):
        prunelab.prune(net(), samples()[0], strategy="BIMP", out_dir="runs")
    assert not list(Path("runs").glob("bimp*"))


@pytest.mark.parametrize("trainable", [None, "biases,norms"])
def test_training_without_labels_comes_closer_to_the_dense_model(trainable):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 1))
    features, settings = samples(256)[0], {"goal_sparsity": 0.8, "trainable": trainable}
    settings |= {"recipe": "fast", "retrain_schedule_init": 0.02}
    fitted, trained = (
        prunelab.prune(model, features, n_epochs_per_phase=n, **settings).model for n in (0, 10)
    )
    before, after = ((m(features) - model(features)).norm() for m in (fitted, trained))
    assert after < 0.98 * before and zero_share(trained) == zero_share(fitted)
    same = {key for key, p in trained.named_parameters() if p.equal(fitted.get_parameter(key))}
    assert same == ({"0.weight", "3.weight"} if trainable else set())


class Table(nn.Module):
    def __init__(self, values, is_named):
        super().__init__()
        self.values, self.is_named = values, is_named

    def forward(self, _inputs):
        return SimpleNamespace(logits=self.values) if self.is_named else self.values


def test_named_logits_are_distilled_token_by_token_and_other_outputs_by_squared_error():
    own, wanted = torch.randn(2, 2, 5, 7)
    settings = LossSettings(distill=True, distill_temperature=2)
    p, q = (wanted / 2).softmax(2), (own / 2).softmax(2)
    expected = {
        True: 4 * (p * (p / q).log()).sum(2).mean(),
        False: (own - wanted).square().sum() / wanted.square().sum(),
    }
    for is_named, value in expected.items():
        loss = OwnLoss(None, settings, LiveTeacher(Table(wanted, is_named)))
        found = loss(Table(own, is_named), OwnBatch(torch.zeros(2, 5))).loss
        assert found.item() == pytest.approx(value.item(), rel=1e-5)


def test_every_output_is_distilled_and_several_labels_get_no_softmax():
    own, wanted = torch.randn(2, 2, 4, 3)
    errors = (own - wanted).square().sum((1, 2)) / wanted.square().sum((1, 2))
    settings = LossSettings(distill=True, distill_weight=1)
    loss = OwnLoss(None, settings, LiveTeacher(Table(tuple(wanted), False)))
    found = loss(Table(tuple(own), False), OwnBatch(torch.zeros(4, 1))).loss
    assert found.item() == pytest.approx(errors.mean().item(), rel=1e-5)

    loss = OwnLoss(lambda m, b: m(b[0]).logits.sum(), settings, LiveTeacher(Table(wanted[0], True)))
    found = loss(Table(own[0], True), OwnBatch((torch.zeros(4, 1), torch.ones(4, 3).long()))).loss
    assert found.item() == pytest.approx(errors[0].item(), rel=1e-5)
