"""Each candidate as one or two ordinary runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from models.structure.layers import prunable_weights
from runners.api.calls import finished, job_for
from runners.api.result import Result
from runners.compress.candidates import Candidate, Pace
from runners.compress.planning import CHANNEL, UNSTRUCTURED
from runners.compress.settings import (
    FOR_EVERY_STEP,
    FOR_PRUNING,
    FOR_RETRAINING,
    HANDED_ON,
    LATENCY,
    CompressSettings,
)
from runners.resolve.jobs import Job
from runners.resolve.own_data import OwnData
from runners.resolve.stored_sources import named_source
from strategies.pruning.options import BLOCK4
from strategies.settings import EvaluateSettings
from utilities.errors import InputError
from utilities.snapshots import lookup
from utilities.store.store import MemoryStore

Flags = dict[str, Any]

UNCHANGED = {"strategy": "IMP", "recipe": "paper", "goal_sparsity": 0, "n_epochs_per_phase": 0}
# A fit of each layer to its bits would take as long as a retraining.
QUANTIZING = {"strategy": "PTQ", "pipeline": "calibrate", "calibration_size": 256}
BELOW_7_BITS = {"weight_observer": "mse", "bn_tuning_passes": 4}
NAMING_THE_SOURCE = ("checkpoint", "use_ema", "pretrained", "keep_head")
# Two short epochs, of which the first warms up.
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
MOST_PINNED = 0.25  # of the weights, which the first and the last layer may keep at 8 bits


@dataclass(frozen=True)
class Made:
    result: Result
    steps: list[tuple[Flags, Result]]  # each run with its flags, the first first


@dataclass
class Maker:
    """`live` has the model and the data of a call from Python."""

    settings: CompressSettings
    given: Flags
    live: tuple[nn.Module, OwnData] | None = None
    source: Made = field(init=False)
    steps_per_epoch: int = field(init=False)
    steps_beside_aside: int = field(init=False)  # of an epoch without the samples that steer

    def source_job(self) -> Job:
        """The source as a run of its own, so that it is exported and measured like a candidate."""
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

    def check_flags(self) -> None:
        """A mistake in those for later steps would else pass for a method that does not suit."""
        job_for(self._flags({"strategy": "IMP", "recipe": "fast"}, *HANDED_ON), self.live)

    def begin(self, job: Job, steps_per_epoch: int) -> None:
        result, self.steps_per_epoch = finished(job), steps_per_epoch
        self.source = Made(result, [(self._flags(UNCHANGED, "exclude"), result)])

    def make(self, candidate: Candidate, timings: Mapping[str, Any]) -> Made:
        steps: list[tuple[Flags, Result]] = []
        if candidate.route.pattern:
            flags = self._pruning(candidate)
            steps.append((flags, finished(replace(job_for(flags, self.live), timings=timings))))
        if bits := candidate.route.bits:
            flags, live = self._quantizing(bits), self.live
            if steps and live:
                live = steps[0][1].model, live[1]
            elif steps:
                flags = {key: value for key, value in flags.items() if key not in NAMING_THE_SOURCE}
                flags["checkpoint"] = steps[0][1].run.name
            steps.append((flags, finished(job_for(flags, live))))
        return Made(steps[-1][1], steps) if steps else self.source

    def pace(self) -> Pace:
        """Muon gains more in a step than AdamW, but on wide layers with small batches its own
        products take most of the time.
        """
        if chosen := self.given.get("retrain_optimizer"):
            return self._piloted(str(chosen))
        muon, adamw = self._piloted("muon"), self._piloted("adamw")
        return muon if muon.step_seconds <= MUON_IS_WORTH * adamw.step_seconds else adamw

    def _piloted(self, optimizer: str) -> Pace:
        """From a few steps, which are kept nowhere."""
        share = min(1.0, N_PILOT_STEPS / self.steps_per_epoch)
        own = PILOT | {"retrain_epoch_share": share, "retrain_optimizer": optimizer}
        job = job_for(self._flags(own, *FOR_RETRAINING), self.live)
        last = finished(job.kept_in(MemoryStore())).run.snapshots()[-1]
        seconds = lookup(last, "epoch_run_time") / round(share * self.steps_per_epoch)
        return Pace(optimizer=optimizer, step_seconds=seconds)

    def describe(self, candidate: Candidate, made: Made) -> str:
        pattern, bits, final = (
            candidate.route.pattern,
            candidate.route.bits,
            made.steps[0][1].metrics,
        )
        parts = []
        if pattern == CHANNEL:
            parts.append(f"channels, {_flops(final) / _flops(self._source):.0%} of the FLOPs")
        elif pattern:
            blocks = " in blocks" if pattern == BLOCK4 else ""
            parts.append(f"{final['final']['modular_sparsity']:.1%} sparse{blocks}")
        if candidate.n_steps:
            parts.append(f"retrained for {self._n_epochs(candidate):.2g} epochs")
        parts += [f"{bits} bits"] if bits else []
        return ", ".join(parts) or "the source"

    @property
    def _source(self) -> dict[str, Any]:
        return self.source.result.metrics

    def _n_epochs(self, candidate: Candidate) -> float:
        is_shorter = bool(candidate.set_aside)
        return candidate.n_steps / (self.steps_beside_aside if is_shorter else self.steps_per_epoch)

    def _quantizing(self, bits: int) -> Flags:
        own = QUANTIZING | {"weight_bits": bits}
        if bits == 7:  # which are for speed, and so for every layer
            own["pin_ends"] = False
        elif bits < 7:
            sizes = [
                weight.numel() for weight in prunable_weights(self.source.result.model).values()
            ]
            is_pinned = sizes[0] + sizes[-1] <= MOST_PINNED * sum(sizes)
            own |= BELOW_7_BITS | ({} if is_pinned else {"pin_ends": False})
        return self._flags(own)

    def _pruning(self, candidate: Candidate) -> Flags:
        pattern, kept = candidate.route.pattern, candidate.kept
        own: Flags = {} if pattern == UNSTRUCTURED else {"pattern": pattern}
        own |= {"set_aside": candidate.set_aside} if candidate.set_aside else {}
        # The source may have been pruned before, and the flags count from the dense model.
        if pattern == CHANNEL:
            stock = self.source.result.run.description().get("stock_flops") or _flops(self._source)
            own["target_flops"] = round(kept * _flops(self._source) / stock, 4)
        elif self.settings.minimised == LATENCY:
            own["target_speedup"] = round(1 / kept, 3)
            own["speed_batch_size"] = self.settings.speed_batch_size
        else:
            density = 1 - self._source["final"]["modular_sparsity"]
            own["goal_sparsity"] = round(1 - kept * density, 4)
        if not candidate.n_steps:
            return self._flags({"strategy": "OneShot", **own, "allocation": "error"}, *FOR_PRUNING)
        n_epochs = math.ceil(self._n_epochs(candidate))
        share = round(self._n_epochs(candidate) / n_epochs, 4)
        own |= {"n_epochs_per_phase": n_epochs} | (
            {"retrain_epoch_share": share} if share < 1 else {}
        )
        own |= {"retrain_optimizer": candidate.optimizer}
        if candidate.rate and "retrain_schedule_init" not in self.given:
            own["retrain_schedule_init"] = candidate.rate
        own = {"strategy": "IMP", "recipe": "fast", **own, "save_every": 0}
        return self._flags(own, *FOR_PRUNING, *FOR_RETRAINING)

    def _flags(self, own: Flags, *further: str) -> Flags:
        taken = {k: v for k, v in self.given.items() if k in FOR_EVERY_STEP or k in further}
        return own | {k: v for k, v in taken.items() if k not in own} | {"scoring": False}


def _flops(result: dict[str, Any]) -> int:
    return int(result["final"]["baseline_inference_flops"])
