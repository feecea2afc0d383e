"""Ordinary training from scratch, which the methods that sparsify during training build on."""

from collections.abc import Iterable
from typing import ClassVar, TypeVar

from torch import nn

from strategies.base import Context, Stage, Strategy
from strategies.settings import RunSettings, ScratchSettings
from strategies.training import recalibration
from strategies.training.optimizers import build_optimizer
from utilities.snapshots import Snapshot, nested

S = TypeVar("S", bound=ScratchSettings)


class Dense(Strategy[S]):
    settings_class: ClassVar[type[RunSettings]] = ScratchSettings
    n_dense_passes: ClassVar[int] = 3

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.n_epochs = self.plan(settings)[0].n_epochs
        self.batches = context.task.training_batches(settings)
        self.schedule = settings.schedule(self.batches.steps_per_epoch, self.n_epochs)
        self.history = settings.history(self.batches.steps_per_epoch, self.n_epochs)
        self.module = self.build_module()
        self.optimizer = build_optimizer(
            self.model, self.first_stage(settings).optimization, self.module, self.undecayed()
        )

    def build_module(self) -> nn.Module:
        """Return what trains: the model itself, or a module around it."""
        return self.model

    def undecayed(self) -> Iterable[nn.Parameter]:
        """List the parameters that the optimizer's weight decay leaves alone."""
        return ()

    def notices(self) -> list[str]:
        if type(self) is not Dense or self.settings.goal_sparsity is None:
            return []
        return [
            "Dense, the default strategy, prunes nothing: --goal_sparsity only feeds its "
            "distance_to_pruned metrics. To prune, add --strategy IMP."
        ]

    def begin_stage(self, index: int) -> Snapshot:
        snapshot = self.context.evaluator.snapshot(self.current_model(), "val")
        return {**snapshot, "learning_rate": self.schedule(0)}

    def stage(self, index: int) -> Stage:
        return Stage(
            "training",
            self.module,
            self.batches,
            self.optimizer,
            self.schedule,
            self.n_epochs,
            self.context.task.objective(self.model, self.settings, self.context.teacher),
            n_dense_passes=self.n_dense_passes,
            kept_epochs=self.settings.keep_epochs or (),
        )

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        self.summary["trained"] = nested(snapshot)

    def finish(self) -> None:
        recalibration.recalibrate_if_asked(self.first_stage(self.settings), self.context)
