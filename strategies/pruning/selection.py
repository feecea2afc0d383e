"""How sparse each pruning step leaves a model, and which weights it keeps by their scores.

The counts are exact, and spread over the layers by one of four rules. ERK is from Evci et al.
("Rigging the lottery", ICML 2020), and LAMP from Lee et al. ("Layer-adaptive sparsity for the
magnitude-based pruning", ICLR 2021).
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from models.structure.cost import as_array

# A prime, so that a sample does not fall on the same few columns of a layer.
SAMPLE_STRIDE = 97
LEAST_SAMPLE = 500  # with fewer, ranking everything is as quick


def pruned_fraction(goal: float, n_phases: int, start: float = 0.0) -> float:
    """Return the share of the remaining weights that each phase prunes."""
    return float(1 - min(1.0, (1 - goal) / (1 - start)) ** (1 / n_phases)) if start < 1 else 0.0


def phase_sparsities(goal: float, n_phases: int, start: float = 0.0) -> list[float]:
    """List the sparsity after each phase, for a model that comes with `start`."""
    kept = 1 - pruned_fraction(goal, n_phases, start)
    # The last is the goal itself, so that rounding cannot cost a weight.
    return [1 - (1 - start) * kept**number for number in range(1, n_phases)] + [goal]


def cubic_sparsity(goal: float, progress: float) -> float:
    """Return the sparsity of Zhu and Gupta's schedule (2017), as `progress` goes from 0 to 1."""
    return goal * (1 - (1 - progress) ** 3)


def all_but_smallest(scores: Tensor, count: int) -> Tensor:
    """Mask exactly the `count` smallest entries of a vector. Among ties, the earliest go first."""
    if count == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    return (by_partition if scores.device.type == "cpu" else by_sorting)(scores, count)


def by_partition(scores: Tensor, count: int) -> Tensor:
    """On a CPU, NumPy's vectorised partition is several times faster than kthvalue."""
    values = as_array(scores)
    threshold = np.partition(values, count - 1)[count - 1]
    keep = values > threshold
    if n_spared := len(values) - count - np.count_nonzero(keep):
        keep[np.flatnonzero(values == threshold)[-n_spared:]] = True
    return torch.from_numpy(keep)


def by_sampling(layers: Sequence[Tensor], count: int) -> list[Tensor] | None:
    """Do what `all_but_smallest` does, over several vectors on a CPU and in less time.

    A sample brackets the threshold, and only the scores in the bracket are ranked. The result is
    None if the bracket misses.
    """
    vectors = [as_array(layer) for layer in layers]
    sample = np.sort(np.concatenate([values[::SAMPLE_STRIDE] for values in vectors]))
    n_scores = sum(map(len, vectors))
    share = count / n_scores
    reach = 4 * math.sqrt(len(sample) * share * (1 - share)) + 2  # deviations of a binomial
    ranks = [int(share * len(sample) + offset) for offset in (-reach, reach)]
    low, high = sample.take(ranks, mode="clip")
    keeps = [values > high for values in vectors]
    unsure = [np.flatnonzero((v >= low) ^ keep) for v, keep in zip(vectors, keeps, strict=True)]
    bracketed = np.concatenate([v[places] for v, places in zip(vectors, unsure, strict=True)])
    n_below = n_scores - len(bracketed) - sum(map(np.count_nonzero, keeps))
    if not 0 <= count - n_below <= len(bracketed):
        return None
    kept = all_but_smallest(torch.from_numpy(bracketed), count - n_below).numpy()
    ends = np.cumsum([len(places) for places in unsure])
    for keep, places, part in zip(keeps, unsure, np.split(kept, ends[:-1]), strict=True):
        keep[places] = part
    return list(map(torch.from_numpy, keeps))


def by_sorting(scores: Tensor, count: int) -> Tensor:
    """On a GPU, this reads nothing back, and relies on no index of a tied value."""
    threshold = scores.sort().values[count - 1]
    tied = scores == threshold
    n_tied_to_drop = count - (scores < threshold).sum()
    return (scores > threshold) | (tied & (tied.cumsum(0) > n_tied_to_drop))


def choose(
    scores: Sequence[Tensor],
    n_kept: int,
    allocation: str,
    least: Sequence[int],
    most: Sequence[int],
) -> list[Tensor]:
    """Return a flat mask for each layer, which keeps between `least` and `most` of its weights.

    A weight that is gone for good has a negative score, and `most` does not count it.
    """
    flat, sizes = [layer.flatten() for layer in scores], [layer.numel() for layer in scores]
    if allocation in ("uniform", "erk"):
        claims = sizes if allocation == "uniform" else [sum(layer.shape) for layer in scores]
        counts = apportion(n_kept, tuple(claims), tuple(least), tuple(most))
        return [largest(layer, count) for layer, count in zip(flat, counts, strict=True)]
    if allocation == "lamp":
        flat = [lamp(layer) for layer in flat]
    if any(least):
        pairs = zip(flat, least, strict=True)
        flat = [layer.masked_fill(largest(layer, count), math.inf) for layer, count in pairs]
    count = sum(sizes) - n_kept
    can_sample = flat[0].device.type == "cpu" and sum(sizes) >= LEAST_SAMPLE * SAMPLE_STRIDE
    if can_sample and (masks := by_sampling(flat, count)):
        return masks
    return list(all_but_smallest(torch.cat(flat), count).split(sizes))


def largest(scores: Tensor, count: int) -> Tensor:
    return all_but_smallest(scores.flatten(), scores.numel() - count).view(scores.shape)


def lamp(scores: Tensor) -> Tensor:
    """Divide each square by the sum of itself and all larger ones. Scores below 0 stay."""
    ascending, order = scores.double().sort(stable=True)
    squares = ascending.square()
    shares = torch.where(ascending > 0, squares / squares.flip(0).cumsum(0).flip(0), ascending)
    return torch.empty_like(shares).scatter_(0, order, shares)


@functools.lru_cache(maxsize=8)  # some methods ask in every step
def apportion(
    total: int, claims: tuple[int, ...], least: tuple[int, ...], most: tuple[int, ...]
) -> tuple[int, ...]:
    """Split `total` into whole numbers, in proportion to the claims as far as the bounds allow."""
    weights = np.array(claims, dtype=np.float64)
    low, high = 0.0, float((most / weights).max())
    for _ in range(100):
        middle = (low + high) / 2
        is_too_few = np.clip(middle * weights, least, most).sum() <= total
        low, high = (middle, high) if is_too_few else (low, middle)
    shares = np.clip(low * weights, least, most)
    counts = np.floor(shares).astype(np.int64)
    remainders = np.where(counts < most, shares - counts, -1)
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    return tuple(counts.tolist())


def largest_of_runs(scores: Tensor, n: int, m: int, axis: int = -1) -> Tensor:
    """Mark the `n` largest of every `m` consecutive entries along an axis."""
    inputs_last = scores.movedim(axis, -1)
    runs = inputs_last.reshape(-1, m)
    ranks = _ranks_by_pairs(runs) if m <= 8 else runs.argsort(dim=1, stable=True).argsort(dim=1)
    return (ranks >= m - n).view(inputs_last.shape).movedim(-1, axis)


def _ranks_by_pairs(runs: Tensor) -> Tensor:
    """Rank as a stable sort does. For short runs, comparing each pair is several times faster."""
    columns = runs.T.contiguous()
    ranks = torch.zeros_like(columns, dtype=torch.uint8)
    for first, second in itertools.combinations(range(len(columns)), 2):
        is_first_larger = columns[first] > columns[second]
        ranks[first] += is_first_larger
        ranks[second] += ~is_first_larger
    return ranks.T.contiguous()


def block_norms(scores: Tensor, size: int) -> Tensor:
    """Return the norm of each block along the last axis, or -1 where all its weights are gone."""
    blocks = scores.unflatten(-1, (-1, size))
    norms = torch.linalg.vector_norm(blocks.clamp(min=0), dim=-1)
    return norms.masked_fill_((blocks < 0).all(-1), -1)
