"""Confidence limits. A `risk` is the chance that the true value lies beyond one limit."""

import functools
import math
from collections.abc import Sequence

from scipy import optimize, special, stats

USUAL_RISK = 0.025  # on each side of a 95% interval


def share_interval(n_hits: int, n_samples: int) -> tuple[float, float]:
    """Return Wilson's 95% interval."""
    low, high = stats.binomtest(n_hits, n_samples).proportion_ci(method="wilson")
    return float(low), float(high)


@functools.lru_cache(4096)  # a search asks for the same limits again and again
def paired_limit(n_lost: int, n_gained: int, n_samples: int, risk: float) -> float:
    """Bound the drop in accuracy of a model that loses and gains this many of the same samples.

    This is Tango's score limit (Statistics in Medicine 17, 1998), which unlike the normal one holds
    when few answers change. Counts come in steps, so without the continuity correction of half a
    sample the true risk can be 1.07 times the stated one.
    """
    z, observed = -special.ndtri(risk), (n_lost - n_gained + 0.5) / n_samples

    def excess(drop: float) -> float:
        linear = (2 * n_samples - n_lost + n_gained) * drop - n_lost - n_gained
        root = math.sqrt(max(0, linear**2 + 8 * n_samples * n_gained * drop * (1 - drop)))
        gained = (root - linear) / (4 * n_samples)  # the likeliest share, under that drop
        variance = max(0, 2 * gained + drop * (1 - drop)) / n_samples
        return float(drop - observed - z * math.sqrt(variance))

    return 1.0 if n_lost == n_samples else float(optimize.brentq(excess, observed + 1e-12, 1))


def margin_of_mean(values: Sequence[float]) -> float:
    """Return Student's 95% margin for two or more independent values."""
    return float(stats.t.isf(USUAL_RISK, len(values) - 1) * stats.sem(values))


def skewed_margin(error: float, n_values: int, step: float, risk: float) -> float:
    """Return Student's upper margin, widened for a mean that rare samples raise by `step` each.

    `error` is the mean's standard error, from `n_values` independent values. If the true mean is
    higher by m because too few such samples were drawn, its variance is higher by m * step. So the
    margin solves m = t * sqrt(error^2 + m * step), which for rare events is Wilson's limit.
    """
    t = stats.t.isf(risk, n_values - 1)
    half = t**2 * step / 2
    return float(half + math.hypot(half, t * error))
