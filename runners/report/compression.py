"""What `compress` ends with: a short table, and a page with all candidates."""

import io
from typing import Any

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
    """It needs no other file."""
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
    rows = [
        [title, _score(before, report), _score(after, report), change],
        [
            "Bytes",
            f"{before['bytes']:,}",
            f"{after['bytes']:,}",
            change_by(report["size_ratio"], "smaller", "larger"),
        ],
        [
            f"Latency at batch {report['batch_size']} (ms)",
            *(f"{side['ms']:.4g}" for side in (before, after)),
            change_by(report["speedup"], "faster", "slower"),
        ],
    ]
    return Table(["", "Before", "After", "Change"], rows, 1)


def _sentences(report: Report) -> list[str]:
    hardware, tried = report["hardware"], counted(len(report["candidates"]), "candidate")
    old, new = (RUNTIME_TITLES[name] for name in (report["before"]["runtime"], report["runtime"]))
    runtimes = f"in {old}" + (f" before and {new} after" if old != new else "")
    samples = f", from {counted(report['n_samples'], 'sample')}" if report["n_samples"] else ""
    samples += " outside the holdout" if report["holdout"] else ""
    has_intervals = report["drop_interval"] or report["before"]["interval"]
    is_claimed = report["is_met"] and any(c.get("risk") for c in report["candidates"])
    return [
        f"The search for {_wish(report)} tried {tried} in {duration(report['seconds'])}.",
        *([f"The winner: {report['winner']}."] if report["winner"] else []),
        *(["With a confidence of 95%, it keeps the bound on new data."] if is_claimed else []),
        *([f"In brackets are 95% intervals{samples}."] if has_intervals else []),
        f"Timed {runtimes}, on {hardware['name']} with {counted(hardware['threads'], 'thread')}.",
        *report["notes"],
    ]


def _wish(report: Report) -> str:
    if speedup := report["target_speedup"]:
        return f"{speedup:g} times the speed"
    if size := report["target_size"]:
        return f"at most {size:,} bytes"
    return f"the least {report['goal']} within a drop of {report['max_drop']:g}"


def _listings(report: Report) -> list[tuple[str, list[str]]]:
    again = [("To make it again", report["commands"])] if report["winner"] else []
    running = (
        "To run the file" if report["output"] else "To run it, once it is exported by this name"
    )
    return [*again, (running, report["loading"])]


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
        rows.append(
            [f"{number}. {found['description']}", *words, *figures, f"{found['seconds']:.0f}"]
        )
    return Table(
        ["Candidate", "Run", "Verdict", "Drop", "At most", "Bytes", "ms", "Seconds"], rows, 3
    )


def _figure(report: Report) -> bytes:
    import matplotlib
    from matplotlib.ticker import LogLocator

    from runners.report.drawing import RC, panels

    key, source = "ms" if report["goal"] == "latency" else "bytes", report["validation"]["source"]
    unit, label = (1, "latency (ms)") if key == "ms" else (1000, "size (kB)")
    with matplotlib.rc_context(RC):
        (axes,) = panels(
            [""], label, f"validation {MEASURE_TITLES[report['validation']['measure']]}"
        )
        axes.plot(report["before"][key] / unit, source, "s", color="#222222", label="source")
        for number, found in enumerate(report["candidates"], 1):
            if found.get("score") is None or found["limit"] is None:
                continue
            place, colour = (
                (found[key] / unit, found["score"]),
                PASSING if found["is_met"] else FAILING,
            )
            look: Any = (
                {"marker": "*", "markersize": 12, "label": "winner"}
                if found["is_winner"]
                else {"marker": "o"}
            )
            axes.vlines(place[0], source - found["limit"], place[1], colour)
            axes.plot(*place, color=colour, linestyle="", **look)
            axes.annotate(str(number), place, (5, 3), textcoords="offset points")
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
        content = io.BytesIO()
        axes.get_figure(root=True).savefig(content, format="png")  # type: ignore[union-attr]
    return content.getvalue()


def _score(side: Report, report: Report) -> str:
    text = _number(side["score"], report["measure"])
    return "{} ({:.2f} to {:.2f})".format(text, *side["interval"]) if side["interval"] else text


def _number(value: float, measure: str, sign: str = "") -> str:
    return f"{value + 0.0:{sign}{'.4g' if measure == 'metric' else '.2f'}}"
