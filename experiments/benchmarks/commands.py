"""Whole commands, each in a new process, from its start to its exit."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from experiments.common import ratio_cells
from utilities.own_modules import ROOT

HEADER = ("Command", "Compared with", "Command (s)", "Other (s)", "Ratio", "Range")
MAIN = [str(ROOT / "main.py")]
BASELINE = ["-m", "experiments.benchmarks.baseline"]
IMPORT_TORCH = ["-c", "import torch"]
# The first optimizer imports PyTorch's compiler, which no training program can avoid.
BUILD_OPTIMIZER = ["-c", "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)])"]
REFUSED = 2


def rows(common: Mapping[str, Any], n_repeats: int) -> Iterator[list[str]]:
    flags = [f"--{key}={value}" for key, value in common.items()]

    def fashion(strategy: str, n_epochs: int) -> list[str]:
        return [
            *flags,
            "--dataset=fashion_mnist",
            f"--strategy={strategy}",
            f"--n_epochs={n_epochs}",
        ]

    for name, arguments in (("--help", ["--help"]), ("runs", ["runs"])):
        yield [name, "import torch", *_compare(MAIN + arguments, IMPORT_TORCH, n_repeats)]
    misspelt = _compare([*MAIN, "--goal_sparsty=0.9"], IMPORT_TORCH, n_repeats, REFUSED)
    yield ["A misspelt flag", "import torch", *misspelt]
    digits = [*MAIN, *flags, "--dataset=digits", "--n_epochs=1"]
    yield [
        "One epoch on digits",
        "Importing torch and building an optimizer",
        *_compare(digits, BUILD_OPTIMIZER, n_repeats),
    ]
    for strategy in ("Dense", "DNW"):
        work = fashion(strategy, 5)
        cells = _compare(BASELINE + work, MAIN + work, n_repeats)
        yield [f"The baseline's {strategy}, five epochs", f"prunelab's {strategy}", *cells]
    for strategy in ("GSM", "LC", "DNW"):
        cells = _compare(MAIN + fashion(strategy, 10), MAIN + fashion("Dense", 10), n_repeats)
        yield [f"{strategy}, ten epochs", "Dense", *cells]


def resnet56_rows(common: Mapping[str, Any], n_repeats: int) -> Iterator[list[str]]:
    """Each repeat takes about half an hour."""
    flags = [f"--{key}={value}" for key, value in common.items()]
    for threads in (1, 2):
        work = [*flags, "--dataset=cifar10", "--n_epochs=2", f"--threads={threads}"]
        cells = _compare(BASELINE + work, MAIN + work, n_repeats)
        yield [f"The baseline's ResNet-56, two epochs, --threads {threads}", "prunelab's", *cells]


def _compare(
    first: Sequence[str], second: Sequence[str], n_repeats: int, code: int = 0
) -> list[str]:
    """The two take turns, so that a change in the machine's speed meets both."""
    pairs = [(_seconds(first, code), _seconds(second)) for _ in range(n_repeats)]
    sides = list(zip(*pairs, strict=True))
    return [*(f"{median(side):.2f}" for side in sides), *ratio_cells(*sides)]


def _seconds(arguments: Sequence[str], code: int = 0) -> float:
    with tempfile.TemporaryDirectory() as empty:  # so that no run is found in a store
        started = time.perf_counter()
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=empty,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
    if process.returncode != code:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{process.stderr}")
    return seconds
