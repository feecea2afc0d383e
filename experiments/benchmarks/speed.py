"""Whole runs against the baseline. The two sides take turns, on the same seeds."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any, TypeVar

import torch

from experiments.benchmarks.baseline import PlainRun
from runners.dispatch import run_job
from runners.jobs import Job, resolve_job
from runners.setup import prepare
from utilities.devices import set_determinism
from utilities.metrics.evaluation import forget_passes
from utilities.store.run import Run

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


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def rows(
    cases: Mapping[str, dict[str, Any]], common: dict[str, Any], n_repeats: int
) -> Iterator[list[str]]:
    for name, case in cases.items():
        # Untimed, so that neither side pays for first calls, tuning kernels or compiling.
        both_sides(case | common | {"limit_train": 256 + 72, "limit_test": 64, "seed": n_repeats})
        trials = [both_sides(case | common | {"seed": seed}) for seed in range(n_repeats)]
        (theirs, their_accuracy), (ours, our_accuracy) = (
            zip(*side, strict=True) for side in zip(*trials, strict=True)
        )
        ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
        yield [
            name,
            *(f"{median(values):.2f}" for values in (theirs, ours, ratios)),
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            *(f"{fmean(values):.1%}" for values in (their_accuracy, our_accuracy)),
        ]


def both_sides(given: dict[str, Any]) -> tuple[tuple[float, float], tuple[float, float]]:
    """Seconds and test accuracy. Decoding the data set and training a source are left out."""
    with tempfile.TemporaryDirectory() as store:
        job = resolve_job(given | {"out_dir": store})
        source = None
        if isinstance(job.source, Job):
            source = Run(Path(run_job(job.source)["run_dir"])).weights()
        setup = prepare(job.settings)
        set_determinism(False, setup.device)
        baseline = timed(lambda: PlainRun(job.settings, setup.data, setup.device).run(source))
        forget_passes()
        return baseline, timed(lambda: run_job(job)["final"]["test"]["accuracy"])
