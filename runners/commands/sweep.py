"""The commands that make many runs: `sweep` and `aim`."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from runners.commands.parsing import add_config, parser_for, program, refuse_torchrun, with_plugins
from runners.commands.report import add_selection, report_directory
from runners.report.summary import main_score, main_score_text, scores_of, selection_score
from runners.resolve.known_settings import all_settings, read_config
from runners.sweeps.aiming import (
    AIM_TOLERANCE,
    MAX_TRIALS,
    aim,
    check_hit,
    knob_of,
    resolve_aimed_job,
)
from runners.sweeps.grids import read_grid
from utilities.errors import InputError, RunError
from utilities.files import expanded_path, to_json
from utilities.names import counted, printable
from utilities.settings.reading import Parser
from utilities.snapshots import flattened
from utilities.store import Run
from utilities.terminal.output import percent
from utilities.terminal.tables import Table

if TYPE_CHECKING:
    from runners.sweeps.assignments import Completion

logger = logging.getLogger("prunelab")

TIME_KEYS = ("timeout_min", "slurm_timeout_min", "slurm_time")
EXTRA = "slurm_additional_parameters"
# Slurm's forms: MM, MM:SS, HH:MM:SS, D-HH, D-HH:MM and D-HH:MM:SS.
TIME_FORMS = (
    r"(?P<minutes>\d+)(:(?P<seconds>\d+))?",
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)",
    r"(?P<days>\d+)-(?P<hours>\d+)(:(?P<minutes>\d+)(:(?P<seconds>\d+))?)?",
)
SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


def _sweep_parser() -> Parser:
    parser = parser_for(sweep_command)
    parser.usage = "%(prog)s GRID.yaml [--dry_run] [--jobs N] [--report DIR] [--SETTING VALUE ...]"
    parser.add_argument("grid", help="A grid file, or a W&B sweep file.")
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
    parser.add_argument("--report", metavar="DIR", help="End with a report on these runs.")
    add_selection(parser)
    parser.add_switch(
        "retrain_stale",
        "Train anew the grid's runs and sources that other code made; the old ones are set aside.",
    )
    parser.add_switch("dry_run", "List the runs and estimate their hours; needs no data.")
    parser.add_switch("json", "Print the outcome as one JSON object.")
    parser.add_any_setting(all_settings(), program())
    return parser


@functools.partial(with_plugins, takes_grid=True)
def sweep_command(arguments: Sequence[str]) -> None:
    """Run every combination of a grid file. A second call does only what is missing.

    Any setting given as a flag overrides the grid, for the strategies that use it.
    """
    parser = _sweep_parser()
    options, flags = parser.read(arguments)
    refuse_torchrun(parser)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs should be at least 1")
    if options.slurm and options.executor == "here":
        parser.error("--slurm needs --executor slurm")
    slurm = _submitit_parameters(options.slurm)
    report = None if options.report is None else report_directory(options.report)
    points = read_grid(expanded_path(options.grid))
    # Only now, since these import torch.
    from runners.resolve.precedence import without_data
    from runners.sweeps.assignments import mention_stale, perform, plan_assignments, set_stale_aside
    from runners.sweeps.dry_run import print_plan
    from runners.sweeps.executors import perform_in_parallel, perform_on_cluster

    with without_data() if options.dry_run else contextlib.nullcontext():
        assignments = plan_assignments(points, flags)
    if options.dry_run:
        print_plan(assignments, options.json)
        if options.retrain_stale:
            mention_stale(assignments)
        return
    if options.retrain_stale:
        set_stale_aside(assignments)

    if options.executor != "here":
        outcomes = perform_on_cluster(assignments, options.executor, slurm, options.jobs)
    elif (options.jobs or 1) > 1:
        outcomes = perform_in_parallel(assignments, options.jobs)
    else:
        outcomes = map(perform, assignments)
    completions = []
    for number, completion in enumerate(outcomes, 1):
        logger.info(
            "[%d/%d] %s: %s", number, len(assignments), completion.label, _verdict(completion)
        )
        completions.append(completion)
    _conclude(completions, report, bool(options.select), options.json)


def _conclude(
    completions: Sequence[Completion], report: Path | None, select: bool, as_json: bool
) -> None:
    from runners.sweeps.assignments import is_stale

    runs = [run for completion in completions for run in completion.runs]
    failed = [completion for completion in completions if completion.error]
    if as_json:
        print(to_json({"runs": runs, "failed": list(map(asdict, failed))}))
    n_reused = sum(run["reused"] for run in runs)
    logger.info(
        "%d trained, %d finished before, %d failed.", len(runs) - n_reused, n_reused, len(failed)
    )
    stored = [Run(Path(run["run_dir"])) for run in runs]
    if n_stale := sum(map(is_stale, stored)):
        logger.warning(
            "Other code made %s of this grid, or their sources. --retrain_stale trains those anew.",
            counted(n_stale, "run"),
        )
    if report and runs:
        from runners.report.document import Choices, write_report

        write_report(stored, report, select, Choices(), stderr=as_json)
    if failed:
        raise RunError("These failed:" + "".join(f"\n  {o.label}: {o.error}" for o in failed))


def _submitit_parameters(texts: Sequence[str]) -> dict[str, Any]:
    """Read --slurm. A time limit becomes `timeout_min`, the only form that submitit can requeue."""
    own = dict(map(_submitit_parameter, texts))
    limits = {key: own.pop(key) for key in TIME_KEYS if key in own}
    if not isinstance(own.get(EXTRA, {}), dict):
        raise InputError(f"--slurm {EXTRA} takes a mapping, such as {{qos: high}}.")
    if "time" in own.get(EXTRA, {}):
        limits[f"{EXTRA}: time"] = own[EXTRA].pop("time")
    minutes = {_minutes(key, str(value)) for key, value in limits.items()}
    if len(minutes) > 1:
        raise InputError(f"--slurm gives different time limits: {', '.join(limits)}. Keep one.")
    return own | ({"timeout_min": minutes.pop()} if minutes else {})


def _minutes(key: str, text: str) -> int:
    for form in TIME_FORMS:
        if match := re.fullmatch(form, text.strip()):
            seconds = sum(SECONDS[unit] * int(n) for unit, n in match.groupdict("0").items())
            if seconds:
                return math.ceil(seconds / 60)  # as Slurm rounds
    raise InputError(
        f"--slurm {key}={text}: give a time limit above 0, as minutes (90), HH:MM:SS (1:30:00) or "
        "D-HH:MM:SS (2-00:00:00). A job that reaches it is requeued."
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
        # In a mapping too, a time must stay as it was typed.
        return key, yaml.safe_load(re.sub(r"(?<=[\s\[])\d+(:\d+)+(?=\s*[,}\]])", r"'\g<0>'", value))
    except yaml.YAMLError:
        raise InputError(
            f"--slurm {text}: write a list as [a, b], and a mapping as {{a: b}}."
        ) from None


def _verdict(completion: Completion) -> str:
    if completion.error:
        return f"failed. {completion.error}"
    return "; ".join(
        f"{main_score_text(run) if 'scores' in run else percent(run['accuracy'])} at "
        f"{percent(run['sparsity'])} sparsity"
        for run in completion.runs
    )


@with_plugins
def aim_command(arguments: Sequence[str]) -> None:
    """Search the knob of STR (weight_decay), CS or DST (penalty) for --goal_sparsity.

    The search starts from the knob's value, and each trial is an ordinary run in the store.
    """
    parser = parser_for(aim_command)
    parser.usage = "%(prog)s --dataset NAME --strategy NAME --goal_sparsity S [--SETTING VALUE ...]"
    add_config(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=AIM_TOLERANCE,
        help=f"The share by which the remaining weights may be off. Default: {AIM_TOLERANCE}.",
    )
    parser.add_argument(
        "--max_trials", type=int, default=MAX_TRIALS, help=f"Default: {MAX_TRIALS}."
    )
    parser.add_switch("json", "Print the closest run's result, with `knob`, as one JSON object.")
    parser.add_any_setting(all_settings(), program())
    options, flags = parser.read(arguments)
    refuse_torchrun(parser)
    if not options.tolerance > 0 or options.max_trials < 1:
        parser.error("--tolerance and --max_trials should be above 0")
    given = read_config(options.config) | flags
    job = resolve_aimed_job(given)
    knob = knob_of(job)
    trials = aim(job, options.tolerance, options.max_trials)

    closest = trials[0]
    assert closest.result is not None
    scores = scores_of(closest.result)
    shown = [score] if (score := selection_score(scores) or main_score(scores)) else []
    rows = []
    for trial in sorted(trials, key=lambda trial: trial.value):
        final = flattened(trial.result["final"]) if trial.result else {}
        sparsity = percent(trial.sparsity) if final else "diverged"
        rows.append([f"{trial.value:g}", sparsity, *(score.text(final) for score in shown)])
    Table((knob, "Sparsity", *(s.heading for s in shown)), rows).print(stderr=options.json)
    if options.json:
        print(to_json(closest.result | {"knob": {knob: closest.value}}))
    else:
        print(f"Closest: --{knob} {closest.value:g}, in {printable(closest.result['run_dir'])}")
    check_hit(job, closest, options.tolerance)
