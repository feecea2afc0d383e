"""The two scorers, which compare a model with the source: by its outputs, or by a user's metric."""

import inspect
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runners.compress.settings import ACCURACY, AGREEMENT, COSINE, METRIC
from runners.compress.trials import POINTS, Comparison, Uncertainty
from strategies.tasks.base import Metric, Task
from strategies.tasks.own import metric_of
from strategies.tasks.own_loss import logits_of
from strategies.training.teachers import sample_contents
from utilities.calls import Arguments, as_arguments
from utilities.data.splits import Samples
from utilities.errors import InputError
from utilities.nesting import mapped, tensors_in
from utilities.seeding import generator_for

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
N_PARTS = 20  # into which a metric's samples are divided
MOST_RECORDED_BYTES = 2**30
BLENDS = tuple(2.0**power for power in range(-6, 1))  # the shares of another sample's outputs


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


@dataclass
class Recording:
    """What one call of the metric has fed the model, and what it has got back."""

    score: float = math.nan
    outputs: list[Any] = field(default_factory=list)  # of each call, unless they are too large
    inputs: list[int] = field(default_factory=list)  # a hash of each sample
    methods: set[str] = field(default_factory=set)  # of the model, which gave those outputs


class MetricScorer:
    """This scorer finds the drop and its margin in a metric that is only a function of the model.

    The metric's calls of the source and of a candidate are recorded. It is then called again on a
    stand-in that computes nothing, and that replays the candidate's outputs for a part of the
    samples and the source's for the rest. How much the parts' drops differ gives the margin.
    """

    measure = METRIC

    def __init__(self, metric: Metric, model: nn.Module) -> None:
        self.metric, self.model = metric, model
        self._methods = ["forward"]
        self.recording = self._recorded(model)
        if not self.recording.inputs:  # a method such as `predict` may call the layers itself
            names = [name for name, _ in inspect.getmembers(type(model), inspect.isfunction)]
            self._methods = [n for n in names if not (n.startswith("_") or hasattr(nn.Module, n))]
            self.recording = self._recorded(model)
        self.source = Comparison(score=self.recording.score, drop=0.0)
        n_samples = len(set(self.recording.inputs))  # a metric may pass over its data twice
        if n_samples > 1 and self._is_replayable(self.recording):
            worst = self._hidden_drop(n_samples)
            spread = Uncertainty(n_samples=n_samples, n_values=N_PARTS, worst=worst)
            self.source = self.source.model_copy(update={"spread": spread})

    def compare(self, model: nn.Module) -> Comparison:
        """Compare a model with the source. Calls that cannot be replayed give no margin."""
        old, new = self.recording, self._recorded(model)
        plain = Comparison(score=new.score, drop=old.score - new.score)
        if not (self.source.spread and new.inputs == old.inputs and self._is_replayable(new)):
            return plain
        pieces = range(sum(map(_n_pieces, old.outputs, new.outputs)))
        n_parts = min(N_PARTS, len(pieces))
        parts = (pieces[first::n_parts] for first in range(n_parts))
        drops = [n_parts * self._drop(_mixed_calls(old.outputs, new.outputs, p)) for p in parts]
        if n_parts < 2 or not all(map(math.isfinite, drops)):
            return plain
        # The worst part may owe all of its excess to a single sample.
        n_samples = self.source.spread.n_samples
        observed = (max(drops) - statistics.fmean(drops)) * n_samples / n_parts
        spread = Uncertainty(
            n_samples=n_samples,
            n_values=n_parts,
            error=statistics.stdev(drops) / n_parts**0.5,
            worst=max(self.source.spread.worst, observed),
        )
        return plain.model_copy(update={"spread": spread})

    def drop_per_distance(self, bound: float) -> float:
        """Return the factor that turns `distance` into the metric's units near the bound. It comes
        from blurring the source's outputs, so no candidate's luck on this data enters it.
        """
        for share in BLENDS:
            if (drop := self._drop(_blended(self.recording.outputs, share))) >= bound:
                return drop / share**2
        return bound

    def _hidden_drop(self, n_samples: int) -> float:
        """A metric that moves in steps, such as an accuracy, shows nothing of the damage until a
        sample turns wrong. Return that cost times the samples, or 0 for a smooth metric.
        """
        outputs = self.recording.outputs
        if self._drop(_blended(outputs, 1e-3)) != 0 and self._drop(_scaled(outputs, 2)) != 0:
            return 0.0
        spoilt = list(_blended(outputs, 1)), list(_scaled(outputs, -1))
        drops = [abs(self.source.score), *map(self._drop, (_scaled(calls, 1) for calls in spoilt))]
        # A correlation of ranks has steps too, but so fine that the least blur moves it.
        if self._drop(_blended(outputs, 1e-5)) == 0:
            drops += [n_samples * self._costliest_step(calls) for calls in spoilt]
        return max(filter(math.isfinite, drops))

    def _costliest_step(self, spoilt: list[Any]) -> float:
        """Under a recall or a macro average, a rare class's sample counts far more than the others.
        Find one by spoiling half of the samples, and going on with the half that costs more.
        """
        outputs, drop = self.recording.outputs, 0.0
        pieces = range(sum(map(_n_pieces, outputs, spoilt)))
        while len(pieces) > 1:
            halves = pieces[::2], pieces[1::2]
            drops = [self._drop(_mixed_calls(outputs, spoilt, half)) for half in halves]
            drop, pieces = max(drops), halves[drops[1] > drops[0]]
        return drop

    def _is_replayable(self, recording: Recording) -> bool:
        """Check that a replay gives the same score, which any unrecorded use would change."""
        score = self.source.score - self._drop(_scaled(recording.outputs, 1))
        return bool(recording.outputs) and math.isclose(score, recording.score, abs_tol=1e-9)

    def _recorded(self, model: nn.Module) -> Recording:
        """Call the metric, and record its outermost calls of the model."""
        found, depth, n_bytes = Recording(), 0, 0

        def recording(name: str, method: Any, /, *positional: Any, **keywords: Any) -> Any:
            nonlocal depth, n_bytes
            inputs = [] if depth else sample_hashes(Arguments(positional, keywords))
            depth += 1
            try:
                output = method(*positional, **keywords)
            finally:
                depth -= 1
            if not depth and (inputs or name == "forward") and tensors_in(output):
                n_bytes += sum(tensor.nbytes for tensor in tensors_in(output))
                found.methods.add(name)
                found.inputs += inputs or [len(found.inputs)]
                if n_bytes <= MOST_RECORDED_BYTES:
                    found.outputs.append(mapped(lambda tensor: tensor.detach().clone(), output))
            return output

        names = [name for name in self._methods if hasattr(model, name)]
        with _with_methods(model, {n: partial(recording, n, getattr(model, n)) for n in names}):
            found.score = metric_of(self.metric, model)
        found.outputs = found.outputs if n_bytes <= MOST_RECORDED_BYTES else []
        return found

    def _drop(self, outputs: Iterable[Any]) -> float:
        """Return what the metric loses if the model gives these outputs, or NaN if it fails."""
        calls = iter(outputs)
        stand_ins = dict.fromkeys(self.recording.methods, lambda *_, **__: next(calls))
        try:
            with _with_methods(self.model, stand_ins):
                return self.source.score - metric_of(self.metric, self.model)
        except Exception:  # the user's metric can raise anything on outputs that it did not expect
            return math.nan


def distance(old: Any, new: Any) -> float | None:
    """Return the squared difference of two models' outputs, as a share of that between two of the
    first one's samples. Return None if they cannot be compared.
    """
    pairs = [pair for pair in zip(tensors_in(old), tensors_in(new), strict=False) if pair[0].dim()]
    if any(a.shape != b.shape for a, b in pairs):
        return None
    floats = [(a.double(), b.double()) for a, b in pairs if a.is_floating_point()]
    shapes = dict.fromkeys(a.shape[1:] for a, _ in floats)
    stacks = (torch.cat([a for a, _ in floats if a.shape[1:] == shape]) for shape in shapes)
    scatter = sum(float((stack - stack.mean(0)).square().sum()) for stack in stacks)
    apart = sum(float((a - b).square().sum()) for a, b in floats)
    return apart / (2 * scatter) if scatter else None


def _scaled(calls: list[Any], factor: float) -> Iterator[Any]:
    """Multiply the float outputs. Each tensor is copied, since a metric may change it."""
    return (mapped(lambda t: t * (factor if t.is_floating_point() else 1), c) for c in calls)


def _blended(calls: list[Any], share: float) -> Iterator[Any]:
    """Move each sample's outputs by that share towards another sample's. Their `distance` from
    where they were is the share's square.
    """
    draws = generator_for("blend")

    def towards(tensor: Tensor, other: Tensor) -> Tensor:
        if not tensor.dim() or not len(tensor):
            return tensor.clone()
        is_alike = other.dim() and len(other) and other.shape[1:] == tensor.shape[1:]
        other = other if is_alike and other.dtype == tensor.dtype else tensor
        rows = other[torch.randint(len(other), (len(tensor),), generator=draws)]
        if tensor.is_floating_point():
            return tensor.lerp(rows, share)
        return _with_rows(tensor, rows, torch.rand(len(tensor), generator=draws) < share**2)

    # The data may be sorted by class, so the other samples come from another call.
    for call, number in zip(calls, torch.randperm(len(calls), generator=draws), strict=True):
        others = itertools.cycle(tensors_in(calls[number]))
        yield mapped(lambda tensor, others=others: towards(tensor, next(others)), call)  # type: ignore[misc]


def _n_pieces(source: Any, candidate: Any) -> int:
    """Count the pieces of a call's output that can be swapped: one for each sample, or a single
    one if there is no row for each, as with a detector's boxes or a batch's loss.
    """
    old, new = ([tensor.shape for tensor in tensors_in(call)] for call in (source, candidate))
    lengths = {shape[:1] for shape in old}
    return old[0][0] if old == new and len(lengths) == 1 and old[0] else 1


def _mixed_calls(sources: list[Any], candidates: list[Any], part: range) -> Iterator[Any]:
    """Yield the source's outputs, with the candidate's in the pieces that `part` numbers."""
    pieces = itertools.count()
    for source, candidate in zip(sources, candidates, strict=True):
        is_new = [next(pieces) in part for _ in range(_n_pieces(source, candidate))]
        if len(is_new) > 1:
            pairs = zip(tensors_in(source), tensors_in(candidate), strict=True)
            rows = (_with_rows(*pair, torch.tensor(is_new)) for pair in pairs)
            yield mapped(lambda _, rows=rows: next(rows), source)  # type: ignore[misc]
        else:
            yield mapped(torch.clone, candidate if any(is_new) else source)


def _with_rows(old: Tensor, new: Tensor, is_new: Tensor) -> Tensor:
    return torch.where(is_new.to(old.device).view(-1, *[1] * (old.dim() - 1)), new, old)


@contextmanager
def _with_methods(model: nn.Module, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace methods on the model itself, since a metric may use more of it than its call."""
    own = {name: value for name, value in vars(model).items() if name in methods}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(model)[name]
        vars(model).update(own)


def sample_hashes(arguments: Arguments) -> list[int]:
    """Hash each sample of a call, whatever the order of its tensors and its padding's length."""
    return [hash(frozenset(content)) for content in sample_contents(arguments)]
