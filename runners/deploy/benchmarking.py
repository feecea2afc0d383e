"""Timing a model in every runtime, beside the dense model that it came from."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import nn

from models.description import ModelDescription, build_model
from models.export.onnx_model import OnnxModel
from models.export.registry import ONNXRUNTIME_INT8, PRUNELAB
from models.export.runtimes import Deployment
from models.loading.user_code import is_from_file
from models.registry import LIVE
from models.runtime.acceleration import QUANTIZED_TOLERANCE
from models.structure.cost import share_of_zeros
from runners.deploy.evaluation import named_or_hub, task_for
from runners.deploy.exporting import GRAPH_TOLERANCE
from runners.deploy.subjects import (
    Subject,
    ancestor,
    chain_of,
    first_dense,
    is_dense,
    noise_inputs,
    with_named_code,
)
from runners.resolve.own_data import naming_users_line
from runners.resolve.precedence import resolve_settings, stated_values
from runners.resolve.sources import Source, refuse_backbone
from runners.resolve.stored_sources import OnnxSource, RunSource, StoredSource
from strategies.settings import EvaluateSettings
from strategies.tasks.base import Task
from utilities.data.catalog import FOLDER, is_own
from utilities.devices import has_exact_int8, timing_hardware
from utilities.errors import InputError
from utilities.latency import take_turns
from utilities.nesting import compared, named_tensors
from utilities.seeding import CPU

logger = logging.getLogger("prunelab")

MODEL, SOURCE = "model", "source"
# With any of these, the settings are resolved as for `evaluate`, and may contradict a record.
STATING_THE_INPUTS = ("dataset", "data_dir", "image_size", "channels", "pretrained")


class Entry(NamedTuple):
    """One side of the comparison, in one runtime."""

    side: str  # MODEL or SOURCE
    runtime: str
    module: nn.Module
    difference: float  # of its outputs from the model's own, as a share of the largest
    agrees: bool


def benchmark(
    given: dict[str, Any], batch_sizes: Sequence[int], runtimes: Sequence[str]
) -> dict[str, Any]:
    """Return the report that `benchmark --json` prints, for as many threads as PyTorch has.

    `given` has the flags that name the model, as `evaluate` takes them. A runtime that is missing,
    or cannot take the model, is listed under `left_out`.

    Example:
        benchmark({"checkpoint": "small.compact.safetensors"}, [1], ["onnxruntime", "prunelab"])
    """
    origin = named_or_hub(given)
    model = _named_model(origin, given)
    if (inputs := model.inputs) is None:
        raise InputError(
            f"{origin.name} has no record of its inputs, which hold more than tensors and numbers. "
            "Pass --dataset FILE.py:FACTORY."
        )
    source = _dense_source(origin, model, stated_values(EvaluateSettings, given).get("arch"))
    model.refuse_unfit_inputs()
    if not inputs.has_batch:
        logger.info("These inputs have no batch axis, so they are timed as they are.")
        batch_sizes = (1,)
    sides = {MODEL: Deployment(model.model, inputs)}
    if source:
        sides[SOURCE] = Deployment(source.model, inputs)
    batches = [_batch_report(sides, runtimes, size) for size in batch_sizes]
    left_out = dict(sides[MODEL].left_out)
    for runtime, reason in sides[SOURCE].left_out.items() if source else ():
        left_out.setdefault(runtime, f"For the source: {reason}")
    return {
        "model": model.name,
        "source": source and source.name,
        "is_quantized": sides[MODEL].is_quantized,
        "hardware": timing_hardware() | {"exact_int8": has_exact_int8()},
        "batches": batches,
        "left_out": left_out,
    }


def _batch_report(
    sides: dict[str, Deployment], runtimes: Sequence[str], batch_size: int
) -> dict[str, Any]:
    entries = _entries(MODEL, sides[MODEL], runtimes, batch_size)
    if SOURCE in sides:
        with suppress(InputError):  # the model is worth timing even if the source runs nowhere
            entries += _entries(SOURCE, sides[SOURCE], runtimes, batch_size)
    logger.info("Batch %d: timing.", batch_size)
    arguments = sides[MODEL].inputs.batch(batch_size).arguments
    timings = take_turns({entry: entry.module for entry in entries}, arguments)
    # The baseline is the source's fastest float runtime with right outputs, or the next best thing.
    flaws = {e: (e.side != SOURCE, not e.agrees, e.runtime == ONNXRUNTIME_INT8) for e in entries}
    baseline = min(entries, key=lambda entry: (flaws[entry], timings.ms(entry)))
    by_place: dict[tuple[str, str], Any] = {(e.side, e.runtime): e for e in entries}
    int8, ours = by_place.get((SOURCE, ONNXRUNTIME_INT8)), by_place.get((MODEL, PRUNELAB))
    report: dict[str, Any] = {
        "batch_size": batch_size,
        "baseline": {"side": baseline.side, "runtime": baseline.runtime},
        MODEL: {},
        SOURCE: {},
        "layers": list(map(asdict, ours.module.table)) if ours else [],
    }
    for entry in entries:
        speedup = timings.speedup(entry, over=baseline)
        report[entry.side][entry.runtime] = {
            "ms": timings.ms(entry),
            "speedup": speedup.median,
            "quartiles": speedup.quartiles,
            "speedup_over_int8": timings.speedup(entry, over=int8).median if int8 else None,
            "difference": entry.difference,
            "agrees": entry.agrees,
        }
    return report


def _entries(side: str, model: Deployment, runtimes: Sequence[str], size: int) -> list[Entry]:
    """Set the model up in each runtime that takes it, and compare the outputs with its own."""

    @torch.no_grad()
    def outputs(module: nn.Module) -> Any:  # on a new batch, since the module may work in place
        return model.inputs.batch(size).arguments.copy()(module)

    expected, entries = outputs(model.model), []
    finite = (t.double().nan_to_num(0, 0, 0) for t in named_tensors(expected).values() if t.numel())
    largest = max((float(tensor.abs().max()) for tensor in finite), default=0.0) or 1
    logger.info("Batch %d: preparing the %s.", size, side)
    for runtime, module in model.running_in_each(runtimes, size):
        is_rounded = model.is_quantized or runtime == ONNXRUNTIME_INT8
        tolerance = QUANTIZED_TOLERANCE if is_rounded else GRAPH_TOLERANCE
        difference, agrees = compared(outputs(module), expected, tolerance)
        entries.append(Entry(side, runtime, module, difference / largest, agrees))
        if not agrees:
            logger.warning(
                "In %s, the %s's outputs are off by %.2g of the largest, so that time is not that "
                "of the same model.",
                *(runtime, side, difference / largest),
            )
    return entries


def _named_model(origin: Source, given: dict[str, Any]) -> Subject:
    """Load the model. Data is read only if nothing else tells the shapes of its inputs."""
    stored, stated = origin.described(), stated_values(EvaluateSettings, given)
    if stored:
        refuse_backbone(origin.name, stored, "benchmark")
        if not any(stated.get(key) for key in STATING_THE_INPUTS):
            return _loaded(origin, with_named_code(origin, stored, stated.get("arch")))
    machine = {"device": "cpu", "threads": torch.get_num_threads()}
    settings = resolve_settings(EvaluateSettings, given | machine, origin)
    data, arch = settings.data, settings.arch
    if is_own(data.dataset) or data.dataset == FOLDER:
        with naming_users_line(data.dataset):
            task = task_for(settings, origin, is_folder_named=given.get("data_dir") is not None)
            return _loaded(origin, task.description, task)
    if stored is None:
        shape, classes = data.info.input_shape, tuple(map(str, range(data.info.n_classes)))
        stock = ModelDescription(arch=arch, input_shape=shape, class_names=classes, mean=(), std=())
        return _loaded(origin, stock)
    if stored.input_shape != data.info.input_shape:
        raise InputError(
            f"{origin.name} records its inputs, and they have another shape. Leave --dataset, "
            "--image_size and --channels out."
        )
    return _loaded(origin, with_named_code(origin, stored, arch if given.get("arch") else None))


def _loaded(origin: Source, description: ModelDescription, task: Task | None = None) -> Subject:
    model: nn.Module
    if task and isinstance(origin, StoredSource):
        origin.check_data(task)
    if isinstance(origin, OnnxSource):
        model = OnnxModel.read(origin.path)
    elif isinstance(origin, StoredSource):
        model = origin.load(description, CPU)
    else:
        model = build_model(description, pretrained=True)
    inputs = task.inputs(model) if task else noise_inputs(description)
    if isinstance(model, OnnxModel) and inputs and inputs.is_fixed:
        model.check_fit(description.input_shape, len(description.class_names))
    return Subject(origin.name, description, model.eval(), inputs)


def _dense_source(origin: Source, model: Subject, arch: str | None) -> Subject | None:
    """Return the first dense model of a run's chain, or else the dense architecture. There is none
    if the model is dense itself, or if nothing builds its architecture.
    """
    module = model.model
    if isinstance(module, OnnxModel) and not arch:
        stored = origin.described()
        if not stored or stored.arch.startswith(LIVE) or is_from_file(stored.arch):
            logger.info("To time the dense architecture beside this file, name it with --arch.")
            return None
    else:
        counts = module.weight_counts() if isinstance(module, OnnxModel) else None
        sparsity = share_of_zeros(module) if counts is None else counts.get("modular_sparsity", 0)
        if is_dense(model.description, sparsity):
            return None
    run = first_dense(chain_of(origin.run)) if isinstance(origin, RunSource) else None
    return ancestor(run, model)
