"""What a machine may do to a run: each fault has a clear message, and loses nothing finished."""

import ctypes
import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from experiments.reliability import kills
from tests.support.cli import run_until_signal, start_with_signal
from tests.support.drills import drill
from utilities.store import Store

DENSE = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 2"
IMP = f"{DENSE} --strategy IMP"
STEP = "runners.loop.trainer:Trainer._step"
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def files_of(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def disk_full_after(n_writes):
    counter = itertools.count(1)

    def fsync(_descriptor):
        if next(counter) > n_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return mock.patch("os.fsync", fsync)


@pytest.mark.parametrize("case", ["sweep", "Dense", "DST", "OFB"])
@pytest.mark.drill
def test_a_kill_at_a_random_moment_changes_nothing(tmp_path, case):
    (trial,) = kills.trials([case], n_kills=1, seed=len(case), directory=tmp_path)
    assert trial.is_identical, trial


@pytest.mark.parametrize("stride", [5, drill(1)])
def test_the_disk_may_fill_up_at_any_write(cli, stride):
    expected = cli.json(f"{IMP} --out_dir unbroken")["weights_sha256"]
    for n_writes in itertools.count(step=stride):
        command = f"{IMP} --out_dir store{n_writes}"
        with disk_full_after(n_writes):
            outcome = cli(command)
        if outcome.code == 0:
            break
        assert outcome.code == 1
        assert f"Error: Could not write store{n_writes}/" in outcome.err
        assert "No space left on device" in outcome.err
        assert not list(Path().rglob("*.partial"))
        assert cli.json(command)["weights_sha256"] == expected
    assert n_writes > 20


def test_trying_again_on_a_full_disk_keeps_the_newest_checkpoint(cli):
    run_until_signal(DENSE, STEP, 3, signal.SIGTERM)
    for _ in range(4):
        with disk_full_after(2):  # the provenance and the metrics
            assert "checkpoint.pt: No space" in cli(f"{DENSE} --checkpoint_minutes 0").err
    assert cli.json(DENSE)
    assert "after 3 steps" in cli.last.err


def test_a_write_that_the_system_cuts_short_leaves_the_old_export(cli):
    run = cli.json(DENSE)["run_dir"]
    Path("small.pt").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        outcome = cli(f"export {run} --output small.pt --force --no_latency")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.code, Path("small.pt").read_text()) == (1, "old")
    assert "Could not write small.pt: File too large" in outcome.err


@pytest.mark.drill
def test_a_read_only_store_serves_what_it_has_and_refuses_the_rest(cli):
    run = cli.json(IMP)["run_dir"]
    run_until_signal(f"{DENSE} --seed 1", STEP, 3, signal.SIGTERM)
    before = files_of("runs")
    reading = [IMP, "runs", f"evaluate --checkpoint {run}", f"verify {run}"]
    reading += [f"--strategy IMP --checkpoint {run} --out_dir other"]
    writing = [f"{DENSE} --seed 1", f"{DENSE} --seed 2", f"{IMP} --force"]
    script = "import main, sys; print([main.main(command.split()) for command in sys.argv[1:]])"

    def bind_root_to_permissions():
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)

    subprocess.run(["chmod", "-R", "a-w", "runs"], check=True)
    process = subprocess.run(
        [sys.executable, "-c", script, *reading, *writing],
        preexec_fn=bind_root_to_permissions,
        capture_output=True,
        text=True,
    )
    subprocess.run(["chmod", "-R", "u+w", "runs"], check=True)
    assert process.stdout.splitlines()[-1] == str([0] * len(reading) + [2] * len(writing))
    assert process.stderr.count("Cannot write to the store runs (Permission denied)") == 3
    assert files_of("runs") == before


@pytest.mark.parametrize("n_damaged", [1, 2, 3])
def test_a_flipped_bit_in_a_checkpoint_is_noticed(cli, n_damaged):
    command = f"{DENSE} --checkpoint_minutes 0"
    run_until_signal(command, STEP, 3, signal.SIGTERM)
    (run,) = Store("runs").runs()
    for path in run.checkpoints[:n_damaged]:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    resumed = cli.json(command)
    assert cli.last.err.count("is damaged") == n_damaged
    assert ("Going on" in cli.last.err) == (n_damaged < 3)
    assert resumed["weights_sha256"] == cli.json(f"{DENSE} --out_dir other")["weights_sha256"]
    assert not list(run.path.glob("checkpoint*"))


def test_a_live_process_keeps_others_off_and_a_dead_ones_lock_is_stale(cli):
    process = start_with_signal(DENSE, STEP, 3, signal.SIGSTOP)
    try:
        # The second checkpoint is the last thing that it writes.
        while process.is_alive() and len(list(Path("runs").glob("*/checkpoint*.pt"))) < 2:
            process.join(0.02)
        before = files_of("runs")
        for flags in ("", "--force"):
            assert "Another process is working on" in cli.refusal(f"{DENSE} {flags}")
        assert cli.json("runs")["runs"][0]["state"] == "running"
        assert files_of("runs") == before
    finally:
        process.kill()
    process.join()
    assert list(Path("runs/.locks").iterdir())
    assert cli.json("runs")["runs"][0]["state"] == "unfinished"
    resumed = cli.json(DENSE)
    assert "after 2 steps" in cli.last.err
    assert resumed["weights_sha256"] == cli.json(f"{DENSE} --out_dir other")["weights_sha256"]


def test_a_cache_that_cannot_be_written_costs_a_warning(cli, monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("PRUNELAB_CACHE", "a file/cache")
    assert cli.json(f"{DENSE} --strategy LinearProbe --probe_epochs 1")
    assert "Going on without a data cache" in cli.last.err
