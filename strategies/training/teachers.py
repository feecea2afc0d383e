"""The teachers that distillation gets its targets from."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.data.loading import Data
from utilities.data.splits import Split
from utilities.nesting import filled, layout_of, n_samples_in, named_tensors

logger = logging.getLogger("prunelab")


class Answer(NamedTuple):
    output: Any
    features: dict[str, Tensor]  # as `features_of` collects them


@contextmanager
def features_of(model: nn.Module, is_wanted: bool = True) -> Iterator[dict[str, Tensor]]:
    """Collect the matrices that the linear layers read, by the layers' names. In a transformer or
    a convolutional network, these are the pooled vectors of the samples.
    """
    features: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].dim() == 2:
            features[name] = inputs[0]

    with ExitStack() as hooks:
        for name, layer in model.named_modules() if is_wanted else ():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
        yield features


class LiveTeacher:
    """It runs a copy of a model, unless it has recorded the answers to a whole batch."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy_of(model).eval().requires_grad_(False)
        self._rows: dict[int, list[Tensor]] | None = None  # of each tensor, by the sample's hash
        self._layout: Any = None

    def logits(self, images: Tensor) -> Tensor:
        return self.answer(Arguments((images,))).output.float()

    def answer(self, call: Arguments, with_features: bool = False) -> Answer:
        with torch.no_grad(), features_of(self.model, with_features) as features:
            return Answer(call(self.model), features)

    def record(self, calls: Iterable[Arguments], with_features: bool) -> None:
        """Answer each sample once. Only the first call of this does anything.

        The pass comes before any training, since a sample's last bits depend on its batch, and a
        resumed run has to get the same ones.
        """
        if self._rows is not None:
            return
        rows: dict[int, list[Tensor]] = {}
        shapes: list[torch.Size] = []
        for call in calls:
            keys = list(map(hash, sample_contents(call)))
            answer = self.answer(call, with_features)
            tensors = list(named_tensors(answer).values())
            shapes = shapes or [tensor.shape[1:] for tensor in tensors]
            is_by_sample = [t.shape for t in tensors] == [(len(keys), *shape) for shape in shapes]
            if not is_by_sample or any(len(shape) > 1 for shape in shapes):
                logger.info("The teacher gives more than a vector for a sample, so it runs live.")
                rows = {}
                break
            self._layout = layout_of(answer)
            # A row may be a view of all tokens' states, which the copy sets free.
            rows |= {key: [t[n].clone() for t in tensors] for n, key in enumerate(keys)}
        self._rows = rows

    def recorded(self, call: Arguments) -> Answer | None:
        """Return None if a sample is new, as an augmented one is."""
        keys = list(map(hash, sample_contents(call))) if self._rows else []
        if not (self._rows and keys and all(key in self._rows for key in keys)):
            return None
        columns = zip(*(self._rows[key] for key in keys), strict=True)
        return Answer(*filled(self._layout, map(torch.stack, columns)))


def sample_contents(call: Arguments) -> list[tuple[bytes, ...]]:
    """Return the bytes of each sample's tensors, without the padding at their ends."""
    size = n_samples_in([*call.positional, *call.keywords.values()])
    tensors = [tensor.detach().cpu() for tensor in call.tensors if tensor.dim()]
    if not (stacked := [tensor for tensor in tensors if len(tensor) == size]):
        return [(_unpadded(tensor.float().numpy()),) for tensor in tensors]  # a list of images
    given = (*call.positional, call.keywords)  # A SentenceTransformer takes one dict.
    masks = (part.get("attention_mask") for part in given if isinstance(part, Mapping))
    for mask in (mask for mask in masks if isinstance(mask, Tensor)):
        stacked = [t * mask.cpu() if t.shape == mask.shape else t for t in stacked]
    arrays = [(t.float() if t.is_floating_point() else t).to_dense().numpy() for t in stacked]
    return [tuple(map(_unpadded, rows)) for rows in zip(*arrays, strict=True)]


def _unpadded(row: Any) -> bytes:
    return bytes(row.tobytes().rstrip(b"\0"))


class RecordedTeacher:
    """Logits by sample index: a row for each image of the official training set."""

    def __init__(self, source: LiveTeacher | Tensor, data: Data, batch_size: int) -> None:
        self._source, self._data, self._batch_size = source, data, batch_size

    @cached_property
    def table(self) -> Tensor:
        """The logits are recorded when first needed, in float32 even under autocast."""
        train, device = self._data.train, self._data.train.device
        if isinstance(self._source, Tensor):
            return self._source.to(device)
        table = torch.zeros(len(train.labels), len(self._data.class_names), device=device)
        with torch.autocast(device.type, enabled=False):
            for batch in train.evaluation_batches(self._batch_size):
                table[batch.indices] = self._source.logits(batch.images)
        return table


Teacher = LiveTeacher | RecordedTeacher


def make_teacher(model: nn.Module, outputs: str, data: Data[Any], batch_size: int) -> Teacher:
    """The teacher has a copy of `model`, which may then go on training. A user's own samples have
    no index, so a live teacher records its outputs for those.
    """
    live, is_indexed = LiveTeacher(model), isinstance(data.train, Split)
    return RecordedTeacher(live, data, batch_size) if outputs != "live" and is_indexed else live


class Renormalised(nn.Module):
    """Feeds a model images that were normalised with other constants than its own."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, model: nn.Module, given: Sequence[Sequence[float]], wanted: Sequence[Sequence[float]]
    ) -> None:
        """`given` and `wanted` are each a (mean, std)."""
        super().__init__()
        self.model = model
        (mean, std), (own_mean, own_std) = (
            torch.tensor(p)[..., None, None] for p in (given, wanted)
        )
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images * self.scale + self.shift)
