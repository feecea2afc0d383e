"""What a run has measured so far, kept in step with its checkpoints."""

import logging
from typing import Any

from strategies.base import Stage
from utilities.metrics.snapshots import Snapshot, lookup
from utilities.names import listing
from utilities.store.run import Run
from utilities.tracking import Tracker

logger = logging.getLogger("prunelab")


class Journal:
    """Snapshots reach `metrics.jsonl` and the tracker only with the checkpoint that holds them.

    So a resumed run neither loses a line nor repeats one.
    """

    def __init__(self, run: Run, tracker: Tracker) -> None:
        self.run = run
        self.tracker = tracker
        self.snapshots: list[Snapshot] = []
        self.rates: dict[str, list[float]] = {}  # of each finished stage
        self.cost = {"n_epochs": 0, "n_steps": 0, "baseline_flops": 0, "nonzero_flops": 0}
        self._n_published = 0
        self._empty_layers: set[str] = set()

    def record(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        self.warn_of_empty_layers(snapshot)

    def add_cost(self, n_samples: int, stage: Stage) -> None:
        """Count an epoch at the sparsity that it began with, which the last snapshot has."""
        dense = lookup(self.snapshots[-1], "baseline_inference_flops")
        sparse = lookup(self.snapshots[-1], "nonzero_inference_flops")
        per_sample = stage.n_dense_passes * dense + (3 - stage.n_dense_passes) * sparse
        self.cost["n_epochs"] += 1
        self.cost["n_steps"] += stage.batches.steps_per_epoch
        self.cost["baseline_flops"] += n_samples * 3 * dense
        self.cost["nonzero_flops"] += n_samples * per_sample

    def save(self, training_state: dict[str, Any]) -> None:
        kept = {"snapshots": self.snapshots, "rates": self.rates, "cost": self.cost}
        self.run.checkpoints.save({"training": training_state, **kept})
        if self._n_published < len(self.snapshots):
            self.run.write_snapshots(self.snapshots)
            for number in range(self._n_published, len(self.snapshots)):
                self.tracker.log(number, self.snapshots[number])
            self._n_published = len(self.snapshots)

    def restore(self) -> dict[str, Any] | None:
        """The training state of the last checkpoint, if there is one."""
        state = self.run.checkpoints.load()
        if state is None:
            return None
        self.snapshots, self.rates, self.cost = state["snapshots"], state["rates"], state["cost"]
        self._n_published = len(self.snapshots)
        self.run.write_snapshots(self.snapshots)
        training_state: dict[str, Any] = state["training"]
        return training_state

    def warn_of_empty_layers(self, snapshot: Snapshot) -> None:
        layers = lookup(snapshot, "layer_sparsity") or {}
        empty = [name for name, s in layers.items() if s == 1 and name not in self._empty_layers]
        if empty:
            self._empty_layers.update(empty)
            logger.warning(
                "Pruning has emptied %s: no signal passes there. A lower sparsity avoids that.",
                listing(empty, most=len(empty)),
            )
