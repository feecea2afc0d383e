"""Comparing a model with the source by a user's metric, with a margin."""

import inspect
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from runners.compress.settings import METRIC
from runners.compress.trials import Comparison, Uncertainty
from strategies.tasks.base import Metric
from strategies.tasks.own import metric_of
from strategies.training.teachers import sample_contents
from utilities.calls import Arguments
from utilities.nesting import mapped, tensors_in
from utilities.seeding import generator_for

N_PARTS = 20  # into which a metric's samples are divided
MOST_RECORDED_BYTES = 2**30
MOST_MULTIPLIED = 1024  # vectors, each with each
BLENDS = tuple(2.0**power for power in range(-6, 1))  # the shares of another sample's outputs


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
    stand-in that computes nothing, and that replays first the source's outputs and then the
    candidate's for a part of the samples. How much the parts' drops differ gives the margin.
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
        pieces = range(sum(sizes := list(map(_n_pieces, old.outputs, new.outputs))))
        n_parts = min(N_PARTS, len(pieces))
        # A metric may compare samples with each other. Two models' vectors for similar samples lie
        # further apart than one model's, which cancels if the other samples lie halfway. That may
        # make no sense, as with labels or boxes, and then they stay the source's.
        halfway = partial(map, _halfway, old.outputs, new.outputs)
        others = halfway if self._drop(halfway()) <= max(plain.drop, 0) else lambda: old.outputs

        def drop_of(part: range) -> float:
            before, after = (_mixed_calls(others(), one.outputs, part, sizes) for one in (old, new))
            return n_parts * (self._drop(after) - self._drop(before))

        drops = [drop_of(pieces[first::n_parts]) for first in range(n_parts)]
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

    def distance(self, old: list[Any], new: list[Any]) -> float | None:
        """Measure how far two models' outputs lie apart. A metric that is blind to the sign of
        vectors reads only their products, as one of retrieval or similarity does.
        """
        shapes = {tensor.shape[1:] for tensor in tensors_in((old, new))}
        are_vectors = len(shapes) == 1 and len(shapes.pop()) == 1
        if are_vectors and self._is_blind_to_signs:
            return _distance_of_products(*(torch.cat(tensors_in(calls)) for calls in (old, new)))
        return _distance_of_values(old, new)

    @cached_property
    def _is_blind_to_signs(self) -> bool:
        return self._drop(_scaled(self.recording.outputs, -1)) == 0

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
        pieces = range(sum(sizes := list(map(_n_pieces, outputs, spoilt))))
        while len(pieces) > 1:
            halves = pieces[::2], pieces[1::2]
            drops = [self._drop(_mixed_calls(outputs, spoilt, half, sizes)) for half in halves]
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


def _distance_of_values(old: Any, new: Any) -> float | None:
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


def _distance_of_products(old: Tensor, new: Tensor) -> float | None:
    """Compare the products of different samples' vectors, in which an error does not show unless
    it lies where the vectors vary. For such errors, this is about the distance of the values.
    """
    if old.shape != new.shape:
        return None
    centred = ((rows - rows.mean(0))[:MOST_MULTIPLIED] for rows in (old.double(), new.double()))
    before, after = ((rows @ rows.T).triu(1) for rows in centred)
    scatter = float(before.square().sum())
    return float((after - before).square().sum()) / (4 * scatter) if scatter else None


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


def _halfway(source: Any, candidate: Any) -> Any:
    """Average two calls' float outputs, where their shapes agree."""
    others = iter(tensors_in(candidate))

    def mean(tensor: Tensor) -> Tensor:
        other = next(others, tensor)
        can_average = tensor.is_floating_point() and tensor.shape == other.shape
        return (tensor + other) / 2 if can_average else tensor.clone()

    return mapped(mean, source)


def _mixed_calls(
    sources: Iterable[Any], candidates: list[Any], part: range, sizes: list[int]
) -> Iterator[Any]:
    """Yield the source's outputs, with the candidate's in the pieces that `part` numbers. `sizes`
    has each call's number of pieces.
    """
    pieces = itertools.count()
    for source, candidate, size in zip(sources, candidates, sizes, strict=True):
        is_new = [next(pieces) in part for _ in range(size)]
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
