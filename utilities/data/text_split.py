"""Tokenized texts as a split, whose batches hold texts of similar length and so little padding."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from utilities.data.batch import OwnBatch
from utilities.data.own_split import OwnSplit
from utilities.errors import InputError
from utilities.nesting import mapped
from utilities.seeding import derive_seed, generator_for

# For training, this many batches are sorted together. So a text meets other ones in each epoch.
N_POOLED_BATCHES = 16


@dataclass(frozen=True, eq=False)
class Text:
    tokens: Mapping[str, Tensor]  # `input_ids` and its like, without padding
    label: Tensor | None = None

    def __len__(self) -> int:
        return len(self.tokens["input_ids"])

    @property
    def key(self) -> bytes:
        """Texts with equal keys are the same to the model, even if their case differs."""
        return self.tokens["input_ids"].numpy().tobytes()

    def truncated(self, length: int) -> Self:
        return replace(self, tokens={name: ids[:length] for name, ids in self.tokens.items()})

    def spliced(self, other: Self, longest: int, draws: random.Random) -> Self:
        """Join a start of this text to an end of the other, which keeps the special tokens at both
        ends. Pairs are joined within the same part, so that they stay pairs.
        """
        stop = draws.randrange(1, len(self)) if len(self) > 1 else 1
        starts: Sequence[int] = range(max(1, stop + len(other) - longest), len(other))
        if (key := "token_type_ids") in self.tokens:
            part = int(self.tokens[key][min(stop, len(self) - 1)])
            parts = other.tokens[key].tolist()
            starts = [start for start in starts if parts[start] == part]
        if not starts:
            return self
        start = draws.choice(starts)
        tokens = {k: torch.cat([t[:stop], other.tokens[k][start:]]) for k, t in self.tokens.items()}
        return replace(self, tokens=tokens)


@dataclass(frozen=True)
class TextSplit(OwnSplit):
    """Each batch is a dict of the model's keywords, with any `labels`."""

    source: Sequence[Text] = field(default=(), repr=False)
    is_batched: bool = False
    padding_id: int = 0
    padding_side: str = "right"
    constants: Mapping[str, Any] = field(default_factory=dict)  # such as the prompt's length
    spliced_share: float = 0.0  # of the texts of a training pass, which then has no labels

    @cached_property
    def first_batch(self) -> OwnBatch:
        """Models are traced and timed on this batch, so it is as long as the average text.

        Its first text fills that length. The second is the shortest, so that an export is checked
        with padding too.
        """
        length = round(sum(map(len, self.source)) / len(self.source))
        shortest, *others = sorted(self.source, key=len)
        others.sort(key=lambda text: (len(text) < length, abs(len(text) - length)))
        texts = [*others[:1], shortest, *others[1:]][: self.batch_size]
        content = self._padded([text.truncated(length) for text in texts])
        return OwnBatch(mapped(lambda tensor: tensor.to(self.device), content))

    @property
    def is_repeatable(self) -> bool:
        return True

    def partitioned(self, taken: Tensor, rest: Tensor) -> tuple[Self, Self]:
        """Take that share of the different texts. No copy of one of them stays in the rest."""
        different = list({text.key: text for text in self.source}.values())
        if len(different) < 2:
            raise InputError(f"All {self.name} texts are the same to the model. Pass more.")
        count = max(1, len(different) * len(taken) // len(self))
        part = _drawn(different, count, "part", *taken[:8].tolist())
        keys = {text.key for text in part}
        others = [text for text in self.source if text.key not in keys]
        return replace(self, source=part), replace(self, source=others)

    def evaluation_batches(self, batch_size: int, n_copies: int = 1) -> Iterator[OwnBatch]:
        return replace(self, batch_size=min(batch_size, self.batch_size))._batches(0, False)

    def _limited(self, size: int, **changes: Any) -> Self:
        """Draw single texts, since a few whole batches would have only a few lengths."""
        return replace(self, source=_drawn(self.source, size, changes["subset_seed"]))

    @cached_property
    def _counts(self) -> tuple[int, int]:
        return len(self.source), math.ceil(len(self.source) / self.batch_size)

    def _contents(self, seed: int, shuffled: bool) -> Iterable[Any]:
        """Even for evaluation the batches are mixed, so that the first ones stand for all."""
        size, texts = self.batch_size, _drawn(self.source, len(self), seed, "texts")
        if shuffled and self.spliced_share:
            texts = self._with_splices(texts, random.Random(derive_seed(seed, "splices")))
        pool = N_POOLED_BATCHES * size if shuffled else len(texts)
        for start in range(0, len(texts), pool):
            texts[start : start + pool] = sorted(texts[start : start + pool], key=len)
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        return map(self._padded, _drawn(batches, len(batches), seed, "batches"))

    def _with_splices(self, texts: Sequence[Text], draws: random.Random) -> list[Text]:
        longest = max(map(len, texts))  # which the model is known to take
        unlabelled = (Text(text.tokens) for text in texts)
        return [
            text.spliced(draws.choice(texts), longest, draws)
            if draws.random() < self.spliced_share
            else text
            for text in unlabelled
        ]

    def _padded(self, texts: Sequence[Text]) -> dict[str, Any]:
        batch = {
            name: pad_sequence(
                [text.tokens[name] for text in texts],
                batch_first=True,
                padding_value=self.padding_id if name == "input_ids" else 0,
                padding_side=self.padding_side,
            )
            for name in texts[0].tokens
        }
        if labels := [text.label for text in texts if text.label is not None]:
            batch["labels"] = torch.stack(labels)
        return batch | dict(self.constants)


def _drawn(items: Sequence[Any], count: int, *seed: int | str) -> list[Any]:
    order = torch.randperm(len(items), generator=generator_for(*seed))
    return [items[number] for number in order[:count].tolist()]
