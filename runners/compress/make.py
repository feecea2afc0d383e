"""Making a candidate: its flags, and the ordinary runs that prune, retrain and quantize."""

import glob
import logging
import math
import statistics
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from models.export.registry import PRUNELAB
from models.kernels.build import sparse_library
from models.quantized.dynamic import linear_layers
from models.structure.layers import EMBEDDINGS, effective_weights
from runners.api.calls import Live, finished, job_for
from runners.api.result import Result
from runners.compress.artifact import Artifact, MadeRun, Timer
from runners.compress.settings import (
    FOR_EVERY_STEP,
    FOR_PRUNING,
    FOR_RETRAINING,
    HANDED_ON,
    LATENCY,
    CompressSettings,
)
from runners.compress.trials import CHANNEL, UNSTRUCTURED, Candidate, Method, TrainingSpeed
from runners.resolve.jobs import Job
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource, named_source
from runners.resolve.tasks import prepare_job
from runners.resolve.teachers import NamedTeacher, live_teacher, load_teacher
from strategies.pruning.options import BLOCK4
from strategies.settings import EvaluateSettings
from strategies.tasks.own import OwnTask
from strategies.training.teachers import LiveTeacher
from utilities.calls import Arguments
from utilities.data.splits import Samples, set_aside
from utilities.errors import InputError, Unsuited
from utilities.heap import return_freed_memory
from utilities.modes import evaluating
from utilities.nesting import tensors_in
from utilities.store import MemoryStore, Run
from utilities.terminal.output import silenced

logger = logging.getLogger("prunelab")

Flags = dict[str, Any]

UNCHANGED = {"strategy": "IMP", "recipe": "paper", "goal_sparsity": 0, "n_epochs_per_phase": 0}
# A fit of each layer to its bits would take as long as a retraining.
STATIC = {"strategy": "PTQ", "pipeline": "calibrate"}
DYNAMIC = {"strategy": "PTQ", "pipeline": "dynamic"}
BELOW_7_BITS = {"weight_observer": "mse", "bn_tuning_passes": 4}
MOST_PINNED = 0.25  # of the weights, which the first and the last layer may keep at 8 bits
NAMING_THE_SOURCE = ("checkpoint", "use_ema", "pretrained", "keep_head")
CALIBRATION_FLOPS, LEAST_CALIBRATION, USUAL_CALIBRATION = 2e12, 32, 512
# A transformer's wide layers gain from more samples, so it gets this many a second of the budget.
SAMPLES_A_SECOND, MOST_CALIBRATION = 1.2, 2048
RANGES_FLOPS = 1e11  # for one pass over the samples from which the quantizers take their ranges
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
CHEAP_FLOPS = 2e8  # Muon's products do not count below this, beside a step's overhead.
RELATIVE_RATE = 0.003  # the share of a weight's size by which a step moves it
# A transformer with few outputs has noisy gradients, and AdamW's usual rate would undo its fit.
FEW_OUTPUTS, RATE_SHARE_FOR_FEW = 16, 1 / 6
STEP_FLOPS, LEAST_BATCH, TOKENS_BATCH = 5e10, 8, 32  # A step's forward pass has at most so many.
EPOCHS_FOR_REPEATS = 0.3  # of one retraining, after which several more meet the same samples
SPLICED = 0.75  # of the texts, since a model soon learns the teacher's answers to the given ones


class Maker:
    """A maker turns a candidate into flags, and runs them."""

    def __init__(self, settings: CompressSettings, given: Flags, live: Live | None) -> None:
        """Check the flags, and run nothing."""
        self.settings, self.given, self.live = settings, given, live
        self._smaller_batches: Flags = {}
        self.job = self._source_job()
        self.task = prepare_job(self.job)
        self.batch_size = self.job.settings.data.batch_size
        self._teacher: NamedTeacher | None = None  # All runs share it, and its recorded answers.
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
            result = finished(self.job)
            steps = [MadeRun(self._flags(UNCHANGED, "exclude"), result.run)]
            self.source = self.artifact(steps, Method(), result)
            self.timer = Timer(self.settings, self.source)
        del result
        self.model = self.source.result.model.cpu()
        self._is_transformer = _has_token_layers(self.model, self.timer.arguments)
        # Outliers in the tokens' states would spoil a range that is fixed.
        self.has_static_ranges = not self._is_transformer
        self.model.to(self.task.device)
        self._choose_batch_size()
        self.steps_per_epoch = self._steps_beside_aside = self._n_steps(self.task.data.train)

    def _choose_batch_size(self) -> None:
        """In a short retraining, many small steps gain more than a few, and take less memory."""
        affordable = 2 ** math.floor(math.log2(STEP_FLOPS / _flops(self.source.run)))
        size = max(LEAST_BATCH, min(affordable, TOKENS_BATCH if self._is_transformer else math.inf))
        is_batched = getattr(self.task.data.train, "is_batched", False)
        if size < self.batch_size and not (is_batched or "batch_size" in self.given):
            self.batch_size = int(size)
            self._smaller_batches = {"batch_size": self.batch_size}

    def _n_steps(self, samples: Samples) -> int:
        if self._smaller_batches:
            return math.ceil(len(samples) / self.batch_size)
        return samples.steps_per_epoch(self.batch_size)

    def artifact(
        self, steps: list[MadeRun], method: Method, result: Result | None = None
    ) -> Artifact:
        """Without the last run's `result`, the runs are from an earlier call."""
        format = self.settings.format
        if format == "sparse_onnx" and method.pattern in (None, CHANNEL):  # which leave no zeros
            format = "onnx"
        live = self.job.source if isinstance(self.job.source, LiveSource) else None
        made = Artifact(steps, format, self.task, live, not result or result.metrics["reused"])
        if result:
            made.result = result
        return made

    def set_aside(self, n_samples: int) -> Samples:
        """Return the training samples that a candidate with this `set_aside` never sees."""
        aside, rest = set_aside(self.task.data.train, n_samples)
        self._steps_beside_aside = self._n_steps(rest)
        return aside

    def make(self, candidate: Candidate, start: Artifact | None, base: Artifact | None) -> Artifact:
        """Go on from the float model of `start`. The kept share counts from `base`."""
        steps, method = _float_steps(start), candidate.method
        self.source.release()
        result: Result | None = None
        if method.pattern:
            flags = self._pruning_flags(
                candidate, self._last(steps), self._last(_float_steps(base))
            )
            result = self._run(flags, steps)
        if method.bits:
            result = None  # A model's copies take much memory.
            result = self._quantize(method, steps)
        return self.artifact(steps, method, result)

    def _last(self, steps: list[MadeRun]) -> Run:
        return steps[-1].run if steps else self.source.run

    def _run(self, flags: Flags, steps: list[MadeRun]) -> Result:
        """Run the flags on the model of the last of the steps, and add the run to them."""
        live = self.live
        if steps and live:
            record = RunSource(steps[-1].run)
            model = record.load(record.described(), self.task.device, LiveSource(live[0]).copy())
            live = model.eval(), live[1]
        elif steps:
            flags = {key: value for key, value in flags.items() if key not in NAMING_THE_SOURCE}
            flags["checkpoint"] = steps[-1].run.name
        job = job_for(flags, live)
        if job.settings.loss.teacher:
            job = replace(job, teacher=self._teacher or self._first_teacher(job))
        return_freed_memory()
        result = finished(job)
        result.run.spill()
        steps.append(MadeRun(flags, result.run))
        return result

    def _first_teacher(self, job: Job) -> NamedTeacher | None:
        if not self.live:
            self._teacher = load_teacher(job.settings, self.task)
            return self._teacher
        self._teacher = live_teacher(self.model, self.task.device)
        teacher = self._teacher.teacher
        assert isinstance(teacher, LiveTeacher)
        teacher.model.load_state_dict(self.model.state_dict(), assign=True)  # One copy serves both.
        return self._teacher

    def training_speed(self) -> TrainingSpeed:
        """Choose the optimizer, and time a few of its steps in a run that is not stored. Muon gains
        more in a step than AdamW, but on wide layers its own products take most of the time.
        """
        weights = [weight.detach() for weight in effective_weights(self.model).values()]
        sides = (sorted((len(weight), weight[0].numel())) for weight in weights)
        muon_flops = sum(2 * short**2 * (long + 9 * short) for short, long in sides)
        step_flops = 4 * self.batch_size * _flops(self.source.run)
        optimizer = "muon" if muon_flops <= max(step_flops, CHEAP_FLOPS) else "adamw"
        optimizer = str(self.given.get("retrain_optimizer") or optimizer)
        size = statistics.median(float(weight.float().square().mean().sqrt()) for weight in weights)
        if self._is_transformer and len(weights[-1]) < FEW_OUTPUTS:
            size *= RATE_SHARE_FOR_FEW
        rates = {"muon": RELATIVE_RATE, "adamw": float(f"{RELATIVE_RATE * size:.1g}")}
        share = min(1.0, N_PILOT_STEPS / self.steps_per_epoch)
        own = PILOT | self._retraining_flags | {"retrain_optimizer": optimizer}
        own["retrain_epoch_share"] = share
        self.source.release()
        job = job_for(self._flags(own, *FOR_RETRAINING), self.live)
        last = finished(job.kept_in(MemoryStore())).run.snapshots()[-1]
        seconds = _seconds_of([last]) / round(share * self.steps_per_epoch)
        return TrainingSpeed(optimizer=optimizer, step_seconds=seconds, rate=rates.get(optimizer))

    def facts(self, candidate: Candidate, artifact: Artifact) -> dict[str, Any]:
        """Return what the runs tell of a candidate, as fields of its measurement."""
        last, facts = self._last(_float_steps(artifact)), dict[str, Any]()
        if candidate.n_steps:
            facts["rate"] = last.result()["phases"][0].get("peak_learning_rate")
            facts["step_seconds"] = _seconds_of(last.snapshots()) / candidate.n_steps
        steps = [(step.run.name, step.flags) for step in artifact.steps]
        description = self._described(candidate, last)
        return facts | {"run": artifact.run.name, "steps": steps, "description": description}

    def _described(self, candidate: Candidate, run: Run) -> str:
        method, parts = candidate.method, []
        if method.pattern == CHANNEL or method.base:
            parts.append(f"channels, {_flops(run) / _flops(self.source.run):.0%} of the FLOPs")
        if method.pattern not in (None, CHANNEL):
            blocks = " in blocks" if method.pattern == BLOCK4 else ""
            parts.append(f"{run.result()['final']['modular_sparsity']:.1%} sparse{blocks}")
        n_epochs = sum(map(self._n_epochs, candidate.chain))
        parts += [f"retrained for {n_epochs:.2g} epochs"] if n_epochs else []
        return ", ".join(parts + method.rounding)

    def _n_epochs(self, candidate: Candidate) -> float:
        steps = self._steps_beside_aside if candidate.set_aside else self.steps_per_epoch
        return candidate.n_steps / steps

    def _quantize(self, method: Method, steps: list[MadeRun]) -> Result:
        try:
            return self._run(self._quantizing_flags(method), steps)
        except Unsuited:
            self.has_static_ranges = False
            return self._run(self._quantizing_flags(method), steps)

    def _quantizing_flags(self, method: Method) -> Flags:
        assert method.bits
        own: Flags = {"weight_bits": (bits := method.bits), "repair": method.is_repaired}
        if not self.has_static_ranges:
            return self._flags(DYNAMIC | own)
        affordable = int(RANGES_FLOPS / _flops(self.source.run))
        size = min(max(affordable, LEAST_CALIBRATION), USUAL_CALIBRATION // 2)
        own = STATIC | own | {"calibration_size": size}
        if bits == 7:  # which are for speed, and so for every layer
            own["pin_ends"] = False
        elif bits < 7:
            sizes = [weight.numel() for weight in effective_weights(self.model).values()]
            is_pinned = sizes[0] + sizes[-1] <= MOST_PINNED * sum(sizes)
            own |= BELOW_7_BITS | ({} if is_pinned else {"pin_ends": False})
        return self._flags(own)

    def _pruning_flags(self, candidate: Candidate, start: Run, base: Run) -> Flags:
        pattern, kept, final = candidate.method.pattern, candidate.kept, base.result()["final"]
        own: Flags = {} if pattern == UNSTRUCTURED else {"pattern": pattern}
        own |= {"set_aside": candidate.set_aside} if candidate.set_aside else {}
        size = self._calibration_size(start)
        if size != USUAL_CALIBRATION and "calibration_size" not in self.given:
            own["calibration_size"] = size
        # The flags count from the dense model, or from the one that a call from Python is given.
        stock = (not self.live and start.description().get("stock_flops")) or _flops(start)
        if pattern == CHANNEL:
            own["target_flops"] = min(1.0, round(kept * _flops(base) / stock, 4))
            own["remove_branches"] = True
        elif self.settings.minimised == LATENCY:
            own["target_flops"] = round(kept * final["nonzero_inference_flops"] / stock, 4)
        else:
            own["goal_sparsity"] = round(1 - kept * (1 - final["modular_sparsity"]), 4)
        if not candidate.n_steps:
            return self._flags({"strategy": "OneShot", **own, "allocation": "error"}, *FOR_PRUNING)
        own["n_epochs_per_phase"] = n_epochs = math.ceil(self._n_epochs(candidate))
        if (share := round(self._n_epochs(candidate) / n_epochs, 4)) < 1:
            own["retrain_epoch_share"] = share
        own["retrain_optimizer"] = candidate.optimizer
        if n_earlier := sum(bool(link.n_steps) for link in candidate.chain[1:]):
            own["seed"] = self.job.settings.seed + n_earlier  # Or it would see the same batches.
        if candidate.rate and "retrain_schedule_init" not in self.given:
            own["retrain_schedule_init"] = candidate.rate
        if self._distills:
            own["teacher"] = self.job.source.name if self.live else self.source.run.name  # type: ignore[union-attr]
            if not self.task.has_pixels and self._n_epochs(candidate) >= EPOCHS_FOR_REPEATS:
                can_splice = isinstance(self.task, OwnTask) and self.task.can_splice
                own |= (
                    {"distill_splices": SPLICED} if can_splice else {"teacher_outputs": "recorded"}
                )
        own = {"strategy": "IMP", "recipe": "fast", **own, **self._retraining_flags}
        return self._flags(own | {"save_every": 0}, *FOR_PRUNING, *FOR_RETRAINING)

    def _calibration_size(self, start: Run) -> int:
        most = USUAL_CALIBRATION
        if self._is_transformer:
            affordable = min(SAMPLES_A_SECOND * self.settings.time_budget, MOST_CALIBRATION)
            most = max(most, int(affordable))
        return min(max(LEAST_CALIBRATION, int(CALIBRATION_FLOPS / _flops(start))), most)

    @cached_property
    def _distills(self) -> bool:
        flags = self._flags({"strategy": "IMP", "recipe": "fast"}, *FOR_RETRAINING)
        return job_for(flags, self.live).settings.loss.distill

    @cached_property
    def _retraining_flags(self) -> Flags:
        """A table of embeddings would take a third of a step, and most of its rows never occur."""
        tables = (name for name, m in self.model.named_modules() if isinstance(m, EMBEDDINGS))
        flags: Flags = {"frozen": frozen} if (frozen := list(map(glob.escape, tables))) else {}
        if self._distills and not self.task.has_pixels:
            flags |= {"distill_features": 1, "retrain_dropout": False}
        return flags

    def _flags(self, own: Flags, *further: str) -> Flags:
        """Add the user's flags that every run takes, and those that `further` names."""
        wanted = {*FOR_EVERY_STEP, *further} - own.keys()
        given = {key: value for key, value in self.given.items() if key in wanted}
        return own | self._smaller_batches | given | {"scoring": False}


def _has_token_layers(model: nn.Module, example: Arguments) -> bool:
    """Say whether any linear layer reads several rows of a sample, as a transformer's do."""
    n_axes = [0]

    def note(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        n_axes.append(tensors_in(output)[0].dim())

    with evaluating(model), ExitStack() as hooks:
        for name in linear_layers(model):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(note))
        example.copy()(model)
    return max(n_axes) > 2


def _float_steps(artifact: Artifact | None) -> list[MadeRun]:
    steps = artifact.steps if artifact else []
    return [step for step in steps if step.run.config()["strategy"] != "PTQ"]


def _flops(run: Run) -> int:
    return max(1, int(run.result()["final"]["baseline_inference_flops"]))


def _seconds_of(snapshots: list[Any]) -> float:
    return sum(v for found in snapshots for k, v in found.items() if k.endswith("epoch_run_time"))
