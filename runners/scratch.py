"""Runs that start from an initialisation."""

from typing import Any

from models.description import build_model
from runners.base import Execution
from runners.jobs import Job
from runners.plan import announce
from runners.setup import Setup
from strategies.base import Source


def execution(job: Job, setup: Setup) -> Execution:
    model = build_model(setup.description, job.settings.seed, setup.device, job.settings.pretrained)
    return Execution(job, setup, model, Source(), origin=None)


def run(job: Job, setup: Setup, force: bool, wait: bool) -> dict[str, Any]:
    planned = execution(job, setup)
    with announce(job, setup) as progress:
        return planned.complete(progress, force, wait)
