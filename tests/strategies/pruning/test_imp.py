from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from strategies.pruning.imp import IMP
from tests.support.cli import snapshots
from utilities.store import Run

DENSE = "--dataset digits --n_epochs 3"
BASE = f"{DENSE} --strategy IMP"
N_WEIGHTS = 64 * 512 + 512 * 10


@pytest.fixture(autouse=True)
def _with_source(trained_once):
    trained_once(DENSE)


def weights(result):
    return load_file(Path(result["run_dir"]) / "model.safetensors")


def n_zero(result):
    return sum(int((v == 0).sum()) for k, v in weights(result).items() if k.endswith("weight"))


@pytest.mark.parametrize(
    ("budget", "epochs"),
    [
        ("", [1]),
        ("--n_phases 3", [1, 1, 1]),
        ("--n_phases 2 --n_epochs_per_phase 2", [2, 2]),
        ("--n_phases 3 --n_epochs_to_split 5", [1, 1, 3]),
        ("--n_phases 3 --n_epochs_to_split 2", [0, 0, 2]),
        ("--n_epochs_per_phase 0", [0]),
    ],
)
def test_budgets_and_the_exact_count(cli, budget, epochs):
    result = cli.json(f"{BASE} --goal_sparsity 0.937 {budget}")
    assert [phase["n_epochs"] for phase in result["phases"]] == epochs
    assert n_zero(result) == round(0.937 * N_WEIGHTS)
    for number, phase in enumerate(result["phases"], 1):
        kept = 0.063 ** (number / len(epochs))
        assert phase["pruned"]["n_zero_weights"] == round((1 - kept) * N_WEIGHTS)
    retraining = [line for line in snapshots(result) if "finetune.train.loss" in line]
    assert len(retraining) == sum(epochs)
    assert ["finetune.test.loss" in line for line in retraining] == [
        line is retraining[-1] for line in retraining
    ]


@pytest.mark.parametrize("arch", ["Simple", "ResNet20"])
def test_pruned_weights_are_zero_after_every_step(cli, monkeypatch, arch):
    counts = []

    def count(self, step):
        pairs = list(self.pattern.masks.pairs())
        assert not any(weight[mask == 0].any() for weight, mask in pairs)
        counts.append(sum(int((weight == 0).sum()) for weight, _ in pairs))

    monkeypatch.setattr(IMP, "after_step", count)
    result = cli.json(
        f"{BASE} --arch {arch} --limit_train 128 --limit_test 20 --n_phases 2 --goal_sparsity 0.75"
    )
    total = result["final"]["n_prunable_weights"]
    assert counts == [round(0.5 * total)] * 4 + [round(0.75 * total)] * 4


def test_pruning_removes_the_globally_smallest_weights_and_nothing_else(cli):
    dense = weights(cli.json(DENSE))
    result = cli.json(f"{BASE} --n_epochs_per_phase 0")
    magnitudes = torch.cat([dense["fc1.weight"].flatten(), dense["fc2.weight"].flatten()]).abs()
    threshold = magnitudes.sort().values[round(0.9 * N_WEIGHTS) - 1]
    expected = {k: v * (v.abs() > threshold) if "weight" in k else v for k, v in dense.items()}
    torch.testing.assert_close(weights(result), expected, atol=0, rtol=0)

    drop = float(magnitudes[magnitudes <= threshold].norm())
    norm = float(torch.cat([tensor.flatten() for tensor in dense.values()]).norm())
    pruned, trained = result["pruned"], result["trained"]
    assert pruned["norm_drop"] == pytest.approx(drop, rel=1e-5)
    assert pruned["relative_norm_drop"] == pytest.approx(drop / norm, rel=1e-5)
    stability = pruned["test"]["accuracy"] / trained["test"]["accuracy"]
    assert pruned["pruning_stability"] == pytest.approx(stability)
    assert pruned["pruning_instability"] == pytest.approx(1 - stability)
    factor = pruned["train"]["loss"] / trained["train"]["loss"] - 1
    assert pruned["relative_train_loss_increase_factor"] == pytest.approx(factor)


@pytest.mark.parametrize(
    ("schedule", "first", "peak"),
    [
        ("FT", 0.001, 0.001),
        ("lrw", 0.01, 0.01),
        *((name, 0, 0.1) for name in ("SLR", "CLR", "LLR")),
        *(
            (f"{name} --retrain_schedule_init 0.03 --retrain_schedule_warmup 0", 0.03, 0.03)
            for name in ("constant", "stepped", "Cosine", "linear")
        ),
    ],
)
def test_each_schedule_reaches_the_stored_rates(cli, schedule, first, peak):
    result = cli.json(f"{BASE} --retrain_schedule {schedule}")
    rates = Run(Path(result["run_dir"])).stage_rates()["phase 1"]
    assert (len(rates), rates[0], max(rates)) == pytest.approx((41, first, peak))


def test_a_pruned_source_keeps_its_masks_and_its_history(cli):
    first = cli.json(f"{BASE} --goal_sparsity 0.8")
    second = cli.json(
        f"--strategy IMP --checkpoint {first['run_dir']} --goal_sparsity 0.95 --n_phases 2"
    )
    assert [p["pruned"]["modular_sparsity"] for p in second["phases"]] == pytest.approx(
        [0.9, 0.95], abs=1e-4
    )
    assert not weights(second)["fc1.weight"][weights(first)["fc1.weight"] == 0].any()
    assert Run(Path(second["run_dir"])).history().n_epochs == 3

    lower = cli.json(f"--strategy IMP --checkpoint {first['run_dir']} --goal_sparsity 0.5")
    assert n_zero(lower) == n_zero(first)
    assert "past --goal_sparsity" in cli.last.err


def test_zero_sparsity_and_zero_momentum_run(cli):
    result = cli.json(f"{BASE} --goal_sparsity 0 --momentum 0")
    assert n_zero(result) == 0
    assert result["phases"][0]["peak_learning_rate"] == pytest.approx(0.1 / 3)


def test_an_emptied_layer_is_named(cli):
    result = cli.json(f"{BASE} --goal_sparsity 0.9999 --n_epochs_per_phase 0")
    assert result["final"]["layer_sparsity"]["fc1"] == 1
    assert cli.last.err.count("Warning: Pruning has emptied fc1") == 1
