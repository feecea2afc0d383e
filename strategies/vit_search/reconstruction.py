"""Masked image modelling: which patches are hidden, and how well they are predicted."""

import torch
from torch import Tensor


def hidden_patches(n_images: int, n_patches: int, n_hidden: int, device: torch.device) -> Tensor:
    """True at `n_hidden` random patches of each image."""
    return torch.rand(n_images, n_patches, device=device).argsort(1) < n_hidden


def standardised(images: Tensor, window: int, eps: float) -> Tensor:
    """Each pixel, by the mean and variance of the part of its window that lies in the image."""

    def band(length: int) -> Tensor:
        positions = torch.arange(length, device=images.device)
        return ((positions[:, None] - positions).abs() <= window // 2).float()

    # Two matrix products sum all windows, far faster than pooling with a large kernel.
    rows, columns = band(images.shape[2]), band(images.shape[3])
    counts = rows.sum(1, keepdim=True) * columns.sum(1)
    mean, mean_square = (rows @ values @ columns / counts for values in (images, images.square()))
    variance = (mean_square - mean.square()).clamp(min=0) * counts / (counts - 1)
    return (images - mean) / (variance + eps).sqrt()


def reconstruction_loss(predictions: Tensor, targets: Tensor, hidden: Tensor, patch: int) -> Tensor:
    """The mean absolute error over the hidden patches' pixels. `targets` are whole images."""
    by_patch = targets.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
    errors = (predictions.float() - by_patch.flatten(3).flatten(1, 2)).abs().mean(2)
    return (errors * hidden).sum() / hidden.sum()
