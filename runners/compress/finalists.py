"""Which candidates are tested against the bound, in what order, and at what risk.

This is Wiens's fallback procedure (Pharmaceutical Statistics 2, 2003), used as in Learn then Test
(Angelopoulos et al., arXiv 2110.01052). It keeps the total risk only if the validation data has no
say in which candidates are made or tested. So whatever chooses gets only sealed findings.
"""

import math
from collections.abc import Sequence

from runners.compress.aims import RISK, Aim, is_gain
from runners.compress.candidates import Finding

SAFE_SHARE = 0.5  # of the bound's room: a candidate that is forecast to use less is tested at once
MOST_AT_THE_END = 5


def risk_of_next(outcomes: Sequence[bool]) -> float:
    """Return a finalist's risk, given whether each earlier one has passed.

    The k-th has the share 1 / (k (k + 1)). These sum to 1, however often a search is resumed. One
    that passes hands all of its risk on to the next.
    """
    last_failure = max((k for k, has_passed in enumerate(outcomes, 1) if not has_passed), default=0)
    return RISK * (1 / (last_failure + 1) - 1 / (len(outcomes) + 2))


def finalists(aim: Aim, sealed: Sequence[Finding], is_at_end: bool) -> list[int]:
    """Return the positions of the findings to test now, the safest first.

    A failure uses up all the risk that was handed on. So while the search goes on, only a safe
    candidate is tested, which gives the user a file early. At the end come those nearest to the
    bound, on both sides of it, since the forecasts may be off in either direction.
    """
    if aim.max_drop is None:
        return []
    measured = {n: finding.measured for n, finding in enumerate(sealed) if finding.measured}
    costs = {n: cost for n, found in measured.items() if is_gain(cost := aim.cost(found))}
    spent = {n: aim.spent(measured[n]) for n in costs}
    tested = [n for n in costs if sealed[n].risk is not None]
    if is_at_end:
        chosen = [
            n
            for n in costs
            if n not in tested
            and not any(costs[m] < costs[n] and spent[m] < spent[n] for m in costs)
        ]
        chosen.sort(key=lambda n: (abs(math.log(max(spent[n], 1e-3))), costs[n]))
        chosen = chosen[:MOST_AT_THE_END]
    else:
        least = min((costs[n] for n in tested), default=math.inf)
        chosen = [n for n in costs if costs[n] < least and spent[n] <= SAFE_SHARE]
    return sorted(chosen, key=lambda n: (spent[n], -costs[n]))
