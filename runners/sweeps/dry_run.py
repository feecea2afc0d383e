"""The list of a grid's runs with their epochs and their time, made without the data."""

from collections.abc import Sequence
from typing import Any

from runners.resolve.jobs import Job
from runners.resolve.lengths import total_epochs
from runners.sweeps.assignments import Assignment, source_key
from runners.sweeps.hours import seconds_of
from utilities.files import hash_value, to_json
from utilities.metrics.goals import MAX_TRIALS
from utilities.names import counted
from utilities.terminal.tables import Table


def print_plan(assignments: Sequence[Assignment], as_json: bool) -> None:
    listed = {hash_value(job.config()) for assignment in assignments for job in assignment.jobs}
    sources: dict[str, dict[str, Any]] = {}
    runs = []
    for assignment in assignments:
        for job in assignment.jobs:
            label = assignment.label.rpartition("seed=")[0] + f"seed={job.settings.seed}"
            runs.append(_entry(job, f"{label} (aimed)" if assignment.aim else label))
            if job.source_job and (key := source_key(job)) not in listed:
                sources.setdefault(str(key), _entry(job.source_job, f"source of {label}"))
    entries = [*sources.values(), *runs]
    n_epochs = sum(entry["n_epochs"] for entry in entries)
    aimed = [assignment.jobs[0] for assignment in assignments if assignment.aim]
    n_search = (MAX_TRIALS - 1) * sum(total_epochs(job.settings) for job in aimed)
    search_hours = (MAX_TRIALS - 1) * sum(seconds_of(job) or 0 for job in aimed) / 3600
    rows = [
        (entry["config"]["strategy"], entry["label"], str(entry["n_epochs"])) for entry in entries
    ]
    Table(("Strategy", "Run", "Epochs"), rows, n_text_columns=2).print(stderr=as_json)
    known = [entry["hours"] for entry in entries if entry["hours"] is not None]
    if as_json:
        epochs = {"n_epochs": n_epochs, "most_aiming_epochs": n_search}
        hours = {"hours": sum(known), "most_aiming_hours": search_hours}
        print(to_json({"runs": entries, **epochs, **(hours if known else dict.fromkeys(hours))}))
    else:
        search = f", and up to {n_search:,} more for aiming" if n_search else ""
        print(f"{counted(len(entries), 'run')}, {counted(n_epochs, 'epoch')}{search}.")
        print(_time_in_words(known, len(entries) - len(known), search_hours))


def _time_in_words(hours: Sequence[float], n_unknown: int, search_hours: float) -> str:
    if not hours:
        return "The time of these runs cannot be estimated without their data or device."
    total = f"On this machine, one run at a time, the training takes {_roughly(sum(hours))}."
    aiming = f" At worst, the aiming adds {_roughly(search_hours)}." if search_hours else ""
    rest = f" That leaves out {counted(n_unknown, 'run')}." if n_unknown else ""
    return total + aiming + rest


def _roughly(hours: float) -> str:
    if hours >= 1:
        rounded = float(f"{hours:.2g}")
        return "roughly 1 hour" if rounded == 1 else f"roughly {rounded:,g} hours"
    minutes = round(60 * hours)
    return f"roughly {counted(minutes, 'minute')}" if minutes else "less than a minute"


def _entry(job: Job, label: str) -> dict[str, Any]:
    seconds = seconds_of(job)
    return {
        "label": label,
        "n_epochs": total_epochs(job.settings),
        "hours": seconds and seconds / 3600,
        "config": job.config(),
    }
