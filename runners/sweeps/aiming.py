"""Searching the knob of STR, CS or DST for a sparsity. Each trial is an ordinary stored run."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from strategies.registry import STRATEGIES
from utilities.errors import Diverged, InputError, RunError

if TYPE_CHECKING:  # `aim --help` shows the defaults below, and must not wait for torch
    from runners.resolve.jobs import Job

logger = logging.getLogger("prunelab")

# A sparsity is near a goal if the count of remaining weights is off by at most this share.
AIM_TOLERANCE = 0.1
MAX_TRIALS = 8
COLLAPSE = 0.05  # a fall in sparsity that is more than noise
LARGEST_STEP = math.log(4)


@dataclass(frozen=True)
class Trial:
    value: float
    result: dict[str, Any] | None  # None if the training diverged

    @property
    def sparsity(self) -> float:
        """A knob that makes the training diverge counts as too strong."""
        if self.result is None:
            return 1.0
        return self.result.get("included_sparsity", self.result["final"]["modular_sparsity"])


def miss(sparsity: float, goal: float) -> float:
    """Return the share by which the count of remaining weights is off the goal's."""
    return abs(sparsity - goal) / (1 - goal)


def resolve_aimed_job(given: Mapping[str, Any]) -> Job:
    """Resolve a job whose sparsity depends on its knob, which is not so while STR is steered."""
    from runners.resolve.jobs import resolve_job

    if given.get("steer_to") is not None:
        raise InputError("--steer_to reaches its sparsity by itself. Leave it out, or do not aim.")
    job = resolve_job({**given, "steer_to": None})
    knob_of(job)
    return job


def knob_of(job: Job) -> str:
    """Return the setting to search, or refuse a job that cannot be aimed."""
    settings = job.settings
    if (knob := job.strategy.knob) is None:
        names = [name for name, strategy in STRATEGIES.items() if strategy.knob]
        raise InputError(f"{settings.strategy} has no knob to search. Aim {', '.join(names)}.")
    if not settings.goal_sparsity or not getattr(settings, knob):
        raise InputError(f"Aiming needs a --goal_sparsity, and a --{knob} to start from, above 0.")
    return knob


def with_knob(job: Job, value: float) -> Job:
    return job.updated({knob_of(job): value})


def aim(job: Job, tolerance: float = AIM_TOLERANCE, max_trials: int = MAX_TRIALS) -> list[Trial]:
    """Train until the sparsity is near the goal. Return the trials, the closest first."""
    from runners.dispatch import run_job

    knob, goal = knob_of(job), job.settings.goal_sparsity or 0.0
    value = getattr(job.settings, knob)
    trials: list[Trial] = []
    while len(trials) < max_trials and all(value != trial.value for trial in trials):
        try:
            trials.append(Trial(value, run_job(with_knob(job, value), wait=True)))
            logger.info("--%s %g gives %.2f%% sparsity.", knob, value, 100 * trials[-1].sparsity)
        except Diverged:
            trials.append(Trial(value, None))
            logger.info("--%s %g diverges.", knob, value)
        if trials[-1].result and miss(trials[-1].sparsity, goal) <= tolerance:
            break
        value = next_value(trials, goal)
    trials.sort(key=lambda trial: (trial.result is None, miss(trial.sparsity, goal)))
    if trials[0].result is None:
        raise RunError("Every trial diverged. A lower learning rate usually helps.")
    return trials


def check_hit(job: Job, closest: Trial, tolerance: float = AIM_TOLERANCE) -> None:
    goal = job.settings.goal_sparsity or 0.0
    if miss(closest.sparsity, goal) > tolerance:
        raise RunError(
            f"No --{knob_of(job)} reached {goal:.2%} sparsity; the closest, {closest.value:g}, "
            f"gives {closest.sparsity:.2%}. Start from that value, or train for longer."
        )


def next_value(trials: Sequence[Trial], goal: float) -> float:
    """Take a secant step, within its bracket, on the sparsity's logit against the knob's log."""

    def reached(trial: Trial) -> float:
        """DST resets a layer that gets too sparse, so a fall means too strong a knob."""
        weaker = (other.sparsity for other in trials if other.value < trial.value)
        return 1.0 if trial.sparsity < max(weaker, default=0.0) - COLLAPSE else trial.sparsity

    points = [(math.log(t.value), _logit(reached(t)) - _logit(goal)) for t in trials]
    below, above = [p for p in points if p[1] < 0], [p for p in points if p[1] >= 0]
    if below and above:
        (x0, y0), (x1, y1) = max(below), min(above)
        # A collapsed run does not say how far it overshot, so then the bracket is halved.
        collapsed = y1 >= _logit(1.0) - _logit(goal)
        x = x0 + (x1 - x0) * (0.5 if collapsed else min(0.85, max(0.15, y0 / (y0 - y1))))
    else:
        x1, y1 = points[-1]
        slope = (y1 - points[-2][1]) / (x1 - points[-2][0]) if len(points) > 1 else 1.5
        x = x1 + min(LARGEST_STEP, max(-LARGEST_STEP, -y1 / max(slope, 1e-3)))
    return float(f"{math.exp(x):.2e}")


def _logit(sparsity: float) -> float:
    sparsity = min(1 - 1e-4, max(1e-2, sparsity))
    return math.log(sparsity / (1 - sparsity))
