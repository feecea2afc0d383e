"""Whole runs against the baseline. The two sides take turns, on the same seeds."""

import gc
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

import torch

from experiments.benchmarks.baseline import PlainRun
from experiments.common import ratio_cells
from runners.dispatch import run_job
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from utilities.data.loading import load_data
from utilities.devices import select_device, set_determinism
from utilities.heap import keep_freed_memory
from utilities.store import Run

T = TypeVar("T")

HEADER = (
    "Work",
    "Baseline (s)",
    "prunelab (s)",
    "Ratio",
    "Range",
    "Baseline acc.",
    "prunelab acc.",
)

_FASHION = {"dataset": "fashion_mnist", "n_epochs": 2}
_CIFAR = {"dataset": "cifar10", "n_epochs": 1}
CPU_CASES: dict[str, dict[str, Any]] = {
    "Dense": _FASHION,
    "IMP": _FASHION | {"strategy": "IMP", "n_epochs_per_phase": 2},
    **{name: _FASHION | {"strategy": name} for name in ("GSM", "LC", "DNW")},
    # A part of an epoch, with the held-out sets in proportion.
    "ResNet20": _CIFAR | {"arch": "ResNet20", "limit_train": 2560, "limit_test": 256},
    "ResNet56": _CIFAR | {"arch": "ResNet56", "limit_train": 1280, "limit_test": 128},
}
_GPU = {"dataset": "cifar10", "arch": "ResNet56", "n_epochs": 2, "use_amp": True}
GPU_CASES: dict[str, dict[str, Any]] = {
    "ResNet56": _GPU,
    "ResNet56, compiled": _GPU | {"compile": True},
}


class Trial(NamedTuple):
    seconds: float  # without reading the data set, or training a source
    accuracy: float


def timed(work: Callable[[], T]) -> tuple[float, T]:
    gc.collect()
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def rows(
    cases: Mapping[str, dict[str, Any]], common: dict[str, Any], n_repeats: int
) -> Iterator[list[str]]:
    # A process for each side, so that the baseline runs with PyTorch's and the system's defaults.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:

        def both_sides(given: dict[str, Any]) -> tuple[Trial, Trial]:
            with tempfile.TemporaryDirectory() as store:
                given = given | common | {"out_dir": store}
                source = ours.submit(train_source, given).result()
                baseline = theirs.submit(plain_trial, given, source).result()
                return baseline, ours.submit(own_trial, given).result()

        for name, case in cases.items():
            # Untimed, so that neither side pays for first calls, tuning kernels or compiling.
            both_sides(case | {"limit_train": 256 + 72, "limit_test": 64, "seed": n_repeats})
            yield [name, *_cells([both_sides(case | {"seed": seed}) for seed in range(n_repeats)])]


def _cells(trials: list[tuple[Trial, Trial]]) -> list[str]:
    sides = list(zip(*trials, strict=True))
    seconds = [[trial.seconds for trial in side] for side in sides]
    return [
        *(f"{median(side):.2f}" for side in seconds),
        *ratio_cells(*seconds),
        *(f"{fmean(trial.accuracy for trial in side):.1%}" for side in sides),
    ]


def train_source(given: dict[str, Any]) -> Path | None:
    logging.getLogger("prunelab").setLevel(logging.ERROR)
    source = resolve_job(given).source_job
    return Path(run_job(source)["run_dir"]) if source else None


def plain_trial(given: dict[str, Any], source: Path | None) -> Trial:
    settings = resolve_job(given).settings
    device = select_device(settings.machine.device)
    set_determinism(False, device)
    data, weights = load_data(settings.data, device), Run(source).weights() if source else None
    return Trial(*timed(lambda: PlainRun(settings, data, device).run(weights)))


def own_trial(given: dict[str, Any]) -> Trial:
    job = resolve_job(given)
    keep_freed_memory()  # as every command does
    task = prepare(job.settings)
    seconds, result = timed(lambda: run_job(job, task=task))
    return Trial(seconds, result["final"]["test"]["accuracy"])
