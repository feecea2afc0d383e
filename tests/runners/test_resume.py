"""Real signals, sent to real processes at chosen points."""

import signal
from pathlib import Path

import pytest
import torch

from tests.support.cli import run_until_signal, snapshots, without_timings
from tests.support.residual import RESIDUAL
from utilities.store import Store

STEP = "runners.loop.trainer:Trainer._step"
# Four steps an epoch: 8 of dense training, then 2 phases of 8.
SIZE = "--dataset digits --limit_train 128 --limit_test 30 --n_epochs 2"
COMMAND = f"{SIZE} --strategy IMP --n_phases 2 --n_epochs_per_phase 2"
EVERY_STEP = "--checkpoint_minutes 0"


def assert_same_run(resumed, unbroken):
    assert not resumed["reused"]
    for key in ("weights_sha256", "trained", "phases", "final"):
        assert without_timings(resumed[key]) == without_timings(unbroken[key])
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))


@pytest.mark.parametrize(
    ("method", "call", "flags", "notice"),
    [
        (STEP, 7, "--arch SimpleCNN", "training after 4 steps"),
        (STEP, 7, f"--arch {RESIDUAL} {EVERY_STEP}", "training after 6 steps"),
        ("strategies.pruning.masks:Masks.zero_momentum", 1, "", "Resuming"),
        ("strategies.pruning.masks:Masks.zero_momentum", 2, "", "phase 1 after 8 steps"),
        (STEP, 23, f"--arch {RESIDUAL} {EVERY_STEP}", "phase 2 after 6 steps"),
        ("runners.loop.trainer:Trainer._end_epoch", 3, EVERY_STEP, "phase 1 after 4 steps"),
        ("utilities.store:Run.write_snapshots", 6, "", "phase 1 after 4 steps"),
        ("utilities.store:Run.finish", 2, "", "phase 2 after 8 steps"),
    ],
)
def test_a_killed_run_resumes_to_the_unbroken_one(cli, method, call, flags, notice):
    command = f"{COMMAND} {flags}"
    assert run_until_signal(command, method, call, signal.SIGKILL) == -signal.SIGKILL
    resumed = cli.json(command)
    assert notice in cli.last.err
    assert_same_run(resumed, cli.json(f"{command} --out_dir unbroken"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_and_loses_none(cli, number):
    assert run_until_signal(COMMAND, STEP, 15, number) == 128 + number
    resumed = cli.json(COMMAND)
    assert "phase 1 after 7 steps" in cli.last.err
    assert_same_run(resumed, cli.json(f"{COMMAND} --out_dir unbroken"))


def test_a_truncated_checkpoint_falls_back_to_the_one_before(cli):
    run_until_signal(COMMAND, STEP, 15, signal.SIGTERM)
    (path,) = Path("runs").rglob("checkpoint.pt")
    path.write_bytes(path.read_bytes()[:1000])
    resumed = cli.json(COMMAND)
    assert "is damaged" in cli.last.err
    assert "phase 1 after 4 steps" in cli.last.err
    assert_same_run(resumed, cli.json(f"{COMMAND} --out_dir unbroken"))


def test_a_resumed_run_keeps_its_thread_count(cli):
    run_until_signal(f"{SIZE} --threads 1", STEP, 5, signal.SIGTERM)
    assert cli.json(f"{SIZE} --threads 2")["config"]["threads"] == 1 == torch.get_num_threads()


@pytest.mark.parametrize("flags", ["", EVERY_STEP])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli, flags):
    outcome = cli(f"{SIZE} --learning_rate '(Constant, 1e12)' {flags}")
    assert outcome.code == 1
    assert "not finite" in outcome.err
    (run,) = Store("runs").runs()
    assert not run.finished
    weights = run.load_checkpoint()["training"]["module"]
    assert all(tensor.isfinite().all() for tensor in weights.values())
