"""`--target_speedup`: a budget of time for the layers, found by timing candidates on this machine.

Each layer's time at several sizes decides how the layers share the budget, as in SPDY (Frantar and
Alistarh, arXiv 2201.13096) and HALP (Shen et al., arXiv 2210.06659). The sum of those times is not
the model's, so the budget itself comes from timing whole models.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from models.export.registry import ONNXRUNTIME, PRUNELAB, PYTORCH
from models.export.runtimes import Deployment, layer_seconds
from models.kernels.build import sparse_library
from models.structure.layers import prunable
from models.structure.reparametrizations import plain_copy
from strategies.base import Context
from strategies.pruning.masks import Masks
from strategies.pruning.one_shot.matrices import as_matrices, from_matrices
from strategies.pruning.one_shot.sensitivity import SHARES, least_price
from strategies.pruning.one_shot.solvers import Budget
from strategies.pruning.options import StepSettings
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.latency import compare_latency

logger = logging.getLogger("prunelab")

T = TypeVar("T")
# A smaller model, with the share that it has kept of each weight, or of its multiply-adds.
Shrunk = tuple[nn.Module, dict[str, float]]

TIMED_SHARES = (1, 0.5, 0.25, 0.12, 0.06, 0.025)  # of the weights that a layer still has
MOST_CANDIDATES = 5  # besides the smallest and the whole model
CLOSE_ENOUGH, NOTABLE_MISS = 0.03, 0.1  # as shares of the goal


class SpeedTarget:
    """Every measurement goes into the context's `timings`, and one that is there is not taken
    again. So `verify` arrives at the same model on any machine.
    """

    def __init__(self, settings: StepSettings, context: Context) -> None:
        self.settings, self.task, self.timings = settings, context.task, context.timings
        self.source = plain_copy(context.model).cpu()
        self.is_sparse = settings.pattern != "channel"
        if self.is_sparse:
            sparse_library()  # so that a missing compiler shows before anything trains

    def counts(self, phase: int, model: nn.Module, masks: Masks, errors: np.ndarray) -> list[int]:
        """Decide how many weights each layer keeps, given its errors at each of `SHARES`. The sum
        of the errors is least when one more second is worth the same in every layer.
        """
        most, block = np.array(masks.counts()), masks.structure.block

        def counts_at(shares: float | np.ndarray) -> list[int]:
            counts = np.ceil(np.maximum(most * shares, masks.least) / block) * block
            return np.minimum(counts, most).astype(int).tolist()

        thinned, choices = partial(_thinned, model, masks), np.append(SHARES, 1)
        times = self.layer_times(
            phase, TIMED_SHARES, lambda s: (thinned(counts_at(s)), dict.fromkeys(masks.keys, s))
        )
        seconds = np.stack([times[key](choices) for key in masks.keys])
        errors = np.pad(errors, ((0, 0), (0, 1)))  # a layer that keeps all its weights has none

        def chosen(price: float) -> np.ndarray:
            """Search from the dense end, so that a layer which would gain no time loses nothing."""
            return len(choices) - 1 - (errors + price * seconds)[:, ::-1].argmin(1)

        def counts_within(budget: float) -> list[int]:
            price = least_price(lambda p: seconds[range(len(most)), chosen(p)].sum() > budget)
            # At a price that drowns the errors, the densest of the fastest choices is taken.
            return counts_at(choices[chosen(price)])

        least, whole = float(seconds[:, 0].sum()), float(seconds[:, -1].sum())
        return counts_within(self.budget(phase, least, whole, lambda b: thinned(counts_within(b))))

    def layer_times(
        self, phase: int, sizes: Sequence[float], shrink: Callable[[float], Shrunk]
    ) -> dict[str, Callable[[Any], Any]]:
        """Return for each weight the function from its share to its layer's seconds."""

        def measure() -> list[dict[str, list[float]]]:
            logger.info("Timing each layer at %d sizes.", len(sizes))
            runtime, measured = PRUNELAB if self.is_sparse else PYTORCH, []
            for model, shares in map(shrink, sizes):
                times = layer_seconds(model, self._arguments, runtime)
                measured.append({key: [share, times[key]] for key, share in shares.items()})
            return measured

        measured = self._recorded(f"phase {phase + 1}, layers", measure)
        curves: dict[str, Callable[[Any], Any]] = {}
        for key in measured[0]:
            shares, seconds = zip(*sorted(tuple(times[key]) for times in measured), strict=True)
            # Noise may make a smaller layer look slower, which no search should build on.
            rising = np.minimum.accumulate(seconds[::-1])[::-1]
            curves[key] = partial(np.interp, xp=shares, fp=rising)
        return curves

    def budget(
        self, phase: int, least: float, whole: float, candidate: Callable[[float], nn.Module]
    ) -> float:
        """Find the layers' seconds, within those limits, at which `candidate` meets the goal."""
        assert self.settings.target_speedup
        goal = self.settings.target_speedup ** ((phase + 1) / self.settings.n_phases)
        tried: dict[float, float] = {}  # the speed-up at each budget

        def meets_goal(budget: float) -> bool:
            name = f"phase {phase + 1}, speed-up of candidate {len(tried) + 1}"
            tried[budget] = self._recorded(name, lambda: self._speedup(candidate(budget)))
            return bool(tried[budget] >= goal)

        def miss(budget: float) -> float:
            return abs(math.log(tried[budget] / goal))

        meets_goal(fast := least)
        # A later phase can take out more weights than this one, but no more channels.
        needed = goal if self.is_sparse else self.settings.target_speedup
        if tried[least] < (1 - CLOSE_ENOUGH) * needed:
            remedy = "Lower it, or try" if tried[least] > 1 else "Try"
            raise InputError(
                f"--target_speedup {self.settings.target_speedup:g} is out of reach here: at batch "
                f"{self.settings.speed_batch_size}, the most that this pattern gives is "
                f"{tried[least]:.2f}. {remedy} another --pattern or --speed_batch_size."
            )
        is_fast_already = meets_goal(slow := whole)
        for _ in range(0 if is_fast_already else MOST_CANDIDATES):
            if min(map(miss, tried)) <= CLOSE_ENOUGH:
                break
            middle = float(np.interp(1 / goal, [1 / tried[fast], 1 / tried[slow]], [fast, slow]))
            if middle in tried:
                break
            fast, slow = (middle, slow) if meets_goal(middle) else (fast, middle)
        best = whole if is_fast_already else min(tried, key=miss)
        where = "under prunelab.accelerate" if self.is_sparse else "in the source's runtimes"
        logger.log(
            logging.WARNING if is_fast_already or miss(best) > NOTABLE_MISS else logging.INFO,
            "%s the model ran %.2f times as fast, %s, for a goal of %.2f.",
            *("Unpruned," if best == whole else "At these sizes", tried[best], where, goal),
        )
        return best

    def _recorded(self, name: str, measure: Callable[[], T]) -> T:
        if name not in self.timings:
            self.timings[name] = measure()
        return self.timings[name]

    def _speedup(self, model: nn.Module) -> float:
        """Time a model against the source in its fastest runtime."""
        deployment = Deployment(model, self._source.inputs)
        runtimes = [PRUNELAB] if self.is_sparse else list(self._running_source)
        own = dict(deployment.running_in_each(runtimes, self.settings.speed_batch_size))
        return compare_latency(self._running_source.values(), own.values(), self._arguments).speedup

    @cached_property
    def _source(self) -> Deployment:
        return Deployment(self.source, self.task.inputs(self.source))

    @cached_property
    def _arguments(self) -> Arguments:
        return self._source.inputs.batch(self.settings.speed_batch_size).arguments

    @cached_property
    def _running_source(self) -> dict[str, nn.Module]:
        size = self.settings.speed_batch_size
        return dict(self._source.running_in_each([PYTORCH, ONNXRUNTIME], size))


@torch.no_grad()
def _thinned(model: nn.Module, masks: Masks, counts: Sequence[int]) -> nn.Module:
    """Prune a copy by magnitude, which runs as fast as any other choice of as many weights."""
    thinned = copy_of(model)
    weights = prunable(thinned)
    for key, mask, count in zip(masks.keys, masks.tensors, counts, strict=True):
        weight = weights[key]
        budget = Budget(as_matrices(weight, mask.bool()), count, block=masks.structure.block)
        kept = budget.best(as_matrices(weight, weight.form.value()).abs())
        weight.form.zero(~from_matrices(weight, kept))
    return thinned
