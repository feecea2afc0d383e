"""Schedules for retraining after pruning (Zimmer, Spiegel and Pokutta, ICLR 2023).

FT is from Han et al. (2015), LRW from Renda et al. (2020), SLR and CLR from Le and Hua (2021).
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

from utilities.schedules import RateHistory, Schedule, half_cosine

# These take their peak and warm-up from the history; the others from two settings.
DERIVED_SCHEDULES = ("FT", "LRW", "SLR", "CLR", "LLR", "ALLR")
TUNED_SCHEDULES = ("constant", "stepped", "cosine", "linear")
SCHEDULES_WITHOUT_HISTORY = ("constant", "cosine", "linear")


def allr(
    step: int,
    *,
    n_steps: int,
    highest_rate: float,
    relative_norm_drop: float,
    pruned_fraction: float,
    n_retraining_epochs: float,
    n_training_epochs: int,
) -> float:
    """Return the rate at a step of adaptive linear learning rate restarting.

    It rises over a tenth of the steps to d times the training's highest rate, and then falls
    linearly to 0. The factor is d = max(d₁, d₂), and at most 1:

        d₁ = ‖θ − θ′‖ / (‖θ‖ √p)   how much the pruning has changed the parameters
        d₂ = T_rt / T               how long the retraining is

    Pruning the smallest fraction p of the weights drops the norm by at most √p, so d₁ ≤ 1.
    Another criterion can give more, and the rate then restarts at the training's highest.

    Args:
        step: Counted from 0 within the phase.
        n_steps: The steps of the phase.
        highest_rate: The largest rate of the original training.
        relative_norm_drop: ‖θ − θ′‖ / ‖θ‖, for the parameters before and after the pruning step.
        pruned_fraction: p, the share of the remaining weights that the step removed.
        n_retraining_epochs: T_rt, the length of the phase.
        n_training_epochs: T, the length of the original training.

    Example:
        >>> allr(10, n_steps=100, highest_rate=0.1, relative_norm_drop=0.25, pruned_fraction=0.25,
        ...      n_retraining_epochs=1, n_training_epochs=200)
        0.05
    """
    damage = relative_norm_drop / math.sqrt(pruned_fraction) if pruned_fraction else 0.0
    peak = highest_rate * min(1.0, max(damage, n_retraining_epochs / n_training_epochs))
    n_warmup = n_steps // 10
    if step < n_warmup:
        return peak * (1 - half_cosine(step / n_warmup))
    return peak * (1 - (step - n_warmup) / max(1, n_steps - n_warmup))


@dataclass(frozen=True)
class Retraining:
    """The rates of one phase follow from the schedule's name and these facts."""

    name: str
    n_epochs: int
    steps_per_epoch: int
    history: RateHistory | None = None
    init: float | None = None  # the peak rate of a lower-case schedule
    warmup: float | None = None  # as a share of the steps
    relative_norm_drop: float = 0.0
    pruned_fraction: float = 0.0  # of the weights that remained before this phase
    epoch_share: float = 1.0  # of a whole epoch, that each of its epochs takes

    @property
    def n_steps(self) -> int:
        return self.n_epochs * self.steps_per_epoch

    @property
    def peak(self) -> float:
        if self.init is not None:
            return self.init
        history = self._known_history
        match self.name:
            case "FT":
                return history.lowest
            case "LRW":
                return max(map(self._rewound, range(self.n_steps)))
            case "ALLR":
                return self._allr(self.n_steps // 10)
        return history.highest

    def schedule(self) -> Schedule:
        if self.n_steps == 0:  # a phase that only prunes needs no history
            return lambda step: 0.0
        if self.name == "LRW":
            return self._rewound
        if (self.name, self.init, self.warmup) == ("ALLR", None, None):
            return self._allr
        peak, n_warmup = self.peak, self._n_warmup_steps
        decay = self._decay(peak, max(1, self.n_steps - n_warmup))

        def rate(step: int) -> float:
            if step < n_warmup:
                return peak * (1 - half_cosine(step / n_warmup))
            return decay(step - n_warmup)

        return rate

    @cached_property
    def _allr(self) -> Schedule:
        return partial(
            allr,
            n_steps=self.n_steps,
            highest_rate=self._known_history.highest,
            relative_norm_drop=self.relative_norm_drop,
            pruned_fraction=self.pruned_fraction,
            n_retraining_epochs=self.n_epochs * self.epoch_share,
            n_training_epochs=self._known_history.n_epochs,
        )

    @property
    def _known_history(self) -> RateHistory:
        if self.history is None:
            raise ValueError(f"{self.name} needs the rate history of the training.")
        return self.history

    @property
    def _n_warmup_steps(self) -> int:
        if self.warmup is not None:
            # Rounded first, since 0.29 * 100 is just under 29.
            return math.floor(round(self.warmup * self.n_steps, 9))
        return 0 if self.name == "FT" else self.n_steps // 10

    def _decay(self, peak: float, length: int) -> Schedule:
        match self.name:
            case "FT" | "constant":
                return lambda step: peak
            case "SLR" | "stepped":
                return self._compressed_history(peak, length)
            case "CLR" | "cosine":
                low = self._known_history.lowest if self.name == "CLR" else 0.0
                return lambda step: low + (peak - low) * half_cosine(step / length)
        return lambda step: peak * (1 - step / length)

    def _compressed_history(self, peak: float, length: int) -> Schedule:
        history = self._known_history
        rates, highest, n_warmup = history.rates, history.highest, history.n_warmup_steps

        def rate(step: int) -> float:
            index = min(step * len(rates) // length, len(rates) - 1)
            return peak if index < n_warmup else peak * rates[index] / highest

        return rate

    def _rewound(self, step: int) -> float:
        """Replay the last `n_epochs` of the training, even if an epoch had more steps then."""
        history = self._known_history
        n_steps_then = round(history.n_epochs * self.steps_per_epoch / self.epoch_share)
        index = (n_steps_then - self.n_steps + step) * len(history.rates) // n_steps_then
        return history.rates[min(index, len(history.rates) - 1)]
