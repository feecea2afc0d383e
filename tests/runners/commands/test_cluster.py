"""Sweeps through submitit's local executor, which signals and requeues as Slurm does."""

import logging
import os
import signal
import time
from pathlib import Path

import pytest
from submitit.core.job_environment import SignalHandler
from submitit.helpers import DelayedSubmission

from runners.loop.trainer import Trainer
from runners.resolve.jobs import resolve_job
from runners.sweeps.assignments import Assignment
from runners.sweeps.executors import ResumableAssignment
from utilities.store import Store

SETTINGS = {"dataset": "digits", "n_epochs": 2, "limit_train": 128, "threads": 1}


@pytest.mark.drill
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


def test_finished_runs_are_not_submitted(cli):
    Path("grid.yaml").write_text(f"settings: {SETTINGS | {'strategy': 'IMP'}}")
    cli.json("sweep grid.yaml")
    assert [run["reused"] for run in cli.json("sweep grid.yaml --executor local")["runs"]] == [True]
    assert not Path("runs/.slurm").exists()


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
    work, task = ResumableAssignment(), Assignment("one", (resolve_job(SETTINGS),))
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


@pytest.fixture
def slurm(monkeypatch):
    """Stand-ins for Slurm's commands. `sbatch` keeps the script, and then fails."""
    Path("bin").mkdir()
    scripts = {"srun": "", "sbatch": 'cp "$1" job.sh; exit 1'}
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    Path("grid.yaml").write_text(f"settings: {SETTINGS}\nseeds: [0, 1]")


@pytest.mark.parametrize(
    ("given", "minutes"),
    [
        ("slurm_time=1:30:00", 90),
        ("timeout_min=1:30:00", 90),
        ("slurm_time=2-00:00:00", 2880),
        ("slurm_time=1-12", 2160),
        ("slurm_time=1-0:30", 1470),
        ("slurm_time=30:01", 31),
        ("slurm_time=45", 45),
        ("slurm_additional_parameters={qos: high, time: 1:30:00}", 90),
    ],
)
@pytest.mark.usefixtures("slurm")
def test_a_time_limit_in_any_form_lets_submitit_requeue(cli, given, minutes):
    assert "did not take" in cli(f"sweep grid.yaml --executor slurm --slurm '{given}'").err
    assert f"#SBATCH --time={minutes}\n" in Path("job.sh").read_text()
    job = DelayedSubmission.load(next(Path("runs/.slurm").glob("*.pkl")))
    handler = SignalHandler.__new__(SignalHandler)
    handler._delayed, handler._logger = job, logging.getLogger("test")
    for seconds, is_over in ((1, False), (60 * minutes - 300, True)):
        handler._start_time = time.time() - seconds
        assert handler.has_timed_out() == is_over


@pytest.mark.parametrize(
    ("given", "part"),
    [
        ("slurm_time=90min", "HH:MM:SS"),
        ("slurm_time=0", "above 0"),
        ("slurm_time=1:00:00 --slurm timeout_min=90", "different time limits"),
        ("slurm_additional_parameters=qos", "takes a mapping"),
    ],
)
def test_a_bad_time_limit_is_refused(cli, given, part):
    assert part in cli.refusal(f"sweep grid.yaml --executor slurm --slurm {given}")
