"""Passes over the data that measure a model."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from utilities.data.loading import Data
from utilities.data.splits import Batch
from utilities.metrics.layers import evaluating
from utilities.metrics.snapshots import Snapshot, prefixed
from utilities.metrics.tally import Stopwatch, Tally
from utilities.metrics.weights import weight_metrics
from utilities.seeding import seeded
from utilities.training.objectives import classification

TRAINING_SAMPLE_SIZE = 5_000


class Evaluator:
    """Measures models on one run's data."""

    def __init__(
        self,
        data: Data,
        batch_size: int,
        device: torch.device,
        goal_sparsity: float | None = None,
    ) -> None:
        self.data = data
        self.batch_size = batch_size
        self.device = device
        self.goal_sparsity = goal_sparsity

    def snapshot(self, model: nn.Module, *splits: str) -> Snapshot:
        """The weights' metrics, and a pass over each of the named splits."""
        snapshot: Snapshot = {}
        for name in splits:
            if name == "train":
                snapshot |= prefixed(name, self._training_pass(model))
            elif split := getattr(self.data, name):
                with evaluating(model):
                    snapshot |= prefixed(
                        name, self._score(model, split.evaluation_batches(self.batch_size))
                    )
        return snapshot | weight_metrics(model, self.data.info.input_shape, self.goal_sparsity)

    def _training_pass(self, model: nn.Module) -> Snapshot:
        """As training sees the model: augmentation, dropout and batch statistics."""
        size = min(TRAINING_SAMPLE_SIZE, len(self.data.train))
        if size > self.batch_size > 1 and size % self.batch_size == 1:
            size -= 1  # BatchNorm may be unable to train on a last batch of one image
        batches = self.data.train.balanced_subset(size).training_batches(self.batch_size, seed=0)
        # A copy, because training mode rewrites BatchNorm's running statistics.
        with seeded(0, self.device), torch.no_grad():
            return self._score(copy.deepcopy(model).train(), batches)

    def _score(self, model: nn.Module, batches: Iterable[Batch]) -> Snapshot:
        tally = Tally()
        for batch in batches:
            stopwatch = Stopwatch(self.device)
            loss, logits = classification(model, batch)
            tally.add(loss, logits, batch.targets, stopwatch)
        return tally.result() | tally.class_accuracy()
