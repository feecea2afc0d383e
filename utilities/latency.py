"""The one timer: models take turns on the same inputs, and are compared round by round."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import nn

from utilities.calls import Arguments

LEAST_ROUNDS = 5
SECONDS = 2.0  # for all rounds of two models, unless the least number takes longer
MOST_ROUNDS = 50  # a fast model is called many times in a turn instead
# After a call, OpenMP's and TBB's threads spin for some milliseconds before they free their cores.
SPINNING_SECONDS = 0.025
LONG_CALL_SECONDS = 0.2  # beside which cold caches and sleeping threads cost next to nothing

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Latency:
    batch_size: int
    source_ms: float
    export_ms: float
    speedup: float  # below 1 for a slowdown
    quartiles: tuple[float, float]  # of the rounds' speed-ups


class Speedup(NamedTuple):
    median: float
    quartiles: tuple[float, float]


@dataclass(frozen=True)
class Timings(Generic[Name]):
    rounds: dict[Name, list[float]]  # for each model, the milliseconds of a call in each round

    def ms(self, name: Name) -> float:
        return statistics.median(self.rounds[name])

    def fastest(self, names: Iterable[Name]) -> Name:
        return min(names, key=self.ms)

    def speedup(self, name: Name, over: Name) -> Speedup:
        """Take the ratio within each round, which a slow spell of the machine leaves as it is."""
        ratios = [old / new for old, new in zip(self.rounds[over], self.rounds[name], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return Speedup(middle, (low, high))

    def latency(self, source: Name, export: Name, batch_size: int) -> Latency:
        return Latency(batch_size, self.ms(source), self.ms(export), *self.speedup(export, source))


@torch.no_grad()
def take_turns(
    models: Mapping[Name, nn.Module], arguments: Arguments, seconds: float | None = None
) -> Timings[Name]:
    """Time any number of models in rounds, so that a change in the machine's load meets them all.

    The rounds take `seconds` in all, by default one for each model. There are at least five.

    Example:
        timings = take_turns({"dense": dense, "pruned": pruned}, Arguments((images,)))
        timings.ms("pruned"), timings.speedup("pruned", over="dense").median
    """
    names, calls = list(models), {name: partial(arguments, m) for name, m in models.items()}
    seconds = SECONDS * len(names) / 2 if seconds is None else seconds
    for call in calls.values():  # the first call chooses kernels and takes memory
        call()
    rounds: dict[Name, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    while len(rounds[names[0]]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in names:
            rounds[name].append(1000 * _turn(calls[name], seconds / len(names) / MOST_ROUNDS))
        names.reverse()  # so each goes before another as often as after it
    return Timings(rounds)


def compare_latency(
    sources: Iterable[nn.Module],
    models: Iterable[nn.Module],
    arguments: Arguments,
    batch_size: int = 1,
    seconds: float | None = None,
) -> Latency:
    """Time the fastest of the models against the fastest of the sources.

    Each side is usually one model in one or more runtimes. `batch_size` only labels the result.
    """
    old = {f"source {number}": module for number, module in enumerate(sources)}
    new = {f"model {number}": module for number, module in enumerate(models)}
    timings = take_turns(old | new, arguments, seconds)
    return timings.latency(timings.fastest(old), timings.fastest(new), batch_size)


def _turn(call: Callable[[], object], seconds: float) -> float:
    """Return the median seconds of several calls in a row, which have the cores to themselves."""
    if torch.get_num_threads() > 1:
        time.sleep(SPINNING_SECONDS)
    # The first call wakes this model's threads and brings its weights back into the caches.
    if (first := _seconds(call)) > LONG_CALL_SECONDS:
        return first
    deadline = time.perf_counter() + seconds
    times = [_seconds(call)]
    while time.perf_counter() < deadline:
        times.append(_seconds(call))
    return statistics.median(times)


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
