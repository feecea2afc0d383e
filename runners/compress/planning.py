"""What to try next: a function of the findings so far and of the time that is left.

The bits come first, alone, which shows whether they help on this processor. Then each route is
tried in one shot, and the most promising one is narrowed in on, first in one shot and then with
retraining. Under a bound, the findings are sealed: they hold forecasts, not validation figures.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from models.export.runtime_names import PRUNELAB
from runners.compress import curves
from runners.compress.aims import PLANNED_RISK, Aim
from runners.compress.candidates import Candidate, Finding, Measured, Pace, Route
from runners.compress.settings import BITS, CHANNELS, LATENCY, SIZE, SPARSITY
from strategies.pruning.options import BLOCK4
from strategies.pruning.rate_search import steps_per_trial

CHANNEL, UNSTRUCTURED = "channel", "unstructured"
USEFUL_BITS = 0.9  # the most that quantizing alone may leave of the cost
SHARE_FOR_BITS = 0.6  # of the bound, which fewer than 8 bits may use up
FIRST_KEPT = {CHANNEL: 0.6, LATENCY: 0.5, SIZE: 0.3}
ONE_SHOT_SHARE = 0.35  # of the time
MOST_ONE_SHOTS, MOST_FAILURES = 4, 2  # on one route
RECOVERY = 3.0  # retraining is first guessed to divide the drop by this
# Shares of the bound's room, for a safe candidate and then bolder ones: a forecast may be off.
SAFE_AIM, BOLDER_AIMS, NEAR_AIM = 0.75, (1.0, 1.5), 1.2
AIMED_COST = 0.97  # of a target, as a guess that is right would else pass only half the time
NEAR = 0.08  # in strength: two candidates that close are one
LEAST_ADVANCE = 0.15  # in strength, of a retraining over the best candidate so far

N_RETRAININGS, MOST_RETRAININGS = 3, 8  # that share the time, and that may follow if some is left
LEAST_STEPS, WORTHWHILE_STEPS, MOST_EPOCHS = 30, 200, 60
# Muon's rate depends little on the model: after mild pruning, searches have found 0.001 to 0.01. So
# a short retraining does without one.
USUAL_MUON_RATE, STEPS_FOR_A_SEARCH = 0.003, 500
SEARCH_FACTOR, LEAST_SEARCH_STEPS = 1.4, 80  # the steps with a search for the rate
LEAST_RATE_TRIALS = 3
SAFETY = 0.85  # of its time that a retraining is planned to take


class Guess(NamedTuple):
    badness: tuple[float, ...]  # lower is more promising
    kept: float


@dataclass(frozen=True)
class Planner:
    aim: Aim
    runtime: str
    methods: Sequence[str]
    budget: float
    steps_per_epoch: int
    pilot: Callable[[], Pace | None]  # None if the model cannot be trained
    findings: Sequence[Finding]

    def next(self, time_left: Callable[[], float]) -> Candidate | None:
        seconds_left = time_left()
        if (self.aim.max_cost or 0) >= 1:  # the source meets the target
            return None
        has_pruned = any(map(self._measured, self.routes()))
        is_early = seconds_left > (1 - ONE_SHOT_SHARE) * self.budget
        if candidate := self._next_bits(is_early):
            return candidate
        if (is_early or not has_pruned) and (candidate := self._first_of_a_route()):
            return candidate
        if not (routes := [route for route in self.routes() if self._measured(route)]):
            return None
        route = min(routes, key=lambda route: self._guess(route, RECOVERY).badness)
        if any(finding.candidate.n_steps for finding in self.findings):
            route = next(t.candidate.route for t in self.findings if t.candidate.n_steps)
        elif is_early and (candidate := self._one_shot(route, seconds_left)):
            return candidate
        if self._overhead(route) < seconds_left:
            self.pilot()  # which takes time of its own
        return self._retraining(route, time_left()) or self._one_shot(route, time_left())

    def routes(self) -> list[Route]:
        """Those that prune, the likeliest first."""
        bits, found = self.useful_bits(), []
        if self.runtime == PRUNELAB and SPARSITY in self.methods:
            if self.aim.goal == SIZE:
                return self._with_and_without(UNSTRUCTURED, bits)
            found = [Route(pattern=UNSTRUCTURED), *[Route(pattern=BLOCK4, bits=bits)] * bool(bits)]
        return found + (self._with_and_without(CHANNEL, bits) if CHANNELS in self.methods else [])

    def _with_and_without(self, pattern: str, bits: int | None) -> list[Route]:
        """Floats get a try too, unless the bits are known to cost little of a bound."""
        route = Route(pattern=pattern, bits=bits)
        if bits is None:
            return [route]
        ((_, alone),) = self._measured(Route(bits=bits))
        is_cheap = self._limit(alone) <= SHARE_FOR_BITS * (self.aim.max_drop or 0)
        has_failed = self._on(route) and not self._measured(route)
        return [route] if is_cheap and not has_failed else [route, Route(pattern=pattern)]

    def useful_bits(self) -> int | None:
        """The fewest bits that save something here, and leave most of the bound to pruning."""
        alone = {bits: m for bits in self._bits_to_try for _, m in self._measured(Route(bits=bits))}
        if (first := self._bits_to_try[0]) not in alone or self.aim.cost(
            alone[first]
        ) > USEFUL_BITS:
            return None
        drops = {bits: self._limit(measured) for bits, measured in alone.items()}
        most = max(1.5 * drops[first], SHARE_FOR_BITS * (self.aim.max_drop or 0))
        most = min(most, self.aim.max_drop or math.inf)
        return min((bits for bits, drop in drops.items() if drop <= most), default=None)

    @property
    def _bits_to_try(self) -> tuple[int, ...]:
        """Only a compact file shrinks below 8 bits. On a processor without VNNI, where the file may
        run one day, ONNX Runtime's fast kernel could overflow on 8, and cannot on 7.
        """
        if self.runtime == PRUNELAB:
            return (8, 6, 5, 4) if self.aim.goal == SIZE else (8,)
        return (7,) if self.aim.goal == LATENCY else (8,)

    def _next_bits(self, is_early: bool) -> Candidate | None:
        """Fewer, for as long as the last ones did little harm and nothing has been pruned."""
        tried = [t.candidate.route.bits for t in self.findings if not t.candidate.route.pattern]
        if BITS not in self.methods or len(tried) == len(self._bits_to_try):
            return None
        is_open = is_early and len(tried) == len(self.findings)
        if tried and not (is_open and self.useful_bits() == tried[-1]):
            return None
        return Candidate(route=Route(bits=self._bits_to_try[len(tried)]))

    def _first_of_a_route(self) -> Candidate | None:
        for route in self.routes():
            tried = self._on(route)
            is_open = len(tried) < MOST_FAILURES and not any(t.ends_route for t in tried)
            if is_open and not self._measured(route):
                kept = FIRST_KEPT[CHANNEL if route.pattern == CHANNEL else self.aim.goal]
                return Candidate(route=route, kept=(1 + kept) / 2 if tried else kept)
        return None

    def _one_shot(self, route: Route, seconds_left: float) -> Candidate | None:
        earlier = [
            finding.candidate.kept for finding in self._on(route) if not finding.candidate.n_steps
        ]
        kept = _rounded(self._guess(route, 1.0).kept)
        is_new = not any(_are_near(kept, other) for other in earlier)
        fits = len(earlier) < MOST_ONE_SHOTS and self._overhead(route) < seconds_left
        return (
            Candidate(route=route, kept=kept)
            if is_new and fits and self._may_win(route, kept)
            else None
        )

    def _retraining(self, route: Route, seconds_left: float) -> Candidate | None:
        earlier = [finding for finding in self._on(route) if finding.candidate.n_steps]
        n_failed = sum(finding.measured is None for finding in earlier)
        if len(earlier) >= MOST_RETRAININGS or n_failed >= MOST_FAILURES:
            return None
        overhead, rates = self._overhead(route), [t.measured.rate for t in earlier if t.measured]
        if overhead > seconds_left or not (pace := self.pilot()):
            return None
        step_seconds, rate = self._step_seconds(route, pace), rates[0] if rates else None
        # Fewer share the time if each would be brief, or spend most of it on pruning and measuring.
        worthwhile = overhead + max(2 * overhead, WORTHWHILE_STEPS * step_seconds)
        n_sharing = max(1, min(N_RETRAININGS - len(earlier), int(seconds_left / worthwhile)))
        if self.aim.max_cost is not None and rate:  # the share is known, and so is the rate
            n_sharing = 1
        steps = SAFETY * (seconds_left / n_sharing - overhead) / step_seconds
        if rate is None and pace.optimizer == "muon" and steps < STEPS_FOR_A_SEARCH:
            rate = USUAL_MUON_RATE
        if rate is None:
            steps = min(steps / SEARCH_FACTOR, steps - LEAST_SEARCH_STEPS)
        n_steps = min(int(steps), max(LEAST_STEPS, MOST_EPOCHS * self.steps_per_epoch))
        kept = _rounded(self._share_to_retrain(route))
        is_repeat = any(
            _are_near(kept, t.candidate.kept) and n_steps < 1.5 * t.candidate.n_steps
            for t in earlier
        )
        least = max(LEAST_STEPS, max((t.candidate.n_steps for t in earlier), default=0) / 3)
        if n_steps < least or is_repeat or not self._may_win(route, kept):
            return None
        return Candidate(
            route=route, kept=kept, n_steps=n_steps, optimizer=pace.optimizer, rate=rate
        )

    def _may_win(self, route: Route, kept: float) -> bool:
        best = self.aim.best(self.findings)
        if self.aim.max_cost is not None or not (best and best.measured):
            return True
        if best.candidate.route == route:  # a timing's noise may not hide that
            return kept < best.candidate.kept
        cost = np.interp(kept, curves.SHARES[::-1], self._costs(route)[::-1])
        return bool(cost < self.aim.cost(best.measured))

    def _costs(self, route: Route) -> np.ndarray:
        """At each of the curves' shares. Pruning nothing costs what the route's bits cost alone."""
        alone = self._measured(Route(bits=route.bits)) if route.bits else []
        return curves.costs([(a.kept, self.aim.cost(m)) for a, m in self._measured(route) + alone])

    def _share_to_retrain(self, route: Route) -> float:
        kept = self._guess(route, RECOVERY, is_retrained=True).kept
        passed = [a.kept for a, m in self._measured(route) if self.aim.is_met(m)]
        if self.aim.max_cost is not None or not passed:
            return kept
        advanced = curves.kept_at(curves.strength_of(min(passed)) + LEAST_ADVANCE)
        return max(min(kept, advanced), self._least_kept(route))

    def _guess(self, route: Route, recovery: float, is_retrained: bool = False) -> Guess:
        """The share that would just meet the aim, if retraining divides the drop by `recovery`."""
        measured = self._measured(route)
        retrained = [(a.kept, self._limit(m)) for a, m in measured if a.n_steps and is_retrained]
        one_shot = [(a.kept, self._limit(m) / recovery) for a, m in measured if not a.n_steps]
        power = curves.RETRAINED_POWER if retrained else curves.ONE_SHOT_POWER
        drops = curves.drops(retrained or one_shot, power)
        costs = self._costs(route)
        is_open = curves.within_reach([a.kept for a, _ in measured])
        is_open &= self._least_kept(route) <= curves.SHARES
        is_open[0] |= not is_open.any()
        if self.aim.max_cost is None:
            alike = [m for a, m in measured if bool(a.n_steps) == is_retrained]
            ranks = np.maximum(drops - self._aimed_limit(alike), 0), costs
        else:
            ranks = np.maximum(costs - AIMED_COST * self.aim.max_cost, 0), drops
        return min(
            Guess((miss, other), float(kept))
            for miss, other, kept, may in zip(*ranks, curves.SHARES, is_open, strict=True)
            if may
        )

    def _aimed_limit(self, earlier: Sequence[Measured]) -> float:
        """The finalists should range from safe to bold, so aim where none has landed yet."""
        assert self.aim.max_drop
        spent, share = [self.aim.spent(measured) for measured in earlier], SAFE_AIM
        if any(own < 1 for own in spent):
            free = (
                a for a in BOLDER_AIMS if not any(a / NEAR_AIM < s < a * NEAR_AIM for s in spent)
            )
            share = next(free, BOLDER_AIMS[0])
        return self.aim.least_limit + share * (self.aim.max_drop - self.aim.least_limit)

    def _least_kept(self, route: Route) -> float:
        """Halfway to a share that could not be made, which usually was out of reach."""
        least = min(candidate.kept for candidate, _ in self._measured(route))
        failed = [
            t.candidate.kept for t in self._on(route) if t.failure and t.candidate.kept < least
        ]
        return math.sqrt(least * max(failed, default=0.0))

    def _limit(self, measured: Measured) -> float:
        """The limit that a finalist would be judged by, within what a logarithm takes."""
        limit = measured.comparison.limit(PLANNED_RISK)
        scale = self.aim.max_drop or 1e-6
        return min(max(limit, 0.05 * scale), 1e12 * scale)

    def _overhead(self, route: Route) -> float:
        """The seconds of pruning, quantizing and measuring."""
        plain = [t.seconds for t in self._on(route) if t.measured and not t.candidate.n_steps]
        return max(plain[-2:])  # the first also pays for imports and for timing the layers

    def _step_seconds(self, route: Route, pace: Pace) -> float:
        done = [
            finding for finding in self._on(route) if finding.measured and finding.candidate.n_steps
        ]
        if not done:
            return pace.step_seconds
        last = done[-1].candidate
        n_steps = float(last.n_steps)
        if last.rate is None:
            n_steps += LEAST_RATE_TRIALS * steps_per_trial(last.n_steps)
        return max(pace.step_seconds / 3, (done[-1].seconds - self._overhead(route)) / n_steps)

    def _on(self, route: Route) -> list[Finding]:
        return [finding for finding in self.findings if finding.candidate.route == route]

    def _measured(self, route: Route) -> list[tuple[Candidate, Measured]]:
        return [
            (finding.candidate, finding.measured) for finding in self._on(route) if finding.measured
        ]


def _rounded(kept: float) -> float:
    return float(f"{kept:.3g}")


def _are_near(kept: float, other: float) -> bool:
    return abs(curves.strength_of(kept) - curves.strength_of(other)) < NEAR
