"""A run that starts from an initialisation."""

from typing import Any

from models.description import build_model
from models.registry import ARCHITECTURES
from runners.base import Runner
from runners.resolve.jobs import Job
from strategies.base import SourceFacts
from strategies.tasks.base import Task
from utilities.tensors import weights_sha256


class ScratchRunner(Runner):
    """The model is newly built, or is a copy of the one that was passed in from Python."""

    def __init__(self, job: Job, task: Task) -> None:
        settings = job.settings
        if job.source:
            model = job.source.model(task)
        else:
            model = build_model(task.description, settings.seed, task.device, settings.pretrained)
        super().__init__(job, task, model, SourceFacts())

    def _start_fingerprint(self) -> str | None:
        if self.settings.arch in ARCHITECTURES:
            return None
        # A hub's weights, or what the user's file imports, can change under the same name.
        return weights_sha256(self.strategy.context.model.state_dict())

    def _create(self, threads: int, now: dict[str, Any]) -> None:
        self.run.write_epoch_weights(0, self.strategy.model.state_dict())
        super()._create(threads, now)
