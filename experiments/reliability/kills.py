"""Kills runs and sweeps at seeded random moments, and compares what they resume to with unbroken
ones. It takes every strategy in turn, on digits, and leaves nothing behind.
"""

import itertools
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import main as command_line
from experiments.common import run_program
from strategies.registry import STRATEGIES
from utilities.errors import RunError
from utilities.settings.reading import Parser
from utilities.snapshots import is_timing
from utilities.store import Store
from utilities.terminal.tables import Table

COMMON = "--dataset digits --limit_train 256 --limit_test 100 --n_epochs 4 --threads 1"
# They make a strategy short, and give it more state to lose. ResNet20 has BatchNorm.
FLAGS = {
    "Dense": "--ema_decay 0.9 --keep_best --optimizer adamw --mixup 0.4",
    "IMP": "--n_phases 2 --n_epochs_per_phase 1 --soup 2 --distill",
    "BIMP": "--pattern channel --target_flops 0.6",
    "PTQ": "--pipeline advanced --size_budget 0.2 --adaquant_steps 5 --bn_tuning_passes 1 "
    "--tuning_steps 20 --calibration_size 50",
    "DST": "--learning_rate (Linear,0.03)",  # at the default rate, it may diverge on so few images
    "OFB": "--arch ViTDigits",
    "SimSiam": "--projector_width 64",
    "LinearProbe": "--probe_epochs 20",
}
GRID = shlex.quote(str(Path(__file__).with_suffix(".yaml")))
CASES = {
    "sweep": f"sweep {GRID}",
    "sweep, two workers": f"sweep {GRID} --jobs 2",
    **{name: f"--strategy {name} --arch ResNet20 {FLAGS.get(name, '')}" for name in STRATEGIES},
}


class Trial(NamedTuple):
    case: str
    moment: float  # as a share of the unbroken time
    resumed_from: str
    is_identical: bool


def trials(cases: Sequence[str], n_kills: int, seed: int, directory: Path) -> Iterator[Trial]:
    rng = random.Random(seed)
    unbroken: dict[str, tuple[float, object]] = {}
    for number, case in zip(range(n_kills), itertools.cycle(cases)):
        command = f"{CASES[case]} {COMMON}"
        if case not in unbroken:
            store = directory / f"unbroken {case}"
            unbroken[case] = _finish(command, store), _content(store)
        seconds, expected = unbroken[case]
        # With a checkpoint after every step, many kills meet a write.
        doomed = f"{command} --checkpoint_minutes {rng.choice([0, 3])}"
        moment, store = rng.random(), directory / str(number)
        while not _killed(doomed, store, moment * seconds):
            shutil.rmtree(store)  # it had finished
            moment /= 2
        _finish(command, store)
        place = re.search(r"Going on with (.+)\.", _log(store).read_text())
        yield Trial(case, moment, place[1] if place else "a start", _content(store) == expected)


def _start(command: str, store: Path) -> BaseProcess:
    """Return only when a run has begun, so that no kill is spent on Python's start-up."""
    context = multiprocessing.get_context("forkserver")
    preloaded = ["main", "runners.commands.sweep", "runners.dispatch", "torch._dynamo"]
    context.set_forkserver_preload(preloaded)
    process = context.Process(target=_work, args=(command, store))
    process.start()
    while process.is_alive() and not (store / ".locks").exists():
        time.sleep(0.002)
    return process


def _work(command: str, store: Path) -> None:
    os.setsid()  # so that a kill reaches a sweep's workers too
    os.environ["PRUNELAB_CACHE"] = f"{store} cache"
    with _log(store).open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.exit(command_line.main([*shlex.split(command), "--out_dir", str(store)]))


def _finish(command: str, store: Path) -> float:
    """Run the command to its end, and return the seconds that it took."""
    process, began = _start(command, store), time.monotonic()
    process.join()
    if process.exitcode:
        raise RunError(f"`{command}` failed:\n{_log(store).read_text()}")
    return time.monotonic() - began


def _killed(command: str, store: Path, seconds: float) -> bool:
    process = _start(command, store)
    process.join(seconds)
    if process.is_alive() and process.pid:
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RunError(f"`{command}` failed:\n{_log(store).read_text()}")
    return process.exitcode != 0


def _log(store: Path) -> Path:
    return Path(f"{store}.log")


def _content(store: Path) -> dict[str, Any]:
    """Read each run's tensor files and its measurements."""
    return {
        run.name: (
            {path.name: path.read_bytes() for path in run.path.glob("*.safetensors")},
            [{k: v for k, v in line.items() if not is_timing(k)} for line in run.snapshots()],
        )
        for run in Store(store).runs()
    }


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/reliability/kills.sh", __doc__)
    parser.add_argument("--kills", type=int, default=50, help="Default: 50.")
    parser.add_argument("--seed", type=int, default=0, help="Of the moments. Default: 0.")
    options, _ = parser.read(arguments)
    verdicts = []

    def row(trial: Trial) -> list[str]:
        verdicts.append(trial.is_identical)
        verdict = "identical" if trial.is_identical else "DIFFERENT"
        return [trial.case, f"{trial.moment:.0%}", trial.resumed_from, verdict]

    with tempfile.TemporaryDirectory() as directory:
        found = trials(list(CASES), options.kills, options.seed, Path(directory))
        Table(("Case", "Killed at", "Went on from", "Result"), map(row, found)).print_markdown()
    print(f"\n{sum(verdicts)} of {len(verdicts)} are identical to the unbroken ones.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    run_program(main)
