"""Retraining weights that come without the rates that they were trained with."""

import shutil
from pathlib import Path

import pytest

from strategies.pruning import rate_search
from tests.support.cli import interrupted

OWN = "--dataset digits --strategy IMP --checkpoint own.safetensors"


@pytest.fixture
def _own_weights(trained_once):
    run = trained_once("--dataset digits --preset quick")
    shutil.copy(Path(run["run_dir"], "model.safetensors"), "own.safetensors")
    shutil.rmtree("runs")


@pytest.mark.usefixtures("_own_weights")
def test_an_own_checkpoint_retrains_at_the_best_rate_that_was_tried(cli):
    result = cli.json(OWN)
    (phase,) = result["phases"]
    losses = {trial["rate"]: trial["val_loss"] for trial in phase["rate_search"]["trials"]}
    rate = phase["peak_learning_rate"]
    assert losses[rate] == min(losses.values())
    assert min(losses) < rate < max(losses)
    assert f"peak rate of {rate:g}" in cli.last.err
    assert result["final"]["test"]["accuracy"] > max(0.9, phase["pruned"]["test"]["accuracy"])

    named = cli.json(f"{OWN} --retrain_schedule linear")
    assert named["reused"]
    # The trials leave no trace in the weights, but their work is counted.
    given = cli.json(f"{OWN} --retrain_schedule linear --retrain_schedule_init {rate}")
    assert given["weights_sha256"] == result["weights_sha256"]
    n_images = len(losses) * phase["rate_search"]["steps_per_trial"] * 32
    extra = result["training"]["baseline_flops"] - given["training"]["baseline_flops"]
    assert extra == n_images * 3 * (64 * 512 + 512 * 10)
    assert "comes without them" in cli.refusal(f"{OWN} --retrain_schedule ALLR")


@pytest.mark.usefixtures("_own_weights")
def test_rates_that_diverge_are_passed_over(cli, monkeypatch):
    monkeypatch.setattr(rate_search, "SGD_RATE", 1e3)
    monkeypatch.setattr(rate_search, "EXPONENTS", range(-9, 2))
    result = cli.json(OWN)
    assert result["phases"][0]["peak_learning_rate"] < 2
    assert result["final"]["test"]["accuracy"] > 0.85


@pytest.mark.parametrize("strategy", ["IMP --n_epochs_per_phase 1 --soup 2", "BIMP"])
def test_each_phase_searches_and_a_resume_keeps_the_choice(cli, strategy):
    command = (
        "--dataset digits --limit_train 64 --limit_test 30 --n_epochs 4 --n_phases 2 "
        f"--retrain_schedule cosine --strategy {strategy}"
    )
    unbroken = cli.json(f"{command} --out_dir unbroken")
    while interrupted(cli, command, step=3):
        pass
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]
    assert all(len(phase["rate_search"]["trials"]) >= 3 for phase in unbroken["phases"])


@pytest.mark.parametrize(("above", "chosen"), [(0.3, 0.03), (3.0, 0.01)])
def test_a_rate_at_the_edge_of_breaking_is_not_taken(cli, monkeypatch, above, chosen):
    losses = iter([0.1, 0.2, above])  # at 0.03, 0.01 and 0.1
    monkeypatch.setattr(rate_search, "_loss_on", lambda *_: next(losses))
    flags = "--limit_train 32 --limit_test 10 --n_epochs 1 --retrain_schedule linear"
    result = cli.json(f"--dataset digits --strategy IMP {flags}")
    assert result["phases"][0]["peak_learning_rate"] == chosen
