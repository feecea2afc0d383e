"""Run every combination of a grid file. A second call does only what is missing.

Any setting given as a flag overrides the grid, for the strategies that use it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from runners.commands.parsing import program, refuse_torchrun, with_plugins
from runners.commands.report import add_selection, report_directory
from runners.report.summary import headline_text
from runners.resolve.known_settings import all_settings
from runners.sweeps.grids import read_grid
from runners.sweeps.time_limits import with_limit_in_minutes
from utilities.errors import InputError, RunError
from utilities.files import expanded_path, to_json
from utilities.names import counted
from utilities.settings.flags import Parser
from utilities.store.run import Run
from utilities.terminal.output import percent

if TYPE_CHECKING:
    from runners.sweeps.assignments import Assignment, Completion

logger = logging.getLogger("prunelab")


def build_parser() -> Parser:
    parser = Parser(program("sweep"), __doc__)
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
def main(arguments: Sequence[str]) -> None:
    parser = build_parser()
    options, flags = parser.read(arguments)
    refuse_torchrun(parser)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs should be at least 1")
    if options.slurm and options.executor == "here":
        parser.error("--slurm needs --executor slurm")
    options.slurm = with_limit_in_minutes(dict(map(_submitit_parameter, options.slurm)))
    options.report = None if options.report is None else report_directory(options.report)
    points = read_grid(expanded_path(options.grid))
    # Only now, since these import torch.
    from runners.resolve.preprocessing import without_data
    from runners.sweeps.assignments import plan_assignments
    from runners.sweeps.dry_run import print_plan
    from runners.sweeps.stale import mention_stale, set_stale_aside

    with without_data() if options.dry_run else contextlib.nullcontext():
        assignments = plan_assignments(points, flags)
    if options.dry_run:
        print_plan(assignments, options.json)
        if options.retrain_stale:
            mention_stale(assignments)
        return
    if options.retrain_stale:
        set_stale_aside(assignments)
    _sweep(assignments, options)


def _sweep(assignments: Sequence[Assignment], options: Namespace) -> None:
    from runners.sweeps.stale import is_stale

    completions = []
    for number, completion in enumerate(_perform_all(assignments, options), 1):
        logger.info(
            "[%d/%d] %s: %s", number, len(assignments), completion.label, _verdict(completion)
        )
        completions.append(completion)
    runs = [run for completion in completions for run in completion.runs]
    failed = [completion for completion in completions if completion.error]
    if options.json:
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
    if options.report and runs:
        from runners.report.document import write_report
        from runners.report.tables import Choices

        write_report(stored, options.report, bool(options.select), Choices(), stderr=options.json)
    if failed:
        raise RunError("These failed:" + "".join(f"\n  {o.label}: {o.error}" for o in failed))


def _perform_all(assignments: Sequence[Assignment], options: Namespace) -> Iterator[Completion]:
    from runners.sweeps.assignments import perform
    from runners.sweeps.cluster import perform_on_cluster
    from runners.sweeps.workers import perform_in_parallel

    if options.executor != "here":
        return perform_on_cluster(assignments, options.executor, options.slurm, options.jobs)
    return (
        perform_in_parallel(assignments, options.jobs)
        if (options.jobs or 1) > 1
        else map(perform, assignments)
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
        f"{headline_text(run) if 'scores' in run else percent(run['accuracy'])} at "
        f"{percent(run['sparsity'])} sparsity"
        for run in completion.runs
    )
