"""A split of a data set, as batches on the device."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from utilities.data.augmentation import N_DRAWS, augment
from utilities.data.catalog import DatasetInfo
from utilities.seeding import derive_seed, generator_for


@dataclass(frozen=True)
class Batch:
    images: Tensor  # normalised; (batch, channels, height, width), stored channels-last
    targets: Tensor


class Normaliser:
    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        self.device = device
        self.scale = torch.tensor([1 / (255 * s) for s in std], device=device)
        shift = [m / s for m, s in zip(mean, std, strict=True)]
        self.shift = torch.tensor(shift, device=device) if any(shift) else None

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 (batch, height, width, channels) to what a model takes."""
        images = pixels.to(self.device, non_blocking=True).float().mul_(self.scale)
        return (images if self.shift is None else images.sub_(self.shift)).permute(0, 3, 1, 2)


class Split(ABC):
    """Some of the images of an official training or test set."""

    def __init__(self, labels: Tensor, info: DatasetInfo, normalise: Normaliser) -> None:
        self.labels = labels
        self.info = info
        self.normalise = normalise
        self.members = torch.arange(len(labels))

    def __len__(self) -> int:
        return len(self.members)

    def select(self, positions: Tensor) -> Self:
        """A view of the images at these positions of this split."""
        view = copy.copy(self)
        view.members = self.members[positions]
        return view

    def balanced_subset(self, size: int | None) -> Self:
        """A fixed subset whose classes are as equal in size as they can be."""
        if size is None or size >= len(self):
            return self
        order = torch.randperm(len(self), generator=generator_for("subset"))
        labels, by_class = self.labels[self.members[order]].sort(stable=True)
        rank_in_class = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        chosen = by_class[rank_in_class.argsort(stable=True)[:size]]
        return self.select(order[chosen].sort().values)

    def evaluation_batches(self, batch_size: int) -> Iterator[Batch]:
        return self._batches(self.members, batch_size, seed=None, start=0)

    def training_batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """One shuffled and augmented epoch, from its batch number `start` on."""
        order = torch.randperm(len(self), generator=generator_for(seed, "order"))
        return self._batches(self.members[order], batch_size, seed, start)

    @abstractmethod
    def _batches(
        self, indices: Tensor, batch_size: int, seed: int | None, start: int
    ) -> Iterator[Batch]:
        """The images at `indices`, augmented unless `seed` is None."""


class ResidentSplit(Split):
    """Decoded once, and held on the device as uint8."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, info: DatasetInfo, normalise: Normaliser
    ) -> None:
        super().__init__(labels, info, normalise)
        self.pixels = pixels.to(normalise.device)

    def _batches(
        self, indices: Tensor, batch_size: int, seed: int | None, start: int
    ) -> Iterator[Batch]:
        # The epoch's order and draws move to the device at once, so that no step waits for a copy.
        device = self.pixels.device
        targets, indices = self.labels[indices].to(device), indices.to(device)
        draws = None
        if seed is not None:
            draws = torch.rand(len(indices), N_DRAWS, generator=generator_for(seed, "augment"))
            draws = draws.to(device)
        for first in range(start * batch_size, len(indices), batch_size):
            part = slice(first, first + batch_size)
            pixels = self.pixels.index_select(0, indices[part])
            if draws is not None:
                pixels = augment(pixels, draws[part], self.info)
            yield Batch(self.normalise(pixels), targets[part])


@dataclass(frozen=True)
class TrainingBatches:
    """What a stage trains on. Equal seeds and streams give equal batches under any strategy."""

    split: Split
    batch_size: int
    seed: int
    stream: str = "train"
    first_epoch: int = 0  # lets a later stage go on where the last one stopped

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.split) / self.batch_size)

    def epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, self.stream, self.first_epoch + epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        return self.split.training_batches(self.batch_size, self.epoch_seed(epoch), start)
