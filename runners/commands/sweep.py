"""Run every combination of a grid file. A second call does only what is missing.

Any setting given as a flag overrides the grid, for the strategies that use it.
"""

import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from runners.commands import program
from runners.commands.report import add_selection, write_report
from runners.jobs import Job, all_settings
from runners.plan import total_epochs
from runners.sweeps.aiming import MAX_TRIALS
from runners.sweeps.cluster import perform_on_cluster
from runners.sweeps.grids import read_grid
from runners.sweeps.tasks import Outcome, Task, perform, plan_tasks, source_key
from runners.sweeps.workers import perform_in_parallel
from utilities import distributed
from utilities.errors import InputError, RunError
from utilities.files import hash_value, to_json
from utilities.names import counted
from utilities.settings.flags import Parser
from utilities.store.run import Run
from utilities.terminal.output import percent, print_table

logger = logging.getLogger("prunelab")


def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("sweep"), __doc__)
    parser.usage = "%(prog)s GRID.yaml [--dry_run] [--jobs N] [--report DIR] [--SETTING VALUE ...]"
    parser.add_argument("grid", type=Path, help="A grid file, or a W&B sweep file.")
    parser.add_argument("--jobs", type=int, metavar="N", help="Runs at a time.")
    parser.add_argument(
        "--executor",
        choices=["here", "slurm", "local"],
        default="here",
        type=str.lower,
        help="Where to run. `local` is submitit's stand-in for Slurm, for trying a sweep out.",
    )
    parser.add_argument(
        "--slurm",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="A submitit parameter, such as gpus_per_node=1 or slurm_partition=gpu. Repeatable.",
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="End with a report on these runs."
    )
    add_selection(parser)
    parser.add_switch("dry_run", "List the runs and their epochs; needs no data.")
    parser.add_switch("json", "Print the outcome as one JSON object.")
    parser.add_settings("settings", all_settings())
    options, flags = parser.read(arguments)
    if distributed.is_launched():
        parser.error("torchrun starts single runs, `evaluate` and `verify` only")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs should be at least 1")
    if options.slurm and options.executor == "here":
        parser.error("--slurm needs --executor slurm")
    tasks = plan_tasks(read_grid(options.grid), flags)
    if options.dry_run:
        _print_plan(tasks, options.json)
        return

    outcomes = []
    for number, outcome in enumerate(_perform_all(tasks, options), 1):
        logger.info("[%d/%d] %s: %s", number, len(tasks), outcome.label, _verdict(outcome))
        outcomes.append(outcome)
    runs = [run for outcome in outcomes for run in outcome.runs]
    failed = [outcome for outcome in outcomes if outcome.error]
    if options.json:
        print(to_json({"runs": runs, "failed": list(map(asdict, failed))}))
    n_reused = sum(run["reused"] for run in runs)
    logger.info(
        "%d trained, %d finished before, %d failed.", len(runs) - n_reused, n_reused, len(failed)
    )
    if options.report and runs:
        stored = [Run(Path(run["run_dir"])) for run in runs]
        write_report(stored, options.report, options.select, stderr=options.json)
    if failed:
        raise RunError("These failed:" + "".join(f"\n  {o.label}: {o.error}" for o in failed))


def _perform_all(tasks: Sequence[Task], options: Namespace) -> Iterator[Outcome]:
    if options.executor != "here":
        parameters = dict(map(_submitit_parameter, options.slurm))
        return perform_on_cluster(tasks, options.executor, parameters, options.jobs)
    return (
        perform_in_parallel(tasks, options.jobs) if (options.jobs or 1) > 1 else map(perform, tasks)
    )


def _submitit_parameter(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--slurm {text}: write KEY=VALUE, such as timeout_min=60.")
    # Not YAML throughout, which would read the time 1:30:00 as a number.
    if not (
        value.isdecimal() or value.startswith(("[", "{")) or value.lower() in ("true", "false")
    ):
        return key, value
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        raise InputError(
            f"--slurm {text}: write a list as [a, b], and a mapping as {{a: b}}."
        ) from None


def _verdict(outcome: Outcome) -> str:
    if outcome.error:
        return f"failed. {outcome.error}"
    return "; ".join(
        f"{percent(run['accuracy'])} at {percent(run['sparsity'])} sparsity" for run in outcome.runs
    )


def _print_plan(tasks: Sequence[Task], as_json: bool) -> None:
    listed = {hash_value(job.config()) for task in tasks for job in task.jobs}
    sources: dict[str, dict[str, Any]] = {}
    runs = []
    for task in tasks:
        for job in task.jobs:
            label = task.label.rpartition("seed=")[0] + f"seed={job.settings.seed}"
            runs.append(_entry(job, f"{label} (aimed)" if task.aim else label))
            if isinstance(job.source, Job) and (key := source_key(job)) not in listed:
                sources.setdefault(str(key), _entry(job.source, f"source of {label}"))
    entries = [*sources.values(), *runs]
    n_epochs = sum(entry["n_epochs"] for entry in entries)
    n_search = sum((MAX_TRIALS - 1) * total_epochs(t.jobs[0].settings) for t in tasks if t.aim)
    rows = [
        (entry["config"]["strategy"], entry["label"], str(entry["n_epochs"])) for entry in entries
    ]
    print_table(("Strategy", "Run", "Epochs"), rows, stderr=as_json, n_text_columns=2)
    if as_json:
        print(to_json({"runs": entries, "n_epochs": n_epochs, "most_aiming_epochs": n_search}))
    else:
        search = f", and up to {n_search:,} more for aiming" if n_search else ""
        print(f"{counted(len(entries), 'run')}, {counted(n_epochs, 'epoch')}{search}.")


def _entry(job: Job, label: str) -> dict[str, Any]:
    return {"label": label, "n_epochs": total_epochs(job.settings), "config": job.config()}
