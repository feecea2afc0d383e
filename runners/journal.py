"""What a run has measured so far, kept in step with its checkpoints."""

import logging
from typing import Any

from utilities.metrics.snapshots import Snapshot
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
        self._n_published = 0
        self._empty_layers: set[str] = set()

    def record(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        self.warn_of_empty_layers(snapshot)

    def save(self, training_state: dict[str, Any]) -> None:
        state = {"training": training_state, "snapshots": self.snapshots, "rates": self.rates}
        self.run.checkpoints.save(state)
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
        self.snapshots, self.rates = state["snapshots"], state["rates"]
        self._n_published = len(self.snapshots)
        self.run.write_snapshots(self.snapshots)
        training_state: dict[str, Any] = state["training"]
        return training_state

    def warn_of_empty_layers(self, snapshot: Snapshot) -> None:
        layers: dict[str, float] = next(
            (v for k, v in snapshot.items() if k.endswith("layer_sparsity")), {}
        )
        empty = [name for name, s in layers.items() if s == 1 and name not in self._empty_layers]
        if empty:
            self._empty_layers.update(empty)
            logger.warning(
                "Pruning has emptied %s: no signal passes there. A lower sparsity avoids that.",
                listing(empty, most=len(empty)),
            )
