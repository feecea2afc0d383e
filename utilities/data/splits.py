"""A split of a data set, as batches on the device."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from utilities import distributed
from utilities.data.augmentation import N_DRAWS, augment
from utilities.data.batch import Batch
from utilities.data.catalog import DatasetInfo
from utilities.seeding import derive_seed, generator_for

# Turns a batch's uint8 pixels, and its number in the epoch, into the model's input.
Finisher = Callable[[Tensor, int], Tensor]


class Normaliser:
    """With `info`, it also brings the images to that input shape."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        info: DatasetInfo | None = None,
    ) -> None:
        self.device, self.info = device, info
        self.scale = torch.tensor([1 / (255 * s) for s in std], device=device)
        shift = [m / s for m, s in zip(mean, std, strict=True)]
        self.shift = torch.tensor(shift, device=device) if any(shift) else None

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 (batch, height, width, channels) to what a model takes."""
        images = pixels.float()
        if self.info and (images.shape[3], *images.shape[1:3]) != self.info.input_shape:
            images = _reshaped(images, self.info)
        images.mul_(self.scale)
        return (images if self.shift is None else images.sub_(self.shift)).permute(0, 3, 1, 2)


def _reshaped(images: Tensor, info: DatasetInfo) -> Tensor:
    from torchvision.transforms.v2 import InterpolationMode, functional

    channels, *size = info.input_shape
    images = functional.resize(
        images.permute(0, 3, 1, 2), size, InterpolationMode(info.interpolation)
    )
    images = functional.rgb_to_grayscale(images) if channels == 1 else images.expand(-1, 3, -1, -1)
    return images.clamp(0, 255).permute(0, 2, 3, 1).contiguous()


class Samples(Protocol):
    """What measuring a model takes of a split, be it of images or of the user's own data."""

    @property
    def is_repeatable(self) -> bool:
        """Whether each evaluation pass gives the same batches."""

    @property
    def has_targets(self) -> bool: ...

    def __len__(self) -> int: ...

    def divided(self) -> Self: ...

    def balanced_subset(self, size: int | None) -> Self: ...

    def evaluation_batches(self, batch_size: int, n_copies: int = 1) -> Iterator[Any]: ...

    def training_batches(self, batch_size: int, seed: int) -> Iterator[Any]: ...


class Split(ABC):
    """Some of the images of an official training or test set."""

    is_repeatable = has_targets = True

    def __init__(self, labels: Tensor, info: DatasetInfo, normalise: Normaliser) -> None:
        self.labels = labels
        self.info = info
        self.normalise = normalise
        self.members = torch.arange(len(labels))
        self.is_divided = self.is_plain = False

    def __len__(self) -> int:
        return len(self.members)

    def select(self, positions: Tensor) -> Self:
        """A view of the images at these positions of this split."""
        view = copy.copy(self)
        view.members = self.members[positions]
        return view

    def divided(self) -> Self:
        """A view whose batches hold only this process's part of the samples."""
        view = copy.copy(self)
        view.is_divided = True
        return view

    def plain(self) -> Self:
        """A view whose training batches are shuffled, but not augmented."""
        view = copy.copy(self)
        view.is_plain = True
        return view

    def with_info(self, **changes: Any) -> Self:
        view = copy.copy(self)
        view.info = replace(self.info, **changes)
        return view

    def balanced_subset(self, size: int | None, *seed: int) -> Self:
        """A subset whose classes are as equal in size as they can be. It is fixed by any seed."""
        if size is None or size >= len(self):
            return self
        order = torch.randperm(len(self), generator=generator_for("subset", *seed))
        labels, by_class = self.labels[self.members[order]].sort(stable=True)
        rank_in_class = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        chosen = by_class[rank_in_class.argsort(stable=True)[:size]]
        return self.select(order[chosen].sort().values)

    def decoded(self, batch_size: int) -> "ResidentSplit":
        """These images as evaluation sees them, never augmented; in memory, numbered from 0."""
        positions = range(len(self))
        parts = [positions[first : first + batch_size] for first in positions[::batch_size]]
        pixels = torch.cat(list(self._pixels(self.members, parts, None, 1)))
        return ResidentSplit(pixels, self.labels[self.members], self.info, self.normalise).plain()

    def evaluation_batches(self, batch_size: int, n_copies: int = 1) -> Iterator[Batch]:
        """In order. Several copies of each image are augmented, the same way in every pass."""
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
        """One shuffled and augmented epoch, from its batch number `start` on."""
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
        targets, on_device = (t.to(self.normalise.device) for t in (self.labels[indices], indices))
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
        """For each part of `indices`, uint8 (images, height, width, channels); augmented unless
        `seed` is None, with draws that do not depend on the parts.
        """


class ResidentSplit(Split):
    """Decoded once, and held on the device as uint8."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, info: DatasetInfo, normalise: Normaliser
    ) -> None:
        super().__init__(labels, info, normalise)
        self.pixels = pixels.to(normalise.device)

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


class _Unchanged(Normaliser):
    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.device)


class TensorSplit(ResidentSplit):
    """Samples that a model takes as they are, such as features. `pixels` has a row for each."""

    def __init__(
        self, rows: Tensor, labels: Tensor, info: DatasetInfo, device: torch.device
    ) -> None:
        super().__init__(rows, labels, info, _Unchanged((), (), device))
        self.is_plain = True
