"""The records of a search: what it tries, what it measures, and the history that lets it resume."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from utilities.errors import InputError
from utilities.files import write_text
from utilities.intervals import paired_limit, skewed_margin

POINTS = 100  # of accuracy, in a share of 1
CHANNEL, UNSTRUCTURED = "channel", "unstructured"
SEARCHES = ".searches"  # in the store
# These fields have other keys in a stored history.
STORED_KEYS = {
    "method": "route",
    "trials": "findings",
    "training_speed": "pace",
}
EARLIER_RULE = (
    "An earlier prunelab made this search, with a rule whose confidence can be below 95%. To "
    f"search anew, delete the store's folder {SEARCHES}."
)


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Method(Record):
    """How a model is pruned and quantized. With neither, it stays as it is."""

    pattern: str | None = None
    bits: int | None = None
    is_repaired: bool = False  # Harmful quantizers are mended or left out, which takes long.
    base: "Candidate | None" = None  # a narrowed model that is pruned in place of the source

    @property
    def rounding(self) -> list[str]:
        """Describe the bits, if there are any."""
        return [f"{self.bits} bits{' with repairs' * self.is_repaired}"] if self.bits else []


class TrainingSpeed(Record):
    """How fast the source trains on this machine, with the optimizer that suits it."""

    optimizer: str
    step_seconds: float
    rate: float | None = None  # the peak that usually suits it; None searches for one


class Candidate(Record):
    """What is to be made of the source."""

    method: Method = Field(default_factory=Method)
    kept: float = 1.0  # the share that pruning leaves of the base's weights or multiply-adds
    n_steps: int = 0  # of retraining
    optimizer: str | None = None
    rate: float | None = None  # the peak learning rate; None searches for one
    set_aside: int | None = None  # how many training samples are kept from it, for the forecast
    start: "Candidate | None" = None  # whose weights it goes on from, in place of the base's

    @property
    def chain(self) -> list["Candidate"]:
        """This candidate, and those that it has gone on from."""
        return [self, *(self.start.chain if self.start else ())]


class Uncertainty(Record):
    """How uncertain a drop is that is a mean over samples."""

    n_samples: int
    n_values: int  # the samples, or the parts of the data, that the error was estimated from
    error: float = 0.0  # the drop's standard error
    worst: float = 0.0  # the drop if all samples fared as badly as one may


class Comparison(Record):
    """A model's score beside the source's, on the same samples."""

    score: float  # in percent, or in the units of the user's metric
    drop: float
    # Where each answer is right or wrong: the samples in all, and those that were lost and gained.
    counts: tuple[int, int, int] | None = None
    spread: Uncertainty | None = None  # for a cosine, or the user's metric

    @property
    def n_samples(self) -> int | None:
        """Return the number of samples, or None if the drop has no margin."""
        return self.counts[0] if self.counts else self.spread.n_samples if self.spread else None

    def limit(self, risk: float) -> float:
        """Return the limit that the drop on new data exceeds only with this chance."""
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

    def scaled_to(self, n_samples: int) -> Self:
        """Return what that many samples of the same kind are expected to show."""
        ratio = n_samples / (self.n_samples or n_samples)
        counts = self.counts and tuple(round(ratio * count) for count in self.counts)
        spread = self.spread and Uncertainty(
            n_samples=n_samples,
            n_values=n_samples,
            error=self.spread.error / ratio**0.5,
            worst=self.spread.worst,
        )
        return self.model_copy(update={"counts": counts, "spread": spread})


class Measurement(Record):
    """The score, the size and the speed of a candidate's file."""

    run: str
    description: str
    comparison: Comparison  # on the validation data
    # What the training samples that were set aside lead one to expect of `comparison`.
    forecast: Comparison | None = None
    n_bytes: int
    speedup: float | None = None  # over the source; None if time is not the goal
    rate: float | None = None  # the retraining's peak learning rate
    step_seconds: float | None = None  # of the retraining
    steps: list[tuple[str, dict[str, Any]]] = []  # the name and the flags of each of its runs

    @property
    def runs(self) -> list[tuple[str, dict[str, Any]]]:
        """A search of the last release has stored only the name of the last run."""
        return self.steps or [(self.run, {})]


class Trial(Record):
    """A candidate and what came of it: a measurement, or a failure."""

    candidate: Candidate
    seconds: float
    measured: Measurement | None = None
    failure: str | None = None
    risk: float | None = None  # at which it was tested against the bound, if it was a finalist
    has_passed: bool = False

    def with_speedup(self, speedup: float) -> Self:
        assert self.measured
        return self.model_copy(
            update={"measured": self.measured.model_copy(update={"speedup": speedup})}
        )

    def blinded(self) -> Self:
        """Hide the outcome of the test, and put the forecast in place of the validation score."""
        measured = self.measured
        if measured and measured.forecast:
            measured = measured.model_copy(update={"comparison": measured.forecast})
        return self.model_copy(update={"measured": measured, "has_passed": False})


class History(Record):
    """What a search has to remember beside its runs."""

    model_config = ConfigDict(frozen=False, extra="forbid")

    seconds: float = 0.0  # over all calls
    trials: list[Trial] = []
    pending: Candidate | None = None  # begun, and not measured
    pending_seconds: float = 0.0
    training_speed: TrainingSpeed | Literal[False] | None = None  # False if it cannot be trained
    outcomes: list[bool] = []  # whether each finalist passed, also those whose runs are gone
    written: list[str] = []  # hashes of the files that this search may replace
    tested: dict[str, tuple[Comparison, Comparison]] = {}  # by run: the source's score, and its own
    report: dict[str, Any] | None = None  # once the search has ended

    def plain_int8(self) -> Trial | None:
        alone = (t for t in self.trials if t.measured and not t.candidate.method.pattern)
        return next((trial for trial in alone if trial.candidate.method.bits in (7, 8)), None)

    def blinded_trials(self) -> list[Trial]:
        return [trial.blinded() for trial in self.trials]

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None or not path.exists():
            return cls()
        try:
            history = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{path} is damaged, or from a later prunelab. Delete it to search anew."
            ) from None
        if (report := history.report) and "outcomes" not in history.model_fields_set:
            # It was made before searches had finalists, so its winner stays but claims nothing.
            if report["max_drop"]:
                report["notes"].append(EARLIER_RULE)
                for claim in (report, *report["candidates"]):
                    claim["is_met"] = False
            history.trials = [
                trial.model_copy(update={"has_passed": entry.get("is_winner", False)})
                for trial, entry in zip(history.trials, report["candidates"], strict=True)
            ]
        return history

    def write(self, path: Path | None) -> None:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, self.model_dump_json(indent=2))
