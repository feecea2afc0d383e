import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.benchmarks import speed
from tests.support import ROOT

EXPERIMENTS = ROOT / "experiments"
GRIDS = sorted((EXPERIMENTS / "grids").glob("*.yaml"))


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.stem)
def test_every_grid_is_valid_and_has_its_script(cli, grid):
    Path("data/checkpoints").mkdir(parents=True)
    for name in ("resnet20-12fca82f.th", "resnet56-4bfd9763.th"):
        Path("data/checkpoints", name).touch()
    assert cli.json(f"sweep {grid} --dry_run")["runs"]
    script = EXPERIMENTS / f"{grid.stem}.sh"
    assert re.search(rf"(run_grid |grids/){grid.stem}\b", script.read_text())
    assert os.access(script, os.X_OK)


def test_the_smallest_script_runs_from_any_directory_to_its_report():
    command = [
        EXPERIMENTS / "schedules_digits.sh",
        "--out_dir",
        "a store",
        "--goal_sparsity",
        "0.98",
    ]
    process = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    with Path("reports/schedules_digits/results.csv").open() as file:
        accuracy = {row["method"]: float(row["test_accuracy_mean"]) for row in csv.DictReader(file)}
    assert accuracy["Dense"] > accuracy["IMP (ALLR)"] > accuracy["IMP (FT)"] + 0.1
    assert len(list(Path("a store").glob("*/result.json"))) == 9


@pytest.mark.parametrize("strategy", ["Dense", "IMP", "GSM", "LC", "DNW"])
def test_both_sides_of_the_benchmark_learn_alike(strategy):
    case = {"dataset": "digits", "strategy": strategy, "n_epochs": 6, "goal_sparsity": 0.7}
    baseline = speed.plain_trial(case, speed.train_source(case)).accuracy
    ours = speed.own_trial(case).accuracy
    assert min(baseline, ours) > 0.88
    assert baseline == pytest.approx(ours, abs=0.04)
