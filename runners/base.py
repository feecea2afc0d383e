"""What all runs share: the checks, the name, the lock, reuse and resume, and the final record."""

import contextlib
import glob
import logging
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from models.kernels.stand_ins import OWN, PYTORCH, using_kernels
from models.loading.fitting import fitting_notices
from models.registry import LIVE
from models.structure.cost import measure_cost
from models.structure.inputs import InputRecord
from models.structure.layers import prunable_weights
from models.structure.widths import stored_widths
from runners.earlier_runs import (
    LAYER_TABLE,
    LAYER_TABLE_VERSION,
    SPELLINGS,
    as_it_began,
    warn_of_what_it_lacks,
)
from runners.identity import Identity
from runners.loop.monitor import Journal
from runners.loop.trainer import Trainer
from runners.loop.update import choose_kernels
from runners.resolve.jobs import Job, total_epochs, total_steps
from runners.resolve.teachers import load_teacher
from strategies.base import Context, SourceFacts
from strategies.pruning.masks import left_alone, lost_class_warning, rescaling_notices
from strategies.pruning.options import AllocationSettings, layers_of
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.training.optimizers import parameter_groups
from strategies.training.recalibration import batch_norms
from utilities import distributed
from utilities.devices import DEFAULT_THREADS
from utilities.errors import InputError, Unsuited
from utilities.files import hash_value
from utilities.provenance import environment, warn_of_other_code, warn_of_other_conditions
from utilities.settings.fields import Role
from utilities.store import Run
from utilities.terminal.progress import Progress
from utilities.tracking import Tracker, mirror_finished

logger = logging.getLogger("prunelab")


class Runner:
    """A runner takes a job through the trainer, or finds that its run has finished.

    Making one checks the job against the model and names the run, but writes nothing. The
    subclasses in `scratch.py` and `pretrained.py` supply the model.
    """

    def __init__(self, job: Job, task: Task, model: nn.Module, facts: SourceFacts) -> None:
        self.job, self.task = job, task
        self.settings, self.store = job.settings, job.store
        self._check_fit(model)
        self.teacher = job.teacher or load_teacher(self.settings, task)
        self.first_widths = stored_widths(model)
        self.stock_flops = (
            task.description.stock_flops or measure_cost(model, task.example(model)).flops
        )
        self.data_fingerprint = task.fingerprint(model)
        evaluator = task.evaluator(self.settings, self.stock_flops)
        evaluator.is_scoring = self.settings.monitoring.scoring
        teacher = self.teacher.teacher if self.teacher else None
        context = Context(
            model, task, evaluator, facts, teacher, {}, dict(job.timings), job.repeats_first_release
        )
        self._build_strategy(self.settings, context)
        start = self._start_fingerprint()
        if self.teacher:
            start = hash_value([start, self.teacher.fingerprint])
        names = [Identity.of(self.settings, self.data_fingerprint, start, s) for s in SPELLINGS]
        stored = (name for name in reversed(names) if self.store.run(name.name).started)
        self.identity = next(stored, names[0])
        self._training_digests = {name.training_digest for name in names}
        self.run = self.store.run(self.identity.name)

    def complete(
        self, progress: Progress, force: bool = False, wait: bool = False
    ) -> dict[str, Any]:
        """Train what is missing of the run, and return its result."""
        if not progress.done_steps:  # or else the source's run, in this command, has said them
            for notice in fitting_notices(self.strategy.model):
                logger.info("%s", notice)
        # A finished run needs no lock, so that a read-only store can serve it.
        if force or not distributed.on_main(lambda: self.run.finished):
            with contextlib.ExitStack() as stack:
                if distributed.is_main():
                    stack.enter_context(self.store.locked(self.run, wait))
                if opened := distributed.on_main(lambda: self._open(force)):
                    threads, kernels = opened
                    torch.set_num_threads(threads)
                    with using_kernels(kernels):
                        self._train(progress)
                    return distributed.on_main(self.run.result) | {"reused": False}
        progress.done_steps += total_steps(self.settings, self.task)
        logger.info("%s has finished before; --force trains it anew.", self.run.name)
        warn_of_other_code(self.run)
        warn_of_what_it_lacks(self.run, self.settings, self.strategy.context.model)
        mirror_finished(self.settings.tracking, self.run)
        return self.run.result() | {"reused": True}

    def equivalents(self) -> Iterator[Run]:
        """Yield the stored runs that train these weights, whatever they measure on the way."""
        for run in self.store.runs(self.identity.prefix):
            with contextlib.suppress(InputError):  # another run's damage is not this one's problem
                if run.provenance()["training_digest"] in self._training_digests:
                    yield run

    def finished_equivalent(self, kept_epoch: int = 0) -> Run | None:
        """Return this run if it has finished, or else an equivalent that kept that epoch."""
        serving = (r for r in self.equivalents() if r.finished and r.has_epoch_weights(kept_epoch))
        return self.run if self.run.finished else next(serving, None)

    def _train(self, progress: Progress) -> None:
        if earlier := as_it_began(self.run, self.settings, self.strategy.context):
            self._build_strategy(*earlier)
        strategy = self.strategy
        notices, layers = strategy.notices(), layers_of(strategy.settings)
        if layers:
            notices = [*notices, *rescaling_notices(strategy.model, layers.exclude)]
        for notice in notices:
            logger.info("%s", notice)
        tracker = Tracker(self.settings.tracking, self.run)
        try:
            journal = Journal(self.run, tracker, isinstance(layers, AllocationSettings))
            measured = Trainer(strategy, journal, progress, self.task.device).train()
            self._finish(journal, measured)
            tracker.summarise()
        finally:
            # Only the writer looks: on NFS, the others would cache that the result is missing.
            tracker.close(succeeded=distributed.is_main() and self.run.finished)

    def _start_fingerprint(self) -> str | None:
        """Hash the weights that the run starts from, unless its settings determine them."""
        return None

    def _source_records(self) -> tuple[dict[str, str] | None, dict[str, Any]]:
        """Return how the provenance names the source, and what identifies it for any seed."""
        return None, {}

    def _check_fit(self, model: nn.Module) -> None:
        """Refuse, before any training, what shows only once the model and the data are known."""
        settings = self.settings
        if settings.data.batch_size < distributed.size():
            raise InputError(
                f"--batch_size {settings.data.batch_size} is shared by {distributed.size()} "
                "processes. Raise it, or start fewer."
            )
        if not prunable_weights(model):
            raise InputError(
                f"{settings.arch} has no convolution, linear or recurrent weight to prune."
            )
        trains = total_epochs(settings) > 0
        if any(parameter.requires_grad for parameter in model.parameters()):
            parameter_groups(model, settings.optimization, model, set())
        elif trains:
            raise InputError("All parameters of the model are frozen. Call requires_grad_() on it.")
        if settings.recalibration.recalibrate_batches and not batch_norms(model):
            raise InputError(f"{settings.arch} has no BatchNorm. Leave --recalibrate_batches out.")
        self.task.check(model, settings, trains)
        first = self.job.strategy.first_stage(settings)
        if settings.loss.distill and not first.loss.distill:  # BIMP's dense stage has no teacher
            self.task.check(model, first, trains)

    def _build_strategy(self, settings: RunSettings, context: Context) -> None:
        """Make the strategy, with the weights that the task spares added to `--exclude`."""
        layers, spared = layers_of(settings), self.task.unprunable(context.model)
        if layers and spared and not layers.prune_tied_embeddings:
            excluded = (*(layers.exclude or ()), *map(glob.escape, spared))
            settings = settings.model_copy(update={"exclude": excluded})
            context.spared.update(spared)
        try:
            self.strategy = self.job.strategy(settings, context)
        except Unsuited:
            if not self.job.fallback:
                raise
            self.job = self.job.updated(self.job.fallback)
            self.settings = self.job.settings
            self.strategy = self.job.strategy(self.settings, context)

    def _open(self, force: bool) -> tuple[int, str] | None:
        """Create or reopen the run, and return the thread count and the kernels to train with.
        Return None if another process has finished it meanwhile.
        """
        if force and self.run.is_stored and self.run.path.exists():
            logger.info("The earlier run is kept in %s.", self.store.set_aside(self.run))
        if self.run.finished:
            return None
        machine, update = self.settings.machine, self.settings.update
        began = self.run.provenance() if self.run.started else None
        threads = began["threads"] if began else machine.threads or DEFAULT_THREADS
        torch.set_num_threads(threads)
        are_wanted = began["kernels"] == OWN if began else machine.kernels == "auto"
        if self.run.is_stored:
            logger.info("%s %s", "Resuming" if began else "Starting", self.run.path)
        kernels = choose_kernels(self.strategy.model, update, self.task.device, are_wanted)
        now = environment(self.task.device, update.compile, kernels)
        if began:
            self._reopen(began, now)
        else:
            self._create(threads, now)
        return threads, kernels

    def _create(self, threads: int, now: dict[str, Any]) -> None:
        data, (source, source_identity) = self.task.data, self._source_records()
        settings = self.settings.identifying(Role.WEIGHTS)
        del settings["seed"]
        unseeded = {"settings": settings, "data": data.fingerprint}
        if self.job.own_data:  # a live model's name does not tell it from another of its class
            unseeded["start"] = self.data_fingerprint
        unseeded |= source_identity
        if self.teacher:
            unseeded["teacher"] = self.teacher.unseeded_identity
        provenance = {
            **now,
            "data": {
                "fingerprint": data.fingerprint,
                "identity": data.identity,
                "directory": data.directory and str(data.directory.absolute()),
            },
            "source": source,
            "teacher": self.teacher and self.teacher.fingerprint,
            "recipe": unseeded,
            "training_digest": self.identity.training_digest,
            "tracking_id": f"{self.identity.digest}-{uuid.uuid4().hex[:8]}",
            "resumes": [],
            LAYER_TABLE: LAYER_TABLE_VERSION,
        }
        config = self.job.config() | {"threads": threads}
        self.run.start(config, self.task.description.model_dump(mode="json"), provenance)

    def _reopen(self, provenance: dict[str, Any], now: dict[str, Any]) -> None:
        machine = self.settings.machine
        if provenance["threads"] != (machine.threads or DEFAULT_THREADS):
            logger.info("It keeps its recorded thread count, %d.", provenance["threads"])
        warn_of_other_code(self.run)
        if now["kernels"] == OWN and machine.kernels == PYTORCH:
            logger.info("It keeps its recorded kernels, prunelab's.")
        warn_of_other_conditions(provenance, now)
        provenance["resumes"].append(now)
        self.run.write_provenance(provenance)

    def _finish(self, journal: Journal, measured: dict[str, Any]) -> None:
        strategy, context, model = self.strategy, self.strategy.context, self.strategy.model
        journal.warn_of_empty_layers(measured["final"])
        self.run.write_rates(journal.rates, strategy.history)
        if self.teacher:
            self.teacher.keep_logits(self.run, self.task)
        if splits := self.task.data.image_splits:  # so that later runs never score on these images
            self.run.write_image_splits(splits)
        self.run.write_description(self._final_description())
        summary = {**measured, "training": journal.cost, **strategy.summary}
        if context.timings:
            summary["timings"] = context.timings
        if layers := layers_of(strategy.settings):
            summary["left_alone"] = list(
                map(asdict, left_alone(model, layers.exclude, context.spared))
            )
            if warning := lost_class_warning(model, self.task.description.class_names):
                logger.warning("%s", warning)
        self.run.finish(model.state_dict(), strategy.final_masks(), summary)

    def _final_description(self) -> dict[str, Any]:
        model, description = self.strategy.model, self.task.description
        update: dict[str, Any] = {}
        widths = stored_widths(model)
        if changed := {n: w for n, w in widths.items() if w != self.first_widths.get(n)}:
            update = {"widths": description.widths | changed, "stock_flops": self.stock_flops}
        if description.arch.startswith(LIVE):  # whose class may be wider than the model was
            update["widths"] = self.first_widths | changed
        update["inputs"] = InputRecord.of(self.task.inputs(model))
        update |= self.strategy.description_changes()
        return description.model_copy(update=update).model_dump(mode="json")
