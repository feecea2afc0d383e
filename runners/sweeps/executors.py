"""Running a sweep's assignments: in worker processes, or as Slurm jobs."""

import contextlib
import io
import logging
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from runners.resolve import plugins
from runners.resolve.jobs import Job
from runners.sweeps.assignments import Assignment, Completion, finished_before, in_waves, perform
from strategies.registry import settings_class
from utilities import signals
from utilities.devices import DEFAULT_THREADS
from utilities.errors import InputError, RunError, Stopped
from utilities.files import expanded_path
from utilities.heap import keep_freed_memory
from utilities.names import counted
from utilities.own_modules import PREFIX, ROOT
from utilities.terminal.output import show_notices

logger = logging.getLogger("prunelab")

POLL_SECONDS = 2.0
# A run resumes from its checkpoint, so a job may reach the time limit as often as it needs to.
MOST_TIMEOUTS = 1000
WARNING_SECONDS = 300  # before the time limit
DEFAULT_PARAMETERS = {"name": "prunelab", "timeout_min": 240}


class _Worker:
    """A process that takes one assignment after another, and so pays for start-up once.

    In a ProcessPoolExecutor, one worker that is killed would take all the others' work with it.
    """

    def __init__(self, number: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.number = number
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, number))
        self.process.start()
        other_end.close()


def perform_in_parallel(assignments: Sequence[Assignment], n_workers: int) -> Iterator[Completion]:
    """Yield each assignment's completion as it ends."""
    waiting = list(reversed(assignments))
    workers = [_Worker(number) for number in range(min(n_workers, len(assignments)))]
    busy: dict[Connection, tuple[_Worker, Assignment]] = {}

    def assign(worker: _Worker) -> None:
        assignment = waiting.pop()
        jobs = tuple(_with_own_hardware(job, worker.number, n_workers) for job in assignment.jobs)
        busy[worker.connection] = (worker, assignment)
        with contextlib.suppress(ConnectionError):  # reading will show that it has died
            worker.connection.send(_for_sending(replace(assignment, jobs=jobs)))

    try:
        for worker in workers:
            assign(worker)
        while busy:
            connection = wait(busy)[0]
            assert isinstance(connection, Connection)
            worker, assignment = busy.pop(connection)
            try:
                completion = connection.recv()
            except (EOFError, ConnectionError):
                worker.process.join()
                code = worker.process.exitcode
                error = f"Its process ended with code {code}; -9 often means a lack of memory."
                completion = Completion(assignment.label, error=error)
                if waiting:
                    worker = workers[worker.number] = _Worker(worker.number)
            if waiting:
                assign(worker)
            yield completion
    finally:
        for worker in workers:
            worker.connection.close()
            if worker.connection in busy:
                worker.process.terminate()  # it saves a checkpoint first
        for worker in workers:
            worker.process.join()


def _with_own_hardware(job: Job, number: int, n_workers: int) -> Job:
    """Divide the cores, and deal out the GPUs, unless the settings name their own."""
    update: dict[str, object] = {
        "threads": job.settings.machine.threads or max(1, DEFAULT_THREADS // n_workers)
    }
    # Where CUDA does not start, `auto` says why and takes the CPU.
    if job.settings.machine.device == "auto" and torch.cuda.is_available():
        update["device"] = f"cuda:{number % torch.cuda.device_count()}"
    return job.updated(update)


def _serve(connection: Connection, number: int) -> None:
    os.environ["TTY_INTERACTIVE"] = "0"  # several processes cannot share progress bars
    keep_freed_memory()
    show_notices(prefix=f"worker {number + 1}: ")
    with contextlib.suppress(EOFError, ConnectionError, Stopped), signals.handled():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on as SIGTERM
        while True:
            connection.send(perform(connection.recv()))


class ResumableAssignment:
    """A Slurm job runs this. SIGUSR2 announces its time limit, and SIGTERM its pre-emption."""

    def __call__(self, assignment: Assignment) -> Completion:
        show_notices()
        keep_freed_memory()
        # submitit's handler requeues and exits at once, perhaps within a step, so it has to wait.
        requeue = signal.getsignal(signal.SIGUSR2)
        while True:
            try:
                with signals.handled((signal.SIGTERM, signal.SIGUSR2)):
                    return perform(assignment)
            except Stopped as stop:
                # The checkpoint is safe now. After SIGTERM, work goes on until Slurm ends the job,
                # since it does not requeue one that has ended by itself.
                if stop.signal_number == signal.SIGUSR2 and callable(requeue):
                    requeue(signal.SIGUSR2, None)

    def checkpoint(self, assignment: Assignment) -> Any:
        """The run's state is in the store, so the requeued job just takes the assignment again."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, _for_sending(assignment))

    __submitit_checkpoint__ = checkpoint


def perform_on_cluster(
    assignments: Sequence[Assignment],
    cluster: str,
    parameters: Mapping[str, Any],
    most_at_once: int | None,
) -> Iterator[Completion]:
    """Submit all jobs at once and wait for them. A job depends on any that trains its source."""
    folder = expanded_path(assignments[0].jobs[0].settings.machine.out_dir).absolute() / ".slurm"
    if parameters.get("nodes", 1) != 1 or parameters.get("tasks_per_node", 1) != 1:
        raise InputError("Each job of a sweep is one process. Leave nodes and tasks_per_node at 1.")
    missing = []
    for assignment in assignments:
        if completion := finished_before(assignment):
            yield completion
        else:
            missing.append(assignment)
    jobs: list[tuple[Any, Assignment]] = []
    for wave in filter(None, in_waves(missing)):
        if cluster == "local":  # it knows no dependencies
            yield from _completions(jobs)
        after = sorted({job.job_id.partition("_")[0] for job, _ in jobs})
        submitted = _submit(wave, folder, cluster, parameters, most_at_once, after)
        jobs += zip(submitted, wave, strict=True)
        logger.info("Submitted %s, from %s on.", counted(len(wave), "job"), submitted[0].job_id)
    if missing:
        logger.info("Their logs are in %s. They go on if this command is stopped.", folder)
    yield from _completions(jobs)


def _submit(
    assignments: Sequence[Assignment],
    folder: Path,
    cluster: str,
    parameters: Mapping[str, Any],
    most_at_once: int | None,
    after: Sequence[str],
) -> list[Any]:
    import submitit
    from submitit.core.utils import FailedJobError, environment_variables

    logging.getLogger("submitit").handlers = [logging.StreamHandler()]  # off standard output
    own = dict(parameters)
    if cluster == "slurm":
        # Some clusters requeue only on request; and a validation pass cannot be cut short.
        extra = {"requeue": True, **own.get("slurm_additional_parameters", {})}
        own = {"slurm_signal_delay_s": WARNING_SECONDS, **own, "slurm_additional_parameters": extra}
        own |= {"slurm_array_parallelism": most_at_once} if most_at_once else {}
        own |= {"slurm_dependency": f"afterany:{':'.join(after)}"} if after else {}
    limits = {f"{cluster}_max_num_timeout": MOST_TIMEOUTS}
    try:
        executor = submitit.AutoExecutor(folder, cluster, **limits)
        executor.update_parameters(**(DEFAULT_PARAMETERS | own))
    except RuntimeError:
        raise InputError("Slurm's `srun` is not on the path. Run this on a login node.") from None
    except (NameError, ValueError, AssertionError) as error:
        raise InputError(f"submitit refuses --slurm: {error}") from None
    try:
        with environment_variables(**_import_variables()):
            sent = list(map(_for_sending, assignments))
            return list(executor.map_array(ResumableAssignment(), sent))
    except TypeError as error:
        raise InputError(
            f"submitit refuses --slurm: {error}. Some take a list, as [a, b]."
        ) from None
    except FailedJobError as error:
        raise RunError(f"Slurm did not take the jobs: {error}") from None


def _import_variables() -> dict[str, str]:
    """A job starts in submitit's own module, which must find ours to unpickle the assignment."""
    if PREFIX:
        return {}
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    # Without the safe path, a `models` in the working directory would come before the clone's.
    return {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def _completions(jobs: list[tuple[Any, Assignment]]) -> Iterator[Completion]:
    """Yield each job's completion as it ends, and remove the job from `jobs`."""
    while jobs:
        ended = [entry for entry in jobs if entry[0].done()]
        for job, assignment in ended:
            jobs.remove((job, assignment))
            try:
                yield job.result()
            except RuntimeError:  # killed, cancelled or out of memory
                error = f"Job {job.job_id} gave no result; see {job.paths.stderr}."
                yield Completion(assignment.label, error=error)
        if not ended:
            time.sleep(POLL_SECONDS)


def _for_sending(value: object) -> Any:
    """Wrap a value for another process, which must load the plugins before it can unpickle it."""
    return _WithPlugins(value) if plugins.loaded else value


@dataclass(frozen=True)
class _WithPlugins:
    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        _Pickler(content).dump(self.value)
        return _unpickled, ([plugin.name for plugin in plugins.loaded], content.getvalue())


def _unpickled(names: list[str], content: bytes) -> object:
    for name in names:
        plugins.load(name)
    return _Unpickler(io.BytesIO(content)).load()


class _Pickler(pickle.Pickler):
    """Pickles a plugin's settings classes by their strategy's name. Looking them up in their module
    may give other objects, since a file that also builds the model is imported again for that.
    """

    def persistent_id(self, value: object) -> tuple[str, str | None] | None:
        if isinstance(value, type):
            for name in (name for setting, name in plugins.additions if setting == "strategy"):
                for group, kind in _classes_of(name).items():
                    if value is kind:
                        return name, group
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: tuple[str, str | None]) -> type:
        return _classes_of(place[0])[place[1]]


def _classes_of(strategy: str) -> dict[str | None, type]:
    settings = settings_class(strategy)
    return {None: settings} | dict(settings.groups.items())
