"""How time and memory grow with ten times the weights, images and stored runs."""

import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from experiments.benchmarks.speed import timed
from experiments.common import ratio_cells
from models.structure.cost import weight_metrics
from models.structure.inputs import example_image
from runners.commands.report import describe
from runners.dispatch import run_job
from runners.report.replicates import read_groups
from runners.resolve.jobs import resolve_job
from strategies.pruning.masks import Masks
from utilities.data.catalog import DATASETS
from utilities.data.image_files import EncodedImages
from utilities.data.splits import StreamedSplit
from utilities.heap import keep_freed_memory
from utilities.own_modules import ROOT
from utilities.seeding import CPU
from utilities.store import Store

HEADER = ("Work", "Small", "Large", "Ratio", "Range")


def rows(common: dict[str, Any], n_repeats: int) -> Iterator[list[str]]:
    cases: dict[str, tuple[Callable[[int], float], int, int]] = {
        "Prune and measure 2.5 and 25 million weights (s)": (_pruning_seconds, 5, 50),
        "Train on 5,400 and 54,000 images (s)": (partial(_training_seconds, common), 5_400, 54_000),
        "List and group 100 and 1,000 runs (s)": (_listing_seconds, 100, 1_000),
        "Stream 300 and 3,000 images (peak MB)": (_streaming_megabytes, 300, 3_000),
        "Sweep 1 and 30 runs on digits (s)": (_sweep_seconds, 1, 30),
    }
    keep_freed_memory()  # as every run on a CPU does
    for name, (measure, *sizes) in cases.items():
        if name.startswith("Prune"):
            measure(sizes[-1])  # the first use of memory is not the algorithm's cost
        small, large = zip(
            *([measure(size) for size in sizes] for _ in range(n_repeats)), strict=True
        )
        yield [name, f"{median(small):.2f}", f"{median(large):.2f}", *ratio_cells(large, small)]


def _pruning_seconds(n_layers: int) -> float:
    model = nn.Sequential(*(nn.Linear(707, 707) for _ in range(n_layers)))

    def prune_and_measure() -> None:
        masks = Masks(model)
        masks.grow(0.9)
        masks.zero_weights()
        weight_metrics(model, example_image(model, (707,)), 0.95)

    return timed(prune_and_measure)[0]


def _training_seconds(common: dict[str, Any], n_images: int) -> float:
    given = {"dataset": "fashion_mnist", "n_epochs": 1, "limit_train": n_images, "limit_test": 100}
    with tempfile.TemporaryDirectory() as store:
        return timed(partial(run_job, resolve_job(given | common | {"out_dir": store})))[0]


def _listing_seconds(n_runs: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        job = resolve_job({"dataset": "digits", "n_epochs": 1, "out_dir": directory})
        original, store = Path(run_job(job)["run_dir"]), Store(directory)
        for number in range(1, n_runs):
            shutil.copytree(original, f"{original}{number}", copy_function=os.link)
        return timed(
            lambda: (read_groups(store.runs()), [describe(store, r) for r in store.runs()])
        )[0]


def _streaming_megabytes(n_images: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_stream, n_images).result()


def _stream(n_images: int) -> float:
    content, info = io.BytesIO(), DATASETS["imagenet"]
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 340, 3), np.uint8)).save(
        content, "JPEG"
    )
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content.getvalue())
        images = EncodedImages.of([(Path(file.name), 0, -1)] * n_images)
        labels = torch.zeros(n_images, dtype=torch.int64)
        for _ in StreamedSplit(images, labels, info, CPU, 0).training_batches(32, 0):
            pass
    # Not ru_maxrss, which a child inherits from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def _sweep_seconds(n_runs: int) -> float:
    """Time the whole command, with its start-up."""
    with tempfile.TemporaryDirectory() as directory:
        grid = Path(directory, "grid.yaml")
        grid.write_text(
            f"settings: {{dataset: digits, preset: quick}}\nseeds: {list(range(n_runs))}"
        )
        command = [sys.executable, f"{ROOT}/main.py", "sweep", str(grid), "--out_dir", directory]
        return timed(partial(subprocess.run, command, check=True, capture_output=True))[0]
