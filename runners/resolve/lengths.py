"""How many epochs and steps a run's stages have, before any of them starts."""

import math

from strategies.planning import PlannedStage
from strategies.registry import STRATEGIES
from strategies.settings import RunSettings
from strategies.tasks.base import Task


def stages_of(settings: RunSettings) -> list[PlannedStage]:
    return STRATEGIES[settings.strategy].plan(settings)


def total_epochs(settings: RunSettings) -> int:
    return sum(stage.n_epochs for stage in stages_of(settings))


def total_steps(settings: RunSettings, task: Task) -> int:
    def steps_per_epoch(stage: PlannedStage) -> int:
        size, share = stage.batch_size, STRATEGIES[settings.strategy].epoch_share(settings, stage)
        whole = math.ceil(len(task.data.train) / size) if size else task.steps_per_epoch
        return max(1, round(share * whole))

    return sum(s.n_steps or s.n_epochs * steps_per_epoch(s) for s in stages_of(settings))
