"""Augmenting a whole batch at once, each image with its own draw: crops, flips and rotations,
RandAugment, random erasing, mixup and CutMix.

The libraries' versions draw once per call, so they need a call per image. torchvision's mixing also
keeps its pairing to itself, and a teacher's probabilities and a sample's duplicates must follow it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from utilities.data.batch import Batch, Mix
from utilities.data.catalog import DatasetInfo
from utilities.settings.common import AugmentationSettings

N_DRAWS = 4  # per image: top, left, flip, angle
N_ROUNDS = 2
MAGNITUDE_STD = 0.5
GREY = [128.0]
ERASED_AREA = (0.02, 1 / 3)
ERASED_ASPECT = 0.3
INPUT = "input"  # the site of a mixup of the images themselves


def augment(images: Tensor, draws: Tensor, info: DatasetInfo) -> Tensor:
    """Crop, flip and rotate uint8 (batch, height, width, channels), by `draws` from [0, 1)."""
    top, left, flip, angle = draws.unbind(1)
    if info.padding or info.flips:
        n_offsets = 2 * info.padding + 1
        flipped = flip < (0.5 if info.flips else 0.0)
        images = crop(
            images, info.padding, (top * n_offsets).long(), (left * n_offsets).long(), flipped
        )
    if info.rotation_degrees:
        images = rotate(images, (2 * angle - 1) * info.rotation_degrees)
    return images


def crop(images: Tensor, padding: int, top: Tensor, left: Tensor, flipped: Tensor) -> Tensor:
    """Pad with black, cut a window of the original size, and mirror it where `flipped`."""
    _, height, width, _ = images.shape
    rows = top[:, None] + torch.arange(height, device=images.device)
    columns = torch.arange(width, device=images.device)
    columns = left[:, None] + torch.where(flipped[:, None], columns.flip(0), columns)
    return _gather(images, padding, rows[:, :, None], columns[:, None, :])


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn anticlockwise about the centre, to the nearest pixel, filling with black."""
    _, height, width, _ = images.shape
    radians = degrees[:, None, None] * (math.pi / 180)
    y = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2
    x = torch.arange(width, device=images.device)[None, :] - (width - 1) / 2
    rows = x * radians.sin() + y * radians.cos() + (height - 1) / 2
    columns = x * radians.cos() - y * radians.sin() + (width - 1) / 2
    # Whatever falls outside lands on a black border of one pixel.
    rows = rows.round().long().clamp(-1, height) + 1
    columns = columns.round().long().clamp(-1, width) + 1
    return _gather(images, 1, rows, columns)


def _gather(images: Tensor, padding: int, rows: Tensor, columns: Tensor) -> Tensor:
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
    size, height, width, channels = padded.shape
    first_row = torch.arange(size, device=images.device)[:, None, None] * height
    pixels = (first_row + rows) * width + columns
    return padded.view(-1, channels).index_select(0, pixels.flatten()).view(images.shape)


def _kernels() -> Any:
    """Import torchvision late: it takes a second, and only RandAugment needs it."""
    from torchvision.transforms import v2

    return v2.functional


def _affine(
    images: Tensor, shear: tuple[float, float] = (0, 0), shift: tuple[float, float] = (0, 0)
) -> Tensor:
    degrees = [math.degrees(math.atan(0.3 * level)) for level in shear]
    pixels = [0.45 * shift[0] * images.shape[3], 0.45 * shift[1] * images.shape[2]]
    return _kernels().affine(images, 0.0, pixels, 1.0, degrees, fill=GREY)


# The operations and ranges of DeiT's training, in which each grows with the level in [-1, 1].
OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda images, level: _kernels().autocontrast(images),
    lambda images, level: _kernels().equalize(images),
    lambda images, level: _kernels().invert(images),
    lambda images, level: _kernels().rotate(images, 30 * level, fill=GREY),
    lambda images, level: _kernels().posterize(images, max(1, 4 - int(4 * abs(level)))),
    lambda images, level: _kernels().solarize(images, 255 * (1 - abs(level))),
    lambda images, level: torch.where(images < 128, images + int(110 * abs(level)), images),
    lambda images, level: _kernels().adjust_saturation(images, 1 + 0.9 * level),
    lambda images, level: _kernels().adjust_contrast(images, 1 + 0.9 * level),
    lambda images, level: _kernels().adjust_brightness(images, 1 + 0.9 * level),
    lambda images, level: _kernels().adjust_sharpness(images, 1 + 0.9 * level),
    lambda images, level: _affine(images, shear=(level, 0)),
    lambda images, level: _affine(images, shear=(0, level)),
    lambda images, level: _affine(images, shift=(level, 0)),
    lambda images, level: _affine(images, shift=(0, level)),
)


def rand_augment(pixels: Tensor, magnitude: float, rng: Generator) -> Tensor:
    """Apply RandAugment (Cubuk et al., 2020) to uint8 (batch, height, width, channels).

    In each of two rounds, an image gets a random operation and direction with probability ½.
    Images that drew alike go through one call, and share the noise on the magnitude.
    """
    images = pixels.permute(0, 3, 1, 2).contiguous().clone()
    n_choices = 2 * len(OPERATIONS)
    for _ in range(N_ROUNDS):
        choices = rng.integers(2 * n_choices, size=len(images))
        for choice in np.unique(choices[choices < n_choices]).tolist():
            number, is_negative = divmod(choice, 2)
            level = min(10.0, max(0.0, rng.normal(magnitude, MAGNITUDE_STD))) / 10
            chosen = torch.from_numpy(np.flatnonzero(choices == choice)).to(
                images.device, non_blocking=True
            )
            images[chosen] = OPERATIONS[number](images[chosen], -level if is_negative else level)
    return images.permute(0, 2, 3, 1).contiguous()


def erase(images: Tensor, probability: float, rng: Generator) -> Tensor:
    """Cover a rectangle of some normalised images with noise, in place (Zhong et al., 2020)."""
    _, channels, height, width = images.shape
    for number in np.flatnonzero(rng.random(len(images)) < probability).tolist():
        area = rng.uniform(*ERASED_AREA) * height * width
        aspect = ERASED_ASPECT ** rng.uniform(-1, 1)
        rows = min(height, max(1, round(math.sqrt(area * aspect))))
        columns = min(width, max(1, round(math.sqrt(area / aspect))))
        top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
        noise = torch.from_numpy(rng.standard_normal((channels, rows, columns), dtype=np.float32))
        images[number, :, top : top + rows, left : left + columns].copy_(noise, non_blocking=True)
    return images


def mixed(
    batch: Batch, settings: AugmentationSettings, chunk_size: int | None, rng: Generator
) -> Batch:
    if settings.cutmix and (not settings.mixup or rng.random() < 0.5):
        return cutmix(batch, rng.beta(settings.cutmix, settings.cutmix), rng)
    if not settings.mixup:
        return batch
    site = settings.mixup_sites[rng.integers(len(settings.mixup_sites))]
    return mixup(batch, rng.beta(settings.mixup, settings.mixup), site, chunk_size, rng)


def mixup(batch: Batch, weight: float, site: str, chunk_size: int | None, rng: Generator) -> Batch:
    """Blend images (Zhang et al., 2018), or the outputs of a module (Verma et al., 2019)."""
    if site != INPUT:  # inside the model, only the samples of one chunk meet
        return replace(batch, mix=replace(_pair(batch, weight, chunk_size, rng), site=site))
    mix = _pair(batch, weight, None, rng)
    return replace(batch, images=mix.apply(batch.images), mix=mix)


def cutmix(batch: Batch, weight: float, rng: Generator) -> Batch:
    """Paste a box of each image's partner into it (Yun et al., 2019)."""
    height, width = batch.images.shape[2:]
    rows, columns = (_span(length, math.sqrt(1 - weight), rng) for length in (height, width))
    # The border may cut the box, so the weight comes from what is left of it.
    share = (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
    mix = _pair(batch, 1 - share, None, rng)
    images = batch.images.clone()
    images[:, :, rows, columns] = mix.of_partners(batch.images[:, :, rows, columns])
    return replace(batch, images=images, mix=mix)


def _span(length: int, share: float, rng: Generator) -> slice:
    size = round(length * share)
    start = int(rng.integers(length)) - size // 2
    return slice(max(0, start), min(length, start + size))


def _pair(batch: Batch, weight: float, within: int | None, rng: Generator) -> Mix:
    size = within or len(batch)
    parts = np.split(np.arange(len(batch)), range(size, len(batch), size))
    order = np.concatenate([rng.permutation(part) for part in parts])
    partners = torch.from_numpy(order).to(batch.targets.device, non_blocking=True)
    return Mix(float(weight), partners, batch.targets[partners], batch.indices[partners])
