"""Mixup (Zhang et al., ICLR 2018), also inside the model (Verma et al., ICML 2019), and CutMix
(Yun et al., ICCV 2019).

torchvision's versions pair neighbours and keep the pairing to themselves. A teacher's
probabilities and a sample's duplicates have to follow it, so it is drawn here.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator

from utilities.data.batch import Batch, Mix
from utilities.settings.training import AugmentationSettings

INPUT = "input"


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
    if site != INPUT:  # inside the model, only the samples of one chunk meet
        return replace(batch, mix=replace(_pair(batch, weight, chunk_size, rng), site=site))
    mix = _pair(batch, weight, None, rng)
    return replace(batch, images=mix.apply(batch.images), mix=mix)


def cutmix(batch: Batch, weight: float, rng: Generator) -> Batch:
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
