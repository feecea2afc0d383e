"""Measuring features without training anything on them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from utilities import distributed
from utilities.data.features import backbone_sha256, feature_data
from utilities.data.loading import Data
from utilities.data.splits import ResidentSplit
from utilities.errors import InputError
from utilities.metrics.evaluation import Evaluator
from utilities.metrics.snapshots import Snapshot

N_NEIGHBOURS = 200
TEMPERATURE = 0.1
MOST_SIMILARITIES = 2**24  # at a time


class NearestNeighbours(nn.Module):
    """Weighted kNN (Wu et al., CVPR 2018) as a classifier: its logits are the votes' logarithms."""

    def __init__(self, bank: Tensor, labels: Tensor, n_classes: int, k: int = N_NEIGHBOURS) -> None:
        super().__init__()
        self.bank, self.labels = (
            nn.Buffer(functional.normalize(bank)),
            nn.Buffer(labels.to(bank.device)),
        )
        self.n_classes, self.k = n_classes, min(k, len(bank))

    def forward(self, features: Tensor) -> Tensor:
        similarities, nearest = (functional.normalize(features) @ self.bank.T).topk(
            self.k, sorted=False
        )
        votes = features.new_full((len(features), self.n_classes), 1e-12)
        return votes.scatter_add_(1, self.labels[nearest], (similarities / TEMPERATURE).exp()).log()


def neighbour_scores(features: Data, *splits: str) -> Snapshot:
    """The bank is the whole training split. Its effective rank comes along."""
    bank = features.train
    assert isinstance(bank, ResidentSplit)
    classifier = NearestNeighbours(bank.pixels, bank.labels, len(features.class_names))
    evaluator = Evaluator(features, max(1, MOST_SIMILARITIES // len(bank)), bank.pixels.device)
    return evaluator.scores(classifier, *splits) | {"effective_rank": effective_rank(bank.pixels)}


class BackboneEvaluator(Evaluator):
    """A model without a head is scored by kNN."""

    _last: tuple[object, Snapshot] = (None, {})

    def scores(self, model: nn.Module, *splits: str) -> Snapshot:
        if not self.data.train:
            raise InputError(
                "A backbone is scored by its nearest training images, and there are none."
            )
        if not splits:
            return {}
        distributed.share_buffers(model)
        if (subject := (backbone_sha256(model), splits)) != self._last[0]:
            features = feature_data(model, self.data, self.batch_size, ("train", *splits))
            self._last = subject, neighbour_scores(features, *splits)
        return self._last[1]


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the centred features' singular values; 0 if all vanish."""
    mean = features.mean(0, dtype=torch.float64)
    parts = (part.double() - mean for part in features.split(2**14))
    scatter = sum((part.T @ part for part in parts), torch.zeros((), device=features.device))
    values = torch.linalg.eigvalsh(scatter).clamp(min=0).sqrt()
    return math.exp(torch.special.entr(values / values.sum()).sum()) if values.any() else 0.0


def collapse_indicator(projections: Tensor) -> Tensor:
    """Near 1 if the directions spread over all coordinates, and 0 if they are all one."""
    deviations = functional.normalize(projections.float()).std(0, correction=0)
    return deviations.mean() * math.sqrt(projections.shape[1])
