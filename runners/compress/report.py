"""The report of a finished search: the winner's last measurement, notes, and how to use it."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from models.export.files import LIBRARY_NAME
from models.export.onnx_model import OnnxModel, has_sparse_layers
from models.export.registry import ONNXRUNTIME, PRUNELAB
from models.loading.user_code import is_from_file
from models.registry import LIVE
from runners.commands.parsing import program
from runners.compress.artifact import SOURCE, Artifact
from runners.compress.choose import LEAST_GAIN, PLANNED_RISK, Target, is_gain
from runners.compress.display import Report, no_claim, plan
from runners.compress.flags import Flags
from runners.compress.make import Maker
from runners.compress.score import NO_MARGIN, Scoring
from runners.compress.settings import ACCURACY, LATENCY, METRIC
from runners.compress.trials import POINTS, Comparison, History, Trial
from runners.report.summary import left_alone_lines
from runners.resolve.stored_sources import RunSource
from utilities.calls import Arguments
from utilities.data.text_split import TextSplit
from utilities.devices import timing_hardware
from utilities.intervals import USUAL_RISK, share_interval
from utilities.names import with_keywords
from utilities.nesting import mapped
from utilities.snapshots import has_seen_validation
from utilities.terminal.output import rounded_up

VISIBLE_DIFFERENCE, USUAL_NOISE = 0.02, 0.2  # as shares of a speed-up
USUAL_TEXTS = 95  # in percent; a few longer texts hardly enter a fit or a bound


def final_report(
    scoring: Scoring,
    history: History,
    winner: Artifact,
    int8: Artifact | None,
    is_out_of_time: bool,
) -> Report:
    """Time the winner and plain int8 once more, and score them on the test set."""
    target, timer, trials = scoring.target, scoring.maker.timer, history.trials
    best = target.winner(trials)
    measured = best.measured if best else None
    measure = scoring.test_measure if scoring.test else scoring.measure

    def scores(artifact: Artifact, trial: Trial | None) -> tuple[Comparison, Comparison]:
        if not scoring.test:
            found = trial and trial.measured
            return scoring.source, found.comparison if found else scoring.source
        if artifact.run.name not in history.tested:
            history.tested[artifact.run.name] = scoring.on_test_set(artifact)
        return history.tested[artifact.run.name]

    chosen = measured.comparison if measured else scoring.source
    (before, after), n_bytes = scores(winner, best), len(winner.content)
    is_baseline = not best and winner.format == "onnx"
    timings = timer.timings([a for a in (None if is_baseline else winner, int8) if a])
    latency = timings.latency(SOURCE, SOURCE if is_baseline else winner, timer.batch_size)
    is_met = bool(measured and (target.max_drop or target.is_met(measured)))
    doubts = _doubts(scoring, trials, chosen, before) if best and target.max_drop else []
    report = {
        **scoring.settings.model_dump(include={"target_speedup", "target_size", "time_budget"}),
        "holdout": scoring.holdout,
        "goal": target.goal,
        "max_drop": target.max_drop,
        "runtime": PRUNELAB if scoring.settings.format == "compact" else ONNXRUNTIME,
        "winner": measured and measured.description,
        "is_met": (is_met and not doubts) or target.is_met_by_source,
        "is_out_of_time": is_out_of_time,
        "measure": measure,
        "scored_on": "test" if scoring.test else "validation",
        "n_samples": after.n_samples,
        "before": _side(before, target.source_bytes, latency.source_ms)
        | {"runtime": timer.baseline_runtime},
        "after": _side(after, n_bytes, latency.export_ms),
        "int8": int8
        and _side(scores(int8, history.plain_int8())[1], len(int8.content), timings.ms(int8))
        | {"speedup_of_winner": timings.speedup(SOURCE if is_baseline else winner, int8).median},
        "drop": after.drop,
        "drop_interval": after.interval(USUAL_RISK) if best and after.n_samples else None,
        "speedup": latency.speedup,
        "size_ratio": target.source_bytes / n_bytes,
        "batch_size": latency.batch_size,
        "hardware": timing_hardware(),
        "validation": {
            "measure": scoring.measure,
            "source": scoring.source.score,
            "winner": chosen.score,
        },
        "candidates": [_entry(t, target, t == best, not doubts, latency.source_ms) for t in trials],
    }
    notes = [*map(no_claim, doubts), *_caveats(report, chosen), *scoring.notes]
    if best and isinstance(texts := scoring.task.data.train, TextSplit):
        longest = sorted(map(len, texts.source))[len(texts) * USUAL_TEXTS // 100]
        notes.append(
            f"{USUAL_TEXTS}% of the training texts have at most {longest} tokens. On longer "
            "texts, or on another kind, the winner can lose far more."
        )
    notes += _left_alone(winner) if best else ()
    if history.tested.keys() - {winner.run.name, int8 and int8.run.name}:
        notes.append("The test set has scored an earlier winner of this search too.")
    return report | {"notes": notes}


def _left_alone(winner: Artifact) -> Iterator[str]:
    """A table that no pruning has touched may still be quantized, so the two are told apart."""
    last_runs = {step.run.config()["strategy"] == "PTQ": step.run for step in winner.steps}
    for is_rounding, run in last_runs.items():
        yield from left_alone_lines(run.result(), "Not quantized" if is_rounding else "Not pruned")


def _doubts(
    scoring: Scoring, trials: list[Trial], chosen: Comparison, test: Comparison
) -> list[str]:
    """Return why the bound cannot be claimed. `test` is the source's score on the test set."""
    doubts = list(scoring.doubts)
    if not chosen.n_samples:
        doubts.append(NO_MARGIN)
    elif any(trial.measured and not trial.measured.forecast for trial in trials):
        doubts.append(
            "the validation data has also steered the search. An earlier prunelab began it, or "
            "the training samples are too few, or their outputs cannot be compared"
        )
    if scoring.test and not scoring.holdout and scoring.measure == scoring.test_measure == ACCURACY:
        scores = {
            name: {"accuracy": found.score / POINTS, "n_samples": found.n_samples}
            for name, found in (("val", scoring.source), ("test", test))
        }
        if has_seen_validation(scores):
            doubts.append(
                "the source scores much better on the validation data than on the test set, and "
                "has probably been trained on it. --holdout 0.5 chooses on half of the test set "
                "instead"
            )
    return list(dict.fromkeys(doubts))


def _side(comparison: Comparison, n_bytes: int, ms: float) -> dict[str, Any]:
    interval = None
    if comparison.counts:
        n_samples = comparison.counts[0]
        limits = share_interval(round(comparison.score / POINTS * n_samples), n_samples)
        interval = [POINTS * limit for limit in limits]
    return {"score": comparison.score, "interval": interval, "bytes": n_bytes, "ms": ms}


def _entry(
    trial: Trial, target: Target, is_winner: bool, is_claimed: bool, source_ms: float
) -> dict[str, Any]:
    if (measured := trial.measured) is None:
        description = plan(trial.candidate, target.goal)
        return {"description": description, "seconds": trial.seconds, "failure": trial.failure}
    return {
        "description": measured.description,
        "seconds": trial.seconds,
        "run": measured.run,
        "score": measured.comparison.score,
        "drop": measured.comparison.drop,
        "limit": measured.comparison.limit(trial.risk or PLANNED_RISK),
        "risk": trial.risk,
        "forecast": measured.forecast and measured.forecast.drop,
        "bytes": measured.n_bytes,
        "ms": measured.speedup and source_ms / measured.speedup,
        "is_met": trial.has_passed and is_claimed if target.max_drop else target.is_met(measured),
        "is_winner": is_winner,
    }


def _caveats(report: Report, chosen: Comparison) -> Iterator[str]:
    """Yield what the user should know of the result. `chosen` is its score in validation."""
    bound, has_winner = report["max_drop"], report["winner"] is not None
    better = "faster" if report["goal"] == LATENCY else "smaller"
    if not report["candidates"] and not report["is_met"]:
        yield "No candidate was measured, so the result is the source."
    elif bound and not has_winner:
        yield f"Nothing within the bound was {better} than the source, so the result is the source."
        yield from _advice_without_a_winner(report)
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
    is_far_better = -chosen.drop > abs(chosen.score + chosen.drop) / 4
    if has_winner and report["validation"]["measure"] == METRIC and is_far_better:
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


def _timing_remarks(report: Report) -> Iterator[str]:
    """Explain figures for the same speed-up that would seem to contradict each other."""
    source_ms, speedup = report["before"]["ms"], report["speedup"]

    def differs(ms: float, share: float) -> bool:
        return bool(max(source_ms / ms, speedup) > (1 + share) * min(source_ms / ms, speedup))

    if differs(report["after"]["ms"], VISIBLE_DIFFERENCE):
        yield (
            "The speed-up is not the quotient of the two times, but the median of that quotient "
            "over several rounds."
        )
    winner_ms = next((c["ms"] for c in report["candidates"] if c.get("is_winner")), None)
    if winner_ms and differs(winner_ms, USUAL_NOISE):
        yield (
            f"The winner's speed-up was {source_ms / winner_ms:.2f} in the search, and "
            f"{speedup:.2f} at the end. This machine's speed varies, so trust neither exactly."
        )


def _advice_without_a_winner(report: Report) -> Iterator[str]:
    cost = "ms" if report["goal"] == LATENCY else "bytes"
    before = report["before"][cost]
    if gaining := [c for c in report["candidates"] if c.get(cost) and is_gain(c[cost] / before)]:
        nearest = min(gaining, key=lambda candidate: candidate["limit"])
        is_by_margin = nearest["drop"] <= report["max_drop"]
        other = ", or give more validation data" if is_by_margin else ""
        yield (
            f"The nearest was {nearest['description']}, which may lose up to "
            f"{rounded_up(nearest['limit']):g}. Allow that with --max_drop{other}."
        )
    is_onnx_faster = report["before"]["runtime"] == ONNXRUNTIME and report["speedup"] < 1
    if cost == "ms" and is_onnx_faster and report["runtime"] != ONNXRUNTIME:
        yield (
            "The two latencies are the same model's in two runtimes, and the first is the faster. "
            "An output that ends in .onnx may gain more."
        )


def with_instructions(report: Report, maker: Maker, winner: Artifact) -> Report:
    """Add what depends on the output's name, which may change between the calls of one search."""
    settings = maker.settings
    output, again = str(settings.file or settings.usual_name), _calls if maker.live else _commands
    return report | {
        "notes": [with_keywords(note) if maker.live else note for note in report["notes"]],
        "output": settings.file and str(settings.file),
        "page": None,
        "commands": again(winner, output),
        "loading": _loading(winner, maker.timer.arguments, output),
    }


def _commands(winner: Artifact, output: str) -> list[str]:
    """Return the commands that make the winner again."""
    lines = [f"{program()} {_as_flags(step.flags)}" for step in winner.steps if step.flags]
    store = {key: value for key, value in winner.steps[-1].flags.items() if key == "out_dir"}
    exporting = _as_flags(store | {"output": output, "format": winner.format})
    return [*lines, f"{program('export')} {winner.run.name} {exporting} --force"]


def _calls(winner: Artifact, output: str) -> list[str]:
    """Return the Python calls that make it again. `...` stands for the caller's data and loss."""
    lines = []
    for number, flags in enumerate(step.flags for step in winner.steps if step.flags):
        function = "quantize" if flags["strategy"] == "PTQ" else "prune"
        model = "result.model" if number else "model"
        shown = flags | ({"teacher": _Code("model")} if "teacher" in flags else {})
        keywords = ", ".join(
            f"{k}={v!r}" for k, v in shown.items() if (k, v) != ("strategy", "PTQ")
        )
        lines.append(f"result = prunelab.{function}({model}, ..., {keywords})")
    return [*lines, f"result.export({output!r}, {winner.format!r})"]


def _as_flags(flags: Flags) -> str:
    nested = {k: json.dumps(v) for k, v in flags.items() if isinstance(v, list | tuple | dict)}
    return " ".join(f"--{k} {shlex.quote(str(v))}" for k, v in (flags | nested).items())


class _Code(str):
    """Text whose `repr` is the text itself."""

    __repr__ = str.__str__


def _loading(winner: Artifact, example: Arguments, output: str) -> list[str]:
    """Return a few lines of Python that run the file on zeros of the timed size."""
    description = RunSource(winner.run).described()
    scaling = f"  # (pixels in [0, 1] - {list(description.mean)}) / {list(description.std)}"
    scaling = scaling if description.mean else ""
    if isinstance(winner.loaded, OnnxModel):
        feed = winner.loaded.feeds(*example.positional, **example.keywords)[0]
        arrays = {name: _Code(f"np.zeros({a.shape}, np.{a.dtype})") for name, a in feed.items()}
        opening = [f"session = onnxruntime.InferenceSession({output!r})"]
        if has_sparse_layers(winner.content):
            library = str(Path(output).with_name(LIBRARY_NAME).absolute())
            opening = [
                "options = onnxruntime.SessionOptions()",
                f"options.register_custom_ops_library({library!r})",
                f"session = onnxruntime.InferenceSession({output!r}, options)",
            ]
        return [
            'import os; os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")',
            "import numpy as np, onnxruntime",
            *opening,
            f"inputs = {arrays!r}{scaling}",
            "outputs = session.run(None, inputs)",
        ]
    positional, keywords = mapped(
        lambda t: _Code(f"torch.zeros({tuple(t.shape)}, dtype={t.dtype})"),
        (example.positional, dict(example.keywords)),
    )
    inputs, call = (keywords, "**inputs") if keywords else (positional, "*inputs")
    if len(positional) == 1 and not keywords and isinstance(positional[0], _Code):
        inputs, call = positional[0], "inputs"
    # A file holds no code, so the user's own class has to be named.
    builder, reminder = f", arch={description.arch!r}" if is_from_file(description.arch) else "", ""
    if description.arch.startswith(LIVE):
        builder, reminder = ", model=model", "  # `model` is any instance of your class"
    return [
        *("import torch", "import prunelab"),
        f"inputs = {inputs!r}{scaling}",
        f"fast = prunelab.accelerate(prunelab.load({output!r}{builder}), inputs){reminder}",
        f"outputs = fast({call})",
    ]
