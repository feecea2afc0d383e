"""A run that starts from a trained model."""

from dataclasses import replace
from typing import Any

from runners.base import Runner
from runners.resolve.jobs import Job
from runners.resolve.sources import Source
from strategies.base import Context
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from utilities.files import hash_value
from utilities.snapshots import warn_if_validation_was_seen
from utilities.tensors import weights_sha256
from utilities.terminal.progress import Progress


class PretrainedRunner(Runner):
    """The model is loaded from the source, with its masks and the history of its rates."""

    def __init__(self, job: Job, task: Task, source: Source) -> None:
        strategy = job.strategy
        if strategy.takes_any_backbone:
            model, has_own_head = source.backbone(task)
        else:
            model, has_own_head = source.model(task), True
        epoch = strategy.source_epoch(job.settings)
        early = None if epoch is None else source.early_weights(epoch, task)
        facts = source.facts(model, job.settings, task)
        facts = replace(facts, early_weights=early, has_own_head=has_own_head)
        job = replace(job, settings=strategy.for_history(job.settings, facts.history))
        self.source = source
        super().__init__(job, task, model, facts)

    def complete(
        self, progress: Progress, force: bool = False, wait: bool = False
    ) -> dict[str, Any]:
        result = super().complete(progress, force, wait)
        if self.source.may_have_seen_validation(self.task):
            warn_if_validation_was_seen(result.get("trained", result["final"]))
        return result

    def _build_strategy(self, settings: RunSettings, context: Context) -> None:
        # The checks may have filled a model's caches by now, and the strategy may change it next.
        self.source_digest = weights_sha256(context.model.state_dict())
        super()._build_strategy(settings, context)

    def _start_fingerprint(self) -> str:
        facts = self.strategy.context.source
        early = [weights_sha256(facts.early_weights)] if facts.early_weights else []
        return hash_value([self.source_digest, facts.history and vars(facts.history), *early])

    def _source_records(self) -> tuple[dict[str, str], dict[str, Any]]:
        digest, history = self.source_digest, self.strategy.context.source.history
        place = {"weights_sha256": digest, **self.source.place()}
        return place, {"source": self.source.unseeded_identity(digest, history)}
