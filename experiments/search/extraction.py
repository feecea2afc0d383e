"""A short search on a pretrained ViT: does the extracted subnet equal the masked supernet?

It takes the flags of an OFB run, and leaves nothing behind.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from experiments.common import run_parser, run_program
from experiments.search import google_vit
from experiments.search.masked import masked_model
from models.description import ModelDescription
from runners import dispatch
from runners.resolve.jobs import resolve_job
from runners.resolve.stored_sources import RunSource
from runners.resolve.tasks import prepare_job
from strategies.vit_search.ofb import OFB
from utilities.errors import InputError
from utilities.terminal.output import show_notices
from utilities.terminal.progress import Progress
from utilities.terminal.tables import Table

N_IMAGES = 16
TOLERANCE = 1e-4  # as a share of the largest logit


def main(arguments: Sequence[str]) -> None:
    _, flags = run_parser("experiments/search/search_pretrained.sh", __doc__).read(arguments)
    show_notices()
    with tempfile.TemporaryDirectory() as store:
        if flags.get("arch") is None and flags.get("checkpoint") is None:
            converted = google_vit.write_converted(Path(store))
            flags |= {"arch": google_vit.ARCH, "checkpoint": str(converted)}
        job = resolve_job(flags | {"strategy": "OFB", "finetune_epochs": 0, "out_dir": store})
        if job.source is None:
            raise InputError("Name a trained transformer, with --pretrained or --checkpoint.")
        task = prepare_job(job)
        runner = dispatch.runner_for(job, task, job.source)
        result, strategy, run = runner.complete(Progress(0)), runner.strategy, runner.run
        subnet = RunSource(run).load(ModelDescription(**run.description()), task.device).eval()
    assert isinstance(strategy, OFB) and strategy.search is not None
    images = next(task.data.test.evaluation_batches(N_IMAGES)).images
    with torch.no_grad():
        expected, logits = masked_model(strategy.search.supernet)(images), subnet(images)
    difference, largest = float((logits - expected).abs().max()), float(expected.abs().max())
    search = result["search"]
    source = result["trained"]["test"]
    row = {
        "The source gets right": f"{source['n_correct']} of {source['n_samples']}",
        "Steps": str(result["training"]["n_steps"]),
        "Dense multiply-adds": f"{search['dense_flops']:,}",
        "Share kept": f"{search['flops'] / search['dense_flops']:.4f}",
        "Embedding": str(search["widths"]["embedding"]),
        "Largest logit": f"{largest:.2f}",
        "Largest difference from the masked supernet": f"{difference:.1e}",
    }
    Table(list(row), [list(row.values())]).print_markdown()
    sys.exit(not difference <= TOLERANCE * largest)


if __name__ == "__main__":
    run_program(main)
