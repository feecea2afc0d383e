"""A sweep's units of work: making them from a grid, doing one, and finding their stored runs."""

import contextlib
import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from runners.dispatch import run_job, runner_for
from runners.report.summary import folder_names, listed_figures
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.known_settings import strategies_using
from runners.resolve.stored_sources import RunSource
from runners.resolve.tasks import prepare_job
from runners.sweeps.aiming import aim, check_hit, knob_of, resolve_aimed_job, with_knob
from runners.sweeps.grids import Point
from strategies.tasks.base import Task
from utilities.errors import InputError, RunError, memory_advice
from utilities.files import hash_value
from utilities.names import counted
from utilities.provenance import code_version, training_code
from utilities.store import Run, Store

logger = logging.getLogger("prunelab")


@dataclass(frozen=True)
class Assignment:
    """One job or, if it is aimed, a job for each seed, of which the first finds the knob."""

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
    """Hash the source that is still to be found or trained, so that jobs which share it show."""
    return hash_value(job.source_job.config()) if job.source_job else None


def perform(assignment: Assignment) -> Completion:
    """Run an assignment's jobs. Whatever goes wrong ends that assignment alone."""
    completion, jobs = Completion(assignment.label), assignment.jobs
    try:
        if assignment.aim:
            closest = aim(jobs[0])[0]
            completion.runs.append(_entry(closest.result or {}))
            check_hit(jobs[0], closest)
            jobs = tuple(with_knob(job, closest.value) for job in jobs[1:])
        for job in jobs:
            completion.runs.append(_entry(run_job(job, wait=True)))
    except (InputError, RunError, OSError) as error:
        completion.error = str(error)
    except Exception as error:
        completion.error = memory_advice(error) or traceback.format_exc()
    return completion


def finished_before(assignment: Assignment) -> Completion | None:
    """Look for the result in the store, which spares a cluster job. Return None if in doubt."""
    job = assignment.jobs[0].updated({"device": "cpu"})  # a login node has no GPU
    if assignment.aim or not job.store.runs():
        return None
    with contextlib.suppress(InputError):
        task, source = prepare_job(job), job.trained_source
        if job.source_job:
            if (found := runner_for(job.source_job, task).finished_equivalent()) is None:
                return None
            source = RunSource(found)
        if (run := runner_for(job, task, source).run).finished:
            return Completion(assignment.label, [_entry(run.result() | {"reused": True})])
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
    """Split into those that can start at once, and those whose source one of the first trains."""
    seen: set[str] = set()
    early: list[Assignment] = []
    late: list[Assignment] = []
    for assignment in assignments:
        key = source_key(assignment.jobs[0])
        (late if key in seen else early).append(assignment)
        seen.update([key] if key else [])
    return early, late


def _entry(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: result[key] for key in ("run_dir", "reused")} | listed_figures(result)


def is_stale(run: Run) -> bool:
    """Tell whether other code made the run, or a source that it found or trained."""
    return training_code(run) != {code_version()["sha256"]}


def _stale_by_store(assignments: Sequence[Assignment]) -> dict[Path, list[Run]]:
    """List the stale runs of any grid. One that cannot be read is left to whoever needs it."""
    found: dict[Path, list[Run]] = {}
    for store in map(Store, sorted({a.jobs[0].settings.machine.out_dir for a in assignments})):
        found[store.path] = []
        for run in store.runs():
            with contextlib.suppress(InputError):
                found[store.path] += [run] if is_stale(run) else []
    return found


def mention_stale(assignments: Sequence[Assignment]) -> None:
    """Count all stale runs of the store. Without the data, the grid's own cannot be named."""
    for path, runs in _stale_by_store(assignments).items():
        logger.info(
            "Other code made %s in %s. Those of this grid would be set aside and trained anew.",
            counted(len(runs), "run"),
            path,
        )


def set_stale_aside(assignments: Sequence[Assignment]) -> None:
    """Clear the way to train the grid's stale runs anew, before any training starts.

    So workers and cluster jobs need no word of it, and an interrupted sweep goes on as any other.
    """
    stale = {
        run.path.absolute(): run for runs in _stale_by_store(assignments).values() for run in runs
    }
    own: dict[Path, Run] = {}
    for assignment in assignments if stale else ():
        try:
            paths = {run.path.absolute() for run in _stored_runs(assignment, list(stale.values()))}
        except InputError as error:
            raise InputError(
                f"--retrain_stale cannot look for {assignment.label}: {error}"
            ) from None
        own |= {path: stale[path] for path in paths & stale.keys()}
    runs = sorted(own.values(), key=lambda run: run.name)
    if busy := [run for run in runs if Store(run.store_path).is_running(run)]:
        raise InputError(
            f"Another process is working on {busy[0].path}, which other code began. Stop it, or "
            "wait for it, and run this command again."
        )
    for run in runs:
        store = Store(run.store_path)
        with store.locked(run):
            logger.info("Made by other code, and kept in %s", store.set_aside(run))
    logger.info("%s of this grid had been made by other code.", counted(len(runs), "run"))


def _stored_runs(assignment: Assignment, candidates: Sequence[Run]) -> Iterator[Run]:
    """Yield the assignment's runs and sources, whether or not the store holds them yet."""
    for job in assignment.jobs:
        job = job.updated({"device": "cpu"})
        task = prepare_job(job)
        # Without a GPU, a run is recorded as having no --use_amp.
        variants = [job, job.updated({"use_amp": False})] if job.settings.update.use_amp else [job]
        if assignment.aim:  # every trial counts, or the search would be steered by old results
            knob = knob_of(job)
            configs = (run.config() for run in candidates)
            values = {c[knob] for c in configs if c["strategy"] == job.settings.strategy}
            variants = [with_knob(variant, value) for variant in variants for value in values]
        for variant in variants:
            yield from _with_sources(variant, task)


def _with_sources(job: Job, task: Task) -> Iterator[Run]:
    if job.source_job is None:  # a source that was named is an input, like the data
        yield runner_for(job, task, job.source).run
        return
    for source in runner_for(job.source_job, task).equivalents():
        yield source
        if source.finished:
            with contextlib.suppress(InputError):
                yield runner_for(job, task, RunSource(source)).run
