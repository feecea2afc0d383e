"""An exported file's latency, beside the models that it came from and on the sparse kernels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from models.export.formats import Format
from models.runtime.acceleration import accelerate
from runners.api.readback import Subject
from utilities.calls import Arguments
from utilities.errors import InputError
from utilities.metrics.latency import Latency, take_turns

logger = logging.getLogger("prunelab")

TIMED_BATCH_SIZES = (1, 64)
FILE, SOURCE, DENSE, ACCELERATED = "file", "source", "dense", "accelerated"
LEAST_SPARSITY = 0.45  # below which the sparse kernels have too few zeros to skip


@dataclass(frozen=True)
class ExportTimings:
    """At each batch size. The dense model runs in the file's runtime, and may be the source."""

    over_source: list[Latency] = field(default_factory=list)
    over_dense: list[Latency] = field(default_factory=list)
    accelerated: list[Latency] = field(default_factory=list)  # over the dense model


def time_export(
    subject: Subject, format: Format, file: nn.Module, rivals: Mapping[str, nn.Module]
) -> ExportTimings:
    """`rivals` are the `SOURCE`, and the `DENSE` model if that is another."""
    found, dense = ExportTimings(), DENSE if DENSE in rivals else SOURCE
    tries_kernels = subject.sparsity() >= LEAST_SPARSITY
    for size, arguments in subject.batches(TIMED_BATCH_SIZES, format).items():
        models = {FILE: file, **rivals}
        if tries_kernels and (fast := _accelerated(subject.model, arguments)):
            models[ACCELERATED] = fast
        tries_kernels = ACCELERATED in models
        try:
            timings = take_turns(models, arguments)
        except InputError as error:  # a graph's conditions may exclude this batch size
            logger.info("Batch %d was not timed. %s", size, error)
            continue
        found.over_source.append(timings.latency(SOURCE, FILE, size))
        found.over_dense.append(timings.latency(dense, FILE, size))
        if tries_kernels:
            found.accelerated.append(timings.latency(dense, ACCELERATED, size))
    return found


def _accelerated(model: nn.Module, arguments: Arguments) -> nn.Module | None:
    """The file is written by now, so nothing about the kernels may fail the export."""
    try:
        return accelerate(model, arguments)
    except Exception as error:
        logger.info("prunelab.accelerate was not timed. %s", error)
        return None
