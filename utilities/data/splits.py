"""A split of a data set as batches on the device, and the epochs that a stage trains on.

Images are either held on the device whole, or streamed from their files.
"""

import copy
import math
import multiprocessing
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_bool
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from multiprocessing.util import Finalize
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from utilities import distributed
from utilities.data.augmentation import N_DRAWS, augment, erase, mixed, rand_augment
from utilities.data.batch import Batch
from utilities.data.catalog import FOLDER, DatasetInfo
from utilities.data.image_files import EncodedImages, open_image
from utilities.data.own_split import OwnSplit
from utilities.errors import InputError
from utilities.seeding import derive_seed, generator_for, seeded
from utilities.settings.common import AugmentationSettings

N_PURPOSES = 3  # RandAugment, erasing and mixing each have their own generator

# Turns a batch's uint8 pixels, and its number in the epoch, into the model's input.
Finisher = Callable[[Tensor, int], Tensor]


class Split(ABC):
    """Some of the images of an official training or test set. `info` says how a model gets them."""

    has_targets = True
    is_divided = is_plain = False

    def __init__(self, labels: Tensor, info: DatasetInfo, device: torch.device) -> None:
        self.labels, self.info, self.device = labels, info, device
        self.members = torch.arange(len(labels))
        self._scale = torch.tensor([1 / (255 * std) for std in info.std], device=device)
        shift = [mean / std for mean, std in zip(info.mean, info.std, strict=True)]
        self._shift = torch.tensor(shift, device=device) if any(shift) else None

    def __len__(self) -> int:
        return len(self.members)

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self) / batch_size)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn uint8 (batch, height, width, channels) into floats of the model's input shape."""
        images = pixels.float()
        if (images.shape[3], *images.shape[1:3]) != self.info.input_shape:
            images = _reshaped(images, self.info)
        images.mul_(self._scale)
        return (images if self._shift is None else images.sub_(self._shift)).permute(0, 3, 1, 2)

    def _view(self, **changes: Any) -> Self:
        view = copy.copy(self)
        vars(view).update(changes)
        return view

    def select(self, positions: Tensor) -> Self:
        """Return a view of the images at these positions of this split."""
        return self._view(members=self.members[positions])

    def partitioned(self, taken: Tensor, rest: Tensor) -> tuple[Self, Self]:
        """Return the images at each of these two sets of positions."""
        return self.select(taken), self.select(rest)

    def repeatable(self, batch_size: int) -> Self:
        """Return the split itself, since every evaluation pass gives the same images."""
        return self

    def divided(self) -> Self:
        """Return a view whose batches hold only this process's part of the samples."""
        return self._view(is_divided=True)

    def plain(self) -> Self:
        """Return a view whose training batches are shuffled, but not augmented."""
        return self._view(is_plain=True)

    def with_info(self, **changes: Any) -> Self:
        return self._view(info=replace(self.info, **changes))

    def balanced_subset(self, size: int | None, *seed: int) -> Self:
        """Return a subset whose classes are as equal in size as they can be. `seed` fixes it."""
        if size is None or size >= len(self):
            return self
        order = torch.randperm(len(self), generator=generator_for("subset", *seed))
        labels, by_class = self.labels[self.members[order]].sort(stable=True)
        rank_in_class = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        chosen = by_class[rank_in_class.argsort(stable=True)[:size]]
        return self.select(order[chosen].sort().values)

    def decoded(self, batch_size: int) -> "ResidentSplit":
        """Hold these images in memory as evaluation sees them, unaugmented and numbered from 0."""
        positions = range(len(self))
        parts = [positions[first : first + batch_size] for first in positions[::batch_size]]
        pixels = torch.cat(list(self._pixels(self.members, parts, None, 1)))
        return ResidentSplit(pixels, self.labels[self.members], self.info, self.device).plain()

    def evaluation_batches(self, batch_size: int, n_copies: int = 1) -> Iterator[Batch]:
        """Yield the images in order. Several copies of each are augmented, alike in every pass."""
        seed = None if n_copies == 1 else derive_seed("evaluation")
        return self._batches(self.members, batch_size, seed, 0, n_copies)

    def training_batches(
        self,
        batch_size: int,
        seed: int,
        start: int = 0,
        n_copies: int = 1,
        finish: Finisher | None = None,
    ) -> Iterator[Batch]:
        """Yield one shuffled and augmented epoch, from its batch number `start` on."""
        order = torch.randperm(len(self), generator=generator_for(seed, "order"))
        return self._batches(self.members[order], batch_size, seed, start, n_copies, finish)

    def _batches(
        self,
        indices: Tensor,
        batch_size: int,
        seed: int | None,
        start: int,
        n_copies: int,
        finish: Finisher | None = None,
    ) -> Iterator[Batch]:
        # A whole epoch's labels move to the device at once, so that no step waits for a copy.
        targets, on_device = (t.to(self.device) for t in (self.labels[indices], indices))
        firsts = range(start * batch_size, len(indices), batch_size)
        wholes = [range(first, min(first + batch_size, len(indices))) for first in firsts]
        owns = [distributed.own_part(w.start, w.stop) if self.is_divided else w for w in wholes]
        parts = [own or whole for own, whole in zip(owns, wholes, strict=True)]
        seed = None if self.is_plain else seed
        for offset, pixels in enumerate(self._pixels(indices, parts, seed, n_copies)):
            part = slice(parts[offset].start, parts[offset].stop)
            share = len(owns[offset]) / len(wholes[offset])
            images = finish(pixels, start + offset) if finish else self.normalise(pixels)
            yield Batch(images, targets[part], on_device[part], share=share)

    @abstractmethod
    def _pixels(
        self, indices: Tensor, parts: Sequence[range], seed: int | None, n_copies: int
    ) -> Iterator[Tensor]:
        """Yield uint8 (images, height, width, channels) for each part of `indices`. Augment unless
        `seed` is None, with draws that do not depend on the parts.
        """


def _reshaped(images: Tensor, info: DatasetInfo) -> Tensor:
    from torchvision.transforms.v2 import InterpolationMode, functional

    channels, *size = info.input_shape
    mode = InterpolationMode(info.interpolation)
    images = functional.resize(images.permute(0, 3, 1, 2), size, mode)
    images = functional.rgb_to_grayscale(images) if channels == 1 else images.expand(-1, 3, -1, -1)
    return images.clamp(0, 255).permute(0, 2, 3, 1).contiguous()


class ResidentSplit(Split):
    """A split that is decoded once, and held on the device as uint8."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, info: DatasetInfo, device: torch.device
    ) -> None:
        super().__init__(labels, info, device)
        self.pixels = pixels.to(device)

    def _pixels(
        self, indices: Tensor, parts: Sequence[range], seed: int | None, n_copies: int
    ) -> Iterator[Tensor]:
        rows = indices.repeat_interleave(n_copies).to(self.pixels.device)
        draws = None
        if seed is not None and self.info.is_augmented:
            draws = torch.rand(len(rows), N_DRAWS, generator=generator_for(seed, "augment"))
            draws = draws.to(self.pixels.device)
        for part in parts:
            span = slice(part.start * n_copies, part.stop * n_copies)
            pixels = self.pixels.index_select(0, rows[span])
            yield pixels if draws is None else augment(pixels, draws[span], self.info)


class TensorSplit(ResidentSplit):
    """Samples that a model takes as they are, such as features. `pixels` has a row for each."""

    is_plain = True

    def normalise(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.device)

    def decoded(self, batch_size: int) -> ResidentSplit:
        rows, labels = self.pixels[self.members], self.labels[self.members]
        return TensorSplit(rows, labels, self.info, self.device)


class StreamedSplit(Split):
    """A split too large for memory. Worker processes decode and augment its images."""

    def __init__(
        self,
        images: EncodedImages,
        labels: Tensor,
        info: DatasetInfo,
        device: torch.device,
        num_workers: int,
    ) -> None:
        super().__init__(labels, info, device)
        self.images = images
        self.num_workers = min(num_workers, os.cpu_count() or 1)

    def _pixels(
        self, indices: Tensor, parts: Sequence[range], seed: int | None, n_copies: int
    ) -> Iterator[Tensor]:
        may_end = multiprocessing.RawValue(c_bool, False)
        loader = DataLoader(
            _Decoder(self.images, indices, self.info, seed, n_copies),
            batch_sampler=parts,  # type: ignore[arg-type]
            num_workers=self.num_workers,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=partial(_leave_signals_to_parent, may_end),
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        # An uncaught error's traceback keeps this generator open until the exit, where
        # multiprocessing runs its finalizers, sends each worker SIGTERM and waits for it.
        release = Finalize(None, setattr, (may_end, "value", True), exitpriority=0)
        try:
            for pixels in loader:
                yield pixels.to(self.device, non_blocking=True).flatten(0, 1)
        finally:
            release()


@dataclass(eq=False)
class _Decoder(Dataset[Tensor]):
    images: EncodedImages
    indices: Tensor
    info: DatasetInfo
    seed: int | None
    n_copies: int

    def __post_init__(self) -> None:
        from torchvision import transforms

        info, size = self.info, self.info.input_shape[1]
        mode = transforms.InterpolationMode(info.interpolation)
        if self.seed is None:
            shorter_side = math.floor(round(size / info.crop_share, 6))
            steps = [transforms.Resize(shorter_side, mode), transforms.CenterCrop(size)]
        else:
            steps = [
                transforms.RandomResizedCrop(size, (info.least_crop_area, 1), interpolation=mode),
                transforms.RandomHorizontalFlip(0.5 * info.flips),
            ]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Tensor:
        index, info = int(self.indices[position]), self.info
        content, name = self.images.read(index), self.images.name(index)
        as_shown = info.name == FOLDER
        image = open_image(content, name, info.input_shape[0], as_shown, info.pixel_range)
        # A seed for each image makes the batches independent of the number of workers.
        with seeded(derive_seed(self.seed or 0, index)):
            copies = [np.atleast_3d(self.transform(image)) for _ in range(self.n_copies)]
        return torch.from_numpy(np.stack(copies))


def _leave_signals_to_parent(may_end: c_bool, _worker: int) -> None:
    """Make a worker obey only SIGTERM, and that only once the parent has set `may_end`. A terminal,
    torchrun and Slurm all signal every process, and the parent wants to finish its step.
    """
    for name in ("SIGINT", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if may_end.value else None)


Samples = Split | OwnSplit
S = TypeVar("S", bound=Samples)


def set_aside(split: S, n_samples: int, purpose: str = "set aside") -> tuple[S, S]:
    """Return that many random samples of the split, the same ones every time, and the rest."""
    if not 0 < n_samples < len(split):
        raise InputError(f"Taking {n_samples:,} of {len(split):,} samples leaves one part empty.")
    order = torch.randperm(len(split), generator=generator_for(purpose))
    taken, rest = order[:n_samples].sort().values, order[n_samples:].sort().values
    return cast(tuple[S, S], split.partitioned(taken, rest))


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

    split: Samples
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
