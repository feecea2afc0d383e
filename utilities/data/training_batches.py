"""What a stage trains on: a split, shuffled and put through every augmentation that is on."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from utilities import distributed
from utilities.data.augmentation import erase, mixed, rand_augment
from utilities.data.batch import Batch, OwnBatch
from utilities.data.own_split import OwnSplit
from utilities.data.splits import Split
from utilities.seeding import derive_seed
from utilities.settings.training import AugmentationSettings

N_PURPOSES = 3  # RandAugment, erasing and mixing each have their own generator


class Batches(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def images_per_epoch(self) -> int: ...

    def epoch_seed(self, epoch: int) -> int: ...

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """From its batch number `start` on."""


@dataclass(frozen=True)
class TrainingBatches:
    """Equal seeds and streams give equal batches under any strategy."""

    split: Split
    batch_size: int
    seed: int
    augmentation: AugmentationSettings
    chunk_size: int | None = None
    stream: str = "train"
    first_epoch: int = 0  # lets a later stage go on where the last one stopped

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.split) / self.batch_size)

    @property
    def images_per_epoch(self) -> int:
        return len(self.split) * self.augmentation.duplicates

    def shortened(self, n_batches: int, stream: str) -> Self:
        return replace(
            self, split=self.split.balanced_subset(n_batches * self.batch_size), stream=stream
        )

    def epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, self.stream, self.first_epoch + epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        seed, options = self.epoch_seed(epoch), self.augmentation

        def rng(number: int, purpose: int) -> np.random.Generator:
            return np.random.default_rng([seed, number, purpose + N_PURPOSES * distributed.rank()])

        def distorted(pixels: Tensor, number: int) -> Tensor:
            if options.rand_augment:
                pixels = rand_augment(pixels, options.rand_augment, rng(number, 0))
            images = self.split.normalise(pixels)
            return erase(images, options.erasing, rng(number, 1)) if options.erasing else images

        split = self.split.divided()
        batches = split.training_batches(
            self.batch_size, seed, start, options.duplicates, distorted
        )
        for number, batch in enumerate(batches, start):
            is_mixed = options.mixup or options.cutmix
            yield mixed(batch, options, self.chunk_size, rng(number, 2)) if is_mixed else batch


@dataclass(frozen=True)
class OwnBatches:
    """The user's own batches, which bring their own augmentation."""

    split: OwnSplit
    seed: int
    stream: str = "train"
    first_epoch: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return self.split.n_batches

    @property
    def images_per_epoch(self) -> int:
        return len(self.split)

    def shortened(self, n_batches: int, stream: str) -> Self:
        size = n_batches * self.split.batch_size
        return replace(self, split=self.split.balanced_subset(size), stream=stream)

    def epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, self.stream, self.first_epoch + epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[OwnBatch]:
        return self.split.training_batches(self.split.batch_size, self.epoch_seed(epoch), start)


@dataclass(frozen=True)
class ShortEpochs:
    """The first share of each epoch's batches."""

    whole: TrainingBatches | OwnBatches
    share: float

    @property
    def steps_per_epoch(self) -> int:
        return max(1, round(self.share * self.whole.steps_per_epoch))

    @property
    def images_per_epoch(self) -> int:
        return self.whole.images_per_epoch * self.steps_per_epoch // self.whole.steps_per_epoch

    def shortened(self, n_batches: int, stream: str) -> TrainingBatches | OwnBatches:
        return self.whole.shortened(n_batches, stream)

    def epoch_seed(self, epoch: int) -> int:
        return self.whole.epoch_seed(epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        return itertools.islice(self.whole.epoch(epoch, start), self.steps_per_epoch - start)
