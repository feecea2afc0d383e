"""How often `compress` ends with a winner that exceeds its bound, in a simulated worst case.

The search, its history, its finalists and its limits are the real ones. Only the candidates are
made up: each loses just over the bound on new data, independently of the others, and each is
smaller than the last.
"""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from experiments.common import run_program
from runners.compress.choose import PLANNED_RISK, Target
from runners.compress.search import Search
from runners.compress.settings import CompressSettings
from runners.compress.trials import POINTS, Candidate, Comparison, Measurement, Trial
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

BOUND, TRUE_DROP = 1.0, 1.001
SOURCE_BYTES = 10**6


@dataclass(frozen=True)
class Scenario:
    n_samples: int
    n_candidates: int  # that exceed the bound
    gained: float = 0.0  # the share of the samples that a candidate turns right
    forecast: float = 0.0  # the drop that the steering data shows; at 0, every one is a finalist
    n_harmless: int = 0  # candidates that come first, pass, and hand on their risk
    n_calls: int = 1  # each ends the search, and the next resumes it with more time


COLUMNS: dict[str, dict[str, Any]] = {
    "All are finalists": {},
    "Three harmless ones first": {"gained": 0.01, "n_harmless": 3},
    "Resumed twice": {"gained": 0.003, "forecast": 0.3, "n_harmless": 1, "n_calls": 3},
}


class SimulatedSearch(Search):
    def __init__(
        self, scenario: Scenario, call: int, store: Path, draws: np.random.Generator
    ) -> None:
        self.scenario, self.draws = scenario, draws
        self.n_planned = scenario.n_harmless - (-scenario.n_candidates * call // scenario.n_calls)
        source = self._comparison(0, 0)
        kept_in = SimpleNamespace(
            path=store,
            is_stored=scenario.n_calls > 1,
            locked=lambda _: nullcontext(),
            run=lambda _: SimpleNamespace(finished=True),
        )
        settings = CompressSettings.create({"time_budget": 1000 * call})
        maker: Any = SimpleNamespace(
            settings=settings, job=SimpleNamespace(store=kept_in), source=None
        )
        target = Target("size", SOURCE_BYTES, BOUND, least_limit=source.limit(PLANNED_RISK))
        scoring: Any = SimpleNamespace(target=target, source=source, closing_seconds=0)
        super().__init__(maker, scoring, time.monotonic(), force=False)

    def _file_name(self) -> str:
        return "search.json"

    def _comparison(self, n_lost: int, n_gained: int) -> Comparison:
        n = self.scenario.n_samples
        drop = POINTS * (n_lost - n_gained) / n
        return Comparison(score=0, drop=drop, counts=(n, n_lost, n_gained))

    def _propose(self) -> Candidate | None:
        number = len(self.history.trials)
        return Candidate(kept=0.9 ** (number + 1)) if number < self.n_planned else None

    def _outcome_of(self, candidate: Candidate) -> dict[str, Any]:
        scenario, is_over = self.scenario, len(self.history.trials) >= self.scenario.n_harmless
        lost = scenario.gained + TRUE_DROP / POINTS
        counts = self.draws.multinomial(scenario.n_samples, [lost, scenario.gained, 0])[:2]
        measured = Measurement(
            run="",
            description="over" if is_over else "harmless",
            comparison=self._comparison(*(counts * is_over).tolist()),
            forecast=self._comparison(
                round(is_over * scenario.forecast / POINTS * scenario.n_samples), 0
            ),
            n_bytes=round(candidate.kept * SOURCE_BYTES),
        )
        return {"measured": measured}

    def _artifact(self, trial: Trial) -> Any:
        return None

    def _conclude(self) -> Any:
        self.history.report = {"time_budget": self.settings.time_budget, "seconds": 1}
        return self.target.winner(self.history.trials)


def share_of_bad_winners(scenario: Scenario, n_searches: int, seed: int) -> float:
    """A search counts if any of its calls ends with a winner that exceeds the bound."""
    draws, n_bad = np.random.default_rng([seed, scenario.n_samples, scenario.n_candidates]), 0
    for _ in range(n_searches):
        with tempfile.TemporaryDirectory() as store:
            calls = range(1, scenario.n_calls + 1)
            winners: list[Any] = [
                SimulatedSearch(scenario, n, Path(store), draws).run() for n in calls
            ]
        n_bad += any(winner and winner.measured.description == "over" for winner in winners)
    return n_bad / n_searches


def rows(options: Any) -> Iterator[list[str]]:
    for sizes in itertools.product(options.n_samples, options.n_candidates):
        scenarios = (Scenario(*sizes, **COLUMNS[column]) for column in options.columns)
        shares = [
            share_of_bad_winners(scenario, options.n_searches, options.seed)
            for scenario in scenarios
        ]
        yield [*map(str, sizes), *(f"{share:.1%}" for share in shares)]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/compression/risk.sh", __doc__)
    parser.add_argument("--n_searches", type=int, default=1000, help="For each cell.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--n_samples", type=int, nargs="+", default=[700, 2000, 5000])
    parser.add_argument("--n_candidates", type=int, nargs="+", default=[1, 3, 10, 30])
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    options = parser.parse_args(arguments)
    Table(("Samples", "Candidates", *options.columns), rows(options)).print_markdown()


if __name__ == "__main__":
    run_program(main)
