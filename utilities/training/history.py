"""The learning rates that a model was trained with, which retraining schedules derive from."""

from dataclasses import dataclass
from typing import Self

from utilities.training.schedules import Schedule


@dataclass(frozen=True)
class RateHistory:
    rates: tuple[float, ...]  # one for each step
    n_epochs: int
    n_epochs_warmup: int = 0

    @classmethod
    def of(
        cls, schedule: Schedule, n_epochs: int, steps_per_epoch: int, n_epochs_warmup: int = 0
    ) -> Self:
        rates = tuple(map(schedule, range(n_epochs * steps_per_epoch)))
        return cls(rates, n_epochs, n_epochs_warmup)

    @property
    def n_warmup_steps(self) -> int:
        return len(self.rates) * self.n_epochs_warmup // self.n_epochs

    @property
    def highest(self) -> float:
        return max(self.rates)

    @property
    def lowest(self) -> float:
        """The lowest rate after the warm-up."""
        return min(self.rates[self.n_warmup_steps :])
