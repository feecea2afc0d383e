import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from utilities.store import Store

GRID = """
settings: {dataset: digits, n_epochs: 2, limit_train: 100, threads: 1}
grid: {goal_sparsity: [0.5, 0.9]}
cases:
  - {strategy: IMP, grid: {retrain_schedule: [FT, ALLR]}}
  - {strategy: GMP, goal_sparsity: 0.7, allow-recovering: true}
seeds: [0, 1]
"""


def write(text):
    Path("grid.yaml").write_text(text)


def configs(cli, flags=""):
    return [run["config"] for run in cli.json(f"sweep grid.yaml --dry_run {flags}")["runs"]]


def hashes(store):
    return {run.name: run.result()["weights_sha256"] for run in Store(store).runs()}


def test_a_dry_run_lists_runs_sources_and_epochs_and_writes_nothing(cli):
    write(GRID)
    found = [
        (c["strategy"], c["goal_sparsity"], c.get("retrain_schedule"), c["seed"])
        for c in configs(cli)
    ]
    expected = [
        ("IMP", goal, name, s) for goal in (0.5, 0.9) for name in ("FT", "ALLR") for s in (0, 1)
    ]
    expected += [
        (name, goal, None, s) for name, goal in (("Dense", None), ("GMP", 0.7)) for s in (0, 1)
    ]
    assert sorted(found, key=str) == sorted(expected, key=str)
    assert cli("sweep grid.yaml --dry_run").out.splitlines()[-2] == "12 runs, 16 epochs."
    assert not Path("runs").exists()


def test_flags_override_the_grid_where_they_apply(cli):
    write(GRID)
    found = configs(cli, "--seed 5 --retrain_schedule LLR --goal_sparsity 0.8")
    assert [(c["strategy"], c.get("retrain_schedule"), c["seed"]) for c in found] == [
        ("Dense", None, 5),
        ("IMP", "LLR", 5),
        ("GMP", None, 5),
    ]
    assert "uses --penalty" in cli.refusal("sweep grid.yaml --penalty 1")


def test_a_wandb_sweep_file(cli):
    write("""
        program: main.py
        method: grid
        metric: {name: final.test.accuracy, goal: maximize}
        parameters:
          dataset: {value: digits}
          n_phases: {value: null}
          weight_decay: {values: [1e-4, None]}
          run_id: {min: 1, max: 2}
    """)
    assert [(c["weight_decay"], c["seed"]) for c in configs(cli)] == [
        (1e-4, 1),
        (1e-4, 2),
        (0, 1),
        (0, 2),
    ]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        (GRID.replace("0.9]", "1.9]"), "goal_sparsity=1.9"),
        (GRID.replace("seeds", "seed"), "Did you mean seeds?"),
        (GRID.replace("n_epochs", "epochs"), "Here that is n_epochs"),
        (GRID.replace("[0.5, 0.9]", "0.5"), "Expected a list"),
        (GRID.replace("threads: 1", "goal_sparsity: 0.1"), "both fixed and varied"),
        (GRID.replace("threads: 1", "seed: 1"), "both `seeds`"),
        (GRID.replace("GMP,", "GMP, aim: true,"), "GMP has no knob"),
        (GRID.replace("FT, ALLR]", "LRW], n_epochs_per_phase: [3]"), "at most 2"),
        ("method: bayes\nparameters: {seed: {value: 1}}", "only a grid"),
        ("parameters: {momentum: {min: 0.1, max: 0.9}}", "whole `min`"),
        ("parameters: {seed: {min: 0, max: 999}, n_epochs: {min: 1, max: 999}}", "100,000 runs"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(cli, text, part):
    write(text)
    assert part in cli.refusal("sweep grid.yaml")


def test_a_failed_run_stops_no_other_and_a_second_call_does_only_what_is_missing(cli):
    write("""
        settings: {dataset: digits, n_epochs: 1}
        grid: {learning_rate: ["(Constant, 1e12)", "(Constant, 0.1)"]}
    """)
    for flags, reused in (("--seed 0", [False]), ("", [True])):
        outcome = cli(f"sweep grid.yaml --json {flags}")
        printed = json.loads(outcome.out)
        assert outcome.code == 1
        assert [run["reused"] for run in printed["runs"]] == reused
        assert ["not finite" in failed["error"] for failed in printed["failed"]] == [True]


def test_a_shared_source_is_trained_once(cli):
    write(GRID)
    assert len(cli.json("sweep grid.yaml --seed 0 --limit_test 10")["runs"]) == 5
    assert cli.last.err.count("Starting runs/dense") == 1


@pytest.mark.drill
def test_workers_survive_a_kill_and_a_stop_and_give_the_serial_result(cli):
    write(GRID)
    cli.json("sweep grid.yaml --out_dir serial")
    assert cli.last.err.count("Starting serial/dense") == 2

    command = [sys.executable, ROOT / "main.py", "sweep", "grid.yaml", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = iter(process.stderr)
        next(line for line in lines if "Starting" in line)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        workers = [
            pid for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        os.kill(int(workers[0]), signal.SIGKILL)
        assert "code -9" in next(line for line in lines if "failed" in line)
        next(line for line in lines if line.startswith("[") and "sparsity" in line)
        process.terminate()
        process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)

    cli.json("sweep grid.yaml --jobs 2")
    assert hashes("runs") == hashes("serial")
    assert len(hashes("runs")) == 12


def test_a_dry_run_on_a_folder_needs_no_images(cli):
    Path("grid.yaml").write_text(
        "settings: {dataset: folder, data_dir: absent, arch: Simple, n_epochs: 2}\n"
        "grid: {strategy: [Dense, GSM]}\n"
    )
    assert cli.json("sweep grid.yaml --dry_run")["n_epochs"] == 4
