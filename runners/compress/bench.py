"""A candidate as the file that the user would get: written, read back, run and timed."""

import time
from dataclasses import dataclass

import torch
from torch import nn

from models.export.formats import FORMATS
from models.export.runtime_names import ONNXRUNTIME, PRUNELAB, PYTORCH
from models.export.runtimes import Deployment
from models.runtime.acceleration import accelerate
from models.structure.layers import prunable_weights
from runners.api.exporting import live_subject
from runners.api.readback import refuse_unfit_inputs, written_and_checked
from runners.api.result import Result
from runners.compress.settings import FORMAT_IN, LATENCY, CompressSettings
from utilities.metrics.latency import Latency, compare_latency, take_turns

TIMED_SHARE = 0.005  # of the budget, for each timing
LEAST_SECONDS, MOST_SECONDS = 0.2, 3.0
TUNING_SECONDS = 0.25  # about, for each layer


@dataclass(frozen=True)
class Exported:
    content: bytes
    loaded: nn.Module
    module: nn.Module  # that in its runtime
    is_tuned: bool


class Bench:
    """The source's time is that of its ONNX file, or in PyTorch if it can have none."""

    def __init__(self, settings: CompressSettings, source: Result) -> None:
        self.runtime, self.format = settings.running_in, FORMATS[FORMAT_IN[settings.running_in]]
        self.seconds = min(MOST_SECONDS, max(LEAST_SECONDS, TIMED_SHARE * settings.time_budget))
        self.is_timing = settings.minimised == LATENCY
        subject = live_subject(source.model, source.run, source._inputs, source._stock)
        refuse_unfit_inputs(subject, self.format)
        batches = subject.batches((settings.speed_batch_size,), FORMATS["onnx"])
        ((self.batch_size, self.arguments),) = batches.items()
        self.source = self._exported(source, is_tuned=False)
        self.rival_runtime, self.rival = ONNXRUNTIME, self.source.module
        if self.runtime == PRUNELAB:
            deployment = Deployment(subject.model, subject.inputs or self.arguments)
            # Where only the size counts, the export to ONNX would be time lost.
            runtimes = [ONNXRUNTIME, PYTORCH] if self.is_timing else [PYTORCH]
            rivals = deployment.running_in_each(runtimes, self.batch_size)
            self.rival_runtime, self.rival = next(rivals)
        started = time.monotonic()
        with torch.no_grad():
            self.arguments(self.rival)
        # What the last timing takes: at least six rounds, of two calls for each of two models.
        self.closing_seconds = max(2 * self.seconds, 24 * (time.monotonic() - started))
        if self.runtime == PRUNELAB:  # the winner may not have been tuned yet
            n_layers = len(prunable_weights(subject.model))
            self.closing_seconds = 2 * self.closing_seconds + TUNING_SECONDS * n_layers

    def exported(self, result: Result) -> Exported:
        """Where only the size counts, tuning the kernels waits for the winner."""
        return self._exported(result, self.is_timing)

    def _exported(self, result: Result, is_tuned: bool) -> Exported:
        subject = live_subject(result.model, result.run, result._inputs, result._stock)
        _, content, loaded, _ = written_and_checked(subject, self.format, result.run.config())
        return Exported(content, loaded, self._running(loaded, is_tuned), is_tuned)

    def _running(self, loaded: nn.Module, is_tuned: bool) -> nn.Module:
        return accelerate(loaded, self.arguments, is_tuned) if self.runtime == PRUNELAB else loaded

    def latency(self, file: Exported) -> Latency:
        tuned = file.module if file.is_tuned else self._running(file.loaded, is_tuned=True)
        return compare_latency([self.rival], [tuned], self.arguments, self.batch_size, self.seconds)

    def latency_of_source(self) -> Latency:
        ms = take_turns({"source": self.rival}, self.arguments, self.seconds / 2).ms("source")
        return Latency(self.batch_size, ms, ms, 1.0, (1.0, 1.0))
