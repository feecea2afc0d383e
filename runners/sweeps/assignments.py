"""From a grid's points to validated work, and doing one piece of it."""

import contextlib
import logging
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from runners.api.dispatch import finished_result, run_job
from runners.report.summary import brief_of, folder_names
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.known_settings import strategies_using
from runners.sweeps.aiming import aim, check_hit, resolve_aimed_job, with_knob
from runners.sweeps.grids import Point
from utilities.errors import InputError, RunError, memory_advice
from utilities.files import hash_value

logger = logging.getLogger("prunelab")


@dataclass(frozen=True)
class Assignment:
    """One job; or, to be aimed, a job for each seed: the first finds the knob for all."""

    label: str
    jobs: tuple[Job, ...]
    aim: bool = False


@dataclass
class Completion:
    label: str
    runs: list[dict[str, Any]] = field(default_factory=list)  # `run_dir`, `reused` and so on
    error: str | None = None


def plan_assignments(points: Sequence[Point], flags: Mapping[str, Any]) -> list[Assignment]:
    """Validate every run. Flags override the grid, for the strategies that use them."""
    values = [point.values | _applicable(flags, point.values) for point in points]
    if unused := [k for k, v in flags.items() if v is not None and not any(k in p for p in values)]:
        raise InputError(f"No strategy in this grid uses --{unused[0]}. Leave it out.")
    keys = dict.fromkeys(key for point in values for key in point)
    varied = [key for key in keys if len({str(point.get(key)) for point in values}) > 1]
    data_names = folder_names(PurePath(str(given.get("dataset"))) for given in values)

    assignments: dict[str, Assignment] = {}
    for point, given in zip(points, values, strict=True):
        shown = given | {"dataset": data_names[PurePath(str(given.get("dataset")))]}
        label = " ".join(f"{key}={shown[key]}" for key in varied if given.get(key) is not None)
        seeds = [flags["seed"]] if flags.get("seed") is not None else point.seeds
        try:
            resolve = resolve_aimed_job if point.aim else resolve_job
            jobs = [resolve(given | {"seed": seed}) for seed in seeds]
        except InputError as error:
            raise InputError(f"In the grid{f', at {label}' if label else ''}: {error}") from None
        for group in [jobs] if point.aim else [[job] for job in jobs]:
            seed_list = ",".join(str(job.settings.seed) for job in group)
            assignment = Assignment(f"{label} seed={seed_list}".strip(), tuple(group), point.aim)
            assignments.setdefault(
                hash_value([point.aim, *(job.config() for job in group)]), assignment
            )
    early, late = in_waves(assignments.values())
    return early + late


def source_key(job: Job) -> str | None:
    """Equal for jobs that share a source which is still to be found or trained."""
    return hash_value(job.source_job.config()) if job.source_job else None


def perform(assignment: Assignment) -> Completion:
    """Whatever goes wrong in an assignment ends that assignment alone."""
    completion, jobs = Completion(assignment.label), assignment.jobs
    try:
        if assignment.aim:
            closest = aim(jobs[0])[0]
            completion.runs.append(_brief(closest.result or {}))
            check_hit(jobs[0], closest)
            jobs = tuple(with_knob(job, closest.value) for job in jobs[1:])
        for job in jobs:
            completion.runs.append(_brief(run_job(job, wait=True)))
    except (InputError, RunError, OSError) as error:
        completion.error = str(error)
    except Exception as error:
        completion.error = memory_advice(error) or traceback.format_exc()
    return completion


def finished_before(assignment: Assignment) -> Completion | None:
    """What the store has already, which spares starting a cluster job. None if in doubt."""
    with contextlib.suppress(InputError):
        if not assignment.aim and (result := finished_result(assignment.jobs[0])):
            return Completion(assignment.label, [_brief(result)])
    return None


def _applicable(flags: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    stated = {**values, **flags}
    names = {
        str(stated.get("strategy") or "Dense").lower(),
        str(stated.get("use_pretrained")).lower(),
    }
    return {
        k: v for k, v in flags.items() if names & {name.lower() for name in strategies_using(k)}
    }


def in_waves(assignments: Iterable[Assignment]) -> tuple[list[Assignment], list[Assignment]]:
    """Each source's first user trains it, and goes early so that the others need not wait."""
    seen: set[str] = set()
    early: list[Assignment] = []
    late: list[Assignment] = []
    for assignment in assignments:
        key = source_key(assignment.jobs[0])
        (late if key in seen else early).append(assignment)
        seen.update([key] if key else [])
    return early, late


def _brief(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: result[key] for key in ("run_dir", "reused")} | brief_of(result)
