"""What the search tries, and what it has measured."""

from pydantic import BaseModel, ConfigDict

from utilities.intervals import paired_limit, skewed_margin

POINTS = 100  # of accuracy, in a share of 1


class Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Route(Value):
    """A way to make a model smaller. Without either part, it leaves the source as it is."""

    pattern: str | None = None
    bits: int | None = None


class Pace(Value):
    """How the source trains on this machine."""

    optimizer: str
    step_seconds: float


class Candidate(Value):
    route: Route = Route()
    kept: float = 1.0  # the source's share that pruning leaves: of weights, multiply-adds or time
    n_steps: int = 0  # of retraining
    optimizer: str | None = None
    rate: float | None = None  # its peak, if an earlier retraining has found one
    set_aside: int | None = None  # the training samples that its pruning leaves out


class Spread(Value):
    """How uncertain a drop is that is a mean over samples."""

    n_samples: int
    n_values: int  # the samples, or the parts of the data, that the error was estimated from
    error: float = 0.0  # the drop's standard error
    worst: float = 0.0  # the drop if all samples fared as badly as one may


class Comparison(Value):
    """A model's score beside the source's, on the same samples."""

    score: float  # in percent, or in the units of the user's metric
    drop: float
    # Where each answer is right or wrong: the samples in all, and those that were lost and gained.
    counts: tuple[int, int, int] | None = None
    spread: Spread | None = None  # for a cosine, or the user's metric

    @property
    def n_samples(self) -> int | None:
        """It is None where there is no margin."""
        return self.counts[0] if self.counts else self.spread.n_samples if self.spread else None

    def limit(self, risk: float) -> float:
        """The drop on new data exceeds this only with that chance."""
        if self.counts:
            n_samples, n_lost, n_gained = self.counts
            return POINTS * paired_limit(n_lost, n_gained, n_samples, risk)
        if (spread := self.spread) is None:
            return self.drop
        step = spread.worst / spread.n_samples
        return self.drop + skewed_margin(spread.error, spread.n_values, step, risk)

    def interval(self, risk: float) -> tuple[float, float]:
        n_samples, n_lost, n_gained = self.counts or (0, 0, 0)
        counts = self.counts and (n_samples, n_gained, n_lost)
        opposite = self.model_copy(update={"drop": -self.drop, "counts": counts})
        return -opposite.limit(risk), self.limit(risk)

    def scaled_to(self, n_samples: int) -> "Comparison":
        """Return what that many samples of the same kind are expected to show."""
        ratio = n_samples / (self.n_samples or n_samples)
        counts = self.counts and tuple(round(ratio * count) for count in self.counts)
        spread = self.spread and Spread(
            n_samples=n_samples,
            n_values=n_samples,
            error=self.spread.error / ratio**0.5,
            worst=self.spread.worst,
        )
        return self.model_copy(update={"counts": counts, "spread": spread})


class Measured(Value):
    run: str
    description: str
    comparison: Comparison  # on the validation data
    # What the training samples that were set aside lead one to expect of `comparison`.
    forecast: Comparison | None = None
    n_bytes: int
    speedup: float | None = None  # over the source; None if time is not the goal
    rate: float | None = None  # the retraining's peak
    # Of `--target_speedup`: the timings that any other run with this pattern would take again.
    timings: dict[str, object] = {}


class Finding(Value):
    candidate: Candidate
    seconds: float
    measured: Measured | None = None
    failure: str | None = None
    ends_route: bool = False  # the failure showed that no share on its route would gain anything
    risk: float | None = None  # at which it was tested against the bound, if it was a finalist
    has_passed: bool = False

    def sealed(self) -> "Finding":
        """Return it as the search may see it: with the forecast in place of the validation data's
        figures, and without the outcome of its test.
        """
        measured = self.measured
        if measured and measured.forecast:
            measured = measured.model_copy(update={"comparison": measured.forecast})
        return self.model_copy(update={"measured": measured, "has_passed": False})
