"""A PTQ run's ONNX file beside ONNX Runtime's own `quantize_static`, from the same calibration set.

It takes the flags of a PTQ run, and scores every image that calibration has not seen. Use an idle
machine.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from scipy import stats
from torch import Tensor, nn

from experiments.common import hardware, run_parser, run_program
from models.export.onnx_export import write_onnx
from models.export.onnx_model import OnnxModel
from models.export.runtimes import quantized_statically
from models.structure.inputs import ModelInputs
from runners.deploy.exporting import export_run
from runners.dispatch import run_job
from runners.resolve.jobs import resolve_job
from runners.resolve.stored_sources import RunSource
from runners.resolve.tasks import prepare_job
from strategies.quantization.settings import PTQSettings
from utilities.calls import Arguments
from utilities.data.splits import Split
from utilities.errors import InputError
from utilities.latency import compare_latency
from utilities.seeding import CPU
from utilities.store import Run
from utilities.terminal.output import show_notices
from utilities.terminal.tables import Table

BATCH_SIZE = 20
TIMED_BATCH_SIZES = (1, 16)
WEIGHT_TYPES = ("uint8", "int8")


def all_models(
    source: nn.Module, run: Run, calibration: Split, directory: Path
) -> dict[str, nn.Module]:
    description = RunSource(run).described()
    dense = OnnxModel(write_onnx(source, {}, ModelInputs.noise(description.input_shape)))
    batches = [Arguments((batch.images,)) for batch in calibration.evaluation_batches(BATCH_SIZE)]
    models = {"float": dense, "simulation": RunSource(run).load(description, CPU)}
    for name in WEIGHT_TYPES:
        export_run(run, "onnx", directory / "own.onnx", timed=False, int8_weights=name == "int8")
        models[f"prunelab, {name}"] = OnnxModel((directory / "own.onnx").read_bytes())
        rival = quantized_statically(dense, batches, int8_weights=name == "int8")
        models[f"quantize_static, {name}"] = OnnxModel(rival)
    return models


@torch.no_grad()
def predictions(models: dict[str, nn.Module], splits: Sequence[Split]) -> dict[str, Tensor]:
    """Return each model's classes, and the true ones under `label`."""
    found: dict[str, list[Tensor]] = {name: [] for name in ("label", *models)}
    for batch in (b for split in splits for b in split.evaluation_batches(BATCH_SIZE)):
        found["label"].append(batch.targets)
        for name, model in models.items():
            found[name].append(model(batch.images).argmax(1))
    return {name: torch.cat(parts) for name, parts in found.items()}


def comparisons(
    models: dict[str, nn.Module], right: dict[str, Tensor], shape: Sequence[int]
) -> Iterator[list[str]]:
    for name in WEIGHT_TYPES:
        own, rival = f"prunelab, {name}", f"quantize_static, {name}"
        wins, losses = (int((right[a] & ~right[b]).sum()) for a, b in ((own, rival), (rival, own)))
        p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
        row = [name, f"{wins} : {losses}", f"{p_value:.2f}"]
        for other in (rival, "float"):
            for size in TIMED_BATCH_SIZES:
                images = Arguments((torch.randn(size, *shape),))
                timing = compare_latency([models[other]], [models[own]], images)
                row.append("{:.2f} ({:.2f}-{:.2f})".format(timing.speedup, *timing.quartiles))
        yield row


def main(arguments: Sequence[str]) -> None:
    parser = run_parser("experiments/quantization/quantization_onnx.sh", __doc__)
    show_notices()
    job = resolve_job(parser.read(arguments)[1] | {"strategy": "PTQ", "device": "cpu"})
    if job.source is None:
        raise InputError("Name the float model with --checkpoint or --pretrained.")
    assert isinstance(job.settings, PTQSettings)
    run, task = Run(Path(run_job(job)["run_dir"])), prepare_job(job)
    source, data, size = job.source.model(task), task.images, job.settings.grids.calibration_size
    calibration = task.calibration_samples(source, size, job.settings.seed)
    unseen = data.train.select(~torch.isin(data.train.members, calibration.members))
    with tempfile.TemporaryDirectory() as directory:
        models = all_models(source, run, calibration, Path(directory))
    found = predictions(models, [unseen, data.val, data.test])
    right = {name: found[name] == found["label"] for name in models}

    print(f"{len(found['label']):,} images; {hardware(CPU)}.")
    Table(
        ("Model", "Right", "Agrees with the simulation (%)", "With float (%)"),
        (
            [
                *(name, str(int(right[name].sum()))),
                *(
                    f"{100 * (found[name] == found[k]).double().mean():.1f}"
                    for k in ("simulation", "float")
                ),
            ]
            for name in models
        ),
    ).print_markdown()
    speeds = [
        f"Speed-up over {o}, batch {n}"
        for o in ("quantize_static", "float")
        for n in TIMED_BATCH_SIZES
    ]
    header = ("Weights", "Only prunelab right : only quantize_static", "McNemar's p", *speeds)
    Table(header, comparisons(models, right, data.info.input_shape)).print_markdown()


if __name__ == "__main__":
    run_program(main)
