"""What `compress` shows: lines of progress, then a short table, and a page with all candidates."""

from collections.abc import Sequence
from typing import Any

from runners.compress.choose import Target, is_gain
from runners.compress.settings import AGREEMENT, COSINE, LATENCY, METRIC
from runners.compress.trials import CHANNEL, Candidate, Trial
from strategies.pruning.options import BLOCK4
from utilities.names import counted, printable
from utilities.terminal.output import change_by, duration, rounded_up
from utilities.terminal.tables import Table, html_figure, html_page, html_text

Report = dict[str, Any]

RUNTIME_TITLES = {
    "onnxruntime": "ONNX Runtime",
    "prunelab": "prunelab.accelerate",
    "pytorch": "PyTorch",
}
MEASURE_TITLES = {
    "accuracy": "accuracy (%)",
    "agreement": "agreement with the source (%)",
    "cosine": "cosine to the source (%)",
    "metric": "metric",
}
PASSING, FAILING = "#0072B2", "#999999"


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


def plan(candidate: Candidate, goal: str) -> str:
    """Describe a candidate that has not been made."""
    pattern, parts = candidate.method.pattern, []
    if pattern == CHANNEL:
        parts.append(f"channels, to at most {candidate.kept:.0%} of the FLOPs")
    elif pattern:
        what = "blocks of weights" if pattern == BLOCK4 else "weights"
        whole = "FLOPs" if goal == LATENCY else "nonzero ones"
        base = "narrowed model" if candidate.method.base else "source"
        parts.append(f"{what}, to {candidate.kept:.1%} of the {base}'s {whole}")
    if pattern:
        n_steps, more = (
            candidate.n_steps,
            " more" * bool(candidate.start and candidate.start.n_steps),
        )
        parts.append(f"{n_steps:,}{more} steps of retraining" if n_steps else "in one shot")
    return ", ".join(parts + candidate.method.rounding)


def verdict(target: Target, blinded: Sequence[Trial]) -> str:
    """Comment on the last trial. It is blinded, so a reader cannot steer by validation either."""
    trial = blinded[-1]
    if (measured := trial.measured) is None:
        return f"That failed. {trial.failure}"
    comparison, cost = measured.comparison, target.cost(measured)
    gain = f"{1 / cost:.2f} times as {'fast' if target.goal == LATENCY else 'small'}"
    verb = "gain" if comparison.drop < 0 else "lose"
    amount = f"{abs(comparison.drop):.3g}{' points' if comparison.counts else ''}"
    change = f"{verb}s {amount} in validation"
    if measured.forecast:
        change = f"is forecast, from training samples, to {verb} {amount}"
    is_best = trial == target.best(blinded)
    if target.is_met(measured):
        end = "It looks the best so far" if is_best else "An earlier one looks better"
    elif target.max_cost is not None:
        end = "That misses the target" + (", but is the nearest so far" if is_best else "")
    elif is_gain(cost):
        end = "That is probably too much, but the validation data decides"
    else:
        end = "That is no gain"
    return f"It is {gain}. It {change}. {end}."


def finalists_outcome(number: int, finalist: Trial) -> str:
    assert finalist.measured and finalist.risk
    comparison = finalist.measured.comparison
    limit = f"{rounded_up(comparison.limit(finalist.risk)):g}"
    loss = f"{limit}, with no margin"
    if comparison.n_samples:
        loss = f"at most {limit} on new data, with a confidence of 95% over the whole search"
    return f"Candidate {number} {'passes' if finalist.has_passed else 'fails'}: it loses {loss}."


def early_end(target: Target, seconds_left: float, budget: float) -> str:
    """Say why no further candidate is proposed, although there is time."""
    if target.is_met_by_source:
        return "The source needs no search."
    advice = " A larger --time_budget may allow one." if seconds_left < budget / 2 else ""
    return f"No new candidate is likely to win within the {duration(seconds_left)} left.{advice}"


def as_text(report: Report) -> str:
    lines = [_before_and_after(report).text(), "", *_sentences(report)]
    for title, code in _listings(report):
        lines += ["", f"{title}:", *(f"  {line}" for line in code)]
    places = " and ".join(filter(None, (report["output"], report["page"])))
    return printable("\n".join([*lines, *(["", f"Saved in {places}"] if places else [])]))


def as_html(report: Report) -> str:
    parts = [_before_and_after(report).html()]
    parts += [f"<p>{html_text(sentence)}</p>" for sentence in _sentences(report)]
    for title, code in _listings(report):
        text = "\n".join(map(html_text, code))
        parts.append(f'<p>{title}:</p>\n<pre class="scroll">{text}</pre>')
    return "<div>\n{}\n</div>".format("\n".join(parts))


def as_page(report: Report) -> str:
    """Return a page of HTML that needs no other file."""
    caption = (
        "Each candidate on the validation data, by its number. A bar reaches down to the least "
        "that the candidate may score on new data."
    )
    body = [
        as_html(report),
        "<h2>Candidates</h2>",
        html_figure(_figure(report), caption),
        f'<div class="scroll">{_candidates(report).html()}</div>',
    ]
    return html_page(body)


def _before_and_after(report: Report) -> Table:
    before, after = report["before"], report["after"]
    change = _number(-report["drop"], report["measure"], "+")
    if interval := report["drop_interval"]:
        low, high = (_number(-limit, report["measure"], "+") for limit in reversed(interval))
        change += f" ({low} to {high})"
    title = f"{report['scored_on']} {MEASURE_TITLES[report['measure']]}".capitalize()
    smaller = change_by(report["size_ratio"], "smaller", "larger")
    faster = change_by(report["speedup"], "faster", "slower")
    latency = f"Latency at batch {report['batch_size']} (ms)"
    sides = {"Before": before, "Plain int8": report.get("int8"), "After": after}
    shown = [side for side in sides.values() if side]
    rows = [
        [title, *(_score(side, report) for side in shown), change],
        ["Bytes", *(f"{side['bytes']:,}" for side in shown), smaller],
        [latency, *(f"{side['ms']:.4g}" for side in shown), faster],
    ]
    return Table(["", *(name for name, side in sides.items() if side), "Change"], rows)


def _sentences(report: Report) -> list[str]:
    hardware, tried = report["hardware"], counted(len(report["candidates"]), "candidate")
    old, new = (RUNTIME_TITLES[name] for name in (report["before"]["runtime"], report["runtime"]))
    runtimes = f"in {old}" + (f" before and {new} after" if old != new else "")
    samples = f", from {counted(report['n_samples'], 'sample')}" if report["n_samples"] else ""
    samples += " outside the holdout" if report["holdout"] else ""
    has_intervals = report["drop_interval"] or report["before"]["interval"]
    lead = report["winner"] and (report.get("int8") or {}).get("speedup_of_winner")
    is_claimed = report["is_met"] and any(c.get("risk") for c in report["candidates"])
    return [
        f"The search for {_target_text(report)} tried {tried} in {duration(report['seconds'])}.",
        *([f"The winner: {report['winner']}."] if report["winner"] else []),
        *([f"It is {lead:.2f} times as fast as plain int8."] if lead and lead != 1 else []),
        *(["With a confidence of 95%, it keeps the bound on new data."] if is_claimed else []),
        *([f"In brackets are 95% intervals{samples}."] if has_intervals else []),
        f"Timed {runtimes}, on {hardware['name']} with {counted(hardware['threads'], 'thread')}.",
        *report["notes"],
    ]


def _target_text(report: Report) -> str:
    if speedup := report["target_speedup"]:
        return f"{speedup:g} times the speed"
    if size := report["target_size"]:
        return f"at most {size:,} bytes"
    return f"the least {report['goal']} within a drop of {report['max_drop']:g}"


def _listings(report: Report) -> list[tuple[str, list[str]]]:
    again = [("To make it again", report["commands"])] if report["winner"] else []
    what = "the file" if report["output"] else "it, once it is exported by this name"
    return [*again, (f"To run {what}", report["loading"])]


def _candidates(report: Report) -> Table:
    measure, rows = report["validation"]["measure"], []
    for number, found in enumerate(report["candidates"], 1):
        if "failure" in found:
            words, figures = ["", f"Failed. {found['failure']}"], [""] * 4
        else:
            verdict = "passes" if found["is_met"] else "finalist" if found.get("risk") else ""
            words = [found["run"], "winner" if found["is_winner"] else verdict]
            figures = [_number(found["drop"], measure), f"{rounded_up(found['limit']):g}"]
            figures += [f"{found['bytes']:,}", f"{found['ms']:.4g}" if found["ms"] else ""]
        name = f"{number}. {found['description']}"
        rows.append([name, *words, *figures, f"{found['seconds']:.0f}"])
    header = ["Candidate", "Run", "Verdict", "Drop", "At most", "Bytes", "ms", "Seconds"]
    return Table(header, rows, 3)


def _figure(report: Report) -> bytes:
    import matplotlib
    from matplotlib.ticker import LogLocator

    from runners.report.drawing import RC, file_of, panels

    key, source = "ms" if report["goal"] == LATENCY else "bytes", report["validation"]["source"]
    unit, label = (1, "latency (ms)") if key == "ms" else (1000, "size (kB)")
    measure = MEASURE_TITLES[report["validation"]["measure"]]
    with matplotlib.rc_context(RC):
        (axes,) = panels([""], label, f"validation {measure}")
        axes.plot(report["before"][key] / unit, source, "s", color="#222222", label="source")
        for number, found in enumerate(report["candidates"], 1):
            if found.get("score") is None or found["limit"] is None:
                continue
            x, y = found[key] / unit, found["score"]
            colour = PASSING if found["is_met"] else FAILING
            axes.vlines(x, source - found["limit"], y, colour)
            if found["is_winner"]:
                axes.plot(x, y, "*", color=colour, markersize=12, label="winner")
            else:
                axes.plot(x, y, "o", color=colour)
            axes.annotate(str(number), (x, y), (5, 3), textcoords="offset points")
        line: Any = {"color": "#D55E00", "linestyle": "--"}
        if bound := report["max_drop"]:
            axes.axhline(source - bound, label="bound", **line)
        else:
            target = report["target_size"] or report["before"]["ms"] / report["target_speedup"]
            axes.axvline(target / unit, label="target", **line)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.xaxis.set_minor_formatter("")
        axes.legend()
        return file_of(axes.get_figure(root=True))  # type: ignore[arg-type]


def _score(side: Report, report: Report) -> str:
    text = _number(side["score"], report["measure"])
    return "{} ({:.2f} to {:.2f})".format(text, *side["interval"]) if side["interval"] else text


def _number(value: float, measure: str, sign: str = "") -> str:
    return f"{value + 0.0:{sign}{'.4g' if measure == METRIC else '.2f'}}"
