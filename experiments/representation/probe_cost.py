"""A probe's time against one pass of its backbone, and its accuracy against scikit-learn's.

It takes the flags of a LinearProbe run, starts from an empty cache of features, and leaves nothing
behind. Use an idle machine.
"""

import os
import tempfile
import time
from collections.abc import Sequence

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.common import hardware, run_parser, run_program
from runners import dispatch
from runners.resolve.jobs import resolve_job
from runners.resolve.known_settings import read_config
from runners.resolve.tasks import prepare_job
from strategies.representation.probe import LinearProbe
from utilities.data.splits import ResidentSplit
from utilities.errors import InputError
from utilities.terminal.progress import Progress
from utilities.terminal.tables import Table


def main(arguments: Sequence[str]) -> None:
    parser = run_parser("experiments/representation/probe_cost.sh", __doc__, with_config=True)
    options, flags = parser.read(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        fixed = {"strategy": "LinearProbe", "out_dir": scratch, "device": "cpu"}
        job = resolve_job(read_config(options.config) | flags | fixed)
        if job.source is None:
            raise InputError("Name the backbone with --checkpoint or --pretrained.")
        task = prepare_job(job)
        os.environ["PRUNELAB_CACHE"] = scratch
        started = time.perf_counter()
        runner = dispatch.runner_for(job, task, job.source)
        result, probe = runner.complete(Progress(0)), runner.strategy
        probe_seconds = time.perf_counter() - started
    assert isinstance(probe, LinearProbe)

    started = time.perf_counter()
    with torch.no_grad():
        for split in (task.data.train, task.data.val, task.data.test):
            for batch in split.evaluation_batches(job.settings.data.forward_size):
                probe.backbone.eval()(batch.images)
    pass_seconds = time.perf_counter() - started

    train, test = probe.features.train, probe.features.test
    assert isinstance(train, ResidentSplit) and isinstance(test, ResidentSplit)
    regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    regression.fit(train.pixels.numpy(), train.labels.numpy())
    reference = regression.score(test.pixels.numpy(), test.labels.numpy())
    row = {
        "One pass (s)": f"{pass_seconds:.1f}",
        "The whole probe (s)": f"{probe_seconds:.1f}",
        "Ratio": f"{probe_seconds / pass_seconds:.2f}",
        "Probe (%)": f"{100 * result['final']['test']['accuracy']:.2f}",
        "scikit-learn (%)": f"{100 * reference:.2f}",
    }
    print(f"{hardware(task.device)}.")
    Table(list(row), [list(row.values())]).print_markdown()


if __name__ == "__main__":
    run_program(main)
