"""Making a candidate: one or two ordinary runs, and then the file that the user would get."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from models.export.registry import FORMATS, ONNXRUNTIME, PRUNELAB, PYTORCH, Format
from models.export.runtimes import Deployment
from models.kernels.build import sparse_library
from models.runtime.acceleration import accelerate
from models.structure.layers import prunable_weights
from runners.api.calls import Live, finished, job_for
from runners.api.result import Result
from runners.compress.settings import (
    FOR_EVERY_STEP,
    FOR_PRUNING,
    FOR_RETRAINING,
    HANDED_ON,
    LATENCY,
    CompressSettings,
)
from runners.compress.trials import CHANNEL, UNSTRUCTURED, Candidate, TrainingSpeed
from runners.deploy.exporting import written_and_checked
from runners.resolve.jobs import Job
from runners.resolve.stored_sources import named_source
from runners.resolve.tasks import prepare_job
from strategies.pruning.options import BLOCK4
from strategies.settings import EvaluateSettings
from utilities.data.splits import Samples, set_aside
from utilities.errors import InputError
from utilities.latency import Latency, compare_latency, take_turns
from utilities.snapshots import lookup
from utilities.store import MemoryStore
from utilities.terminal.output import silenced

logger = logging.getLogger("prunelab")

Flags = dict[str, Any]

UNCHANGED = {"strategy": "IMP", "recipe": "paper", "goal_sparsity": 0, "n_epochs_per_phase": 0}
# A fit of each layer to its bits would take as long as a retraining.
QUANTIZING = {"strategy": "PTQ", "pipeline": "calibrate", "calibration_size": 256}
BELOW_7_BITS = {"weight_observer": "mse", "bn_tuning_passes": 4}
MOST_PINNED = 0.25  # of the weights, which the first and the last layer may keep at 8 bits
NAMING_THE_SOURCE = ("checkpoint", "use_ema", "pretrained", "keep_head")
# A pilot run times the training in two short epochs, of which the first warms up.
PILOT = {
    "strategy": "IMP",
    "recipe": "fast",
    "method": "magnitude",
    "allocation": "global",
    "goal_sparsity": 0,
    "n_epochs_per_phase": 2,
    "retrain_schedule_init": 1e-6,
}
N_PILOT_STEPS = 3
MUON_IS_WORTH = 2.0  # times the seconds of a step with AdamW
TIMED_SHARE, LEAST_SECONDS, MOST_SECONDS = 0.005, 0.2, 3.0  # of the budget, for one timing


class MadeRun(NamedTuple):
    """One of a candidate's runs, with the flags that make it again."""

    flags: Flags
    result: Result


@dataclass(frozen=True)
class Artifact:
    """A candidate as it was made: its runs, in their order, and the last one's file."""

    steps: list[MadeRun]
    content: bytes
    loaded: nn.Module  # the file, read back
    module: nn.Module  # the same in its runtime
    is_tuned: bool

    @property
    def result(self) -> Result:
        return self.steps[-1].result


class Maker:
    """A maker turns a candidate into flags, runs them, and hands the result to its exporter."""

    def __init__(self, settings: CompressSettings, given: Flags, live: Live | None) -> None:
        """Check the flags, and run nothing."""
        self.settings, self.given, self.live = settings, given, live
        self.job = self._source_job()
        self.task = prepare_job(self.job)
        self._steps_beside_aside = self.task.steps_per_epoch
        # A mistake in the flags for later steps would else pass for a method that does not suit.
        job_for(self._flags({"strategy": "IMP", "recipe": "fast"}, *HANDED_ON), live)

    def _source_job(self) -> Job:
        """Resolve a run that changes nothing, so that the source is measured like a candidate."""
        named = EvaluateSettings.parsed(self.given)
        if not (self.live or named.get("checkpoint") or named.get("pretrained")):
            raise InputError(
                "compress takes a trained model. Give --checkpoint, or for a hub's weights --arch "
                "and --pretrained."
            )
        if not self.live and (source := named_source(self.given)):
            source.require_float_classifier("compress")
        job = job_for(self._flags(UNCHANGED, "exclude"), self.live)
        if job.source_job:  # which would train a new head for a hub's model, outside the budget
            self.given = self.given | {"keep_head": True}
            return job_for(self._flags(UNCHANGED, "exclude"), self.live)
        return job

    def make_source(self) -> None:
        if self.settings.running_in == PRUNELAB:
            sparse_library()  # so that a missing compiler shows at once
        logger.info("Measuring the source.")
        with silenced():
            step = MadeRun(self._flags(UNCHANGED, "exclude"), finished(self.job))
            self.exporter = Exporter(self.settings, step)
        self.source = self.exporter.source

    def set_aside(self, n_samples: int) -> Samples:
        """Return the training samples that a candidate with this `set_aside` never sees."""
        aside, rest = set_aside(self.task.data.train, n_samples)
        self._steps_beside_aside = rest.steps_per_epoch(self.job.settings.data.batch_size)
        return aside

    def make(self, candidate: Candidate, timings: Mapping[str, Any]) -> Artifact:
        steps: list[MadeRun] = []
        if candidate.method.pattern:
            flags = self._pruning_flags(candidate)
            steps.append(
                MadeRun(flags, finished(replace(job_for(flags, self.live), timings=timings)))
            )
        if bits := candidate.method.bits:
            flags, live = self._quantizing_flags(bits), self.live
            if steps and live:
                live = steps[0].result.model, live[1]
            elif steps:
                flags = {key: value for key, value in flags.items() if key not in NAMING_THE_SOURCE}
                flags["checkpoint"] = steps[0].result.run.name
            steps.append(MadeRun(flags, finished(job_for(flags, live))))
        # Where only the size counts, tuning the kernels waits for the winner.
        return self.exporter.export(steps, self.exporter.is_timing)

    def training_speed(self) -> TrainingSpeed:
        """Choose the optimizer by timing it. Muon gains more in a step than AdamW, but on wide
        layers with small batches its own products take most of the time.
        """
        if chosen := self.given.get("retrain_optimizer"):
            return self._pilot(str(chosen))
        muon, adamw = self._pilot("muon"), self._pilot("adamw")
        return muon if muon.step_seconds <= MUON_IS_WORTH * adamw.step_seconds else adamw

    def _pilot(self, optimizer: str) -> TrainingSpeed:
        """Time a few steps, in a run that is not stored."""
        share = min(1.0, N_PILOT_STEPS / self.task.steps_per_epoch)
        own = PILOT | {"retrain_epoch_share": share, "retrain_optimizer": optimizer}
        job = job_for(self._flags(own, *FOR_RETRAINING), self.live)
        last = finished(job.kept_in(MemoryStore())).run.snapshots()[-1]
        seconds = lookup(last, "epoch_run_time") / round(share * self.task.steps_per_epoch)
        return TrainingSpeed(optimizer=optimizer, step_seconds=seconds)

    def describe(self, candidate: Candidate, final: dict[str, Any]) -> str:
        """Say what was made. `final` has the metrics of the candidate's first run."""
        pattern, bits, parts = candidate.method.pattern, candidate.method.bits, []
        if pattern == CHANNEL:
            share = final["baseline_inference_flops"] / self._of_source("baseline_inference_flops")
            parts.append(f"channels, {share:.0%} of the FLOPs")
        elif pattern:
            blocks = " in blocks" if pattern == BLOCK4 else ""
            parts.append(f"{final['modular_sparsity']:.1%} sparse{blocks}")
        if candidate.n_steps:
            parts.append(f"retrained for {self._n_epochs(candidate):.2g} epochs")
        return ", ".join([*parts, f"{bits} bits"] if bits else parts)

    def _of_source(self, key: str) -> Any:
        return self.source.result.metrics["final"][key]

    def _n_epochs(self, candidate: Candidate) -> float:
        steps = self._steps_beside_aside if candidate.set_aside else self.task.steps_per_epoch
        return candidate.n_steps / steps

    def _quantizing_flags(self, bits: int) -> Flags:
        own = QUANTIZING | {"weight_bits": bits}
        if bits == 7:  # which are for speed, and so for every layer
            own["pin_ends"] = False
        elif bits < 7:
            sizes = [w.numel() for w in prunable_weights(self.source.result.model).values()]
            is_pinned = sizes[0] + sizes[-1] <= MOST_PINNED * sum(sizes)
            own |= BELOW_7_BITS | ({} if is_pinned else {"pin_ends": False})
        return self._flags(own)

    def _pruning_flags(self, candidate: Candidate) -> Flags:
        pattern, kept = candidate.method.pattern, candidate.kept
        own: Flags = {} if pattern == UNSTRUCTURED else {"pattern": pattern}
        own |= {"set_aside": candidate.set_aside} if candidate.set_aside else {}
        # The source may have been pruned before, and the flags count from the dense model.
        if pattern == CHANNEL:
            flops = self._of_source("baseline_inference_flops")
            stock = self.source.result.run.description().get("stock_flops") or flops
            own["target_flops"] = round(kept * flops / stock, 4)
        elif self.settings.minimised == LATENCY:
            own["target_speedup"] = round(1 / kept, 3)
            own["speed_batch_size"] = self.settings.speed_batch_size
        else:
            own["goal_sparsity"] = round(1 - kept * (1 - self._of_source("modular_sparsity")), 4)
        if not candidate.n_steps:
            return self._flags({"strategy": "OneShot", **own, "allocation": "error"}, *FOR_PRUNING)
        own["n_epochs_per_phase"] = n_epochs = math.ceil(self._n_epochs(candidate))
        if (share := round(self._n_epochs(candidate) / n_epochs, 4)) < 1:
            own["retrain_epoch_share"] = share
        own["retrain_optimizer"] = candidate.optimizer
        if candidate.rate and "retrain_schedule_init" not in self.given:
            own["retrain_schedule_init"] = candidate.rate
        own = {"strategy": "IMP", "recipe": "fast", **own, "save_every": 0}
        return self._flags(own, *FOR_PRUNING, *FOR_RETRAINING)

    def _flags(self, own: Flags, *further: str) -> Flags:
        """Add the user's flags that every run takes, and those that `further` names."""
        wanted = {*FOR_EVERY_STEP, *further} - own.keys()
        return own | {k: v for k, v in self.given.items() if k in wanted} | {"scoring": False}


class Exporter:
    """An exporter writes a run's file, loads it in its runtime, and times it beside the baseline.

    The baseline is the source's ONNX file, or the source in PyTorch if it can have none.
    """

    def __init__(self, settings: CompressSettings, source: MadeRun) -> None:
        self.runtime, self.format = settings.running_in, FORMATS[settings.format]
        self.seconds = min(MOST_SECONDS, max(LEAST_SECONDS, TIMED_SHARE * settings.time_budget))
        self.is_timing = settings.minimised == LATENCY
        usual = FORMATS["onnx"] if self.format.is_graph else self.format  # The source stays exact.
        subject, started = source.result.subject(usual), time.monotonic()
        ((self.batch_size, self.arguments),) = subject.batches((settings.speed_batch_size,)).items()
        self.source = self.export([source], False, usual)
        export_seconds = time.monotonic() - started
        self.baseline_runtime, self.baseline = ONNXRUNTIME, self.source.module
        if not self.format.is_graph:
            deployment = Deployment(subject.model, subject.inputs or self.arguments)
            # Where only the size counts, the export to ONNX would be time lost.
            runtimes = [ONNXRUNTIME, PYTORCH] if self.is_timing else [PYTORCH]
            baselines = deployment.running_in_each(runtimes, self.batch_size)
            self.baseline_runtime, self.baseline = next(baselines)
        started = time.monotonic()
        with torch.no_grad():
            self.arguments(self.baseline)
        # The last timing takes at least six rounds, of two calls for each of two models.
        self.closing_seconds = max(2 * self.seconds, 24 * (time.monotonic() - started))
        if not self.format.is_graph:  # the winner may not have been tuned yet
            self.closing_seconds = 2 * self.closing_seconds + export_seconds

    def export(
        self, steps: list[MadeRun], is_tuned: bool, format: Format | None = None
    ) -> Artifact:
        result, format = steps[-1].result, format or self.format
        file = written_and_checked(result.subject(format), format, result.run.config())
        running = self._running(file.module, is_tuned)
        return Artifact(steps, file.content, file.module, running, is_tuned)

    def _running(self, loaded: nn.Module, is_tuned: bool) -> nn.Module:
        return loaded if self.format.is_graph else accelerate(loaded, self.arguments, is_tuned)

    def latency(self, artifact: Artifact) -> Latency:
        if artifact.module is self.baseline:
            ms = take_turns({"": self.baseline}, self.arguments, self.seconds / 2).ms("")
            return Latency(self.batch_size, ms, ms, 1.0, (1.0, 1.0))
        tuned = artifact.module if artifact.is_tuned else self._running(artifact.loaded, True)
        return compare_latency(
            [self.baseline], [tuned], self.arguments, self.batch_size, self.seconds
        )
