"""A backbone's features of a data set, and their scores by nearest neighbours (kNN)."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from strategies.tasks.evaluation import Evaluator
from utilities import distributed
from utilities.data import cache
from utilities.data.loading import Data
from utilities.data.splits import ResidentSplit, Split, TensorSplit
from utilities.devices import device_name
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.modes import evaluating
from utilities.snapshots import Snapshot
from utilities.tensors import weights_sha256

SPLITS = ("train", "val", "test")
MOST_BYTES_ON_DEVICE = 2**30  # for one split; ImageNet's features take ten times that
N_NEIGHBOURS = 200
TEMPERATURE = 0.1
MOST_SIMILARITIES = 2**24  # that are computed at a time


def backbone_sha256(backbone: nn.Module) -> str:
    """Hash the parameters, the buffers and the `repr`, which shows any quantizer's bits."""
    tensors = dict(backbone.named_parameters()) | dict(backbone.named_buffers())
    return hash_value([weights_sha256(tensors), repr(backbone)])


def feature_data(
    backbone: nn.Module,
    data: Data,
    batch_size: int,
    names: Collection[str] = SPLITS,
    cached_as: str | None = None,
) -> Data:
    """Return data whose named splits hold features as their `pixels`. The others are empty.

    With `cached_as`, which names the backbone's code, the features are kept in the cache.
    """
    device = data.train.device
    # The batch size, the threads and the processor change the rounding.
    machine = [batch_size, torch.get_num_threads(), device_name(device), torch.__version__]
    identity = hash_value([backbone_sha256(backbone), cached_as, data.identity, machine])

    def features(name: str) -> ResidentSplit:
        split, key = getattr(data, name), f"features-{name}-{identity[:24]}"
        if name not in names or not split:
            split, values = split.select(torch.arange(0)), torch.empty(0, 0)
        elif cached_as and (entry := distributed.on_main(lambda: cache.load(key))):
            values = torch.from_numpy(entry[0]["features"])
        else:
            values = _computed(backbone, split, batch_size)
            if cached_as and distributed.is_main():
                cache.store(key, {"features": values.numpy()})
        table = TensorSplit(values[:0], split.labels[split.members], data.info, device)
        # A large table stays in main memory, and only its batches go to the device.
        table.pixels = values if values.nbytes > MOST_BYTES_ON_DEVICE else values.to(device)
        return table

    train, val, test = map(features, SPLITS)
    return replace(data, train=train, val=val, test=test, identity=identity)


def _computed(backbone: nn.Module, split: Split, batch_size: int) -> Tensor:
    """Each process computes its part of each batch's features, and all get the whole table."""
    table = None
    with evaluating(backbone):
        for number, batch in enumerate(split.divided().evaluation_batches(batch_size)):
            rows = backbone(batch.images).float().cpu()
            table = torch.zeros(len(split), rows.shape[1]) if table is None else table
            first = number * batch_size
            own = distributed.own_part(first, min(first + batch_size, len(split)))
            table[own.start : own.stop] = rows[: len(own)]
    assert table is not None
    return distributed.summed(table)


class NearestNeighbours(nn.Module):
    """A weighted kNN classifier (Wu et al., CVPR 2018). Its logits are the votes' logarithms.

    With a `part_size`, the bank is never copied whole: it goes to the device one part at a time.
    """

    def __init__(
        self, bank: Tensor, labels: Tensor, n_classes: int, part_size: int | None = None
    ) -> None:
        super().__init__()
        self.n_classes, self.is_whole = n_classes, part_size is None
        if self.is_whole:
            bank, labels = functional.normalize(bank), labels.to(bank.device)
        size = part_size or len(bank)
        self.parts = list(zip(bank.split(size), labels.split(size), strict=True))

    def forward(self, features: Tensor) -> Tensor:
        features = functional.normalize(features)
        best = voters = features.new_empty(len(features), 0)
        for rows, labels in self.parts:
            rows = rows if self.is_whole else functional.normalize(rows.to(features.device))
            similarities = features @ rows.T
            labels = labels.to(features.device).expand_as(similarities)
            if best.numel():  # the nearest of the earlier parts compete with this one
                similarities = torch.cat([best, similarities], 1)
                labels = torch.cat([voters, labels], 1)
            best, nearest = similarities.topk(min(N_NEIGHBOURS, labels.shape[1]), sorted=False)
            voters = labels.gather(1, nearest)
        votes = best.new_full((len(best), self.n_classes), 1e-12)
        return votes.scatter_add_(1, voters, (best / TEMPERATURE).exp()).log()


def neighbour_scores(features: Data, *splits: str) -> Snapshot:
    """Score the splits by kNN among all training features, and add those features' rank."""
    bank, n_classes = features.train, len(features.class_names)
    assert isinstance(bank, ResidentSplit)
    batch_size, part_size = max(1, MOST_SIMILARITIES // len(bank)), None
    if bank.pixels.nbytes > MOST_BYTES_ON_DEVICE:
        # Large batches need fewer copies of the bank to the device.
        batch_size = part_size = math.isqrt(MOST_SIMILARITIES)
    classifier = NearestNeighbours(bank.pixels, bank.labels, n_classes, part_size)
    device = bank.device
    scores = Evaluator(features, batch_size, device).scores(classifier, *splits)
    return scores | {"effective_rank": effective_rank(bank.pixels, device)}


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


def effective_rank(features: Tensor, device: torch.device | None = None) -> float:
    """Return exp(entropy) of the centred features' singular values, or 0 if they all vanish."""
    device, parts = device or features.device, features.split(2**14)
    # This goes by parts, since a sum in float64 first makes a float64 copy of its input.
    mean = torch.stack([part.sum(0, dtype=torch.float64) for part in parts]).sum(0) / len(features)
    centred = (part.to(device).double() - mean.to(device) for part in parts)
    scatter = sum((part.T @ part for part in centred), torch.zeros((), device=device))
    values = torch.linalg.eigvalsh(scatter).clamp(min=0).sqrt()
    return math.exp(torch.special.entr(values / values.sum()).sum()) if values.any() else 0.0
