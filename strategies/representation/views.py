"""Training batches of views: the augmentation of SimCLR and SimSiam, on whole batches.

Images are float (batch, channels, height, width) in [0, 1]. Each image has its own random draws,
which are made on the host.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from utilities import distributed
from utilities.data.batch import Batch
from utilities.data.splits import Split
from utilities.seeding import derive_seed

LEAST_AREA = 0.2
MOST_ASPECT = 4 / 3
N_CROP_TRIES = 10
JITTER_CHANCE, GREY_CHANCE, BLUR_CHANCE = 0.8, 0.2, 0.5
BLUR_DEVIATIONS = (0.1, 2.0)
LARGEST_UNBLURRED = 32
LUMA = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class ViewAugmentation:
    # How far brightness, contrast and saturation change; the hue changes a quarter as far. None
    # leaves only the crop and the flip.
    jitter: float | None
    flips: bool = True


@dataclass(frozen=True)
class ViewBatches:
    """With several views of each image, the last partial batch is dropped, since its BatchNorm
    statistics and its number of negatives would differ from those of the full ones.
    """

    split: Split
    batch_size: int
    seed: int
    stream: str
    augmentation: ViewAugmentation | None  # None: the images as evaluation sees them
    n_views: int = 1

    @property
    def steps_per_epoch(self) -> int:
        n_full, rest = divmod(len(self.split), self.batch_size)
        return n_full + (rest > 0 and self.n_views == 1)

    @property
    def images_per_epoch(self) -> int:
        return self.n_views * min(len(self.split), self.steps_per_epoch * self.batch_size)

    def epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, self.stream, epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        seed, augmentation, split = self.epoch_seed(epoch), self.augmentation, self.split
        # Large images are cropped as they are decoded, at their own resolution.
        is_cropped = augmentation is not None and split.info.streamed

        def finish(pixels: Tensor, number: int) -> Tensor:
            if augmentation:
                rng = np.random.default_rng([seed, number, distributed.rank()])
                pixels = make_views(pixels, augmentation, rng, is_cropped)
            return split.normalise(pixels)

        source = split.plain()
        if augmentation and is_cropped:
            source = split.with_info(least_crop_area=LEAST_AREA, flips=augmentation.flips)
        batches = source.divided().training_batches(
            self.batch_size, seed, start, self.n_views, finish
        )
        return itertools.islice(batches, self.steps_per_epoch - start)


def make_views(
    pixels: Tensor, augmentation: ViewAugmentation, rng: Generator, is_cropped: bool
) -> Tensor:
    """Augment each image. Pixels and views are (batch, height, width, channels) in [0, 255]."""
    images = pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)
    size, _, height, _ = images.shape

    def drawn_with(chance: float) -> Tensor:
        return _on_device_of(images, np.flatnonzero(rng.random(size) < chance))

    if not is_cropped:
        flipped = _on_device_of(images, rng.random(size) < 0.5 * augmentation.flips)
        images = resized_crops(images, _on_device_of(images, crop_boxes(size, rng)), flipped)
    if augmentation.jitter is not None:
        chosen = drawn_with(JITTER_CHANCE)
        images[chosen] = _jittered(images[chosen], augmentation.jitter, rng)
        chosen = drawn_with(GREY_CHANCE)
        images[chosen] = grey(images[chosen]).expand(-1, images.shape[1], -1, -1)
        if height > LARGEST_UNBLURRED and len(chosen := drawn_with(BLUR_CHANCE)):
            deviations = _on_device_of(images, rng.uniform(*BLUR_DEVIATIONS, len(chosen)))
            images[chosen] = blurred(images[chosen], deviations)
    return images.mul_(255).permute(0, 2, 3, 1).contiguous()


def crop_boxes(size: int, rng: Generator) -> np.ndarray:
    """Draw boxes (left, top, width, height) as shares of the image: each the first try to fit."""
    area = rng.uniform(LEAST_AREA, 1, (size, N_CROP_TRIES, 1))
    stretch = MOST_ASPECT ** rng.uniform(-0.5, 0.5, (size, N_CROP_TRIES, 1))
    tries = np.sqrt(area) * np.concatenate([stretch, 1 / stretch], axis=2)
    sides = tries[np.arange(size), (tries.max(2) <= 1).argmax(1)].clip(max=1)
    return np.concatenate([rng.random((size, 2)) * (1 - sides), sides], axis=1)


def resized_crops(images: Tensor, boxes: Tensor, flipped: Tensor) -> Tensor:
    left, top, width, height = boxes.unbind(1)
    zero = torch.zeros_like(left)
    entries = [width.where(~flipped, -width), zero, 2 * left + width - 1]
    entries += [zero, height, 2 * top + height - 1]
    grid = functional.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(images.shape), False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (LUMA[0] * red).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def brightened(images: Tensor, factors: Tensor) -> Tensor:
    return (images * factors).clamp_(0, 1)


def contrasted(images: Tensor, factors: Tensor) -> Tensor:
    return grey(images).mean((2, 3), keepdim=True).lerp(images, factors).clamp_(0, 1)


def saturated(images: Tensor, factors: Tensor) -> Tensor:
    return grey(images).lerp(images, factors).clamp_(0, 1)


def hue_turned(images: Tensor, turns: Tensor) -> Tensor:
    """Turn each image's hue by a share of the colour circle."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    by_largest = (green - blue, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = by_largest[0].where(value == red, by_largest[1].where(value == green, by_largest[2]))
    hue = sixths / chroma.clamp(min=1e-12) + 6 * turns
    phases = (hue + 5 - 2 * torch.arange(3, device=images.device).view(3, 1, 1)) % 6
    return value - chroma * phases.minimum(4 - phases).clamp_(0, 1)


def blurred(images: Tensor, deviations: Tensor) -> Tensor:
    size, channels, height, _ = images.shape
    radius = height // 20
    distances = torch.arange(-radius, radius + 1, device=images.device) / deviations[:, None]
    kernels = (-distances.square() / 2).softmax(1).repeat_interleave(channels, 0)
    planes = functional.pad(images, (radius,) * 4, "reflect").flatten(0, 1)[None]
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=size * channels)
    return planes.view(images.shape)


def _jittered(images: Tensor, strength: float, rng: Generator) -> Tensor:
    """Apply the four colour changes, in an order that is drawn once for the batch."""
    factors, turns = (max(0, 1 - strength), 1 + strength), (-strength / 4, strength / 4)
    changes = brightened, contrasted, saturated, hue_turned
    for change in (changes[number] for number in rng.permutation(len(changes))):
        low, high = turns if change is hue_turned else factors
        amounts = rng.uniform(low, high, (len(images), 1, 1, 1))
        images = change(images, _on_device_of(images, amounts))
    return images


def _on_device_of(images: Tensor, draws: np.ndarray) -> Tensor:
    values = torch.from_numpy(draws.astype(np.float32) if draws.dtype.kind == "f" else draws)
    return values.to(images.device, non_blocking=True)
