"""Augmenting a whole batch at once, each image with its own draw."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from utilities.data.catalog import DatasetInfo

N_DRAWS = 4  # per image: top, left, flip, angle


def augment(images: Tensor, draws: Tensor, info: DatasetInfo) -> Tensor:
    """`images` is uint8 (batch, height, width, channels); `draws` is uniform in [0, 1)."""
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
