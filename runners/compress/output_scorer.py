"""Comparing a model with the source by its class scores or its embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runners.compress.settings import ACCURACY, AGREEMENT, COSINE
from runners.compress.trials import POINTS, Comparison, Uncertainty
from strategies.tasks.base import Task
from strategies.tasks.own_loss import logits_of
from utilities.calls import Arguments, as_arguments
from utilities.data.splits import Samples
from utilities.errors import InputError

NEEDS_A_METRIC = (
    "so compress cannot count what is lost. Give a metric, a function of the model that is higher "
    "for a better one, and max_drop in its units."
)
# What Hugging Face's models call their outputs. The last has a vector for each token.
OUTPUT_NAMES = ("logits", "sentence_embedding", "text_embeds", "image_embeds", "last_hidden_state")
LEAST_VECTOR_WIDTH, N_COMPARED_TOKENS = 16, 16
# The gap between the two highest outputs, in deviations of a row. It is about 0.3 for Gaussian
# noise, and about 1 for a trained classifier.
LEAST_CLASS_GAP = 0.6
UNSEEN_EXCESS = 2.0  # a new sample may lie this many times as far out as the worst one so far
LEAST_LEAD = 10.0  # in points, of a sound classifier over one that gives one answer to everything


class OutputScorer:
    """This scorer compares class scores or embeddings with the source's, sample by sample.

    Under `AGREEMENT`, an answer counts as right if it is the source's.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        source: nn.Module,
        samples: Samples,
        batch_size: int,
        measure: str | None = None,
    ) -> None:
        """`source` is the `model` in its runtime. Without a `measure`, its outputs suggest one."""
        self.task, self.model, self.samples, self.batch_size = task, model, samples, batch_size
        self._names: set[str] = set()  # of the outputs that were read
        self._has_other_targets = self._is_regressed = False
        self._rows, self.labels = self._read(source)
        wanted = self._rows.argmax(1) if self.labels is None else self.labels
        if not (counts := wanted >= 0).any():  # PyTorch's losses ignore a label of -100
            raise InputError("Every label of the data to compare on is negative, so none counts.")
        # What a model would score that gives one answer to everything.
        self.constant_score = POINTS * int(wanted[counts].bincount().max()) / int(counts.sum())
        self.measure = measure or self._fitting_measure()
        self.source = self._compared(self._rows)

    def compare(self, module: nn.Module) -> Comparison:
        rows, labels = self._read(module)
        if labels is not None and self.labels is not None and not torch.equal(labels, self.labels):
            raise InputError(
                "The data comes in another order each time, so the models' answers cannot be "
                "paired. Do not shuffle it with a generator of its own."
            )
        return self._compared(rows)

    def _fitting_measure(self) -> str:
        self.measure = AGREEMENT if self.labels is None else ACCURACY
        lead = self._compared(self._rows).score - self.constant_score
        is_sound = self.labels is not None and lead > LEAST_LEAD
        may_embed = not (self.task.is_classification or is_sound or self._is_regressed)
        if may_embed and self._has_vectors():
            return COSINE
        if self._has_other_targets:
            raise InputError(f"The loss is not one of class labels, {NEEDS_A_METRIC}")
        return self.measure

    @property
    def may_regress(self) -> bool:
        """Tell whether the outputs may be a few coordinates, whose highest one means nothing."""
        is_narrow = self._rows.shape[1] < LEAST_VECTOR_WIDTH
        return is_narrow and self.labels is None and not self._shows_classes()

    def _shows_classes(self) -> bool:
        rows = self._rows
        is_named = "logits" in self._names or getattr(self.model, "num_classes", 0) == rows.shape[1]
        return is_named or _are_probabilities(rows) or _are_probabilities(rows.exp())

    def _has_vectors(self) -> bool:
        """Guess whether the outputs are embeddings, among whose entries none stands out."""
        rows, width = self._rows, self._rows.shape[1]
        if self._names:
            return "logits" not in self._names
        if _are_ones(rows.norm(dim=1)) and not _are_probabilities(rows):
            return True
        if width < LEAST_VECTOR_WIDTH or self._shows_classes():
            return False
        if rows.min() > -rows.max() / 20:  # pooled features, whose activation cuts off negatives
            return True
        centred = rows - rows.mean(0)  # a language model's vectors share a few huge entries
        first, second = centred.topk(2).values.T
        return bool(((first - second) / centred.std(1)).median() < LEAST_CLASS_GAP)

    def _compared(self, rows: Tensor) -> Comparison:
        if self.measure == COSINE:
            return _by_cosine(self._rows, rows)
        old, new = self._rows.argmax(1), rows.argmax(1)
        if self.measure == ACCURACY and self.labels is None:
            # Each class is taken to be right with the probability that the source gives it.
            shares = self._rows if _are_probabilities(self._rows) else self._rows.softmax(1)
            was_right, is_right = shares.gather(1, torch.stack([old, new], 1)).T.contiguous()
            changed = old != new
        else:
            wanted = old if self.labels is None or self.measure == AGREEMENT else self.labels
            was_right, is_right = ((answers == wanted)[wanted >= 0] for answers in (old, new))
            changed = was_right != is_right
        n_lost, n_gained = (round(float(right[changed].sum())) for right in (was_right, is_right))
        return Comparison(
            score=POINTS * float(is_right.sum()) / len(is_right),
            drop=POINTS * (n_lost - n_gained) / len(is_right),
            counts=(len(is_right), n_lost, n_gained),
        )

    @torch.no_grad()
    def _read(self, module: nn.Module) -> tuple[Tensor, Tensor | None]:
        """Return a row of class scores or a vector for each sample, and any labels."""
        rows, labels = [], []
        for batch in self.samples.evaluation_batches(self.batch_size):
            arguments = as_arguments(self.task.arguments(self.model, batch))
            found = self._main_output(arguments(module), arguments)
            if found is None or found.shape[:-1] != (len(batch),) or found.shape[1] < 2:
                raise InputError(
                    f"The model gives neither class scores nor a vector a sample, {NEEDS_A_METRIC}"
                )
            targets = batch.targets
            self._is_regressed |= isinstance(targets, Tensor) and targets.shape == found.shape
            rows.append(found.float().cpu())
            if (own := self.task.labels(self.model, batch)) is not None:
                labels.append(own.cpu())
            elif targets is not None or self.task.loss:
                self._has_other_targets = True
        return torch.cat(rows), torch.cat(labels) if labels else None

    def _main_output(self, output: Any, arguments: Arguments) -> Any:
        """Pick the output to compare. A text's tokens are averaged, without its padding."""
        names = [n for n in OUTPUT_NAMES if isinstance(output, Mapping) and n in output][:1]
        self._names.update(names)
        found: Any = output[names[0]] if names else logits_of(output)
        if names != ["last_hidden_state"] or found.dim() < 3:
            return found
        if found.dim() > 3:  # a convolutional backbone's maps
            return found.flatten(2).mean(2)
        mask = arguments.keywords.get("attention_mask")
        if mask is None or mask.shape != found.shape[:2]:
            # A decoder reads each frame of a sound, whose errors would cancel in their mean. The
            # cosine of these joined unit vectors is the mean of their own cosines.
            places = torch.linspace(0, found.shape[1] - 1, N_COMPARED_TOKENS).long()
            return functional.normalize(found[:, places].float(), dim=2).flatten(1)
        return (found * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _by_cosine(old: Tensor, new: Tensor) -> Comparison:
    if len(old) < 2:
        raise InputError("One sample gives no margin. Pass more data.")
    # Half the squared distance of unit vectors is 1 - cosine, and exactly 0 for equal vectors.
    apart = functional.normalize(old.double()) - functional.normalize(new.double())
    drops = POINTS * torch.where(new.any(1) == old.any(1), apart.square().sum(1) / 2, 1)
    drop, n = float(drops.mean()), len(drops)
    error, worst = float(drops.std()) / n**0.5, UNSEEN_EXCESS * (float(drops.max()) - drop)
    spread = Uncertainty(n_samples=n, n_values=n, error=error, worst=worst)
    return Comparison(score=POINTS - drop, drop=drop, spread=spread)


def _are_probabilities(rows: Tensor) -> bool:
    return bool(rows.min() >= 0) and _are_ones(rows.sum(1))


def _are_ones(values: Tensor) -> bool:
    return torch.allclose(values, torch.ones(()), atol=1e-2)
