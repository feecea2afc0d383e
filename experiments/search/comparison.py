"""A sweep's searched and uniform transformers, with their cost and their time in ONNX Runtime.

It reads the output of `sweep --json`. Use an idle machine.
"""

import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from experiments.common import hardware, run_program
from models.description import ModelDescription
from models.export.onnx_export import write_onnx
from models.export.onnx_model import OnnxModel
from models.structure.inputs import ModelInputs
from runners.report.replicates import Replicates, Spread, read_groups
from runners.resolve.stored_sources import RunSource
from strategies.vit_search.settings import FAMILIES
from utilities.calls import Arguments
from utilities.latency import compare_latency
from utilities.seeding import CPU
from utilities.store import Run
from utilities.terminal.tables import Table

BATCH_SIZES = (1, 64)
HEADER = ("Method", "Test (%)", "Multiply-adds (%)", "Parameters")


@functools.cache
def in_onnx(path: Path) -> OnnxModel:
    description = ModelDescription(**Run(path).description())
    model = RunSource(Run(path)).load(description, CPU)
    return OnnxModel(write_onnx(model, {}, ModelInputs.noise(description.input_shape)))


def label(group: Replicates) -> str:
    searched = group.settings.get("search_dimensions", FAMILIES)
    return ", ".join(
        [group.method, *(f"whole {name}" for name in FAMILIES if name not in searched)]
    )


def row(group: Replicates, source: Run) -> list[str]:
    def cell(values: Sequence[float], digits: int) -> str:
        mean, std = Spread.of(values)
        return f"{mean:,.{digits}f}" + (f" ± {std:,.{digits}f}" if std else "")

    finals = [record.result["final"] for record in group.records]
    cells = [
        cell([100 * final["test"]["accuracy"] for final in finals], 2),
        cell([100 * final.get("flops_share", 1) for final in finals], 1),
        cell([final["n_total_params"] for final in finals], 0),
    ]
    for size in BATCH_SIZES:
        images = Arguments((torch.randn(size, *source.description()["input_shape"]),))
        models = (in_onnx(record.run.path) for record in group.records)
        timings = [compare_latency([in_onnx(source.path)], [model], images) for model in models]
        cells += [cell([t.export_ms for t in timings], 3), cell([t.speedup for t in timings], 2)]
    return [label(group), *cells]


def main(_arguments: Sequence[str]) -> None:
    runs = [Run(Path(entry["run_dir"])) for entry in json.load(sys.stdin)["runs"]]
    sources = {source.path: source for run in runs if (source := run.source_run())}
    dense = next(iter(sources.values()))  # all sources have one shape
    timings = [f"{what}, batch {size}" for size in BATCH_SIZES for what in ("ms", "Speed-up")]
    print(f"{hardware(CPU)}.")
    groups = read_groups([*sources.values(), *runs])
    Table([*HEADER, *timings], (row(group, dense) for group in groups)).print_markdown()


if __name__ == "__main__":
    run_program(main)
