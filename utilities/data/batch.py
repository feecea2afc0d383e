"""A batch of images, a batch of the user's own, and the hashes that identify such batches."""

import hashlib
import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from utilities.nesting import leaves, n_samples_in, sliced, tensors_in

TARGET_KEYS = ("labels", "label", "targets", "target")
_LABEL = re.compile(r"(?!input_)(\w+_)?labels?(_\w+)?|targets?|(start|end)_positions")


@dataclass(frozen=True)
class Mix:
    """Each sample of a batch is mixed with a partner from the same batch."""

    weight: float  # of the sample itself
    partners: Tensor  # positions in the batch
    targets: Tensor  # the partners'
    indices: Tensor  # the partners'
    site: str | None = None  # the module whose output is still to be mixed; None: the images are

    def blend(self, own: Tensor, other: Tensor) -> Tensor:
        return self.weight * own + (1 - self.weight) * other

    def of_partners(self, rows: Tensor) -> Tensor:
        """`rows` may hold several copies of each sample; all of them have the same partner."""
        by_sample = rows.unflatten(0, (len(self.partners), -1))
        return by_sample.index_select(0, self.partners).flatten(0, 1)

    def apply(self, rows: Tensor) -> Tensor:
        return self.blend(rows, self.of_partners(rows))


@dataclass(frozen=True)
class Batch:
    # Normalised, stored channels-last: (samples * copies, channels, height, width). The copies
    # of a sample are adjacent.
    images: Tensor
    targets: Tensor
    indices: Tensor  # of the samples, in their official set
    mix: Mix | None = None
    # This process's fraction of the whole batch. At 0 the samples are another process's, and only
    # stand in so that this one can take part in the step.
    share: float = 1.0

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_copies(self) -> int:
        return len(self.images) // len(self)

    def averaged(self, rows: Tensor) -> Tensor:
        """Average over the copies of each sample."""
        return rows if self.n_copies == 1 else rows.unflatten(0, (len(self), -1)).mean(1)

    def only_copy(self, number: int) -> "Batch":
        images = self.images[number :: self.n_copies]
        return replace(self, images=images.contiguous(memory_format=torch.channels_last))

    def chunks(self, size: int | None) -> list["Batch"]:
        """Divide into parts of at most `size` samples, each with all its copies."""
        if size is None or size >= len(self):
            return [self]
        return [self._part(first, first + size) for first in range(0, len(self), size)]

    def _part(self, first: int, end: int) -> "Batch":
        part, mix = slice(first, end), self.mix
        if mix:
            # Only mixing inside the model uses `partners`, and it draws them within the chunks.
            partners = mix.partners[part] - first
            mix = Mix(mix.weight, partners, mix.targets[part], mix.indices[part], mix.site)
        images = self.images[first * self.n_copies : end * self.n_copies]
        return Batch(images, self.targets[part], self.indices[part], mix, self.share)


@dataclass(frozen=True)
class OwnBatch:
    content: Any  # as the user's data gave it
    share: float = 1.0  # of the whole batch: own data trains in one process

    def __len__(self) -> int:
        return n_samples_in(self.content)

    @property
    def targets(self) -> Any:
        return targets_of(self.content)

    @property
    def labels(self) -> Tensor | None:
        """The targets, if they are one class index for each sample."""
        targets = self.targets
        is_flat = isinstance(targets, Tensor) and targets.dim() == 1
        return targets.long() if is_flat and not targets.is_floating_point() else None

    def part(self, first: int, end: int) -> "OwnBatch":
        return OwnBatch(sliced(self.content, slice(first, end)))

    def chunks(self, size: int | None) -> list["OwnBatch"]:
        if size is None or size >= len(self):
            return [self]
        return [self.part(first, first + size) for first in range(0, len(self), size)]


class Census(NamedTuple):
    """What one pass over the user's batches shows."""

    digest: str  # of the samples, whatever the size of their batches
    layout: str  # a hash of each batch's shapes and number types
    n_samples: int
    n_batches: int
    n_classes: int  # the highest label and one; 0 without labels

    @classmethod
    def of(cls, batches: Iterable[OwnBatch]) -> Self:
        fields: dict[int, Any] = defaultdict(hashlib.sha256)
        layout, sizes, n_classes = hashlib.sha256(), [], 0
        for batch in batches:
            for number, leaf in enumerate(leaves(batch.content)):
                fields[number].update(_bytes_of(leaf))
            layout.update(_shapes_of(batch.content))
            sizes.append(len(batch))
            n_classes = max(n_classes, 0 if batch.labels is None else int(batch.labels.max()) + 1)
        digest = hashlib.sha256(b"".join(field.digest() for field in fields.values()))
        return cls(digest.hexdigest(), layout.hexdigest(), sum(sizes), len(sizes), n_classes)


def digest_of(content: Any) -> bytes:
    digest = hashlib.sha256(_shapes_of(content))
    for leaf in leaves(content):
        digest.update(_bytes_of(leaf))
    return digest.digest()


def _shapes_of(content: Any) -> bytes:
    return str([(tensor.dtype, tuple(tensor.shape)) for tensor in tensors_in(content)]).encode()


def _bytes_of(leaf: Any) -> bytes | memoryview:
    if not isinstance(leaf, Tensor):
        return pickle.dumps(leaf)
    return leaf.detach().cpu().to_dense().flatten().clone().view(torch.uint8).numpy().data


def is_label(key: str) -> bool:
    """Tell whether an entry has a label's name. A model may still take it for an input."""
    return bool(_LABEL.fullmatch(key))


def targets_of(content: Any) -> Any:
    """Return None if the batch has no targets that can be told from its inputs."""
    if isinstance(content, Mapping):
        return next((content[key] for key in TARGET_KEYS if key in content), None)
    return content[1] if isinstance(content, list | tuple) and len(content) > 1 else None
