"""OneShot: calibration inputs in, a sparse model out, with no labels and no training."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from strategies import supervised
from strategies.base import Context, Procedure, Strategy
from strategies.planning import PlannedStage, Values, WithOwnOptimizers
from strategies.pruning.fitted_step import SMALL_BATCH_SIZE, FittedStep
from strategies.pruning.one_shot_settings import OneShotSettings
from strategies.pruning.pattern_choice import make_pattern
from strategies.pruning.pattern_settings import goal_defaults
from utilities.calls import copied, feed
from utilities.data.batch_roles import positions_of
from utilities.metrics.layers import evaluating
from utilities.metrics.snapshots import Snapshot, nested
from utilities.settings.presets import Preset

N_COMPARED_SAMPLES = 64


class OneShot(WithOwnOptimizers[OneShotSettings], Strategy[OneShotSettings]):
    settings_class = OneShotSettings
    saved = ("step",)

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        return goal_defaults(values)

    @classmethod
    def plan(cls, settings: OneShotSettings) -> list[PlannedStage]:
        flops, size = settings.target_flops, settings.calibration_size
        goal = f"{flops:.2%} of the FLOPs" if flops else f"{settings.goal_sparsity:.2%} sparsity"
        if speedup := settings.target_speedup:
            goal = f"{speedup:.3g} times the speed"
        note = f"{settings.method} at {goal}, on up to {size:,} samples"
        return [PlannedStage("pruning", 0, note, 0)]

    def __init__(self, settings: OneShotSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.pattern = make_pattern(settings, context)
        self.step = FittedStep(self.pattern, context)

    def begin_stage(self, index: int) -> Snapshot:
        trained = self.context.source.summary or self.evaluator.snapshot(self.model, "val", "test")
        self.summary = {"trained": nested(trained), "one_shot": {"pruning_time": 0.0}}
        self._timed(partial(self.step.begin, 0))
        return {}

    def stage(self, index: int) -> Procedure:
        parts = [partial(self._timed, partial(self.step.fit, key)) for key in self.step.keys]
        return Procedure("pruning", self.model, parts)

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if self.evaluator.is_scoring:
            self.summary["one_shot"] |= self._output_error()
        self.step.end()
        self.summary["one_shot"]["layer_error"] = self.step.errors

    def _output_error(self) -> dict[str, Any]:
        """How far the outputs have moved, which takes no labels to tell."""
        task, dense = self.context.task, self.step.layerwise.dense
        split = "val" if task.data.val else "train"
        samples = getattr(task.data, split).balanced_subset(N_COMPARED_SAMPLES)
        change = total = squares = 0.0
        n_values = 0
        with evaluating(self.model), evaluating(dense):
            for batch in samples.evaluation_batches(SMALL_BATCH_SIZE):
                inputs = task.arguments(self.model, batch)
                counted = positions_of(inputs).in_outputs
                outputs = (counted(feed(m, copied(inputs))) for m in (self.model, dense))
                for own, wanted in zip(*outputs, strict=False):
                    if own.shape == wanted.shape:
                        change += float((own.float() - wanted.float()).square().sum())
                        values = wanted.cpu().double()  # so that a large offset cancels
                        total += float(values.sum())
                        squares += float(values.square().sum())
                        n_values += values.numel()
                        break  # a model's later outputs are seldom its answer
        if (spread := squares - total**2 / max(1, n_values)) <= 0:
            return {}
        return {"output_error": change / spread, "output_error_split": split}

    def finish(self) -> None:
        supervised.recalibrate_if_asked(self.settings, self.context)

    def final_masks(self) -> dict[str, Tensor]:
        return self.pattern.masks.state_dict()

    def _timed(self, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        self.summary["one_shot"]["pruning_time"] += time.perf_counter() - started
        return result
