"""The last measurement of the winner, and the report of the whole search."""

import logging
from typing import Any

import torch

from models.export.suffixes import SUFFIXES
from runners.compress import instructions, wording
from runners.compress.aims import PLANNED_RISK
from runners.compress.bench import Exported
from runners.compress.candidates import POINTS, Comparison, Finding
from runners.compress.ledger import Ledger
from runners.compress.making import Made
from runners.compress.settings import ACCURACY, AGREEMENT, COSINE, DEFAULT_STEM, FORMAT_IN
from runners.compress.setup import Setup
from runners.report.summary import left_alone_lines
from utilities.data.own_split import OwnSplit
from utilities.devices import device_name
from utilities.intervals import USUAL_RISK, share_interval
from utilities.metrics.latency import Latency
from utilities.names import with_keywords
from utilities.seeding import CPU
from utilities.snapshots import has_seen_validation

logger = logging.getLogger("prunelab")


def final_report(
    setup: Setup, ledger: Ledger, made: Made, file: Exported, is_out_of_time: bool
) -> dict[str, Any]:
    """This is the only place that reads the test set."""
    aim, bench, findings = setup.aim, setup.bench, ledger.findings
    best = aim.winner(findings)
    before = setup.judge.source
    after = chosen = best.measured.comparison if best and best.measured else before
    measure = setup.measure
    if setup.final:
        if measure != COSINE and not setup.settings.measure:
            is_bare = isinstance(setup.final, OwnSplit) and setup.final.first_batch.targets is None
            measure = AGREEMENT if is_bare else ACCURACY
        if (name := made.result.run.name) not in ledger.tested:
            logger.info("Scoring the file on the test set.")
            judge = setup.by_outputs(setup.final, measure)
            ledger.tested[name] = judge.source, judge.compare(file.module) if best else judge.source
        before, after = ledger.tested[name]
    is_the_rival = not best and bench.runtime == bench.rival_runtime
    latency = bench.latency_of_source() if is_the_rival else bench.latency(file)
    n_bytes = len(file.content)
    is_met = bool(best and best.measured and (aim.max_drop or aim.is_met(best.measured)))
    doubts = _doubts(setup, findings, chosen, before, measure) if best and aim.max_drop else []
    report = {
        **setup.settings.model_dump(include={"target_speedup", "target_size", "time_budget"}),
        "holdout": setup.holdout,
        "goal": aim.goal,
        "max_drop": aim.max_drop,
        "runtime": bench.runtime,
        "winner": best.measured.description if best and best.measured else None,
        "is_met": (is_met and not doubts) or (aim.max_cost or 0) >= 1,
        "is_out_of_time": is_out_of_time,
        "measure": measure,
        "scored_on": "test" if setup.final else "validation",
        "n_samples": after.n_samples,
        "before": _side(before, aim.source_bytes, latency.source_ms)
        | {"runtime": bench.rival_runtime},
        "after": _side(after, n_bytes, latency.export_ms),
        "drop": after.drop,
        "drop_interval": after.interval(USUAL_RISK) if best and after.n_samples else None,
        "speedup": latency.speedup,
        "size_ratio": aim.source_bytes / n_bytes,
        "batch_size": latency.batch_size,
        "hardware": {"name": device_name(CPU), "threads": torch.get_num_threads()},
        "validation": {
            "measure": setup.measure,
            "source": setup.judge.source.score,
            "winner": chosen.score,
        },
        "candidates": [_entry(f, setup, f == best, not doubts, latency) for f in findings],
    }
    untouched = [line for _, step in made.steps if best for line in left_alone_lines(step.metrics)]
    notes = [*map(wording.no_claim, doubts), *wording.caveats(report, chosen)]
    notes += [*setup.notes, *untouched]
    if len(ledger.tested) > 1:
        notes.append("The test set has scored an earlier winner of this search too.")
    return report | {"notes": notes}


def with_instructions(
    report: dict[str, Any], setup: Setup, made: Made, file: Exported
) -> dict[str, Any]:
    """These depend on the output's name, which may change between the calls of one search."""
    path = setup.settings.file
    output = str(path or DEFAULT_STEM + SUFFIXES[FORMAT_IN[setup.settings.running_in]])
    again = instructions.calls if setup.maker.live else instructions.commands
    return report | {
        "notes": [with_keywords(note) if setup.maker.live else note for note in report["notes"]],
        "output": path and str(path),
        "page": None,
        "commands": again(made, file, output),
        "loading": instructions.loading(made, file, setup.bench.arguments, output),
    }


def _doubts(
    setup: Setup, findings: list[Finding], chosen: Comparison, final: Comparison, measure: str
) -> list[str]:
    """Return why the bound cannot be claimed. `final` is the source's score on the test set."""
    doubts = list(setup.doubts)
    if not chosen.n_samples:
        doubts.append(wording.NO_MARGIN)
    elif any(finding.measured and not finding.measured.forecast for finding in findings):
        doubts.append(
            "the validation data has also steered the search. An earlier prunelab began it, or "
            "the training samples are too few, or their outputs cannot be compared"
        )
    is_comparable = setup.final and not setup.holdout and setup.measure == measure == ACCURACY
    if is_comparable and _has_seen(setup.judge.source, final):
        doubts.append(
            "the source scores much better on the validation data than on the test set, and has "
            "probably been trained on it. --holdout 0.5 chooses on half of the test set instead"
        )
    return list(dict.fromkeys(doubts))


def _has_seen(validation: Comparison, test: Comparison) -> bool:
    splits = {"val": validation, "test": test}
    return has_seen_validation(
        {
            name: {"accuracy": found.score / POINTS, "n_samples": found.n_samples}
            for name, found in splits.items()
        }
    )


def _side(comparison: Comparison, n_bytes: int, ms: float) -> dict[str, Any]:
    interval = None
    if comparison.counts:
        n_samples = comparison.counts[0]
        limits = share_interval(round(comparison.score / POINTS * n_samples), n_samples)
        interval = [POINTS * limit for limit in limits]
    return {"score": comparison.score, "interval": interval, "bytes": n_bytes, "ms": ms}


def _entry(
    finding: Finding, setup: Setup, is_winner: bool, is_claimed: bool, latency: Latency
) -> dict[str, Any]:
    aim = setup.aim
    if (measured := finding.measured) is None:
        description = wording.plan(finding.candidate, aim.goal)
        return {"description": description, "seconds": finding.seconds, "failure": finding.failure}
    return {
        "description": measured.description,
        "seconds": finding.seconds,
        "run": measured.run,
        "score": measured.comparison.score,
        "drop": measured.comparison.drop,
        "limit": measured.comparison.limit(finding.risk or PLANNED_RISK),
        "risk": finding.risk,
        "forecast": measured.forecast and measured.forecast.drop,
        "bytes": measured.n_bytes,
        "ms": measured.speedup and latency.source_ms / measured.speedup,
        "is_met": finding.has_passed and is_claimed if aim.max_drop else aim.is_met(measured),
        "is_winner": is_winner,
    }
