"""What a search says of its candidates and of its result."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from models.export.runtime_names import ONNXRUNTIME
from runners.compress.aims import LEAST_GAIN, Aim, is_gain
from runners.compress.candidates import Candidate, Comparison, Finding
from runners.compress.own_metric import METRIC
from runners.compress.planning import CHANNEL
from runners.compress.settings import AGREEMENT, COSINE, LATENCY
from strategies.pruning.options import BLOCK4
from utilities.terminal.output import duration, rounded_up

# As shares of a speed-up.
VISIBLE_DIFFERENCE, USUAL_NOISE = 0.02, 0.2
NO_MARGIN = (
    "the metric's calls of the model cannot be replayed, so there is no margin. Let it call the "
    "model on the same inputs each time, and get tensors back"
)


def source_score(measure: str, score: float, holdout: float | None) -> str:
    if measure == AGREEMENT:
        text = "Its highest output is taken for the right class. For embeddings: --measure cosine."
    elif measure == COSINE:
        text = "Its outputs are taken for embeddings. For class scores: --measure agreement."
    else:
        text = f"Its validation {measure} is {score:.4g}."
    return text + (f" The validation data is {holdout:.0%} of the test set." if holdout else "")


def no_claim(doubt: str) -> str:
    return f"The bound may not hold on new data, since {doubt}."


def kept_page(page: Path) -> str:
    return f"{page} is not this search's, so it was kept. --force, or force=True, replaces it."


def plan(candidate: Candidate, goal: str) -> str:
    pattern, bits = candidate.route.pattern, candidate.route.bits
    parts = []
    if pattern == CHANNEL:
        parts.append(f"channels, to at most {candidate.kept:.0%} of the FLOPs")
    elif pattern:
        what = "blocks of weights" if pattern == BLOCK4 else "weights"
        whole = "time" if goal == LATENCY else "nonzero ones"
        parts.append(f"{what}, to {candidate.kept:.1%} of the source's {whole}")
    if pattern:
        parts.append(
            f"{candidate.n_steps:,} steps of retraining" if candidate.n_steps else "in one shot"
        )
    return ", ".join([*parts, *[f"{bits} bits"] * bool(bits)])


def verdict(finding: Finding, aim: Aim, findings: Sequence[Finding]) -> str:
    """The findings are sealed, so that whoever reads along cannot steer by validation either."""
    if (measured := finding.measured) is None:
        return f"That failed. {finding.failure}"
    comparison, cost = measured.comparison, aim.cost(measured)
    gain = f"{1 / cost:.2f} times as {'fast' if aim.goal == LATENCY else 'small'}"
    verb = "gain" if comparison.drop < 0 else "lose"
    amount = f"{abs(comparison.drop):.3g}{' points' if comparison.counts else ''}"
    change = f"{verb}s {amount} in validation"
    if measured.forecast:
        change = f"is forecast, from training samples, to {verb} {amount}"
    is_best = finding == aim.best(findings)
    if aim.is_met(measured):
        end = "It looks the best so far" if is_best else "An earlier one looks better"
    elif aim.max_cost is not None:
        end = "That misses the target" + (", but is the nearest so far" if is_best else "")
    elif is_gain(cost):
        end = "That is probably too much, but the validation data decides"
    else:
        end = "That is no gain"
    return f"It is {gain}. It {change}. {end}."


def finalists_outcome(number: int, finalist: Finding) -> str:
    assert finalist.measured and finalist.risk
    comparison = finalist.measured.comparison
    limit = f"{rounded_up(comparison.limit(finalist.risk)):g}"
    loss = f"{limit}, with no margin"
    if comparison.n_samples:
        loss = f"at most {limit} on new data, with a confidence of 95% over the whole search"
    return f"Candidate {number} {'passes' if finalist.has_passed else 'fails'}: it loses {loss}."


def early_end(aim: Aim, seconds_left: float, budget: float) -> str:
    """Why no further candidate is planned, although there is time."""
    if (aim.max_cost or 0) >= 1:
        return "The source needs no search."
    advice = " A larger --time_budget may allow one." if seconds_left < budget / 2 else ""
    return f"No new candidate is likely to win within the {duration(seconds_left)} left.{advice}"


def caveats(report: dict[str, Any], chosen: Comparison) -> Iterator[str]:
    bound, has_winner = report["max_drop"], report["winner"] is not None
    better = "faster" if report["goal"] == LATENCY else "smaller"
    if not report["candidates"] and not report["is_met"]:
        yield "No candidate was measured, so the result is the source."
    elif bound and not has_winner:
        yield f"Nothing within the bound was {better} than the source, so the result is the source."
        yield from _next_steps(report)
    elif not (bound or report["is_met"]):
        result = "the nearest one" if has_winner else "the source"
        yield f"No candidate reached the target, so the result is {result}."
    elif not has_winner:
        yield "The source meets the target as it is."
    if bound and not has_winner:
        yield "The source loses nothing, so is_met is false only because nothing was gained."
    if report["is_out_of_time"] and not (report["is_met"] or (bound and has_winner)):
        yield "The time ran out. A larger --time_budget allows more candidates."
    if has_winner and bound and report["goal"] == LATENCY and report["speedup"] < 1 + LEAST_GAIN:
        yield "Timed once more, it is no faster than the source. Search again on an idle machine."
    if has_winner and report["validation"]["measure"] == METRIC and _is_far_better(chosen):
        yield "The metric rose by over a quarter, which is rare. Is it higher for a better model?"
    if has_winner and bound and report["drop"] > bound:
        yield f"On the test set, unlike in validation, the drop exceeds --max_drop {bound:g}."
    if has_winner and (report["target_speedup"] or 0) > report["speedup"] and report["is_met"]:
        yield "Timed once more, it fell short of the target, which it had met in the search."
    yield from _timing_remarks(report)
    if has_winner and report["scored_on"] == "validation":
        yield "These figures are from the data that chose the winner, so they flatter it a little."
    failures = {c["failure"]: c["description"] for c in report["candidates"] if "failure" in c}
    yield from (f"This failed: {what}. {failure}" for failure, what in failures.items())


def _timing_remarks(report: dict[str, Any]) -> Iterator[str]:
    """Where two figures for the same speed-up would seem to contradict each other."""
    source_ms, speedup = report["before"]["ms"], report["speedup"]
    if _differ(source_ms / report["after"]["ms"], speedup, VISIBLE_DIFFERENCE):
        yield (
            "The speed-up is not the quotient of the two times, but the median of that quotient "
            "over several rounds."
        )
    winner_ms = next((c["ms"] for c in report["candidates"] if c.get("is_winner")), None)
    if winner_ms and _differ(source_ms / winner_ms, speedup, USUAL_NOISE):
        yield (
            f"The winner's speed-up was {source_ms / winner_ms:.2f} in the search, and "
            f"{speedup:.2f} at the end. This machine's speed varies, so trust neither exactly."
        )


def _differ(first: float, second: float, share: float) -> bool:
    return max(first, second) > (1 + share) * min(first, second)


def _next_steps(report: dict[str, Any]) -> Iterator[str]:
    """After a search within a bound that found nothing."""
    cost = "ms" if report["goal"] == LATENCY else "bytes"
    before = report["before"][cost]
    if gaining := [c for c in report["candidates"] if c.get(cost) and is_gain(c[cost] / before)]:
        nearest = min(gaining, key=lambda candidate: candidate["limit"])
        yield (
            f"The nearest was {nearest['description']}, which may lose up to "
            f"{rounded_up(nearest['limit']):g}. Allow that with --max_drop, or give more "
            "validation data."
        )
    is_rival_faster = report["before"]["runtime"] == ONNXRUNTIME and report["speedup"] < 1
    if cost == "ms" and is_rival_faster and report["runtime"] != ONNXRUNTIME:
        yield (
            "The two latencies are the same model's in two runtimes, and the first is the faster. "
            "An output that ends in .onnx may gain more."
        )


def _is_far_better(chosen: Comparison) -> bool:
    return -chosen.drop > abs(chosen.score + chosen.drop) / 4
