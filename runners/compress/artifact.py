"""A candidate as it was made: its runs, the file that the user would get, and that file's speed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from models.export.registry import FORMATS, ONNXRUNTIME, PYTORCH, Format
from models.export.runtimes import Deployment
from models.quantized.model import QuantizedModel
from models.runtime.acceleration import accelerate
from runners.api.result import Result
from runners.compress.settings import LATENCY, CompressSettings
from runners.deploy.exporting import written_and_checked
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource
from strategies.tasks.base import Task
from utilities.calls import Arguments
from utilities.files import Spilled, spilled
from utilities.heap import return_freed_memory
from utilities.latency import Timings, take_turns
from utilities.store import Run

TIMED_SHARE, LEAST_SECONDS, MOST_SECONDS = 0.005, 0.2, 3.0  # of the budget, for one timing
SOURCE = "source"


class MadeRun(NamedTuple):
    """One of a candidate's runs, with the flags that make it again."""

    flags: dict[str, Any]
    run: Run


@dataclass(eq=False)
class Artifact:
    """It loads what is asked for, and holds next to no memory after `release`."""

    steps: list[MadeRun]  # from the source on, each of which starts from the one before
    format: str
    task: Task
    live: LiveSource | None
    is_reused: bool = False
    _content: bytes | Spilled | None = None

    @property
    def run(self) -> Run:
        return self.steps[-1].run

    @cached_property
    def result(self) -> Result:
        metrics = self.run.result() | {"reused": self.is_reused}
        return Result.of(self.run, metrics, self.task, self.live)

    @property
    def content(self) -> bytes:
        if self._content is None:
            result = self.result if self._format.is_graph else self.result.with_own_stock()
            del self.result  # The export gets its model, and may leave traces in it.
            subject = result.subject(self._format, result.model.cpu().eval())
            file = written_and_checked(subject, self._format, self.run.config())
            self._content, vars(self)["loaded"] = file.content, file.module
        return bytes(self._content)

    @cached_property
    def loaded(self) -> nn.Module:
        """The file, read back."""
        content = self.content
        if known := vars(self).get("loaded"):
            return known
        stock = self.live.copy() if self.live and not self._format.is_graph else None
        return self._format.read(content, RunSource(self.run).described(), stock)

    def running(self, example: Arguments, is_tuned: bool) -> nn.Module:
        """Return the file in its runtime. In float, untuned kernels would only cost an export."""
        if self._format.is_graph or not (is_tuned or isinstance(self.loaded, QuantizedModel)):
            return self.loaded
        if is_tuned not in (accelerated := vars(self).setdefault("accelerated", {})):
            accelerated[is_tuned] = accelerate(self.loaded, example, is_tuned)
        return accelerated[is_tuned]

    def release(self) -> None:
        for name in ("result", "loaded", "accelerated"):
            vars(self).pop(name, None)
        if isinstance(self._content, bytes):
            self._content = spilled(self._content)
        for step in self.steps:
            step.run.spill()
        return_freed_memory()

    @property
    def _format(self) -> Format:
        return FORMATS[self.format]


class Timer:
    """A timer compares files with the source's ONNX file, or with the source in PyTorch if that
    can have none.
    """

    def __init__(self, settings: CompressSettings, source: Artifact) -> None:
        self.seconds = min(MOST_SECONDS, max(LEAST_SECONDS, TIMED_SHARE * settings.time_budget))
        self.is_timing, self.source = settings.minimised == LATENCY, source
        started, result = time.monotonic(), source.result
        inputs = source.task.inputs(result.model)
        self.batch_size = settings.speed_batch_size if inputs.has_batch else 1
        self.arguments = inputs.batch(self.batch_size).arguments
        self.baseline_runtime, self._converted = ONNXRUNTIME, None
        self.source_bytes = len(source.content)
        export_seconds = time.monotonic() - started
        if not (is_graph := FORMATS[source.format].is_graph):
            # Where only the size counts, the export to ONNX would be time lost.
            runtimes = [ONNXRUNTIME, PYTORCH] if self.is_timing else [PYTORCH]
            baselines = Deployment(result.model, inputs).running_in_each(runtimes, self.batch_size)
            self.baseline_runtime, self._converted = next(baselines)
        started = time.monotonic()
        with torch.no_grad():
            self.arguments(self.baseline)
        # Each of the last two timings takes at least six rounds, of two calls for each model.
        self.closing_seconds = max(4 * self.seconds, 50 * (time.monotonic() - started))
        if not is_graph:  # the winner may not have been tuned yet
            self.closing_seconds = 2 * self.closing_seconds + export_seconds

    @property
    def baseline(self) -> nn.Module:
        """The source's own file is opened anew after each `release`, since it takes much memory."""
        return self._converted or self.source.loaded

    def running(self, artifact: Artifact) -> nn.Module:
        """Where only the size counts, tuning the kernels waits for the last timing."""
        return artifact.running(self.arguments, self.is_timing)

    def timings(self, artifacts: Sequence[Artifact]) -> Timings[Any]:
        """Time the artifacts in turns with the baseline, whose name is `SOURCE`."""
        field: dict[Any, nn.Module] = {a: a.running(self.arguments, True) for a in artifacts}
        return take_turns({SOURCE: self.baseline} | field, self.arguments, self.seconds)
