"""The one training loop. `update.py` has the step, and `monitor.py` what is measured."""

import logging
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch

from runners.loop.monitor import Journal, Monitor
from runners.loop.update import Updater
from runners.report.summary import epoch_summary, part_summary, step_summary
from strategies.base import Procedure, Stage, Strategy
from strategies.tasks.evaluation import Stopwatch, Tally
from strategies.training.optimizers import training
from utilities import distributed, signals
from utilities.data.batch import Batch
from utilities.errors import Diverged, Stopped
from utilities.names import counted
from utilities.seeding import reseed
from utilities.snapshots import Snapshot, prefixed
from utilities.tensors import is_sound
from utilities.terminal.progress import Progress

logger = logging.getLogger("prunelab")


@dataclass
class Position:
    stage: int = 0
    epoch: int = 0  # epochs done in the stage, or parts of a procedure
    batch: int = 0  # batches done in the epoch
    seconds: float = 0.0  # spent on the epoch
    last_snapshot: Snapshot = field(default_factory=dict)


class Trainer:
    def __init__(
        self, strategy: Strategy[Any], journal: Journal, progress: Progress, device: torch.device
    ) -> None:
        self.strategy, self.settings, self.device = strategy, strategy.settings, device
        self.journal, self.progress = journal, progress
        self.monitor = Monitor(strategy, journal.run)
        self.at, self.tally = Position(), Tally()
        self._saved_at = time.monotonic()

    def train(self) -> dict[str, Any]:
        """Take the strategy through its stages, and return the measurements of what it made."""
        stage = self._resume() or self._begin_stage()
        while stage is not None:
            if isinstance(stage, Procedure):
                self._perform(stage)
            else:
                while self.at.epoch < stage.n_epochs:
                    with signals.postponed():
                        self._train_epoch(stage)
                self.journal.rates[stage.name] = [stage.schedule(t) for t in range(stage.n_steps)]
            self.strategy.end_stage(self.at.stage, self.at.last_snapshot)
            self.at = Position(stage=self.at.stage + 1)
            stage = self._begin_stage()
        return self.monitor.finish(self.journal.snapshots)

    def _begin_stage(self) -> Stage | Procedure | None:
        if not self.strategy.has_stage(self.at.stage):
            return None
        opening = self.strategy.begin_stage(self.at.stage)
        for trial in self.strategy.trials(self.at.stage):
            self._train_trial(trial)
            self.journal.add_trial_cost(trial, opening)
        stage = self._enter_stage()
        if opening:
            self.journal.record({"stage": stage.name, "epoch": 0, **opening})
        self._save(stage)
        return stage

    def _train_trial(self, trial: Stage) -> None:
        self.updater, batches = Updater(self.strategy, trial, self.device), trial.batches
        with training(trial.module, trial.optimizer, trial.freezes_batch_norm, trial.has_dropout):
            for epoch in range(trial.n_epochs):
                for number, batch in enumerate(batches.epoch(epoch)):
                    self._reseed(batches.epoch_seed(epoch), number)
                    self.updater.update(batch, epoch * batches.steps_per_epoch + number)

    def _reseed(self, epoch_seed: int, batch: int) -> None:
        reseed(epoch_seed + batch * distributed.size() + distributed.rank(), self.device)

    def _enter_stage(self) -> Stage | Procedure:
        stage = self.strategy.stage(self.at.stage)
        if isinstance(stage, Stage):
            self.updater = Updater(self.strategy, stage, self.device)
            self.monitor.begin_stage(stage)
        return stage

    def _perform(self, procedure: Procedure) -> None:
        """Run the remaining parts. One may take minutes, so a signal does not wait for its end."""
        first, n_parts, began = self.at.epoch, len(procedure.parts), time.monotonic()
        for n_done in range(first + 1, n_parts + 1):
            snapshot = self._part(procedure, n_done - 1)
            self.at = Position(self.at.stage, n_done, last_snapshot=snapshot)
            self.journal.record({"stage": procedure.name, "epoch": 0, "part": n_done, **snapshot})
            self._save(procedure)
            left = (time.monotonic() - began) / (n_done - first) * (n_parts - n_done)
            if summary := part_summary(snapshot, left):
                self.progress.end_part(f"{procedure.name}, part {n_done}/{n_parts}: {summary}")

    def _part(self, procedure: Procedure, index: int) -> Snapshot:
        return procedure.parts[index]()

    def _train_epoch(self, stage: Stage) -> None:
        at, batches = self.at, stage.batches
        label = f"{stage.name}, epoch {at.epoch + 1}/{stage.n_epochs}"
        self.progress.begin_epoch(label, batches.steps_per_epoch, at.batch)
        epoch_seed, began = batches.epoch_seed(at.epoch), time.monotonic() - at.seconds
        with training(stage.module, stage.optimizer, stage.freezes_batch_norm, stage.has_dropout):
            for batch in self.tally.timing(batches.epoch(at.epoch, at.batch)):
                self._reseed(epoch_seed, at.batch)
                self._step(stage, batch, at.epoch * batches.steps_per_epoch + at.batch)
                at.batch += 1
                self.progress.advance()
                if (n := self.settings.log_every) and at.batch % n == 0:
                    recent = step_summary(self.tally.recent(n))
                    logger.info("%s, batch %d: %s", label, at.batch, recent)
                at.seconds = time.monotonic() - began
                self._save_and_stop_as_needed(stage)
        self._end_epoch(stage, began)

    def _step(self, stage: Stage, batch: Batch, step: int) -> None:
        stopwatch = Stopwatch(self.device)
        outcome, gradient_norm = self.updater.update(batch, step)
        self.monitor.after_step()
        self.tally.add(*outcome, stopwatch, gradient_norm)
        self._check_loss(stage)

    def _end_epoch(self, stage: Stage, began: float) -> None:
        snapshot = prefixed("train", self.tally.result() | self.tally.training_meters())
        self._check_loss(stage)
        self._check_skipped_steps(stage, snapshot.get("train.n_skipped_steps", 0))
        n_done = self.at.epoch + 1
        self.strategy.after_epoch(n_done)
        snapshot |= self.strategy.epoch_metrics() | self.monitor.after_epoch(stage, n_done)
        snapshot["learning_rate"] = stage.schedule(n_done * stage.batches.steps_per_epoch)
        snapshot["epoch_run_time"] = time.monotonic() - began
        self.journal.add_cost(stage, self.updater.passes.is_on_kernels)
        place = {"stage": stage.name, "epoch": n_done}
        self.journal.record(place | prefixed(stage.prefix, snapshot))
        self.at, self.tally = Position(self.at.stage, n_done, last_snapshot=snapshot), Tally()
        self.progress.end_epoch(epoch_summary(snapshot))
        every = self.settings.save_every
        is_due = n_done == stage.n_epochs or (every > 0 and n_done % every == 0)
        self._save_and_stop_as_needed(stage, is_due)

    def _save_and_stop_as_needed(self, stage: Stage, is_due: bool = False) -> None:
        """Save if it is due, and stop after a signal. All processes decide alike, though their
        clocks differ and only one may get the signal.
        """
        is_due |= time.monotonic() - self._saved_at >= 60 * self.settings.checkpoint_minutes
        need = distributed.largest(2 * signals.held_back() + is_due)
        if need:
            self._save(stage)
        if signal_number := need // 2:
            raise Stopped(signal_number)

    def _check_loss(self, stage: Stage | Procedure) -> None:
        if (batch := self.tally.first_non_finite) is not None:
            place = f"batch {batch + 1} of epoch {self.at.epoch + 1}"
            self._diverged(f"The loss is not finite at {place}", stage)

    def _check_skipped_steps(self, stage: Stage, n_skipped: int) -> None:
        """An adaptive loss scale recovers from an overflow by itself; a fixed one does not."""
        if n_skipped and self.settings.loss_scale:
            problem = (
                f"The gradients overflowed in {n_skipped} of the epoch's steps. Lower --loss_scale."
            )
            if n_skipped == stage.batches.steps_per_epoch:
                raise Diverged(problem)
            logger.warning("%s", problem)

    def _diverged(self, problem: str, stage: Stage | Procedure) -> NoReturn:
        raise Diverged(
            f"{problem} ({stage.name}). {self.journal.run.after_failure()}A lower learning rate "
            "usually helps."
        )

    def _stateful(self, stage: Stage | Procedure) -> dict[str, Any]:
        """Return what a checkpoint holds, besides the position and the strategy."""
        if isinstance(stage, Procedure):
            return {"module": stage.module}
        own = {"updater": self.updater, "monitor": self.monitor, "tally": self.tally}
        return {"module": stage.module, "optimizer": stage.optimizer, **own}

    def _save(self, stage: Stage | Procedure) -> None:
        state = {name: part.state_dict() for name, part in self._stateful(stage).items()}
        self._check_loss(stage)
        checks = [parameter.isfinite().all() for parameter in stage.module.parameters()]
        if not torch.stack([*checks, *map(is_sound, stage.module.buffers())]).all():
            self._diverged("The weights are not finite any more", stage)
        state |= {"position": asdict(self.at), "strategy": self.strategy.state_dict()}
        self.journal.save(state)
        self._saved_at = time.monotonic()

    def _resume(self) -> Stage | Procedure | None:
        state = self.journal.restore()
        if state is None:
            return None
        self.at = Position(**state["position"])
        self.strategy.load_state_dict(state["strategy"])
        stage = self._enter_stage()
        for name, part in self._stateful(stage).items():
            part.load_state_dict(state[name])
        self.progress.done_steps += sum(map(len, self.journal.rates.values()))
        done = counted(self.at.epoch, "part")
        if isinstance(stage, Stage):
            n_steps = self.at.epoch * stage.batches.steps_per_epoch + self.at.batch
            self.progress.done_steps += n_steps
            done = f"{n_steps:,} steps"
        logger.info("Going on with %s after %s.", stage.name, done)
        return stage
