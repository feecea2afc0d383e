"""Mirroring a run to Weights & Biases. A tracker that fails costs a warning, never the run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from utilities.metrics.snapshots import Snapshot, flattened
from utilities.settings.groups import TrackingSettings
from utilities.store.run import Run

logger = logging.getLogger("prunelab")

TIMEOUT_SECONDS = 30.0


class Tracker:
    def __init__(self, settings: TrackingSettings, run: Run) -> None:
        self._wandb_run: Any = None
        if settings.wandb_mode == "disabled":
            return
        with self._forgiving():
            import wandb

            options: dict[str, Any] = {"mode": settings.wandb_mode}
            if settings.wandb_mode == "online":
                options["resume"] = "allow"
            self._wandb_run = wandb.init(
                project=settings.wandb_project,
                entity=settings.wandb_entity,
                id=run.provenance()["tracking_id"],
                name=run.name,
                config=run.config(),
                dir=run.path,
                settings=wandb.Settings(
                    init_timeout=TIMEOUT_SECONDS, login_timeout=TIMEOUT_SECONDS, console="off"
                ),
                **options,
            )

    def log(self, number: int, snapshot: Snapshot) -> None:
        """`number` is the line in `metrics.jsonl`, so a resumed run logs no step twice."""
        if self._wandb_run is not None:
            with self._forgiving():
                self._wandb_run.log(snapshot, step=number, commit=True)

    def summarise(self, result: dict[str, Any]) -> None:
        if self._wandb_run is not None:
            wanted = ("trained", "pruned", "final", "weights_sha256")
            with self._forgiving():
                self._wandb_run.summary.update(
                    flattened({k: result[k] for k in wanted if k in result})
                )

    def close(self, succeeded: bool) -> None:
        if self._wandb_run is not None:
            wandb_run, self._wandb_run = self._wandb_run, None
            with self._forgiving():
                wandb_run.finish(exit_code=0 if succeeded else 1)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning("Weights & Biases failed, so the run goes on without it: %s", error)
            self.close(succeeded=False)
