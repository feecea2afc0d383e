"""Sweeps through submitit's local executor, which signals and requeues as Slurm does."""

import signal
from pathlib import Path

import pytest

from runners.jobs import resolve_job
from runners.sweeps.cluster import ResumableTask
from runners.sweeps.tasks import Task
from runners.trainer import Trainer
from utilities.store.store import Store

SETTINGS = {"dataset": "digits", "n_epochs": 2, "limit_train": 128, "threads": 1}


def test_jobs_run_with_their_source_first(cli, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    Path("grid.yaml").write_text(
        f"settings: {SETTINGS | {'strategy': 'IMP'}}\ngrid: {{retrain_schedule: [FT, LLR]}}"
    )
    runs = cli.json("sweep grid.yaml --executor local --slurm timeout_min=30")["runs"]
    assert [run["accuracy"] for run in runs] == [
        r["accuracy"] for r in cli.json("sweep grid.yaml --out_dir here")["runs"]
    ]
    logs = "".join(path.read_text() for path in Path("runs/.slurm").glob("*.err"))
    assert (logs.count("Starting runs/dense"), logs.count("Waiting")) == (1, 0)
    assert [run["reused"] for run in cli.json("sweep grid.yaml --executor local")["runs"]] == [
        True,
        True,
    ]
    assert "Submitted" not in cli.last.err


def test_an_unknown_parameter_is_refused(cli):
    Path("grid.yaml").write_text(f"settings: {SETTINGS}")
    outcome = cli("sweep grid.yaml --executor local --slurm gpu_per_node=1")
    assert (outcome.code, Store("runs").runs()) == (2, [])
    assert "gpu_per_node" in outcome.err


def test_preemption_and_the_time_limit_save_first_and_lose_no_step(cli, monkeypatch):
    steps, original = [], Trainer._step

    def signalling(self, stage, batch, step):
        steps.append(step)
        for number in {1: [signal.SIGTERM], 5: [signal.SIGUSR2, signal.SIGTERM]}.get(step, []):
            signal.raise_signal(number)
        original(self, stage, batch, step)

    def requeue(*_):
        raise SystemExit

    monkeypatch.setattr(Trainer, "_step", signalling)
    work, task = ResumableTask(), Task("one", (resolve_job(SETTINGS),))
    previous = signal.signal(signal.SIGUSR2, requeue)
    try:
        with pytest.raises(SystemExit):
            work(task)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert steps == list(range(6))
    assert work.checkpoint(task).result().error is None
    assert steps == list(range(8))
    assert Store("runs").runs()[0].finished
