"""What the search tries, and what it has measured."""

from pydantic import BaseModel, ConfigDict

from utilities.metrics.intervals import margin_of_mean, paired_limit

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


class Comparison(Value):
    """A model's score beside the source's, on the same samples."""

    score: float  # in percent, or in the units of the user's metric
    drop: float
    # Where each answer is right or wrong: the samples in all, and those that were lost and gained.
    counts: tuple[int, int, int] | None = None
    # For the user's metric: the drop as each of several parts of the data shows it.
    parts: tuple[float, ...] = ()

    @property
    def has_margin(self) -> bool:
        return bool(self.counts or self.parts)

    def limit(self, risk: float) -> float:
        """The drop on new data exceeds this only with that chance."""
        if self.counts:
            n_samples, n_lost, n_gained = self.counts
            return POINTS * paired_limit(n_lost, n_gained, n_samples, risk)
        return self.drop + (margin_of_mean(self.parts, risk) if self.parts else 0)

    def interval(self, risk: float) -> tuple[float, float]:
        n_samples, n_lost, n_gained = self.counts or (0, 0, 0)
        counts = self.counts and (n_samples, n_gained, n_lost)
        opposite = self.model_copy(update={"drop": -self.drop, "counts": counts})
        return -opposite.limit(risk), self.limit(risk)


class Measured(Value):
    run: str
    description: str
    comparison: Comparison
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
