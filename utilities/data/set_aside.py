"""Dividing a split in two, in the same way every time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from utilities.data.own_split import LOADER_OPTIONS, OwnSplit
from utilities.data.splits import Split
from utilities.errors import InputError
from utilities.nesting import mapped
from utilities.seeding import generator_for

S = TypeVar("S", Split, OwnSplit)


def set_aside(split: S, n_samples: int, purpose: str = "set aside") -> tuple[S, S]:
    """Return that many random samples of the split, and the rest. Data whose samples have no
    indices, such as a list of batches, is divided between its batches.
    """
    if not 0 < n_samples < len(split):
        raise InputError(f"Taking {n_samples:,} of {len(split):,} samples leaves one part empty.")
    order = torch.randperm(len(split), generator=generator_for(purpose))
    parts = [part.sort().values for part in (order[:n_samples], order[n_samples:])]
    if isinstance(split, Split):
        return split.select(parts[0]), split.select(parts[1])
    source, sources = split.source, list[Any]()
    if indexed := indexed_samples(source):
        sources = [Subset(indexed[0], [indexed[1][n] for n in part.tolist()]) for part in parts]
        if isinstance(source, DataLoader):
            sources = [_loader_like(source, subset) for subset in sources]
    elif not (split.is_batched or isinstance(source, Dataset)):
        sources = [mapped(lambda tensor: tensor[rows], source) for rows in parts]  # noqa: B023
    elif split.is_batched and split.n_batches == 1:
        batch = split.first_batch
        sources = [
            [batch.part(*ends).content] for ends in ((0, n_samples), (n_samples, len(batch)))
        ]
    else:
        total, kind = (split.n_batches, _Part) if split.is_batched else (len(split), _StreamedPart)
        count = min(total - 1, max(1, round(total * n_samples / len(split))))
        taken = {number * total // count for number in range(count)}  # the whole may be sorted
        sources = [kind(source, taken, is_taken) for is_taken in (True, False)]
        if isinstance(source, list | tuple):  # which can be shuffled, unlike a stream
            sources = [list(part) for part in sources]
    return replace(split, source=sources[0]), replace(split, source=sources[1])


def indexed_samples(source: Any) -> tuple[Dataset[Any], Sequence[int]] | None:
    """Return the data set behind a loader or a subset, with the indices that a pass reads. Return
    None if a pass does not read each of a fixed set of indices once.
    """
    indices = None
    if isinstance(source, DataLoader):
        sampler = source.sampler
        is_plain = type(sampler) in (SequentialSampler, RandomSampler)
        if type(sampler) is SubsetRandomSampler:
            indices = sampler.indices
        elif not (is_plain and _is_indexed(source.dataset) and len(sampler) == len(source.dataset)):  # type: ignore[arg-type]
            return None
        source = source.dataset if source.batch_size else None
    elif not isinstance(source, Dataset):
        return None
    if not _is_indexed(source):
        return None
    indices = range(len(source)) if indices is None else indices
    while type(source) is Subset:
        source, indices = source.dataset, [source.indices[index] for index in indices]
    return source, [int(index) for index in indices]


def _is_indexed(source: Any) -> bool:
    """A loader takes anything with indices, such as a list or Hugging Face's data sets."""
    return hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)


def _loader_like(loader: DataLoader[Any], samples: Subset[Any]) -> DataLoader[Any]:
    n_full, n_left = divmod(len(samples), loader.batch_size or 1)
    options = {name: getattr(loader, name) for name in LOADER_OPTIONS}
    # BatchNorm cannot train on a last batch of one sample.
    options["drop_last"] = n_full > 0 and (loader.drop_last or n_left == 1)
    is_shuffled = not isinstance(loader.sampler, SequentialSampler)
    return DataLoader(samples, loader.batch_size, is_shuffled, **options)


@dataclass(frozen=True)
class _Part:
    whole: Iterable[Any]
    taken: set[int]
    is_taken: bool

    def __iter__(self) -> Iterator[Any]:
        return (item for n, item in enumerate(self.whole) if (n in self.taken) == self.is_taken)


class _StreamedPart(_Part, IterableDataset[Any]):
    """Its items are single samples, which a loader has yet to batch."""
