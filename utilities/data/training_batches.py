"""What a stage trains on: a split, shuffled and put through every augmentation that is on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from utilities import distributed
from utilities.data.augmentation import erase, mixed, rand_augment
from utilities.data.batch import Batch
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
        """Yield an epoch's batches, from number `start` on."""


@dataclass(frozen=True)
class TrainingBatches:
    """A split's epochs. Equal seeds and streams give equal batches under any strategy."""

    split: Split | OwnSplit
    batch_size: int
    seed: int
    augmentation: AugmentationSettings  # of images; the user's own batches bring their own
    chunk_size: int | None = None
    stream: str = "train"
    first_epoch: int = 0  # lets a later stage go on where the last one stopped
    share: float = 1.0  # of each epoch's batches, from the first on

    @property
    def steps_per_epoch(self) -> int:
        whole = self.split.steps_per_epoch(self.batch_size)
        return whole if self.share == 1 else max(1, round(self.share * whole))

    @property
    def images_per_epoch(self) -> int:
        n_images = len(self.split) * self.augmentation.duplicates
        if self.share == 1:
            return n_images
        return n_images * self.steps_per_epoch // self.split.steps_per_epoch(self.batch_size)

    def shortened(self, n_batches: int, stream: str) -> Self:
        """Return whole epochs over a subset of that many batches."""
        subset = self.split.balanced_subset(n_batches * self.batch_size)
        return replace(self, split=subset, stream=stream, share=1.0)

    def epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, self.stream, self.first_epoch + epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        batches: Iterator[Any]
        if isinstance(self.split, Split):
            batches = self._augmented(self.split, self.epoch_seed(epoch), start)
        else:
            batches = self.split.training_batches(self.batch_size, self.epoch_seed(epoch), start)
        return batches if self.share == 1 else islice(batches, self.steps_per_epoch - start)

    def _augmented(self, split: Split, seed: int, start: int) -> Iterator[Batch]:
        options = self.augmentation

        def rng(number: int, purpose: int) -> np.random.Generator:
            return np.random.default_rng([seed, number, purpose + N_PURPOSES * distributed.rank()])

        def distorted(pixels: Tensor, number: int) -> Tensor:
            if options.rand_augment:
                pixels = rand_augment(pixels, options.rand_augment, rng(number, 0))
            images = split.normalise(pixels)
            return erase(images, options.erasing, rng(number, 1)) if options.erasing else images

        batches = split.divided().training_batches(
            self.batch_size, seed, start, options.duplicates, distorted
        )
        for number, batch in enumerate(batches, start):
            is_mixed = options.mixup or options.cutmix
            yield mixed(batch, options, self.chunk_size, rng(number, 2)) if is_mixed else batch


def calibration_images(
    split: Split, batch_size: int, n_batches: int, seed: int
) -> Iterable[Tensor]:
    """Return augmented batches, and only full ones, since each weighs the same."""
    batch_size = min(batch_size, len(split))
    epochs = (
        split.training_batches(batch_size, derive_seed(seed, "recalibrate", n)) for n in count()
    )
    full = (batch.images for epoch in epochs for batch in epoch if len(batch) == batch_size)
    return islice(full, n_batches)
