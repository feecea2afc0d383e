"""`--target_speedup`: a budget of time for the layers, found by timing candidates on this machine.

Each layer's time at a ladder of sizes decides how the layers share the budget, as in SPDY (Frantar
and Alistarh, arXiv 2201.13096) and HALP (Shen et al., arXiv 2210.06659). The sum of those times is
not the model's, so the budget itself comes from timing whole models.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import nn

from models.export.runtime_names import ONNXRUNTIME, PRUNELAB, PYTORCH
from models.export.runtimes import Deployment, layer_seconds
from models.runtime.native import kernels
from strategies.base import Context
from strategies.pruning.pattern_settings import PatternSettings
from utilities.calls import Arguments
from utilities.errors import InputError
from utilities.metrics.latency import compare_latency
from utilities.metrics.reparametrizations import plain_copy

logger = logging.getLogger("prunelab")

T = TypeVar("T")

MOST_CANDIDATES = 5  # besides the smallest and the whole model
CLOSE_ENOUGH, NOTABLE_MISS = 0.03, 0.1  # as shares of the goal


class OutOfReach(InputError):
    """No amount of pruning in this pattern gives the speed-up."""

    def __init__(self, message: str, most_speedup: float = 0.0) -> None:
        super().__init__(message)
        self.most_speedup = most_speedup


def for_any_target(timings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run with one phase: those of the layers, of the smallest model and of the whole one."""
    names = _layers_name(0), _candidate_name(0, 1), _candidate_name(0, 2)
    return {name: timings[name] for name in names if name in timings}


def _layers_name(phase: int) -> str:
    return f"phase {phase + 1}, layers"


def _candidate_name(phase: int, number: int) -> str:
    return f"phase {phase + 1}, speed-up of candidate {number}"


class LayerTimes:
    """Each layer's seconds, at any share of its weights or multiply-adds."""

    def __init__(self, rungs: Sequence[Mapping[str, Sequence[float]]]) -> None:
        """Each rung has, by key, the layer's share and its seconds."""
        self._curves = {}
        for key in rungs[0]:
            shares, seconds = zip(*sorted(tuple(rung[key]) for rung in rungs), strict=True)
            # Noise may make a smaller layer look slower, which no search should build on.
            self._curves[key] = shares, np.minimum.accumulate(seconds[::-1])[::-1]

    def of(self, key: str, share: Any) -> Any:
        return np.interp(share, *self._curves[key])


class SpeedTarget:
    """Every measurement goes into the context's `timings`, and one that is there is not taken
    again. So `verify` arrives at the same model on any machine.
    """

    def __init__(self, settings: PatternSettings, context: Context, n_phases: int) -> None:
        self.settings, self.task, self.timings = settings, context.task, context.timings
        self.n_phases, self.source = n_phases, plain_copy(context.model).cpu()
        self.is_sparse = settings.pattern != "channel"
        if self.is_sparse:
            kernels()  # so that a missing compiler shows before anything trains

    def layer_times(
        self, phase: int, rungs: Sequence[Callable[[], tuple[nn.Module, dict[str, float]]]]
    ) -> LayerTimes:
        """Each rung makes a model, and says what share each of its weights has kept."""

        def measure() -> list[dict[str, list[float]]]:
            logger.info("Timing each layer at %d sizes.", len(rungs))
            measured = []
            for model, shares in (rung() for rung in rungs):
                times = layer_seconds(
                    model, self._arguments, PRUNELAB if self.is_sparse else PYTORCH
                )
                measured.append({key: [share, times[key]] for key, share in shares.items()})
            return measured

        return LayerTimes(self._recorded(_layers_name(phase), measure))

    def budget(
        self, phase: int, least: float, whole: float, candidate: Callable[[float], nn.Module]
    ) -> float:
        """The layers' seconds, within those limits, at which `candidate` meets the goal."""
        assert self.settings.target_speedup
        goal = self.settings.target_speedup ** ((phase + 1) / self.n_phases)
        tried: dict[float, float] = {}  # the speed-up at each budget

        def meets_goal(budget: float) -> bool:
            name = _candidate_name(phase, len(tried) + 1)
            tried[budget] = self._recorded(name, lambda: self._speedup(candidate(budget)))
            return bool(tried[budget] >= goal)

        def miss(budget: float) -> float:
            return abs(math.log(tried[budget] / goal))

        meets_goal(fast := least)
        # A later phase can take out more weights than this one, but no more channels.
        needed = goal if self.is_sparse else self.settings.target_speedup
        if tried[least] < (1 - CLOSE_ENOUGH) * needed:
            remedy = "Lower it, or try" if tried[least] > 1 else "Try"
            raise OutOfReach(
                f"--target_speedup {self.settings.target_speedup:g} is out of reach here: at batch "
                f"{self.settings.speed_batch_size}, the most that this pattern gives is "
                f"{tried[least]:.2f}. {remedy} another --pattern or --speed_batch_size.",
                tried[least],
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
        """Over the source in its fastest runtime. A narrowed model runs in the same ones."""
        deployment = Deployment(model, self._source.inputs)
        runtimes = [PRUNELAB] if self.is_sparse else list(self._rivals)
        own = dict(deployment.running_in_each(runtimes, self.settings.speed_batch_size))
        return compare_latency(self._rivals.values(), own.values(), self._arguments).speedup

    @cached_property
    def _source(self) -> Deployment:
        batch = next(self.task.data.train.evaluation_batches(2))
        inputs: Any = self.task.model_inputs(self.source) or self.task.arguments(self.source, batch)
        return Deployment(self.source, inputs)

    @cached_property
    def _arguments(self) -> Arguments:
        return self._source.inputs.batch(self.settings.speed_batch_size).arguments

    @cached_property
    def _rivals(self) -> dict[str, nn.Module]:
        return dict(
            self._source.running_in_each([PYTORCH, ONNXRUNTIME], self.settings.speed_batch_size)
        )
