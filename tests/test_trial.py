"""The trial of claim 2: equal tuning, a choice by validation, and new seeds for the winners."""

import csv
from pathlib import Path

import pytest
import yaml

from experiments.paper import trial
from runners.sweeps.grids import read_grid
from tests.support import ROOT
from utilities.errors import InputError
from utilities.files import write_json
from utilities.store import Store

GRID = """
settings: {dataset: digits, limit_train: 64, limit_test: 20, n_epochs: 4, goal_sparsity: 0.5}
seeds: [3]
cases:
  - {strategy: BIMP, grid: {n_epochs_dense: [1, 2]}}
  - {strategy: GMP, grid: {pruning_interval: [1, 2]}}
"""


def tried(grid):
    Path("small.yaml").write_text(grid)
    with pytest.raises(SystemExit) as stop:
        trial.main(["small.yaml"])
    return stop.value.code, Path("reports/small/verdicts.md").read_text()


def test_each_method_has_eight_candidates_on_a_seed_that_is_not_judged():
    grid = ROOT / "experiments/paper/methods_trial.yaml"
    counts = {name: len(own) for name, own in trial.read_candidates(grid).items()}
    assert counts == dict.fromkeys(("BIMP", "GMP", "DPF", "CS"), 8)
    assert {int(seed) for point in read_grid(grid) for seed in point.seeds}.isdisjoint(trial.SEEDS)
    with pytest.raises(InputError, match="has 2 for BIMP, 2 for GMP, 1 for DPF"):
        tried(GRID + "  - {strategy: DPF}")


@pytest.mark.usefixtures("no_figures")
def test_validation_chooses_and_only_the_tuned_rivals_are_judged(cli):
    Path("small.yaml").write_text(GRID)
    cli.json("sweep small.yaml")
    for run in Store("runs").runs():
        result = run.result()
        wins = 2 in (
            result["config"].get("n_epochs_dense"),
            result["config"].get("pruning_interval"),
        )
        final = result["final"]
        final["val"]["accuracy"], final["test"]["accuracy"] = (0.6, 0.1) if wins else (0.5, 0.9)
        write_json(run.path / "result.json", result)

    code, verdicts = tried(GRID)
    assert yaml.safe_load(Path("reports/small/chosen.yaml").read_text())["cases"][:2] == [
        {"strategy": "BIMP", "n_epochs_dense": 2},
        {"strategy": "GMP", "pruning_interval": 2},
    ]
    assert code == 0 and "Against GMP, claim 2" in verdicts and "RigL" not in verdicts
    with Path("reports/small/paired.csv").open() as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    assert {name: row["n"] for name, row in rows.items()} == dict.fromkeys(
        ("Dense", "GMP", "RigL (erk)"), "3"
    )
    lead = float(verdicts.partition("| GMP | 50% | 4 | 3 |")[2].split()[0])
    assert lead == pytest.approx(-100 * float(rows["GMP"]["difference"]), abs=0.01)
    assert len(Store("runs").runs()) == 4 + 4 * 3

    diverging = '  - {strategy: DPF, grid: {learning_rate: ["(Constant, 1e30)", "(Linear, 1e30)"]}}'
    code, verdicts = tried(GRID + diverging)
    assert code == 1 and "2 tuning runs failed" in verdicts
    assert "open" in verdicts.partition("Against GMP, DPF, claim 2")[2]
