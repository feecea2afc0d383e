"""Cycles of magnitude pruning and retraining: their settings and their maths."""

import copy
import logging
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from strategies import supervised
from strategies.base import Context, Stage
from strategies.pruning.masks import Masks
from strategies.settings import PlannedStage, RunSettings, goal_sparsity_setting
from utilities.data.training_batches import TrainingBatches
from utilities.errors import InputError
from utilities.metrics.snapshots import Snapshot, nested, prefixed
from utilities.metrics.weights import l2_norm, n_to_prune
from utilities.seeding import generator_for
from utilities.settings.fields import one_of, setting
from utilities.tensors import Weights
from utilities.training.history import RateHistory
from utilities.training.optimizers import build_optimizer
from utilities.training.retraining import DERIVED_SCHEDULES, TUNED_SCHEDULES, Retraining
from utilities.training.teachers import Teacher, make_teacher

logger = logging.getLogger("prunelab")

SCHEDULES = DERIVED_SCHEDULES + TUNED_SCHEDULES
CRITERIA = ("magnitude", "random", "shuffled")


class PhaseSettings(RunSettings):
    can_teach_itself: ClassVar[bool] = True

    goal_sparsity: float = goal_sparsity_setting()
    n_phases: int = setting("The number of prune-retrain cycles.", 1, ge=1, le=1000)
    criterion: Annotated[str, one_of(CRITERIA, "criterion")] = setting(
        "Which weights go: the smallest (magnitude), or as a control any (random), or any but as "
        "many in each layer as magnitude would take (shuffled).",
        "magnitude",
        neutral=True,
    )
    retrain_schedule: Annotated[str, one_of(SCHEDULES, "retraining schedule")] = setting(
        f"The rates of each retraining. {', '.join(DERIVED_SCHEDULES)} derive from the training's; "
        f"{', '.join(TUNED_SCHEDULES)} take a peak and a warm-up.",
        "ALLR",
    )
    retrain_schedule_init: float | None = setting(
        "The peak rate of a lower-case retraining schedule.", None, gt=0
    )
    retrain_schedule_warmup: float | None = setting(
        "The share of each phase that a lower-case retraining schedule warms up for.",
        None,
        ge=0,
        lt=1,
    )

    def phase_epochs(self) -> list[int]:
        raise NotImplementedError

    def split_epochs(self, total: int) -> list[int]:
        share, rest = divmod(total, self.n_phases)
        return [share] * (self.n_phases - 1) + [share + rest]

    def phase_plan(self) -> list[PlannedStage]:
        sparsities = phase_sparsities(self.goal_sparsity, self.n_phases)
        return [
            PlannedStage(f"phase {number}", n, f"with {self.retrain_schedule} at {s:.2%} sparsity")
            for number, (n, s) in enumerate(zip(self.phase_epochs(), sparsities, strict=True), 1)
        ]

    def check_rewinding(self, n_training_epochs: int) -> None:
        longest = max(self.phase_epochs())
        if self.retrain_schedule == "LRW" and longest > n_training_epochs:
            raise InputError(
                f"--retrain_schedule LRW replays the end of training, but a phase of {longest} "
                f"epochs is longer than the training's {n_training_epochs}. Retrain at most "
                f"{n_training_epochs} epochs a phase, or use SLR."
            )

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        name = self.retrain_schedule
        for key in ("retrain_schedule_init", "retrain_schedule_warmup"):
            if name in TUNED_SCHEDULES and getattr(self, key) is None:
                raise ValueError(
                    f"--retrain_schedule {name} needs --retrain_schedule_init (its peak rate) and "
                    "--retrain_schedule_warmup (a share of the phase, such as 0.1)."
                )
            if name in DERIVED_SCHEDULES and getattr(self, key) is not None:
                raise ValueError(
                    f"--retrain_schedule {name} sets its own peak and warm-up. Drop --{key}, or "
                    f"choose from: {', '.join(TUNED_SCHEDULES)}."
                )
        return self


def pruned_fraction(goal: float, n_phases: int, start: float = 0.0) -> float:
    """The share of the remaining weights that each phase prunes."""
    return float(1 - min(1.0, (1 - goal) / (1 - start)) ** (1 / n_phases)) if start < 1 else 0.0


def phase_sparsities(goal: float, n_phases: int, start: float = 0.0) -> list[float]:
    kept = 1 - pruned_fraction(goal, n_phases, start)
    # The last is the goal itself, so that rounding cannot cost a weight.
    return [1 - (1 - start) * kept**number for number in range(1, n_phases)] + [goal]


class Phases:
    """The state of the cycles. Phases count from 0 here, and from 1 in what people read.

    A pruned weight is set to 0 along with its momentum, and its gradient is masked from then on.
    No update can move it, so the model stays a plain module that needs no mask to run.
    """

    def __init__(
        self, settings: PhaseSettings, context: Context, history: RateHistory | None
    ) -> None:
        self.settings = settings
        self.context = context
        self.history = history
        self.epochs = settings.phase_epochs()
        self.masks = Masks(context.model)
        self.masks.load_state_dict(context.source.masks)
        start = self.masks.n_masked / self.masks.n_weights
        self.fraction = pruned_fraction(settings.goal_sparsity, settings.n_phases, start)
        self.sparsities = phase_sparsities(settings.goal_sparsity, settings.n_phases, start)
        # One optimizer for all phases: momentum carries over.
        self.optimizer = build_optimizer(context.model, settings)
        self.records: list[dict[str, Any]] = []
        self.teacher: Teacher | None = context.teacher
        self._own_teacher: Weights | None = None

    def prune(self, phase: int, trained: Snapshot) -> Snapshot:
        """Take a phase's pruning step, and measure it against the `trained` model."""
        model, masks = self.context.model, self.masks
        if phase == 0 and masks.n_masked > n_to_prune(self.sparsities[-1], masks.n_weights):
            logger.warning(
                "The source is %.2f%% sparse, which is past --goal_sparsity. It keeps its masks.",
                100 * masks.n_masked / masks.n_weights,
            )
        if self.settings.distill and self.teacher is None:
            self._learn_from(copy.deepcopy(model.state_dict()))
        norm = l2_norm(model.parameters())
        masks.grow(self.sparsities[phase], self._scores(phase))
        norm_drop = l2_norm(weight * (1 - mask) for weight, mask in masks.pairs())
        masks.zero_weights()
        masks.zero_momentum(self.optimizer)
        supervised.recalibrate_if_asked(self.settings, self.context)

        snapshot = self.context.evaluator.snapshot(model, "train", "val", "test")
        snapshot["norm_drop"] = norm_drop
        snapshot["relative_norm_drop"] = norm_drop / norm if norm else 0.0
        snapshot |= _damage(trained, snapshot)
        self.records.append(
            {
                "phase": phase + 1,
                "n_epochs": self.epochs[phase],
                "pruned_fraction": self.fraction,
                "pruned": nested(snapshot),
            }
        )
        if self.epochs[phase]:
            self.records[phase]["peak_learning_rate"] = self._retraining(phase).peak
        return prefixed("pruned", snapshot)

    def rewind(self, weights: dict[str, Tensor]) -> None:
        """Set everything that is not pruned back to `weights`, and forget the momentum."""
        self.context.model.load_state_dict(weights)
        self.masks.zero_weights()
        supervised.recalibrate_if_asked(self.settings, self.context)
        self.optimizer = build_optimizer(self.context.model, self.settings)

    def stage(self, phase: int) -> Stage:
        return Stage(
            f"phase {phase + 1}",
            self.context.model,
            self._batches(phase),
            self.optimizer,
            self._retraining(phase).schedule(),
            self.epochs[phase],
            supervised.objective(self.settings, self.context, self.teacher),
            prefix="finetune",
            ends_with_test=phase == len(self.epochs) - 1,
        )

    def end(self, phase: int, snapshot: Snapshot) -> dict[str, Any]:
        """Record the end of a phase, and return what belongs in the run's summary."""
        if snapshot:
            self.records[phase]["finetune"] = nested(snapshot)
        return {"pruned": self.records[phase]["pruned"], "phases": self.records}

    def state_dict(self) -> dict[str, Any]:
        return {
            "masks": self.masks.state_dict(),
            "records": self.records,
            "teacher": self._own_teacher,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.masks.load_state_dict(state["masks"])
        self.records = state["records"]
        if state["teacher"]:
            self._learn_from(state["teacher"])

    def _learn_from(self, weights: Weights) -> None:
        """Make the model, as it was before the first pruning step, the teacher of all phases."""
        settings, model = self.settings, copy.deepcopy(self.context.model)
        model.load_state_dict(weights)
        self._own_teacher = weights
        self.teacher = make_teacher(
            model, settings.teacher_outputs, self.context.data, settings.forward_size
        )

    def _scores(self, phase: int) -> list[Tensor]:
        magnitudes = self.masks.magnitudes()
        generator = generator_for(self.settings.seed, "mask", phase)
        if self.settings.criterion == "random":
            return [torch.rand(m.shape, generator=generator).to(m.device) for m in magnitudes]
        if self.settings.criterion == "shuffled":
            for scores, mask in zip(magnitudes, self.masks.tensors, strict=True):
                remaining = scores[mask != 0]
                scores[mask != 0] = remaining[torch.randperm(len(remaining), generator=generator)]
        return magnitudes

    def _batches(self, phase: int) -> TrainingBatches:
        return supervised.training_batches(
            self.settings, self.context, "retrain", sum(self.epochs[:phase])
        )

    def _retraining(self, phase: int) -> Retraining:
        return Retraining(
            self.settings.retrain_schedule,
            self.epochs[phase],
            self._batches(phase).steps_per_epoch,
            self.history,
            self.settings.retrain_schedule_init,
            self.settings.retrain_schedule_warmup,
            self.records[phase]["pruned"]["relative_norm_drop"],
            self.fraction,
        )


def _damage(before: Snapshot, after: Snapshot) -> Snapshot:
    loss_increase = after["train.loss"] - before["train.loss"]
    damage = {"train_loss_increase": loss_increase}
    if before["train.loss"]:
        damage["relative_train_loss_increase_factor"] = loss_increase / before["train.loss"]
    if accuracy := before["test.accuracy"]:
        instability = (accuracy - after["test.accuracy"]) / accuracy
        damage |= {"pruning_instability": instability, "pruning_stability": 1 - instability}
    return damage
