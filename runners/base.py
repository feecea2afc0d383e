"""What all runs share: the directory, the lock, reuse and resume, and the finished record."""

import contextlib
import glob
import logging
import uuid
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from models.kernels.choice import kernels_for
from models.kernels.stand_ins import OWN, PYTORCH, using_kernels
from models.loading.fitting import fitting_notices
from models.registry import ARCHITECTURES, LIVE
from models.structure.cost import measure_cost
from models.structure.inputs import InputRecord
from models.structure.widths import layer_widths
from runners.earlier_runs import (
    LAYER_TABLE,
    LAYER_TABLE_VERSION,
    as_it_began,
    layer_table_of,
    warn_of_missing_repairs,
    warn_of_unknown_layers,
)
from runners.loop.monitor import Journal
from runners.loop.trainer import Trainer
from runners.loop.update import can_fuse
from runners.resolve.checks import check_fit
from runners.resolve.jobs import Job
from runners.resolve.lengths import total_steps
from runners.resolve.named_teacher import load_teacher
from runners.resolve.sources import Source
from strategies.base import Context, SourceFacts
from strategies.pruning.masks import left_alone, lost_class_warning, rescaling_notices
from strategies.pruning.options import AllocationSettings, layers_of
from strategies.settings import RunSettings
from strategies.spellings import SPELLINGS
from strategies.tasks.base import Task
from strategies.training.objectives import RecordedTeacher
from utilities import distributed
from utilities.devices import DEFAULT_THREADS
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.settings.fields import Role
from utilities.snapshots import warn_if_validation_was_seen
from utilities.store.identity import Identity
from utilities.store.logits import Recording, write_logits
from utilities.store.provenance import code_version, environment, warn_of_other_conditions
from utilities.store.run import TEACHER_LOGITS, Run
from utilities.tensors import weights_sha256
from utilities.terminal.progress import Progress
from utilities.tracking import Tracker, mirror_finished

logger = logging.getLogger("prunelab")


class Runner:
    """A job with its task and starting model: everything that names the run is known."""

    def __init__(
        self, job: Job, task: Task, model: nn.Module, facts: SourceFacts, source: Source | None
    ) -> None:
        self.job, self.task, self.source = job, task, source
        self.settings, self.store = job.settings, job.store
        check_fit(model, self.settings, task)
        self.teacher = load_teacher(self.settings, task)
        self.first_widths = layer_widths(model)
        self.stock_flops = (
            task.description.stock_flops or measure_cost(model, task.example(model)).flops
        )
        self.data_fingerprint = task.fingerprint(model)
        self.source_digest = weights_sha256(model.state_dict()) if source else ""
        evaluator = task.evaluator(self.settings, self.stock_flops)
        evaluator.is_scoring = self.settings.monitoring.scoring
        teacher = self.teacher.teacher if self.teacher else None
        context = Context(
            model, task, evaluator, facts, teacher, {}, dict(job.timings), job.repeats_first_release
        )
        self._build_strategy(self.settings, context, task.unprunable(model))
        start = self._start_fingerprint(model, facts)
        names = [Identity.of(self.settings, self.data_fingerprint, start, s) for s in SPELLINGS]
        stored = (name for name in reversed(names) if self.store.run(name.name).started)
        self.identity = next(stored, names[0])
        self._training_digests = {name.training_digest for name in names}
        self.run = self.store.run(self.identity.name)

    def _build_strategy(
        self, settings: RunSettings, context: Context, spared: dict[str, str]
    ) -> None:
        """`spared` are weights to treat as if `--exclude` named them, each with the reason."""
        layers = layers_of(settings)
        if layers and spared and not layers.prune_tied_embeddings:
            excluded = (*(layers.exclude or ()), *map(glob.escape, spared))
            settings = settings.model_copy(update={"exclude": excluded})
            context.spared.update(spared)
        self.strategy = self.job.strategy(settings, context)

    def _start_fingerprint(self, model: nn.Module, facts: SourceFacts) -> str | None:
        """Of the weights that the run starts from, and of any teacher."""
        fingerprint = None
        if self.source:
            early = [weights_sha256(facts.early_weights)] if facts.early_weights else []
            history = facts.history and vars(facts.history)
            fingerprint = hash_value([self.source_digest, history, *early])
        elif self.settings.arch not in ARCHITECTURES:
            # A hub's weights, or what the user's file imports, can change under the same name.
            fingerprint = weights_sha256(model.state_dict())
        return hash_value([fingerprint, self.teacher.fingerprint]) if self.teacher else fingerprint

    def finished_equivalent(self, kept_epoch: int = 0) -> Run | None:
        """A finished run with these weights, even if it measured other things on the way."""
        if self.run.finished:
            return self.run
        for run in self.store.runs(self.identity.prefix):
            with contextlib.suppress(InputError):  # another run's damage is not this one's problem
                digest = run.provenance()["training_digest"]
                serves = run.finished and run.has_epoch_weights(kept_epoch)
                if serves and digest in self._training_digests:
                    return run
        return None

    def complete(
        self, progress: Progress, force: bool = False, wait: bool = False
    ) -> dict[str, Any]:
        """Return the run's result, after training what is missing."""
        if not progress.done_steps:  # or else the source's run, in this command, has said them
            for notice in fitting_notices(self.strategy.model):
                logger.info("%s", notice)
        result = self._result(progress, force, wait)
        if self.source and self.source.may_have_seen_validation(self.task):
            warn_if_validation_was_seen(result.get("trained", result["final"]))
        return result

    def _result(self, progress: Progress, force: bool, wait: bool) -> dict[str, Any]:
        # A finished run needs no lock, so that a read-only store can serve it.
        if force or not distributed.on_main(lambda: self.run.finished):
            with (
                self.store.locked(self.run, wait)
                if distributed.is_main()
                else contextlib.nullcontext()
            ):
                if opened := distributed.on_main(lambda: self._open(force)):
                    threads, kernels = opened
                    torch.set_num_threads(threads)
                    with using_kernels(kernels):
                        self._train(progress)
                    return distributed.on_main(self.run.result) | {"reused": False}
        progress.done_steps += total_steps(self.settings, self.task)
        logger.info("%s has finished before; --force trains it anew.", self.run.name)
        self._mention_other_code()
        warn_of_unknown_layers(self.run, self.settings, self.strategy.context.model)
        warn_of_missing_repairs(self.run, self.settings)
        mirror_finished(self.settings.tracking, self.run)
        return self.run.result() | {"reused": True}

    def _open(self, force: bool) -> tuple[int, str] | None:
        """Returns the threads and kernels to train with; None if another process has finished."""
        if force and self.run.is_stored and self.run.path.exists():
            logger.info("The earlier run is kept in %s.", self.store.set_aside(self.run))
        if self.run.finished:
            return None
        kernels = self._reopen() if self.run.started else self._create()
        return torch.get_num_threads(), kernels

    def _kernels(self, are_wanted: bool) -> str:
        are_usable = are_wanted and can_fuse(self.settings.update, self.task.device)
        return kernels_for(self.strategy.model) if are_usable else PYTORCH

    def _train(self, progress: Progress) -> None:
        if (version := distributed.on_main(lambda: layer_table_of(self.run))) < LAYER_TABLE_VERSION:
            context = replace(self.strategy.context, is_of_first_release=version == 1)
            settings, spared = as_it_began(self.settings, context.model, version)
            context.spared.update(spared)
            if settings != self.settings or getattr(settings, "pattern", "") == "channel":
                self._build_strategy(settings, context, self.task.unprunable(context.model))
        notices, layers = self.strategy.notices(), layers_of(self.strategy.settings)
        if layers:
            notices = [*notices, *rescaling_notices(self.strategy.model, layers.exclude)]
        for notice in notices:
            logger.info("%s", notice)
        tracker = Tracker(self.settings.tracking, self.run)
        try:
            journal = Journal(self.run, tracker, isinstance(layers, AllocationSettings))
            measured = Trainer(self.strategy, journal, progress, self.task.device).train()
            journal.warn_of_empty_layers(measured["final"])
            self.run.write_rates(journal.rates, self.strategy.history)
            self._keep_teacher_logits()
            self._keep_description()
            summary = {**measured, "training": journal.cost, **self.strategy.summary}
            if timings := self.strategy.context.timings:
                summary["timings"] = timings
            if layers:
                spared = self.strategy.context.spared
                tensors = left_alone(self.strategy.model, layers.exclude, spared)
                summary["left_alone"] = [asdict(tensor) for tensor in tensors]
                class_names = self.task.description.class_names
                if warning := lost_class_warning(self.strategy.model, class_names):
                    logger.warning("%s", warning)
            self.run.finish(self.strategy.model.state_dict(), self.strategy.final_masks(), summary)
            tracker.summarise()
        finally:
            # Only the writer looks: on NFS, the others would cache that the result is missing.
            tracker.close(succeeded=distributed.is_main() and self.run.finished)

    def _keep_teacher_logits(self) -> None:
        """A later run can then learn from a named teacher without running it."""
        teacher = self.teacher and self.teacher.teacher
        if self.teacher and self.run.is_stored and isinstance(teacher, RecordedTeacher):
            recording = Recording(teacher.table, self.teacher.fingerprint, self.task.data.identity)
            write_logits(self.run.path / TEACHER_LOGITS, recording)

    def _keep_description(self) -> None:
        model, description = self.strategy.model, self.task.description
        update: dict[str, Any] = {}
        if changed := {n: w for n, w in layer_widths(model).items() if w != self.first_widths[n]}:
            update = {"widths": description.widths | changed, "stock_flops": self.stock_flops}
        if description.arch.startswith(LIVE):  # whose class may be wider than the model was
            update["widths"] = self.first_widths | changed
        if inputs := self.task.model_inputs(model):
            update["inputs"] = InputRecord.of(inputs)
        update |= self.strategy.description_changes()
        self.run.write_description(description.model_copy(update=update).model_dump(mode="json"))

    def _create(self) -> str:
        """Returns the kernels that the run has recorded."""
        if self.run.is_stored:
            logger.info("Starting %s", self.run.path)
        threads = self.settings.machine.threads or DEFAULT_THREADS
        torch.set_num_threads(threads)
        data, kernels = self.task.data, self._kernels(self.settings.machine.kernels == "auto")
        provenance = {
            **environment(self.task.device, self.settings.update.compile, kernels),
            "data": {
                "fingerprint": data.fingerprint,
                "identity": data.identity,
                "directory": data.directory and str(data.directory.absolute()),
            },
            "source": self.source and {"weights_sha256": self.source_digest, **self.source.place()},
            "teacher": self.teacher and self.teacher.fingerprint,
            "recipe": self._recipe(),
            "training_digest": self.identity.training_digest,
            "tracking_id": f"{self.identity.digest}-{uuid.uuid4().hex[:8]}",
            "resumes": [],
            LAYER_TABLE: LAYER_TABLE_VERSION,
        }
        if self.source is None:
            self.run.write_epoch_weights(0, self.strategy.model.state_dict())
        config = self.job.config() | {"threads": threads}
        self.run.start(config, self.task.description.model_dump(mode="json"), provenance)
        return kernels

    def _recipe(self) -> dict[str, Any]:
        """What determines the weights, apart from seeds. Reports average runs that share it."""
        settings = self.settings.identifying(Role.WEIGHTS)
        del settings["seed"]
        recipe: dict[str, Any] = {"settings": settings, "data": self.task.data.fingerprint}
        if self.job.own_data:  # a live model's name does not tell it from another of its class
            recipe["start"] = self.data_fingerprint
        if self.source:
            recipe["source"] = self.source.recipe(
                self.source_digest, self.strategy.context.source.history
            )
        return recipe | ({"teacher": self.teacher.recipe} if self.teacher else {})

    def _reopen(self) -> str:
        """Returns the kernels to go on with."""
        logger.info("Resuming %s", self.run.path)
        provenance = self.run.provenance()
        if provenance["threads"] != (self.settings.machine.threads or DEFAULT_THREADS):
            logger.info("It keeps its recorded thread count, %d.", provenance["threads"])
        torch.set_num_threads(provenance["threads"])
        self._mention_other_code()
        kernels = self._kernels(provenance["kernels"] == OWN)
        if kernels == OWN and self.settings.machine.kernels == PYTORCH:
            logger.info("It keeps its recorded kernels, prunelab's.")
        now = environment(self.task.device, self.settings.update.compile, kernels)
        warn_of_other_conditions(provenance, now)
        provenance["resumes"].append(now)
        self.run.write_provenance(provenance)
        return kernels

    def _mention_other_code(self) -> None:
        code = self.run.provenance()["code"]
        if code["sha256"] != code_version()["sha256"]:
            changed = ", with changes" if code["dirty"] else ""
            commit = f" (commit {code['commit'][:10]}{changed})" if code["commit"] else ""
            logger.warning("%s was made by other code%s.", self.run.name, commit)
