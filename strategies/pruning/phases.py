"""Cycles of pruning and retraining, as IMP and BIMP take them."""

import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from models.structure.cost import parameter_norm
from models.structure.reparametrizations import estimate_spectral_norms
from strategies.base import Context, PlannedStage, Stage, Strategy, Values
from strategies.pruning.options import PhaseSettings, goal_defaults
from strategies.pruning.patterns import Removed, goals_in_words, make_pattern
from strategies.pruning.rate_search import search_peak
from strategies.pruning.recipes import recipe_defaults
from strategies.pruning.retraining import Retraining
from strategies.training import recalibration
from strategies.training.objectives import with_blocks
from strategies.training.optimizers import build_optimizer
from strategies.training.teachers import Teacher, make_teacher
from utilities.copying import copy_of
from utilities.data.splits import Batches
from utilities.schedules import Schedule
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot, flattened, nested, prefixed
from utilities.tensors import Weights

S = TypeVar("S", bound=PhaseSettings)

# BatchNorm is recalibrated on at most this many after averaging, unless --recalibrate_batches says
# otherwise. A smaller training set is passed over once.
MOST_SOUP_BATCHES = 100


class InPhases(Strategy[S]):
    """This strategy prunes in steps, and retrains after each. A phase is usually one stage. In a
    model soup it is several, each of which retrains a copy, and the copies are then averaged.

    Phases count from 0 here, and from 1 in what people read. `summary["trained"]` must describe the
    dense model before the first phase begins.

    A pruned weight is set to 0 along with its momentum, and its gradient is masked from then on.
    No update can move it, so the model stays a plain module that needs no mask to run.
    """

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        optimizer = values.get("retrain_optimizer", values.get("optimizer", "sgd"))
        is_another = optimizer != values.get("optimizer", "sgd")
        schedule = {"retrain_schedule": "linear"} if is_another else {}
        return goal_defaults(values) | schedule | recipe_defaults(values)

    @classmethod
    def epoch_share(cls, settings: S, stage: PlannedStage) -> float:
        return settings.retrain_epoch_share if stage.name.startswith("phase") else 1.0

    @classmethod
    def plan(cls, settings: S) -> list[PlannedStage]:
        goals = goals_in_words(settings)
        how = " and ".join(filter(None, (settings.retrain_schedule, settings.retrain_optimizer)))
        after = f", after {settings.method}" if settings.is_set("method") else ""
        return [
            PlannedStage(_stage_name(settings, phase, copy), n, f"with {how} at {goal}{after}")
            for phase, (n, goal) in enumerate(zip(settings.phase_epochs(), goals, strict=True))
            for copy in range(settings.soup)
        ]

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.epochs = settings.phase_epochs()
        self.pattern = make_pattern(settings, context)
        self.soup = Soup(self.model)
        # One optimizer for all phases where that is possible: momentum carries over.
        self._forget_momentum()
        self.records: list[dict[str, Any]] = []  # for the result
        # The last pruning step gave ALLR these inputs, and a search may have chosen its peak rate.
        self.relative_norm_drop = self.pruned_fraction = 0.0
        self.searched_peak: float | None = None
        self.teacher: Teacher | None = context.teacher
        self._own_teacher: Weights | None = None

    def begin_stage(self, index: int) -> Snapshot:
        phase, number = divmod(index, self.settings.soup)
        snapshot = {} if number else self._prune_and_measure(phase)
        if self.settings.soup > 1:
            (self.soup.restart if number else self.soup.begin)()
            self._forget_momentum()
        return snapshot

    def _prune_and_measure(self, phase: int) -> Snapshot:
        if self.settings.loss.distill and self.teacher is None:
            self._learn_from(copy.deepcopy(self.model.state_dict()))
        norm = parameter_norm(self.model)
        started = time.perf_counter()
        norm_drop, self.pruned_fraction = self._prune(phase)
        seconds = time.perf_counter() - started
        self.relative_norm_drop, self.searched_peak = norm_drop / norm if norm else 0.0, None
        if self.pattern.replaces_parameters:
            self._forget_momentum()
        self.pattern.masks.zero_momentum(self.retraining_optimizer)
        recalibration.recalibrate_if_asked(self.settings, self.context)

        snapshot = self.context.evaluator.snapshot(self.model, "train", "val", "test")
        snapshot |= {"norm_drop": norm_drop, "relative_norm_drop": self.relative_norm_drop}
        snapshot |= _stability(flattened(self.summary["trained"]), snapshot)
        self.records.append(
            {
                "phase": phase + 1,
                "n_epochs": self.epochs[phase],
                "pruned_fraction": self.pruned_fraction,
                "pruning_time": seconds,
                "pruned": nested(snapshot),
            }
        )
        if self.epochs[phase] and not self.settings.searches_peak:
            self.records[phase]["peak_learning_rate"] = self._retraining(phase).peak
        if early_weights := self.context.source.early_weights:  # --rewind_epoch
            self.restart_from(early_weights)
        return prefixed("pruned", snapshot)

    def restart_from(self, weights: Weights) -> None:
        """Put these weights under the masks."""
        self.model.load_state_dict(weights)
        self.pattern.masks.zero_weights()
        recalibration.recalibrate_if_asked(self.settings, self.context)
        self._forget_momentum()

    def _prune(self, phase: int) -> Removed:
        if not self.settings.reads_calibration:
            return self.pattern.prune(phase)
        from strategies.pruning.one_shot.strategy import fitted_step

        return fitted_step(self.pattern, self.context, phase).run(phase)

    def trials(self, index: int) -> Iterator[Stage]:
        """Search for a phase's peak rate, if the settings leave it open."""
        phase, number = divmod(index, self.settings.soup)
        if self.settings.searches_peak and self.epochs[phase] and not number:
            retraining = self._retraining(phase)
            stage = self._stage(index, lambda step: 0.0)
            found = yield from search_peak(self.settings, self.context, stage, retraining)
            self.searched_peak = found["peak_learning_rate"]
            self.records[phase] |= found

    def _forget_momentum(self) -> None:
        self.retraining_optimizer = build_optimizer(
            self.model, self.settings.retraining_optimization
        )

    def stage(self, index: int) -> Stage:
        return self._stage(index, self._retraining(index // self.settings.soup).schedule())

    def _stage(self, index: int, schedule: Schedule) -> Stage:
        phase, number = divmod(index, self.settings.soup)
        task = self.context.task
        objective = task.objective(self.model, self.settings, self.teacher)
        return Stage(
            _stage_name(self.settings, phase, number),
            self.model,
            self._batches(phase, number),
            self.retraining_optimizer,
            schedule,
            self.epochs[phase],
            with_blocks(objective, self.model, self.teacher, self.settings.loss, task.arguments),
            prefix="finetune",
            ends_with_test=self._ends_with_test(phase),
            freezes_batch_norm=self.settings.freeze_batch_norm,
            has_dropout=self.settings.retrain_dropout,
        )

    def _ends_with_test(self, phase: int) -> bool:
        """Test after the last phase, or with rewinding after each, since each is then a ticket."""
        return phase == len(self.epochs) - 1 or bool(self.context.source.early_weights)

    def after_backward(self, step: int) -> None:
        if self.records:  # BIMP's dense stage has nothing to mask
            self.pattern.masks.zero_gradients()

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        phase, number = divmod(index, self.settings.soup)
        record = self.records[phase]
        if self.settings.soup > 1:
            record.setdefault("copies", []).append(nested(snapshot))
            self.soup.add()
            snapshot = self._average_copies(phase) if number == self.settings.soup - 1 else {}
        if snapshot:
            record["finetune"] = nested(snapshot)
        self.summary |= {"pruned": record["pruned"], "phases": self.records}

    def final_masks(self) -> dict[str, Tensor]:
        return self.pattern.masks.state_dict()

    def _average_copies(self, phase: int) -> Snapshot:
        self.soup.average(self.settings.soup)
        whole_set = min(MOST_SOUP_BATCHES, self._batches(phase).steps_per_epoch)
        n_batches = self.settings.recalibration.recalibrate_batches or whole_set
        recalibration.recalibrate_trained(
            self.settings, self.context, self.retraining_optimizer, n_batches
        )
        splits = ("val", "test") if self._ends_with_test(phase) else ("val",)
        return self.context.evaluator.snapshot(self.model, *splits)

    def state_dict(self) -> dict[str, Any]:
        phases = {
            "pattern": self.pattern.state_dict(),
            "soup": self.soup.state_dict(),
            "records": self.records,
            "teacher": self._own_teacher,
        }
        return super().state_dict() | {"phases": phases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state.items() if name != "phases"})
        state = state["phases"]
        if state["teacher"]:  # first, while the model still has the teacher's widths
            self._learn_from(state["teacher"])
        self.pattern.load_state_dict(state["pattern"])
        self.soup.load_state_dict(state["soup"])
        self.records = state["records"]
        for last in self.records[-1:]:  # a checkpoint holds these values only there
            self.relative_norm_drop = last["pruned"]["relative_norm_drop"]
            self.pruned_fraction = last["pruned_fraction"]
            self.searched_peak = last["peak_learning_rate"] if "rate_search" in last else None
        self._forget_momentum()  # the checkpoint has the optimizer's own state

    def _learn_from(self, weights: Weights) -> None:
        """Make the model, as it was before the first pruning step, the teacher of all phases."""
        settings, model = self.settings, copy_of(self.model)
        model.load_state_dict(weights)
        self._own_teacher = weights
        self.teacher = make_teacher(
            model, settings.loss.teacher_outputs, self.context.task.data, settings.data.forward_size
        )

    def _batches(self, phase: int, number: int = 0) -> Batches:
        stream = f"retrain copy {number}" if number else "retrain"
        whole = self.context.task.training_batches(self.settings, stream, sum(self.epochs[:phase]))
        return replace(whole, share=self.settings.retrain_epoch_share)

    def _retraining(self, phase: int) -> Retraining:
        return Retraining(
            self.settings.retrain_schedule,
            self.epochs[phase],
            self._batches(phase).steps_per_epoch,
            self.history,
            self.searched_peak or self.settings.retrain_schedule_init,
            self.settings.retrain_schedule_warmup,
            self.relative_norm_drop,
            self.pruned_fraction,
            self.settings.retrain_epoch_share,
        )


def _stage_name(settings: PhaseSettings, phase: int, copy: int) -> str:
    return f"phase {phase + 1}" + (f", copy {copy + 1}" if settings.soup > 1 else "")


def _stability(before: Snapshot, after: Snapshot) -> Snapshot:
    """Measure what pruning has cost in loss and in accuracy, as far as the run scores them."""
    cost = {}
    if (loss := before.get("train.loss")) is not None and "train.loss" in after:
        cost["train_loss_increase"] = increase = after["train.loss"] - loss
        cost |= {"relative_train_loss_increase_factor": increase / loss} if loss else {}
    if accuracy := before.get("test.accuracy"):
        instability = (accuracy - after["test.accuracy"]) / accuracy
        cost |= {"pruning_instability": instability, "pruning_stability": 1 - instability}
    return cost


class Soup:
    """Copies of one pruned model are retrained in turn, and then averaged (Zimmer, Spiegel and
    Pokutta, "Sparse Model Soups", ICLR 2024). They share their masks, so the average is as sparse
    as each. Memory holds the start and a sum, however many there are.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.start: Weights = {}
        self.total: Weights = {}

    def begin(self) -> None:
        self.start = {k: t.to("cpu", copy=True) for k, t in self.model.state_dict().items()}
        self.total = {}

    def restart(self) -> None:
        self.model.load_state_dict(self.start)

    def add(self) -> None:
        # In float64 the mean of equal values is exact, so what is frozen stays as it is.
        for key, tensor in self.model.state_dict().items():
            if tensor.is_floating_point():
                self.total[key] = tensor.cpu().double() + self.total.get(key, 0.0)

    def average(self, n_copies: int) -> None:
        means = {key: total / n_copies for key, total in self.total.items()}
        self.model.load_state_dict(means, strict=False)
        estimate_spectral_norms(self.model)
        self.start, self.total = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start, self.total = state["start"], state["total"]
