"""The one training loop."""

import logging
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch

from runners.journal import Journal
from strategies.base import Stage, Strategy
from utilities import signals
from utilities.data.splits import Batch
from utilities.errors import Diverged
from utilities.metrics.snapshots import Snapshot, prefixed
from utilities.metrics.tally import Stopwatch, Tally
from utilities.seeding import reseed
from utilities.terminal.progress import Progress
from utilities.terminal.summary import epoch_summary
from utilities.training.optimizers import set_rate

logger = logging.getLogger("prunelab")


@dataclass
class Position:
    stage: int = 0
    epoch: int = 0  # epochs done in the stage
    batch: int = 0  # batches done in the epoch
    seconds: float = 0.0  # spent on the epoch
    last_snapshot: Snapshot = field(default_factory=dict)


class Trainer:
    def __init__(
        self, strategy: Strategy[Any], journal: Journal, progress: Progress, device: torch.device
    ) -> None:
        self.strategy, self.journal, self.progress, self.device = (
            strategy,
            journal,
            progress,
            device,
        )
        self.settings = strategy.settings
        self.scaler = torch.GradScaler(device.type, enabled=self.settings.use_amp)
        self.at = Position()
        self.tally = Tally()

    def train(self) -> None:
        stage = self._resume() or self._begin_stage()
        while stage is not None:
            while self.at.epoch < stage.n_epochs:
                with signals.postponed():
                    self._train_epoch(stage)
            self.journal.rates[stage.name] = [stage.schedule(t) for t in range(stage.n_steps)]
            self.strategy.end_stage(self.at.stage, self.at.last_snapshot)
            self.at = Position(stage=self.at.stage + 1)
            stage = self._begin_stage()
        self.strategy.finish()

    def _begin_stage(self) -> Stage | None:
        if not self.strategy.has_stage(self.at.stage):
            return None
        opening = self.strategy.begin_stage(self.at.stage)
        stage = self.strategy.stage(self.at.stage)
        if opening:
            self.journal.record({"stage": stage.name, "epoch": 0, **opening})
        self._save(stage)
        return stage

    def _train_epoch(self, stage: Stage) -> None:
        at, batches = self.at, stage.batches
        label = f"{stage.name}, epoch {at.epoch + 1}/{stage.n_epochs}"
        self.progress.begin_epoch(label, batches.steps_per_epoch, at.batch)
        epoch_seed = batches.epoch_seed(at.epoch)
        saved_at = time.monotonic()
        began = saved_at - at.seconds
        stage.module.train()
        for batch in batches.epoch(at.epoch, at.batch):
            reseed(epoch_seed + at.batch, self.device)
            self._step(stage, batch, at.epoch * batches.steps_per_epoch + at.batch)
            at.batch += 1
            self.progress.advance()
            self._check_loss(stage)
            is_due = time.monotonic() - saved_at >= 60 * self.settings.checkpoint_minutes
            if is_due or signals.stop_requested():
                at.seconds = time.monotonic() - began
                self._save(stage)
                saved_at = time.monotonic()
                if signals.stop_requested():
                    return
        self._end_epoch(stage, began)

    def _step(self, stage: Stage, batch: Batch, step: int) -> None:
        stopwatch = Stopwatch(self.device)
        set_rate(stage.optimizer, stage.schedule(step))
        stage.optimizer.zero_grad()
        self.strategy.before_step(step)
        with torch.autocast(self.device.type, torch.float16, enabled=self.settings.use_amp):
            loss, logits = stage.objective(stage.module, batch)
        penalty = self.strategy.penalty()
        self.scaler.scale(loss if penalty is None else loss + penalty).backward()
        self.scaler.unscale_(stage.optimizer)
        self.strategy.after_backward(step)
        self.scaler.step(stage.optimizer)
        self.scaler.update()
        self.strategy.after_step(step)
        self.tally.add(loss, logits, batch.targets, stopwatch)

    def _end_epoch(self, stage: Stage, began: float) -> None:
        snapshot = prefixed("train", self.tally.result())
        self._check_loss(stage)
        n_done = self.at.epoch + 1
        self.strategy.after_epoch(n_done)
        splits = ("val", "test") if stage.ends_with_test and n_done == stage.n_epochs else ("val",)
        model = self.strategy.current_model()
        snapshot |= self.strategy.context.evaluator.snapshot(model, *splits)
        if n_done in stage.kept_epochs:
            self.journal.run.write_epoch_weights(n_done, model.state_dict())
        self.journal.add_cost(snapshot["train.n_samples"], stage)
        snapshot["learning_rate"] = stage.schedule(n_done * stage.batches.steps_per_epoch)
        snapshot["epoch_run_time"] = time.monotonic() - began
        self.journal.record(
            {"stage": stage.name, "epoch": n_done, **prefixed(stage.prefix, snapshot)}
        )
        self.at, self.tally = Position(self.at.stage, n_done, last_snapshot=snapshot), Tally()
        self._save(stage)
        self.progress.end_epoch(epoch_summary(snapshot))

    def _check_loss(self, stage: Stage) -> None:
        if (batch := self.tally.first_non_finite) is not None:
            self._diverged(
                f"The loss is not finite at batch {batch + 1} of epoch {self.at.epoch + 1}", stage
            )

    def _diverged(self, finding: str, stage: Stage) -> NoReturn:
        raise Diverged(
            f"{finding} ({stage.name}). The last good checkpoint stays in {self.journal.run.path}. "
            "A lower learning rate usually helps."
        )

    def _save(self, stage: Stage) -> None:
        tally, weights = self.tally.state_dict(), stage.module.state_dict()
        self._check_loss(stage)
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            self._diverged("The weights are not finite any more", stage)
        self.journal.save(
            {
                "position": asdict(self.at),
                "strategy": self.strategy.state_dict(),
                "module": weights,
                "optimizer": stage.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
                "tally": tally,
            }
        )

    def _resume(self) -> Stage | None:
        state = self.journal.restore()
        if state is None:
            return None
        self.at = Position(**state["position"])
        self.strategy.load_state_dict(state["strategy"])
        stage = self.strategy.stage(self.at.stage)
        stage.module.load_state_dict(state["module"])
        stage.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        self.tally.load_state_dict(state["tally"])
        in_stage = self.at.epoch * stage.batches.steps_per_epoch + self.at.batch
        self.progress.done_steps += sum(map(len, self.journal.rates.values())) + in_stage
        logger.info("Going on with %s after %s steps.", stage.name, f"{in_stage:,}")
        return stage
