"""Training schedules: their grammar, and the rate as a pure function of the step."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from utilities.errors import InputError
from utilities.names import canonical

Schedule = Callable[[int], float]

MOST_STEPS = 20_000_000  # each one's rate is stored; 300 epochs of ImageNet take 1.4 million

FORMS = {
    "Constant": "(Constant, RATE)",
    "StepLR": "(StepLR, RATE, EPOCHS, FACTOR)",
    "MultiStepLR": "(MultiStepLR, RATE, [EPOCH|EPOCH|...], FACTOR)",
    "ExponentialLR": "(ExponentialLR, RATE, FACTOR)",
    "Linear": "(Linear, RATE) or (Linear, RATE, END)",
    "Cosine": "(Cosine, RATE) or (Cosine, RATE, END)",
}


@dataclass(frozen=True)
class Policy:
    """A parsed schedule string."""

    name: str
    rate: float
    epochs: tuple[float, ...] = ()  # StepLR's period, or MultiStepLR's milestones
    factor: float | None = None
    end: float = 0.0

    def __str__(self) -> str:
        parts = [self.name, _text(self.rate)]
        if self.epochs:
            epochs = "|".join(map(_text, self.epochs))
            parts.append(f"[{epochs}]" if self.name == "MultiStepLR" else epochs)
        parts += [_text(value) for value in (self.factor, self.end) if value]
        return f"({', '.join(parts)})"


@dataclass(frozen=True)
class RateHistory:
    """The rates that a model was trained with, from which retraining schedules derive."""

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


def parse_policy(text: str) -> Policy:
    inner = text.strip()
    if inner.startswith("(") and inner.endswith(")"):
        inner = inner[1:-1]
    name, *arguments = (part.strip() for part in re.split(r",(?![^\[]*\])", inner))
    if not arguments and re.fullmatch(r"[\d.eE+-]+", name):
        raise InputError(
            f'Name a schedule too, such as "(Linear, {name})" or "(Constant, {name})".'
        )
    name = canonical(name.strip("'\""), FORMS, "schedule")

    match name, arguments:
        case "Constant" | "Linear" | "Cosine", [rate]:
            return Policy(name, _positive(rate))
        case "Linear" | "Cosine", [rate, end]:
            return Policy(name, _positive(rate), end=_non_negative(end))
        case "StepLR", [rate, period, factor]:
            return Policy(name, _positive(rate), (_positive(period),), _factor(factor))
        case "MultiStepLR", [rate, milestones, factor]:
            epochs = sorted(map(_non_negative, re.split(r"[|,]", milestones.strip("[]"))))
            return Policy(name, _positive(rate), tuple(epochs), _factor(factor))
        case "ExponentialLR", [rate, factor]:
            return Policy(name, _positive(rate), factor=_factor(factor))
    raise InputError(f"The form is {FORMS[name]}.")


def canonical_schedule(text: object) -> str:
    """Spell a schedule in one way, so that equal schedules name the same run."""
    return str(parse_policy(str(text)))


def training_schedule(
    text: str,
    n_epochs: int,
    steps_per_epoch: int,
    n_epochs_warmup: float = 0,
    warmup_start: float = 0.0,
) -> Schedule:
    if n_epochs * steps_per_epoch > MOST_STEPS:
        raise InputError(
            f"{n_epochs:,} epochs of {steps_per_epoch:,} steps are over {MOST_STEPS:,} steps, the "
            "limit. Train for fewer epochs, or in larger batches."
        )
    policy = parse_policy(text)
    n_warmup = n_epochs_warmup * steps_per_epoch
    n_decay = n_epochs * steps_per_epoch - n_warmup
    # Rounded, so that the float error of a fractional epoch cannot move a milestone by a step.
    marks = [round(epoch * steps_per_epoch, 6) for epoch in policy.epochs]
    factor, floor = policy.factor or 1.0, policy.end / policy.rate

    def decay(step: int) -> float:
        since_warmup = max(0, step - n_warmup)
        match policy.name:
            case "StepLR":
                return factor ** math.floor(step / marks[0])
            case "MultiStepLR":
                return factor ** sum(mark <= step for mark in marks)
            case "ExponentialLR":
                return factor**since_warmup
            case "Linear":
                return 1 - (1 - floor) * since_warmup / n_decay
            case "Cosine":
                return floor + (1 - floor) * half_cosine(since_warmup / n_decay)
        return 1.0

    def rate(step: int) -> float:
        if step < n_warmup:
            return (warmup_start + (policy.rate - warmup_start) * step / n_warmup) * decay(step)
        return policy.rate * decay(step)

    return rate


@functools.cache
def sum_of_rates(text: str, n_epochs: int, steps_per_epoch: int) -> float:
    schedule = training_schedule(text, n_epochs, steps_per_epoch)
    return math.fsum(map(schedule, range(n_epochs * steps_per_epoch)))


def half_cosine(progress: float) -> float:
    """Fall from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def _non_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number.") from None
    if not 0 <= value < math.inf:
        raise InputError(f"{text} should be finite and not negative.")
    return value


def _positive(text: str) -> float:
    if (value := _non_negative(text)) == 0:
        raise InputError("Rates, periods and factors should be above 0.")
    return value


def _factor(text: str) -> float:
    if (value := _positive(text)) > 1:
        raise InputError(f"The decay factor {text} should be at most 1.")
    return value


def _text(value: float) -> str:
    return repr(value).removesuffix(".0")
