"""Proposing the next candidate, from the trials so far and the time that is left.

Plain int8 comes first. Then each method prunes once in one shot, and the most promising one goes
into a training that prunes further and further: each retraining starts from an earlier candidate,
and is a candidate itself. Under a bound, the drops that it sees are forecasts from training samples
that were set aside, and never validation scores.

A method's drop is close to a power of the odds (1 - kept) / kept, so its few trials predict the
drop at other shares. The logarithm of those odds is called the strength here.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runners.compress.choose import PLANNED_RISK, Target
from runners.compress.settings import BITS, CHANNELS, LATENCY, SIZE, SPARSITY, USUAL_DROP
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

USEFUL_BITS = 0.9  # the most that quantizing alone may leave of the cost
SHARE_FOR_BITS = 0.6  # of the bound, which fewer than 8 bits may use up
FIRST_KEPT = {CHANNEL: 0.6, LATENCY: 0.35, SIZE: 0.3}
ONE_SHOT_SHARE = 0.3  # of the time
MOST_ONE_SHOTS, MOST_FAILURES = 4, 2  # for one method
RECOVERY = 3.0  # retraining is first guessed to divide the drop by this
# The retrainings aim at these shares of the bound, one after the other. A model usually knows its
# training samples, and so loses more on them than on new ones. Only a cosine is forecast well.
AIMS, AIMS_OF_A_COSINE, SAFE_AIM = (0.45, 0.75, 1.15, 1.7, 2.5), (0.6, 0.8, 0.9, 0.97), 0.75
NEAR_AIM = 0.2  # A candidate that comes this close to an aim beyond the bound has reached it.
AIMED_COST = 0.97  # of `max_cost`, as a guess that is right would else pass only half the time
NEAR = 0.08  # in strength: two candidates that close count as one
LEAST_ADVANCE = 0.15  # in strength, of a retraining over the best candidate so far

MOST_RETRAININGS = 8
LEAST_STEPS, WORTHWHILE_STEPS, MOST_EPOCHS = 30, 150, 30
STEPS_FOR_A_SEARCH, SEARCH_FACTOR = 1500, 1.4  # A search for the rate adds that much to the steps.
SAFETY = 0.8  # of its time that a retraining is planned to take, since one that is cut off is lost
TEACHERS_COST = 1 / 3  # of a step of the source

# A ResNet-20's drop in one shot grows with about this power of the odds. Retraining flattens it.
ONE_SHOT_POWER, RETRAINED_POWER = 1.5, 0.9
LEAST_POWER, MOST_POWER = 0.3, 3.0
LONGEST_STEP = 1.0  # in strength, beyond what was measured
FIXED_COST = 0.15  # beside a share of 1 that pruning can save: masks, norms and a call's overhead
LEAST_KEPT, MOST_KEPT = 0.002, 0.9
# Drops and costs are predicted at these kept shares, which fall, and so at rising strengths.
SHARES = 1 / (1 + np.geomspace(1 / MOST_KEPT - 1, 1 / LEAST_KEPT - 1, 400))
STRENGTHS = np.log(1 / SHARES - 1)


@dataclass(frozen=True)
class Proposer:
    target: Target
    format: str
    allowed: Sequence[str]  # what `--methods` names
    budget: float
    steps_per_epoch: int
    training_speed: Callable[[], TrainingSpeed | None]  # None if the model cannot be trained
    trials: Sequence[Trial]
    aims: Sequence[float] = AIMS
    has_static_ranges: bool = True  # Only then can the kernels run blocks of 8 bits.

    def next(self, time_left: Callable[[], float]) -> Candidate | None:
        seconds_left = time_left()
        if self.target.is_met_by_source:
            return None
        working = [method for method in self._pruning_methods() if self._measured(method)]
        is_early = seconds_left > (1 - ONE_SHOT_SHARE) * self.budget
        if candidate := self._quantizing(is_early):
            return candidate
        # Zeros are what a sparse file is for, so they are tried even if the time is short.
        is_due = is_early or not working or all(m.pattern == CHANNEL for m in working)
        if is_due and (candidate := self._first_of_a_method(seconds_left)):
            return candidate
        if not working:
            return None
        # A cost has to be reached, in however many steps, so all methods are compared there.
        reach = LONGEST_STEP if self.target.max_drop else math.inf
        method = min(working, key=lambda m: self._guess(m, SAFE_AIM, RECOVERY, reach=reach)[0])
        if retrained := [trial.candidate for trial in self.trials if trial.candidate.n_steps]:
            method = retrained[0].method
        if self._overhead(method) < seconds_left:
            self.training_speed()  # measuring it takes time of its own
        return self._retraining(method, time_left()) or self._one_shot(method, time_left())

    def _pruning_methods(self) -> list[Method]:
        """List the methods that prune, in the order in which they are tried."""
        bits = self._useful_bits()
        narrowing = self._with_and_without(CHANNEL, bits) if CHANNELS in self.allowed else []
        if self.format == "onnx" or SPARSITY not in self.allowed:
            return narrowing
        if self.target.goal == SIZE:
            return self._with_and_without(UNSTRUCTURED, bits)
        sparse = [Method(pattern=UNSTRUCTURED, base=self._base())]
        blocks = [self._method(bits, BLOCK4)] if bits and self.has_static_ranges else []
        return narrowing[:1] + sparse + blocks + narrowing[1:]

    def _base(self) -> Candidate | None:
        """Choose the narrowed model that gets the zeros: one whose loss a retraining makes up."""
        for trial in self.trials:
            if trial.candidate.method.pattern == UNSTRUCTURED:
                return trial.candidate.method.base
        narrowed = [t for t in self.trials if t.candidate.method.pattern == CHANNEL and t.measured]
        best = self.target.max_drop and self.target.best(narrowed)
        return best.candidate if best else None

    def _with_and_without(self, pattern: str, bits: int | None) -> list[Method]:
        """Try the pattern in floats too, unless the bits are known to cost little of a bound."""
        method = self._method(bits, pattern)
        if bits is None:
            return [method]
        ((_, alone),) = self._measured(self._method(bits))
        is_cheap = self.target.max_drop and self.target.share_of_bound(alone) <= SAFE_AIM
        has_failed = self._trials_of(method) and not self._measured(method)
        return [method] if is_cheap and not has_failed else [method, Method(pattern=pattern)]

    def _useful_bits(self) -> int | None:
        """Return the fewest bits that save something, and leave most of the bound to pruning."""
        first, *_ = widths = self._bits_to_try
        alone = {bits: m for bits in widths for _, m in self._measured(self._method(bits))}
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
        if self.format == "compact":
            return (8, 6, 5, 4) if self.target.goal == SIZE else (8,)
        return (7,) if self.target.goal == LATENCY else (8,)

    def _quantizing(self, is_early: bool) -> Candidate | None:
        """Propose fewer bits, as long as the last did little harm and nothing has been pruned."""
        methods, (first, *_) = [trial.candidate.method for trial in self.trials], self._bits_to_try
        plain = methods == [Method(bits=first)] and self.trials[0].measured
        if plain and plain.comparison.drop > SHARE_FOR_BITS * (self.target.max_drop or USUAL_DROP):
            return Candidate(method=Method(bits=first, is_repaired=True))
        tried = list(dict.fromkeys(method.bits for method in methods if not method.pattern))
        if BITS not in self.allowed or len(tried) >= len(self._bits_to_try):
            return None
        is_open = is_early and not any(method.pattern for method in methods)
        if tried and not (is_open and self._useful_bits() == tried[-1]):
            return None
        return Candidate(method=self._method(self._bits_to_try[len(tried)]))

    def _method(self, bits: int | None, pattern: str | None = None) -> Method:
        """Ask for repairs if they have helped the source's own int8."""
        ways = (Method(bits=self._bits_to_try[0], is_repaired=is_on) for is_on in (False, True))
        drops = [found.comparison.drop for way in ways for _, found in self._measured(way)]
        helps = len(drops) == 2 and drops[1] < drops[0]
        return Method(pattern=pattern, bits=bits, is_repaired=helps and bits is not None)

    def _first_of_a_method(self, seconds_left: float) -> Candidate | None:
        for method in self._pruning_methods():
            tried = self._trials_of(method)
            if len(tried) < MOST_FAILURES and not self._measured(method):
                kept = FIRST_KEPT[CHANNEL if method.pattern == CHANNEL else self.target.goal]
                return Candidate(method=method, kept=(1 + kept) / 2 if tried else kept)
            # Narrowing that has cost little goes on, since that makes all later work cheaper.
            is_cheap = self.target.max_drop and self.target.best(tried[-1:])
            if method.pattern == CHANNEL and is_cheap and tried[-1] is self.trials[-1]:
                is_early = seconds_left > (1 - ONE_SHOT_SHARE / 2) * self.budget
                if is_early and (candidate := self._one_shot(method, seconds_left)):
                    return candidate
        return None

    def _one_shot(self, method: Method, seconds_left: float) -> Candidate | None:
        earlier = [t.candidate.kept for t in self._trials_of(method) if not t.candidate.n_steps]
        kept = _rounded(self._guess(method, SAFE_AIM)[1])
        is_new = not any(_are_near(kept, other) for other in earlier)
        fits = len(earlier) < MOST_ONE_SHOTS and self._overhead(method) < seconds_left
        is_worthwhile = is_new and fits and self._may_win(method, kept)
        return Candidate(method=method, kept=kept) if is_worthwhile else None

    def _retraining(self, method: Method, seconds_left: float) -> Candidate | None:
        n_earlier = sum(bool(trial.candidate.n_steps) for trial in self._trials_of(method))
        done = [(c, measured) for c, measured in self._measured(method) if c.n_steps]
        if n_earlier >= MOST_RETRAININGS or n_earlier - len(done) >= MOST_FAILURES:
            return None
        overhead = self._overhead(method)
        if overhead > seconds_left or not (speed := self.training_speed()):
            return None
        last = done[-1][1] if done else None
        step_seconds = (last and last.step_seconds) or speed.step_seconds
        # Fewer share the time if each would be brief, or spend most of it on pruning and measuring.
        worthwhile = overhead + max(2 * overhead, WORTHWHILE_STEPS * step_seconds)
        n_planned = len(self.aims) if self.target.max_drop else 2
        n_left = max(1, min(n_planned - len(done), int(seconds_left / worthwhile)))
        kept = self._share_to_retrain(method, self._aim(done, n_left))
        if done and method.pattern == CHANNEL:  # A wider model's steps take longer.
            step_seconds *= max(1, (kept + TEACHERS_COST) / (done[-1][0].kept + TEACHERS_COST))
        steps = (SAFETY * seconds_left / n_left - overhead) / step_seconds
        most = max(LEAST_STEPS, MOST_EPOCHS * self.steps_per_epoch)
        rate: float | None = (last and last.rate) or speed.rate
        if steps / SEARCH_FACTOR >= min(STEPS_FOR_A_SEARCH, 2 * most):
            steps, rate = steps / SEARCH_FACTOR, None
        if steps < LEAST_STEPS or not self._may_win(method, kept):
            return None
        # It goes on from the smallest candidate that is no smaller, and the latest of those.
        larger = (c for c, m in reversed(self._measured(method)) if c.kept >= kept and m.steps)
        return Candidate(
            method=method,
            kept=kept,
            n_steps=min(int(steps), most),
            optimizer=speed.optimizer,
            rate=rate,
            start=min(larger, key=lambda c: (not c.n_steps, c.kept), default=None),
        )

    def _aim(self, done: Sequence[tuple[Candidate, Measurement]], n_left: int) -> float:
        """Choose a share of the bound. Of the shares that no retraining has reached, those nearest
        to the bound are taken, from safe to bold.
        """
        if not self.target.max_drop:
            return SAFE_AIM
        shares = [self.target.share_of_bound(measured) for _, measured in done]
        safest = max((share for share in shares if share <= 1), default=None)
        bolder = [share for share in shares if share > 1]
        left = [
            aim
            for aim in self.aims
            if aim > (safest or 0)
            and all(abs(share / aim - 1) > NEAR_AIM or aim < 1 for share in bolder)
        ]
        aim = min(sorted(left, key=lambda aim: abs(math.log(aim)))[:n_left], default=1.0)
        return min(aim, SAFE_AIM) if safest is None else aim

    def _share_to_retrain(self, method: Method, aim: float) -> float:
        kept = self._guess(method, aim, RECOVERY, is_retrained=True)[1]
        passed = [c.kept for c, m in self._measured(method) if self.target.is_met(m)]
        if self.target.max_drop and passed:
            advanced = 1 / (1 + math.exp(_strength(min(passed)) + LEAST_ADVANCE))
            kept = max(min(kept, max(LEAST_KEPT, advanced)), self._least_kept(method))
        # A share that is nearly an earlier one's trains that candidate further.
        same = (c.kept for c, _ in self._measured(method) if 0 < kept - c.kept < NEAR * kept / 2)
        return max(same, default=_rounded(kept))

    def _may_win(self, method: Method, kept: float) -> bool:
        best = self.target.best(self.trials)
        if self.target.max_cost is not None or not (best and best.measured):
            return True
        if best.candidate.method == method:  # the shares decide, since timings are noisy
            return kept < best.candidate.kept
        # The later retrainings go further than this one.
        cost = np.interp(kept / 2, SHARES[::-1], self._costs(method)[::-1])
        return bool(cost < self.target.cost(best.measured))

    def _costs(self, method: Method) -> np.ndarray:
        """Predict the cost at each of `SHARES`. Pruning nothing costs what the bits cost alone."""
        alone = self._measured(self._method(method.bits)) if method.bits else []
        costs = {c.kept: self.target.cost(m) for c, m in self._measured(method) + alone}
        known = sorted(costs)
        slopes = [costs[kept] / (kept + FIXED_COST) for kept in known]
        return np.asarray(np.interp(SHARES, known, slopes) * (SHARES + FIXED_COST))

    def _guess(
        self,
        method: Method,
        aim: float,
        recovery: float = 1.0,
        is_retrained: bool = False,
        reach: float = LONGEST_STEP,
    ) -> tuple[tuple[float, float], float]:
        """Guess the share that just meets the target, or that uses `aim` of a bound's room, if
        retraining divides the drop by `recovery`.

        Return a rank, which is lower for a more promising guess, and that share.
        """
        target, measured = self.target, self._measured(method)
        retrained = {c.kept: self._excess(m) for c, m in measured if c.n_steps and is_retrained}
        one_shot = {c.kept: self._excess(m) / recovery for c, m in measured if not c.n_steps}
        drops = _drops(retrained or one_shot, RETRAINED_POWER if retrained else ONE_SHOT_POWER)
        if retrained:  # Retraining should lose no more than a milder candidate did without it.
            milder = {c.kept: self._excess(m) for c, m in measured if c.kept > max(retrained)}
            drops = np.minimum(drops, _drops(retrained | milder, RETRAINED_POWER))
        costs, known = self._costs(method), [_strength(c.kept) for c, _ in measured]
        is_open = (min(known) - reach < STRENGTHS) & (max(known) + reach > STRENGTHS)
        is_open &= self._least_kept(method) <= SHARES
        is_open[0] |= not is_open.any()
        if target.max_drop:
            room = aim * (target.max_drop - target.least_limit)
            ranks = zip(np.maximum(drops - room, 0), costs, strict=True)
        else:
            excess = np.maximum(costs - AIMED_COST * (target.max_cost or 1), 0)
            ranks = zip(excess, drops, strict=True)
        return min(itertools.compress(zip(ranks, SHARES.tolist(), strict=True), is_open))

    def _least_kept(self, method: Method) -> float:
        """Go only halfway to a share that failed, since that usually was out of reach."""
        least = min(candidate.kept for candidate, _ in self._measured(method))
        failed = [trial.candidate.kept for trial in self._trials_of(method) if trial.failure]
        return math.sqrt(least * max((kept for kept in failed if kept < least), default=0.0))

    def _limit(self, measured: Measurement) -> float:
        return measured.comparison.limit(PLANNED_RISK)

    def _excess(self, measured: Measurement) -> float:
        """Return the limit beyond the source's own margin, clipped to have a finite logarithm."""
        scale, excess = (
            self.target.max_drop or 1e-6,
            self._limit(measured) - self.target.least_limit,
        )
        return min(max(excess, 0.05 * scale), 1e12 * scale)

    def _overhead(self, method: Method) -> float:
        """Return the seconds that pruning, quantizing and measuring take."""
        seconds = [
            trial.seconds - trial.candidate.n_steps * (trial.measured.step_seconds or 0)
            for trial in self._trials_of(method)
            if trial.measured
        ]
        # A first trial also pays for imports, the teacher's answers or a search of the rate.
        return max(min(seconds[-2:]), 0)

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
