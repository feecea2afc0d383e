"""Proposing the next candidate, from the trials so far and the time that is left.

Quantization comes first, alone, which shows whether it helps on this processor. Then each method is
tried in one shot, and the most promising one is refined, first in one shot and then with
retraining. Under a bound the trials are blinded: they hold forecasts, not validation scores.

A method's drop is close to a power of the odds (1 - kept) / kept, so its few trials predict the
drop at other shares. The logarithm of those odds is called the strength here.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from models.export.registry import PRUNELAB
from runners.compress.choose import PLANNED_RISK, Target
from runners.compress.settings import BITS, CHANNELS, LATENCY, SIZE, SPARSITY
from runners.compress.trials import (
    CHANNEL,
    UNSTRUCTURED,
    Candidate,
    Measurement,
    Method,
    TrainingSpeed,
    Trial,
)
from strategies.pruning.options import BLOCK4
from strategies.pruning.rate_search import steps_per_trial

USEFUL_BITS = 0.9  # the most that quantizing alone may leave of the cost
SHARE_FOR_BITS = 0.6  # of the bound, which fewer than 8 bits may use up
FIRST_KEPT = {CHANNEL: 0.6, LATENCY: 0.5, SIZE: 0.3}
ONE_SHOT_SHARE = 0.35  # of the time
MOST_ONE_SHOTS, MOST_FAILURES = 4, 2  # for one method
RECOVERY = 3.0  # retraining is first guessed to divide the drop by this
# A forecast may be off, so a safe share of the bound is aimed at first, and then bolder ones.
SAFE_AIM, BOLDER_AIMS, NEAR_AIM = 0.75, (1.0, 1.5), 1.2
AIMED_COST = 0.97  # of `max_cost`, as a guess that is right would else pass only half the time
NEAR = 0.08  # in strength: two candidates that close count as one
LEAST_ADVANCE = 0.15  # in strength, of a retraining over the best candidate so far

N_RETRAININGS, MOST_RETRAININGS = 3, 8  # that share the time, and that may follow if some is left
LEAST_STEPS, WORTHWHILE_STEPS, MOST_EPOCHS = 30, 200, 60
# Muon's rate depends little on the model: after mild pruning, searches have found 0.001 to 0.01. So
# a short retraining does without a search for it.
USUAL_MUON_RATE, STEPS_FOR_A_SEARCH = 0.003, 500
SEARCH_FACTOR, LEAST_SEARCH_STEPS = 1.4, 80  # what a search for the rate adds to the steps
LEAST_RATE_TRIALS = 3
SAFETY = 0.85  # of its time that a retraining is planned to take

# A ResNet-20's drop in one shot grows with about this power of the odds. Retraining flattens it.
ONE_SHOT_POWER, RETRAINED_POWER = 1.5, 0.8
LEAST_POWER, MOST_POWER = 0.3, 3.0
LONGEST_STEP = 1.5  # in strength, beyond what was measured
FIXED_COST = 0.15  # beside a share of 1 that pruning can save: masks, norms and a call's overhead
LEAST_KEPT, MOST_KEPT = 0.002, 0.9
# Drops and costs are predicted at these kept shares, which fall, and so at rising strengths.
SHARES = 1 / (1 + np.geomspace(1 / MOST_KEPT - 1, 1 / LEAST_KEPT - 1, 400))
STRENGTHS = np.log(1 / SHARES - 1)


@dataclass(frozen=True)
class Proposer:
    target: Target
    runtime: str
    allowed: Sequence[str]  # what `--methods` names
    budget: float
    steps_per_epoch: int
    training_speed: Callable[[], TrainingSpeed | None]  # None if the model cannot be trained
    trials: Sequence[Trial]

    def next(self, time_left: Callable[[], float]) -> Candidate | None:
        seconds_left = time_left()
        if self.target.is_met_by_source:
            return None
        working = [method for method in self._pruning_methods() if self._measured(method)]
        is_early = seconds_left > (1 - ONE_SHOT_SHARE) * self.budget
        if candidate := self._quantizing(is_early):
            return candidate
        if (is_early or not working) and (candidate := self._first_of_a_method()):
            return candidate
        if not working:
            return None
        method = min(working, key=lambda method: self._guess(method, RECOVERY)[0])
        if retrained := [trial.candidate for trial in self.trials if trial.candidate.n_steps]:
            method = retrained[0].method
        elif is_early and (candidate := self._one_shot(method, seconds_left)):
            return candidate
        if self._overhead(method) < seconds_left:
            self.training_speed()  # measuring it takes time of its own
        return self._retraining(method, time_left()) or self._one_shot(method, time_left())

    def _pruning_methods(self) -> list[Method]:
        """List the methods that prune, the likeliest first."""
        bits, found = self._useful_bits(), []
        if self.runtime == PRUNELAB and SPARSITY in self.allowed:
            if self.target.goal == SIZE:
                return self._with_and_without(UNSTRUCTURED, bits)
            found = [Method(pattern=UNSTRUCTURED)]
            found += [Method(pattern=BLOCK4, bits=bits)] if bits else []
        return found + (self._with_and_without(CHANNEL, bits) if CHANNELS in self.allowed else [])

    def _with_and_without(self, pattern: str, bits: int | None) -> list[Method]:
        """Try the pattern in floats too, unless the bits are known to cost little of a bound."""
        method = Method(pattern=pattern, bits=bits)
        if bits is None:
            return [method]
        ((_, alone),) = self._measured(Method(bits=bits))
        is_cheap = self._limit(alone) <= SHARE_FOR_BITS * (self.target.max_drop or 0)
        has_failed = self._trials_of(method) and not self._measured(method)
        return [method] if is_cheap and not has_failed else [method, Method(pattern=pattern)]

    def _useful_bits(self) -> int | None:
        """Return the fewest bits that save something, and leave most of the bound to pruning."""
        first, *_ = widths = self._bits_to_try
        alone = {bits: m for bits in widths for _, m in self._measured(Method(bits=bits))}
        if first not in alone or self.target.cost(alone[first]) > USEFUL_BITS:
            return None
        drops = {bits: self._limit(measured) for bits, measured in alone.items()}
        most = max(1.5 * drops[first], SHARE_FOR_BITS * (self.target.max_drop or 0))
        most = min(most, self.target.max_drop or math.inf)
        return min((bits for bits, drop in drops.items() if drop <= most), default=None)

    @property
    def _bits_to_try(self) -> tuple[int, ...]:
        """Only a compact file shrinks below 8 bits. On a processor without VNNI, where the file may
        run one day, ONNX Runtime's fast kernel could overflow on 8, and cannot on 7.
        """
        if self.runtime == PRUNELAB:
            return (8, 6, 5, 4) if self.target.goal == SIZE else (8,)
        return (7,) if self.target.goal == LATENCY else (8,)

    def _quantizing(self, is_early: bool) -> Candidate | None:
        """Propose fewer bits, as long as the last did little harm and nothing has been pruned."""
        tried = [t.candidate.method.bits for t in self.trials if not t.candidate.method.pattern]
        if BITS not in self.allowed or len(tried) == len(self._bits_to_try):
            return None
        is_open = is_early and len(tried) == len(self.trials)
        if tried and not (is_open and self._useful_bits() == tried[-1]):
            return None
        return Candidate(method=Method(bits=self._bits_to_try[len(tried)]))

    def _first_of_a_method(self) -> Candidate | None:
        for method in self._pruning_methods():
            tried = self._trials_of(method)
            is_open = len(tried) < MOST_FAILURES and not any(t.ends_method for t in tried)
            if is_open and not self._measured(method):
                kept = FIRST_KEPT[CHANNEL if method.pattern == CHANNEL else self.target.goal]
                return Candidate(method=method, kept=(1 + kept) / 2 if tried else kept)
        return None

    def _one_shot(self, method: Method, seconds_left: float) -> Candidate | None:
        earlier = [t.candidate.kept for t in self._trials_of(method) if not t.candidate.n_steps]
        kept = _rounded(self._guess(method, 1.0)[1])
        is_new = not any(_are_near(kept, other) for other in earlier)
        fits = len(earlier) < MOST_ONE_SHOTS and self._overhead(method) < seconds_left
        is_worthwhile = is_new and fits and self._may_win(method, kept)
        return Candidate(method=method, kept=kept) if is_worthwhile else None

    def _retraining(self, method: Method, seconds_left: float) -> Candidate | None:
        earlier = [trial.candidate for trial in self._trials_of(method) if trial.candidate.n_steps]
        rates = [measured.rate for c, measured in self._measured(method) if c.n_steps]
        if len(earlier) >= MOST_RETRAININGS or len(earlier) - len(rates) >= MOST_FAILURES:
            return None
        overhead = self._overhead(method)
        if overhead > seconds_left or not (speed := self.training_speed()):
            return None
        step_seconds, rate = self._step_seconds(method, speed), rates[0] if rates else None
        # Fewer share the time if each would be brief, or spend most of it on pruning and measuring.
        worthwhile = overhead + max(2 * overhead, WORTHWHILE_STEPS * step_seconds)
        n_sharing = max(1, min(N_RETRAININGS - len(earlier), int(seconds_left / worthwhile)))
        if self.target.max_cost is not None and rate:  # the share is known, and so is the rate
            n_sharing = 1
        steps = SAFETY * (seconds_left / n_sharing - overhead) / step_seconds
        if rate is None and speed.optimizer == "muon" and steps < STEPS_FOR_A_SEARCH:
            rate = USUAL_MUON_RATE
        if rate is None:
            steps = min(steps / SEARCH_FACTOR, steps - LEAST_SEARCH_STEPS)
        n_steps = min(int(steps), max(LEAST_STEPS, MOST_EPOCHS * self.steps_per_epoch))
        kept = _rounded(self._share_to_retrain(method))
        is_repeat = any(_are_near(kept, c.kept) and n_steps < 1.5 * c.n_steps for c in earlier)
        least = max(LEAST_STEPS, max((c.n_steps for c in earlier), default=0) / 3)
        if n_steps < least or is_repeat or not self._may_win(method, kept):
            return None
        return Candidate(
            method=method, kept=kept, n_steps=n_steps, optimizer=speed.optimizer, rate=rate
        )

    def _may_win(self, method: Method, kept: float) -> bool:
        best = self.target.best(self.trials)
        if self.target.max_cost is not None or not (best and best.measured):
            return True
        if best.candidate.method == method:  # the shares decide, since timings are noisy
            return kept < best.candidate.kept
        cost = np.interp(kept, SHARES[::-1], self._costs(method)[::-1])
        return bool(cost < self.target.cost(best.measured))

    def _costs(self, method: Method) -> np.ndarray:
        """Predict the cost at each of `SHARES`. Pruning nothing costs what the bits cost alone."""
        alone = self._measured(Method(bits=method.bits)) if method.bits else []
        costs = {c.kept: self.target.cost(m) for c, m in self._measured(method) + alone}
        known = sorted(costs)
        slopes = [costs[kept] / (kept + FIXED_COST) for kept in known]
        return np.asarray(np.interp(SHARES, known, slopes) * (SHARES + FIXED_COST))

    def _share_to_retrain(self, method: Method) -> float:
        kept = self._guess(method, RECOVERY, is_retrained=True)[1]
        passed = [c.kept for c, m in self._measured(method) if self.target.is_met(m)]
        if self.target.max_cost is not None or not passed:
            return kept
        advanced = 1 / (1 + math.exp(_strength(min(passed)) + LEAST_ADVANCE))
        return max(min(kept, max(LEAST_KEPT, advanced)), self._least_kept(method))

    def _guess(
        self, method: Method, recovery: float, is_retrained: bool = False
    ) -> tuple[tuple[float, float], float]:
        """Guess the share that just meets the target, if retraining divides the drop by `recovery`.

        Return a rank, which is lower for a more promising guess, and that share.
        """
        measured, max_cost = self._measured(method), self.target.max_cost
        retrained = {c.kept: self._limit(m) for c, m in measured if c.n_steps and is_retrained}
        one_shot = {c.kept: self._limit(m) / recovery for c, m in measured if not c.n_steps}
        drops = _drops(retrained or one_shot, RETRAINED_POWER if retrained else ONE_SHOT_POWER)
        costs, known = self._costs(method), [_strength(c.kept) for c, _ in measured]
        is_open = (min(known) - LONGEST_STEP < STRENGTHS) & (max(known) + LONGEST_STEP > STRENGTHS)
        is_open &= self._least_kept(method) <= SHARES
        is_open[0] |= not is_open.any()
        if max_cost is None:
            alike = [m for c, m in measured if bool(c.n_steps) == is_retrained]
            ranks = zip(np.maximum(drops - self._aimed_limit(alike), 0), costs, strict=True)
        else:
            ranks = zip(np.maximum(costs - AIMED_COST * max_cost, 0), drops, strict=True)
        return min(itertools.compress(zip(ranks, SHARES.tolist(), strict=True), is_open))

    def _aimed_limit(self, earlier: Sequence[Measurement]) -> float:
        """Choose the limit to aim at: one where no candidate has landed yet, so that the finalists
        range from safe to bold.
        """
        target, aim = self.target, SAFE_AIM
        assert target.max_drop
        used = [target.share_of_bound(measured) for measured in earlier]
        if any(share < 1 for share in used):
            free = [
                a for a in BOLDER_AIMS if not any(a / NEAR_AIM < u < a * NEAR_AIM for u in used)
            ]
            aim = (free or BOLDER_AIMS)[0]
        return target.least_limit + aim * (target.max_drop - target.least_limit)

    def _least_kept(self, method: Method) -> float:
        """Go only halfway to a share that failed, since that usually was out of reach."""
        least = min(candidate.kept for candidate, _ in self._measured(method))
        failed = [trial.candidate.kept for trial in self._trials_of(method) if trial.failure]
        return math.sqrt(least * max((kept for kept in failed if kept < least), default=0.0))

    def _limit(self, measured: Measurement) -> float:
        """Return the drop's upper limit, clipped so that it has a finite logarithm."""
        scale = self.target.max_drop or 1e-6
        return min(max(measured.comparison.limit(PLANNED_RISK), 0.05 * scale), 1e12 * scale)

    def _overhead(self, method: Method) -> float:
        """Return the seconds that pruning, quantizing and measuring take."""
        plain = [t for t in self._trials_of(method) if t.measured and not t.candidate.n_steps]
        # The first one also pays for imports and for timing the layers.
        return max(trial.seconds for trial in plain[-2:])

    def _step_seconds(self, method: Method, speed: TrainingSpeed) -> float:
        done = [t for t in self._trials_of(method) if t.measured and t.candidate.n_steps]
        if not done:
            return speed.step_seconds
        n_steps = done[-1].candidate.n_steps
        if done[-1].candidate.rate is None:
            n_steps += LEAST_RATE_TRIALS * steps_per_trial(n_steps)
        return max(speed.step_seconds / 3, (done[-1].seconds - self._overhead(method)) / n_steps)

    def _trials_of(self, method: Method) -> list[Trial]:
        return [trial for trial in self.trials if trial.candidate.method == method]

    def _measured(self, method: Method) -> list[tuple[Candidate, Measurement]]:
        return [(t.candidate, t.measured) for t in self._trials_of(method) if t.measured]


def _drops(by_share: Mapping[float, float], usual_power: float) -> np.ndarray:
    """Predict the drop at each of `SHARES`, from positive ones. Noise may not make it fall."""
    by_strength = {_strength(kept): math.log(drop) for kept, drop in by_share.items()}
    known = sorted(by_strength)
    logs = np.maximum.accumulate([by_strength[strength] for strength in known])
    powers = np.clip(np.diff(logs) / np.diff(known), LEAST_POWER, MOST_POWER)
    # Where the drop has been flat it was mostly the margin, which says little of what comes next.
    first, last = (powers[0], max(powers[-1], usual_power)) if len(powers) else [usual_power] * 2
    below, above = np.minimum(STRENGTHS - known[0], 0), np.maximum(STRENGTHS - known[-1], 0)
    return np.asarray(np.exp(np.interp(STRENGTHS, known, logs) + (first * below + last * above)))


def _strength(kept: float) -> float:
    return math.log(1 / kept - 1)


def _rounded(kept: float) -> float:
    return float(f"{kept:.3g}")


def _are_near(kept: float, other: float) -> bool:
    return abs(_strength(kept) - _strength(other)) < NEAR
