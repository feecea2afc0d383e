"""The user's own data as a split: a loader, a data set, tensors, or any batches."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from utilities.data.batch import Census, OwnBatch, digest_of
from utilities.errors import InputError
from utilities.nesting import leaves, mapped, n_samples_in, tensors_in
from utilities.seeding import CPU, derive_seed, generator_for, reseed_all

N_FIRST = 64  # samples, from which on the order of their targets means something
MOST_RUNS_A_CLASS = 4  # in data that counts as sorted, which may be several sorted sets joined
LOADER_OPTIONS = (
    "collate_fn",
    "drop_last",
    "num_workers",
    "worker_init_fn",
    "pin_memory",
    "multiprocessing_context",
)


@dataclass(frozen=True)
class OwnSplit:
    """Each pass seeds Python, NumPy and PyTorch, so that shuffling and augmentation repeat."""

    name: str  # for messages
    source: Any = ()
    is_batched: bool = True  # or else it holds samples, which `batch_size` groups
    batch_size: int = 1
    device: torch.device = CPU
    most_batches: int | None = None
    subset_seed: int = 0
    may_be_sorted: bool = False  # by something that its targets do not show

    @classmethod
    def of(cls, name: str, data: Any) -> Self:
        if data is None:
            return cls(name)
        if isinstance(data, cls):
            return replace(data, name=name)
        data = _in_usual_form(data)
        if isinstance(data, Dataset) or _holds_whole_tensors(name, data):
            return cls(name, data, is_batched=False)
        if hasattr(data, "__array__") or isinstance(data, str) or not isinstance(data, Iterable):
            raise InputError(
                f"The {name} data is of type {type(data).__name__}. Pass a DataLoader, a Dataset, "
                "tensors, or a list of batches."
            )
        if isinstance(data, Iterator):
            raise InputError(
                f"The {name} data is of type {type(data).__name__}, which can be read only once. "
                "Pass something that can be iterated again, such as a DataLoader or a list."
            )
        return cls(name, data)

    def __len__(self) -> int:
        n_samples = self._counts[0]
        if self.most_batches:
            return min(n_samples, self.most_batches * self.batch_size)
        return n_samples

    @property
    def n_batches(self) -> int:
        """The number of batches in a training pass."""
        return min(self._counts[1], self.most_batches or self._counts[1])

    @cached_property
    def first_batch(self) -> OwnBatch:
        if (batch := next(self._batches(0, shuffled=False), None)) is None:
            raise InputError(f"The {self.name} data is empty.")
        return batch

    @cached_property
    def census(self) -> Census:
        return Census.of(replace(self, device=CPU)._batches(0, shuffled=False))

    @property
    def is_repeatable(self) -> bool:
        again = next(self._batches(0, shuffled=False))
        return digest_of(again.content) == digest_of(self.first_batch.content)

    @property
    def has_targets(self) -> bool:
        return self.first_batch.targets is not None

    def steps_per_epoch(self, batch_size: int) -> int:
        """Own data has its batch size already."""
        return self.n_batches

    def repeatable(self, batch_size: int) -> Self:
        """If the data draws from a random generator of its own, keep one pass in memory."""
        if self.is_repeatable:
            return self
        batches = [batch.content for batch in self.evaluation_batches(batch_size)]
        return replace(self, source=batches, is_batched=True)

    def partitioned(self, taken: Tensor, rest: Tensor) -> tuple[Self, Self]:
        """Samples without indices, as in a list of batches, are divided between their batches."""
        source, parts, sources = self.source, (taken, rest), list[Any]()
        if indexed := indexed_samples(source):
            dataset, indices = indexed
            sources = [Subset(dataset, [indices[n] for n in part.tolist()]) for part in parts]
            if isinstance(source, DataLoader):
                sources = [_loader_like(source, subset) for subset in sources]
        elif not (self.is_batched or isinstance(source, Dataset)):
            sources = [_picked(source, rows) for rows in parts]
        elif self.is_batched and self.n_batches == 1:
            batch, cut = self.first_batch, len(taken)
            sources = [[batch.part(0, cut).content], [batch.part(cut, len(batch)).content]]
        else:
            total, kind = (self.n_batches, _Part) if self.is_batched else (len(self), _StreamedPart)
            count = min(total - 1, max(1, round(total * len(taken) / len(self))))
            numbers = {n * total // count for n in range(count)}  # the whole may be sorted
            sources = [kind(source, numbers, is_taken) for is_taken in (True, False)]
            if isinstance(source, list | tuple):  # which can be shuffled, unlike a stream
                sources = [list(part) for part in sources]
        return replace(self, source=sources[0]), replace(self, source=sources[1])

    def divided(self) -> Self:
        """Own data runs in one process, which gets all of it."""
        return self

    def balanced_subset(self, size: int | None, *seed: int) -> Self:
        """Take about this many samples, in whole batches. Unknown classes cannot be balanced."""
        if size is None or size >= len(self):
            return self
        return self._limited(size, subset_seed=derive_seed("subset", *seed))

    def sampled(self, size: int, seed: int) -> Iterator[OwnBatch]:
        """Yield about this many samples from all over the data, whatever it is sorted by."""
        if size >= len(self):
            return self._batches(0, shuffled=False)
        return self._limited(size, subset_seed=seed, may_be_sorted=True)._subset()

    def _limited(self, size: int, **changes: Any) -> Self:
        subset = replace(self, most_batches=math.ceil(size / self.batch_size), **changes)
        # Each of these may take a pass over the data.
        vars(subset).update(_counts=self._counts, _class_runs=self._class_runs)
        return subset

    def evaluation_batches(self, batch_size: int, n_copies: int = 1) -> Iterator[OwnBatch]:
        for batch in self._subset() if self.most_batches else self._batches(0, shuffled=False):
            yield from batch.chunks(batch_size if batch_size < self.batch_size else None)

    def _subset(self) -> Iterator[OwnBatch]:
        """The whole may be sorted by class. So samples are drawn at random, and batches that come
        in a fixed order are taken at even distances.
        """
        if not self._comes_in_order or self._reshuffled(0) is not None:
            return itertools.islice(self._batches(self.subset_seed, shuffled=True), self.n_batches)
        wanted = {part * self._counts[1] // self.n_batches for part in range(self.n_batches)}
        batches = itertools.islice(self._batches(self.subset_seed, shuffled=False), max(wanted) + 1)
        return (batch for number, batch in enumerate(batches) if number in wanted)

    def training_batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[OwnBatch]:
        """Yield one epoch, from its batch number `start` on."""
        batches = self._batches(seed, shuffled=True)
        for number in range(self.n_batches):
            if (batch := next(batches, None)) is None:
                raise InputError(
                    f"The {self.name} data ended after {number} of its {self.n_batches} batches. "
                    "It has to give as many each time that it is iterated."
                )
            if number >= start:
                yield batch

    def refuse_sorted_stream(self) -> None:
        """Training on one class after another would leave a model that knows only the last."""
        if (
            self._class_runs
            and len(self) >= self._class_runs * self.batch_size / 2
            and self._reshuffled(0) is None
        ):
            raise InputError(
                f"The {self.name} data is sorted by class, and a stream cannot be shuffled from "
                "outside. The model would forget all classes but the last. Shuffle it, or pass a "
                "Dataset."
            )

    @property
    def _comes_in_order(self) -> bool:
        return self.is_batched or isinstance(self.source, IterableDataset)

    @cached_property
    def _class_runs(self) -> int:
        """Count the runs of equal targets if the data always comes sorted by them, and else give 0.

        Any other order may be meant, as for a recurrent model that keeps its state.
        """
        if not self._comes_in_order or self._counts[1] < 2:
            return 0
        every: list[tuple[float, ...]] = []
        counts: Counter[tuple[float, ...]] = Counter()
        n_rises = n_falls = 0
        for target in self._targets(0):
            if every:
                n_rises, n_falls = n_rises + (target > every[-1]), n_falls + (target < every[-1])
            every.append(target)
            counts[target] += 1
            most_changes = min(MOST_RUNS_A_CLASS * len(counts), max(len(every), N_FIRST) / 2)
            if n_rises and n_falls and n_rises + n_falls > most_changes:
                return 0  # most data shows this within its first batches
        by_chance = len(every) - sum(n * n for n in counts.values()) / max(1, len(every))
        n_changes, is_monotone = n_rises + n_falls, not (n_rises and n_falls)
        is_sorted = 0 < n_changes < by_chance / 2 or (is_monotone and n_changes > N_FIRST)
        return n_changes + 1 if is_sorted and every == list(self._targets(1)) else 0

    def _targets(self, seed: int) -> Iterator[tuple[float, ...]]:
        for batch in replace(self, device=CPU)._batches(seed, shuffled=False):
            if not isinstance(found := batch.targets, Tensor) or found.dim() not in (1, 2):
                return
            yield from map(tuple, found.reshape(len(found), -1).tolist())

    def _reshuffled(self, seed: int) -> Iterable[Any] | None:
        """Return the batches of sorted data in a random order; None for a stream or other data."""
        source, generator = self.source, generator_for(seed, "order")
        if not (self._class_runs or (self.may_be_sorted and self._comes_in_order)):
            return None
        is_loader = isinstance(source, DataLoader) and source.batch_size
        if is_loader and not isinstance(source.dataset, IterableDataset):
            if not (self._class_runs or isinstance(source.sampler, SequentialSampler)):
                return source  # its own sampler shuffles it
            return DataLoader(
                source.dataset,
                source.batch_size,
                sampler=SubsetRandomSampler(list(source.sampler), generator),
                **{name: getattr(source, name) for name in LOADER_OPTIONS},
            )
        if not isinstance(source, list | tuple):
            return None
        if (samples := _joined(source)) is None:  # such as texts of several lengths
            return [source[n] for n in torch.randperm(len(source), generator=generator)]
        order = torch.randperm(n_samples_in(samples), generator=generator)
        return (_picked(samples, rows) for rows in order.split(list(map(n_samples_in, source))))

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """The number of samples, and that of the batches in a training pass."""
        source = self.source
        if isinstance(source, DataLoader) and source.batch_size and _has_indices(source.dataset):
            return len(source.sampler), len(source)  # type: ignore[arg-type]
        if self.is_batched or isinstance(source, IterableDataset):
            return self.census.n_samples, self.census.n_batches
        n_samples = len(source) if _has_indices(source) else n_samples_in(source)
        # BatchNorm cannot train on a last batch of one sample.
        n_full, rest = divmod(n_samples, self.batch_size)
        return n_samples, n_full + (rest > 1 or (rest == 1 and not n_full))

    def _batches(self, seed: int, shuffled: bool) -> Iterator[OwnBatch]:
        source = self._contents(seed, shuffled)
        with _own_generators_seeded(self.source, seed):
            reseed_all(derive_seed(seed, "order"))
            contents = iter(source)
            for number in itertools.count():
                reseed_all(derive_seed(seed, "batch", number))
                if (content := next(contents, None)) is None:
                    return
                yield OwnBatch(mapped(lambda tensor: tensor.to(self.device), content))

    def _contents(self, seed: int, shuffled: bool) -> Iterable[Any]:
        source = self.source
        if shuffled and (batches := self._reshuffled(seed)) is not None:
            return batches
        if self.is_batched:
            return source
        if isinstance(source, Dataset):
            return DataLoader(source, self.batch_size, shuffled and _has_indices(source))
        order = torch.arange(n_samples_in(source))
        if shuffled:
            order = torch.randperm(len(order), generator=generator_for(seed, "order"))
        return (_picked(source, rows) for rows in order.split(self.batch_size))


def _picked(samples: Any, rows: Tensor) -> Any:
    return mapped(lambda tensor: tensor[rows], samples)


def _joined(batches: Sequence[Any]) -> Any:
    """Return all samples as one batch, or None unless the batches hold only tensors that match."""
    forms = {
        tuple(
            isinstance(t, Tensor) and t.shape[:1] == (n_samples_in(b),) and t.shape[1:]
            for t in leaves(b)
        )
        for b in batches
    }
    if len(forms) > 1 or any(form is False for form in forms.pop()):
        return None
    joined = map(torch.cat, zip(*map(tensors_in, batches), strict=True))
    return mapped(lambda _: next(joined), batches[0])


def _has_indices(source: Any) -> bool:
    return isinstance(source, Dataset) and not isinstance(source, IterableDataset)


def _in_usual_form(data: Any) -> Any:
    """Make tensors of arrays, a tuple of `[inputs, targets]`, and a Dataset of listed samples."""
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        tensor = torch.tensor(data.copy())  # a copy has no negative strides
        return tensor.float() if data.dtype == np.float64 else tensor
    if type(data) is dict:
        return {key: _in_usual_form(part) for key, part in data.items()}
    if type(data) not in (list, tuple) or not data:
        return data
    if any(isinstance(part, np.ndarray) for part in data):
        data = type(data)(map(_in_usual_form, data))
    if len(data) == 2 and all(isinstance(part, Tensor) for part in data):
        return tuple(data) if len({(t.dim(), t.dtype) for t in data}) > 1 else data
    first = data[0]
    is_sample = isinstance(first, list | tuple) and len(first) == 2 and _is_one_number(first[1])
    return Subset(data, range(len(data))) if is_sample else data


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor) and value.dim() == 0)


def _holds_whole_tensors(name: str, data: Any) -> bool:
    """Tell whether this is a tensor of all samples, or a tuple or dict of such."""
    if not isinstance(data, tuple):
        return isinstance(data, Tensor | Mapping)
    if not all(isinstance(part, Tensor) for part in data) or len(data) < 2:
        return False
    if len({(part.shape[1:], part.dtype) for part in data}) > 1:
        if len(set(map(len, data))) > 1:
            raise InputError(f"The tensors of the {name} data differ in their number of samples.")
        return True
    if len(data) == 2 and len(data[0]) == len(data[1]):
        raise InputError(
            f"The {name} data is two tensors of one shape. For inputs and targets, pass "
            "TensorDataset(inputs, targets); for two batches, pass a list."
        )
    return False


@contextmanager
def _own_generators_seeded(source: Any, seed: int) -> Iterator[None]:
    """A loader or its sampler may have a generator. The user gets it back as it was."""
    owners = (source, getattr(source, "sampler", None))
    found = {getattr(owner, "generator", None) for owner in owners}
    states = {g: g.get_state() for g in found if isinstance(g, torch.Generator)}
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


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
