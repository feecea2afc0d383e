"""How often `compress` ends with a winner that exceeds its bound, in a simulated worst case.

The search, its ledger, its finalists and its limits are the real ones. Only the candidates are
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
from runners.compress.aims import PLANNED_RISK, Aim
from runners.compress.candidates import POINTS, Candidate, Comparison, Measured
from runners.compress.search import Search
from runners.compress.settings import CompressSettings
from utilities.settings.flags import Parser
from utilities.terminal.tables import Table

BOUND, TRUE_DROP = 1.0, 1.001
SOURCE_BYTES = 10**6


@dataclass(frozen=True)
class World:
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
    def __init__(self, world: World, call: int, store: Path, draws: np.random.Generator) -> None:
        self.world, self.draws = world, draws
        self.n_planned = world.n_harmless - (-world.n_candidates * call // world.n_calls)
        source = self._comparison(0, 0)
        setup: Any = SimpleNamespace(
            settings=CompressSettings.create({"time_budget": 1000 * call}),
            aim=Aim("size", SOURCE_BYTES, BOUND, least_limit=source.limit(PLANNED_RISK)),
            store=SimpleNamespace(
                path=store,
                is_stored=world.n_calls > 1,
                locked=lambda _: nullcontext(),
                run=lambda _: SimpleNamespace(finished=True),
            ),
            name="search",
            closing_seconds=0,
            judge=SimpleNamespace(source=source),
        )
        super().__init__(setup, time.monotonic(), force=False)

    def _comparison(self, n_lost: int, n_gained: int) -> Comparison:
        n = self.world.n_samples
        drop = POINTS * (n_lost - n_gained) / n
        return Comparison(score=0, drop=drop, counts=(n, n_lost, n_gained))

    def _next(self) -> Candidate | None:
        number = len(self.ledger.findings)
        return Candidate(kept=0.9 ** (number + 1)) if number < self.n_planned else None

    def _outcome_of(self, candidate: Candidate) -> dict[str, Any]:
        world, is_over = self.world, len(self.ledger.findings) >= self.world.n_harmless
        lost = world.gained + TRUE_DROP / POINTS
        counts = self.draws.multinomial(world.n_samples, [lost, world.gained, 0])[:2]
        measured = Measured(
            run="",
            description="over" if is_over else "harmless",
            comparison=self._comparison(*(counts * is_over).tolist()),
            forecast=self._comparison(
                round(is_over * world.forecast / POINTS * world.n_samples), 0
            ),
            n_bytes=round(candidate.kept * SOURCE_BYTES),
        )
        return {"measured": measured}

    def _made(self, candidate: Candidate) -> Any:
        return None, None

    def _conclude(self) -> Any:
        self.ledger.report = {"time_budget": self.settings.time_budget, "seconds": 1}
        return self.aim.winner(self.ledger.findings)


def share_of_bad_winners(world: World, n_searches: int, seed: int) -> float:
    """A search counts if any of its calls ends with a winner that exceeds the bound."""
    draws, n_bad = np.random.default_rng([seed, world.n_samples, world.n_candidates]), 0
    for _ in range(n_searches):
        with tempfile.TemporaryDirectory() as store:
            calls = range(1, world.n_calls + 1)
            winners: list[Any] = [
                SimulatedSearch(world, n, Path(store), draws).run() for n in calls
            ]
        n_bad += any(winner and winner.measured.description == "over" for winner in winners)
    return n_bad / n_searches


def rows(options: Any) -> Iterator[list[str]]:
    for sizes in itertools.product(options.n_samples, options.n_candidates):
        worlds = (World(*sizes, **COLUMNS[column]) for column in options.columns)
        shares = [share_of_bad_winners(world, options.n_searches, options.seed) for world in worlds]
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
