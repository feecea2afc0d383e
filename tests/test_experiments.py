import csv
import importlib.util
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from experiments.benchmarks import speed
from experiments.benchmarks.baseline import Images, PlainRun
from runners.resolve.jobs import resolve_job
from runners.sweeps import dry_run
from tests.support import ROOT
from tests.support.drills import drill
from utilities.data.loading import load_data

EXPERIMENTS = ROOT / "experiments"
GRIDS = sorted(EXPERIMENTS.glob("*/*.yaml"))
LARGE_GRIDS = ("schedules_cifar10", "schedules_cifar100", "schedules_imagenet")
SCRIPTS = sorted(EXPERIMENTS.glob("*/*.sh"))


@pytest.mark.parametrize(
    "grid",
    [drill(grid) if grid.stem in LARGE_GRIDS else grid for grid in GRIDS],
    ids=lambda grid: grid.stem,
)
def test_every_grid_is_valid_and_has_its_script(cli, grid, monkeypatch):
    monkeypatch.setattr(dry_run, "_seconds_per_image", lambda *_: 1.0)
    Path("data/checkpoints").mkdir(parents=True)
    for name in ("resnet20-12fca82f.th", "resnet56-4bfd9763.th"):
        Path("data/checkpoints", name).touch()
    assert cli.json(f"sweep {grid} --dry_run")["runs"]
    assert re.search(
        rf"run_grid {grid.stem}\b|{grid.stem}\.yaml", grid.with_suffix(".sh").read_text()
    )


def test_a_name_leads_to_one_grid_and_the_index_lists_every_folder():
    assert len({grid.name for grid in GRIDS}) == len(GRIDS)
    assert all(os.access(script, os.X_OK) for script in SCRIPTS)
    index = (EXPERIMENTS / "README.md").read_text()
    assert [script for script in SCRIPTS if f"`{script.parent.name}/`" not in index] == []


def first_python_call(script, *flags):
    """The arguments with which a script first calls Python. A stand-in ends the script there."""
    python = Path("python").absolute()
    python.write_text(
        '#!/bin/sh\n[ "$1" = -c ] || [ -e call ] || printf "%s\\n" "$@" > call\nexit 9\n'
    )
    python.chmod(0o755)
    Path("call").unlink(missing_ok=True)
    subprocess.run([script, *flags], env=os.environ | {"PYTHON": str(python)}, capture_output=True)
    return Path("call").read_text().splitlines()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_runs_from_any_directory(script):
    name, call = script.stem, first_python_call(script, "--data_dir", "my data")
    assert "my data" in call
    if call[0] == "-m":
        assert importlib.util.find_spec(call[1])
    else:
        assert Path(call[0]).samefile(ROOT / "main.py")
    assert all(Path(word).is_file() for word in call if word.endswith(".yaml"))
    if "sweep" in call:
        assert (Path(call[2]).stem, call[3:5]) == (name, ["--report", f"reports/{name}"])


def test_a_script_says_so_if_python_lacks_the_packages():
    shutil.copytree(EXPERIMENTS, "experiments", ignore=shutil.ignore_patterns("results"))
    Path("python3").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    Path("python3").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.defpath}"}
    done = subprocess.run(
        ["experiments/paper/review.sh", "1"], env=environment, capture_output=True
    )
    assert done.returncode == 2 and b"make install" in done.stderr


@pytest.mark.drill
def test_the_smallest_script_runs_from_any_directory_to_its_report():
    command = [
        EXPERIMENTS / "paper/schedules_digits.sh",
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
@pytest.mark.drill
def test_both_sides_of_the_benchmark_learn_alike(strategy):
    case = {"dataset": "digits", "strategy": strategy, "n_epochs": 6, "goal_sparsity": 0.7}
    baseline = speed.plain_trial(case, speed.train_source(case)).accuracy
    ours = speed.own_trial(case).accuracy
    assert min(baseline, ours) > 0.88
    assert baseline == pytest.approx(ours, abs=0.04)


@pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes)")
def test_the_gpu_baseline_forks_its_loader_workers_in_a_spawned_process(monkeypatch):
    settings, cpu = resolve_job({"dataset": "digits"}).settings, torch.device("cpu")
    run = PlainRun(settings, load_data(settings.data, cpu), cpu)
    run.device = torch.device("cuda")
    # Only a forked worker sees this patch. A spawned one imports everything again.
    monkeypatch.setattr(Images, "__getitem__", lambda *_: -1)
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        batch = next(iter(run._loader(run.data.val)))
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert list(batch) == [-1] * settings.data.batch_size
