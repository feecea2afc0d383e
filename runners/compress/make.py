"""Making a candidate: the ordinary runs that prune, retrain and quantize."""

import logging
from dataclasses import replace
from typing import Any

from models.export.registry import PRUNELAB
from models.kernels.build import sparse_library
from runners.api.calls import Live, finished, job_for
from runners.api.result import Result
from runners.compress.artifact import Artifact, MadeRun, Timer
from runners.compress.flags import (
    FAST,
    UNCHANGED,
    FlagChooser,
    Flags,
    flops_of,
    has_token_layers,
    with_users_flags,
)
from runners.compress.settings import (
    FOR_RETRAINING,
    HANDED_ON,
    CompressSettings,
)
from runners.compress.trials import CHANNEL, Candidate, Method, TrainingSpeed
from runners.resolve.jobs import Job
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource, named_source
from runners.resolve.tasks import prepare_job
from runners.resolve.teachers import NamedTeacher, live_teacher, load_teacher
from strategies.pruning.options import BLOCK4
from strategies.settings import EvaluateSettings
from strategies.training.teachers import LiveTeacher
from utilities.data.splits import Samples, set_aside
from utilities.errors import InputError, Unsuited
from utilities.heap import return_freed_memory
from utilities.store import MemoryStore, Run
from utilities.terminal.output import silenced

logger = logging.getLogger("prunelab")

NAMING_THE_SOURCE = ("checkpoint", "use_ema", "pretrained", "keep_head")


class Maker:
    """It measures the source, and makes each candidate of it."""

    def __init__(self, settings: CompressSettings, given: Flags, live: Live | None) -> None:
        """Check the flags, and run nothing."""
        self.settings, self.given, self.live = settings, given, live
        self.job = self._source_job()
        self.task = prepare_job(self.job)
        self._teacher: NamedTeacher | None = None  # All runs share it, and its recorded answers.
        # A mistake in the flags for later steps would else pass for a method that does not suit.
        job_for(with_users_flags(FAST, self.given, *HANDED_ON), live)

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
        job = job_for(self._source_flags(), self.live)
        if job.source_job:  # which would train a new head for a hub's model, outside the budget
            self.given = self.given | {"keep_head": True}
            return job_for(self._source_flags(), self.live)
        return job

    def _source_flags(self) -> Flags:
        return with_users_flags(UNCHANGED, self.given, "exclude")

    def make_source(self) -> None:
        if self.settings.running_in == PRUNELAB:
            sparse_library()  # so that a missing compiler shows at once
        logger.info("Measuring the source.")
        with silenced():
            result = finished(self.job)
            steps = [MadeRun(self._source_flags(), result.run)]
            self.source = self.artifact(steps, Method(), result)
            self.timer = Timer(self.settings, self.source)
        del result
        self.model = self.source.result.model.cpu()
        is_transformer = has_token_layers(self.model, self.timer.arguments)
        self.model.to(self.task.device)
        retraining = job_for(with_users_flags(FAST, self.given, *FOR_RETRAINING), self.live)
        self.flags = FlagChooser(
            self.settings,
            self.given,
            self.job,
            self.task,
            self.source.run,
            self.model,
            is_transformer=is_transformer,
            distills=retraining.settings.loss.distill,
        )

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
        self.flags.steps_beside_aside = self.flags.n_steps(rest)
        return aside

    def make(self, candidate: Candidate, start: Artifact | None, base: Artifact | None) -> Artifact:
        """Go on from the float model of `start`. The kept share counts from `base`."""
        steps, method = _float_steps(start), candidate.method
        self.source.release()
        result: Result | None = None
        if method.pattern:
            flags = self.flags.pruning(candidate, self._last(steps), self._last(_float_steps(base)))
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
        """Time a few steps in a run that is not stored."""
        self.source.release()
        flags, rate = self.flags.pilot()
        last = finished(job_for(flags, self.live).kept_in(MemoryStore())).run.snapshots()[-1]
        n_steps = round(flags["retrain_epoch_share"] * self.flags.steps_per_epoch)
        seconds = _seconds_of([last]) / n_steps
        return TrainingSpeed(optimizer=flags["retrain_optimizer"], step_seconds=seconds, rate=rate)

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
            parts.append(f"channels, {flops_of(run) / flops_of(self.source.run):.0%} of the FLOPs")
        if method.pattern not in (None, CHANNEL):
            blocks = " in blocks" if method.pattern == BLOCK4 else ""
            parts.append(f"{run.result()['final']['modular_sparsity']:.1%} sparse{blocks}")
        n_epochs = sum(map(self.flags.n_epochs, candidate.chain))
        parts += [f"retrained for {n_epochs:.2g} epochs"] if n_epochs else []
        return ", ".join(parts + method.rounding)

    def _quantize(self, method: Method, steps: list[MadeRun]) -> Result:
        try:
            return self._run(self.flags.quantizing(method), steps)
        except Unsuited:
            self.flags.has_static_ranges = False
            return self._run(self.flags.quantizing(method), steps)


def _float_steps(artifact: Artifact | None) -> list[MadeRun]:
    steps = artifact.steps if artifact else []
    return [step for step in steps if step.run.config()["strategy"] != "PTQ"]


def _seconds_of(snapshots: list[Any]) -> float:
    return sum(v for found in snapshots for k, v in found.items() if k.endswith("epoch_run_time"))
