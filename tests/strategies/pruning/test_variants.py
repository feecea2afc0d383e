"""BIMP, other sources than Dense, the two controls and the training cost."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from strategies.registry import STRATEGIES
from strategies.settings import ScratchSettings
from tests.support.each_strategy import PRETRAINING
from utilities.store import Run

DENSE = "--dataset digits --limit_train 200 --n_epochs 3"
IMP = f"{DENSE} --strategy IMP"
N_WEIGHTS, N_IMAGES = 37_888, 200
FROM_SCRATCH = [n for n, s in STRATEGIES.items() if issubclass(s.settings_class, ScratchSettings)]


def run_of(result):
    return Run(Path(result["run_dir"]))


def test_bimp_is_linear_dense_training_and_then_imp(cli):
    bimp = cli.json("--dataset digits --strategy BIMP --n_epochs 7 --n_epochs_dense 2 --n_phases 2")
    imp = cli.json(
        "--dataset digits --strategy IMP --n_epochs 2 --learning_rate '(Linear, 0.1)' "
        "--n_phases 2 --n_epochs_to_split 5"
    )
    assert bimp["weights_sha256"] == imp["weights_sha256"]
    assert [len(rates) // 41 for rates in run_of(bimp).stage_rates().values()] == [2, 2, 3]
    assert bimp["training"]["n_epochs"] == 7


@pytest.mark.parametrize("source", [name for name in FROM_SCRATCH if name not in PRETRAINING])
def test_imp_starts_from_any_classifier_that_trains_from_scratch(cli, source):
    trained = cli.json(f"{DENSE} --strategy {source}")
    result = cli.json(f"{IMP} --use_pretrained {source.lower()}")
    assert run_of(result).source_run().name == run_of(trained).name
    assert result["trained"]["test"]["loss"] == trained["final"]["test"]["loss"]
    assert result["final"]["n_zero_weights"] == max(
        round(0.9 * N_WEIGHTS), trained["final"]["n_zero_weights"]
    )


def test_the_sources_own_settings_reach_it_and_the_record(cli):
    result = cli.json(f"{IMP} --use_pretrained GMP --allow_recovering")
    assert run_of(result).source_run().config()["allow_recovering"] is True
    assert cli.json(f"--config {result['run_dir']}/config.yaml")["reused"]
    assert cli.json(f"verify {result['run_dir']}")["identical"]


def test_random_masks_ignore_magnitude_and_shuffled_ones_keep_each_layers_count(cli):
    command = "--dataset digits --n_epochs 3 --strategy IMP --n_epochs_per_phase 0"
    results = {
        name: cli.json(f"{command} --criterion {name}")["final"]
        for name in ("magnitude", "random", "shuffled")
    }
    assert {final["n_zero_weights"] for final in results.values()} == {round(0.9 * N_WEIGHTS)}
    assert results["shuffled"]["layer_sparsity"] == results["magnitude"]["layer_sparsity"]
    assert results["random"]["layer_sparsity"] == pytest.approx({"fc1": 0.9, "fc2": 0.9}, abs=0.015)
    for control in ("random", "shuffled"):
        assert (
            results[control]["distance_to_origin"]
            < 0.6 * results["magnitude"]["distance_to_origin"]
        )


@pytest.mark.parametrize("epoch", [0, 1])
def test_rewinding_puts_early_weights_under_the_trained_mask(cli, epoch):
    constant = "--learning_rate '(Constant, 0.05)'"
    command = f"{IMP} {constant} --n_epochs_per_phase 0"
    plain, rewound = (
        run_of(cli.json(command)),
        run_of(cli.json(f"{command} --rewind_epoch {epoch}")),
    )
    short = run_of(cli.json(f"{DENSE} --n_epochs 1 {constant}"))
    early = short.weights() if epoch else load_file(short.path / "initial.safetensors")
    expected = {key: tensor * plain.masks().get(key, 1) for key, tensor in early.items()}
    torch.testing.assert_close(rewound.weights(), expected, atol=0, rtol=0)


def test_rewinding_to_an_epoch_that_was_not_kept_is_refused(cli):
    source = cli.json(DENSE)["run_dir"]
    assert "--keep_epochs [2]" in cli.refusal(
        f"--strategy IMP --checkpoint {source} --rewind_epoch 2"
    )


@pytest.mark.parametrize(
    ("flags", "dense_passes", "sparse_passes"),
    [
        ("--strategy Dense", 9, 0),
        ("--strategy IMP", 0, 3),
        ("--strategy DNW", 3, 6),
        ("--strategy GSM", 9, 0),
        ("--strategy BIMP --n_phases 1", 3, 6),
    ],
)
def test_training_flops(cli, flags, dense_passes, sparse_passes):
    cost = cli.json(f"{DENSE} {flags}")["training"]
    n_kept = N_WEIGHTS - round(0.9 * N_WEIGHTS)
    assert cost["nonzero_flops"] == N_IMAGES * (dense_passes * N_WEIGHTS + sparse_passes * n_kept)
    assert cost["baseline_flops"] == N_IMAGES * (dense_passes + sparse_passes) * N_WEIGHTS


def test_imps_phases_do_not_reach_a_bimp_source(cli):
    result = cli.json(f"{IMP} --n_epochs 5 --use_pretrained BIMP --retrain_schedule FT")
    source = run_of(result).source_run().config()
    assert (source["n_phases"], source["retrain_schedule"]) == (3, "ALLR")
    assert cli.json(f"--config {result['run_dir']}/config.yaml")["reused"]
