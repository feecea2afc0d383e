"""Under torchrun: run the commands of a JSON file in turn, and record what this process saw."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import torch

from runners.commands.run import build_parser
from runners.dispatch import run_job
from runners.loop.trainer import Trainer
from runners.resolve.jobs import resolve_job
from tests.support.contrast import loss_and_gradient
from utilities import distributed, signals
from utilities.errors import Stopped
from utilities.tensors import weights_sha256

original_step, original_fsync = Trainer._step, os.fsync
record = {}


def step(self, *arguments):
    record["n_steps"] += 1
    if record["n_steps"] == record["stop_at"] and not distributed.is_main():
        signal.raise_signal(signal.SIGTERM)
    original_step(self, *arguments)
    record["masks"].append(weights_sha256(self.strategy.final_masks()))
    record["weights"] = weights_sha256(dict(self.strategy.model.named_parameters()))


def fsync(descriptor):
    record["n_writes"] += 1
    original_fsync(descriptor)


Trainer._step, os.fsync = step, fsync
torch.nn.Dropout.forward = lambda self, x: x  # or no single process could be compared with
with distributed.joined(), signals.handled():
    records = []
    for command, stop_at in json.loads(Path(sys.argv[1]).read_text()):
        record = {"n_steps": 0, "n_writes": 0, "stop_at": stop_at, "masks": []}
        try:
            record["result"] = run_job(resolve_job(build_parser().read(shlex.split(command))[1]))
        except Stopped as stop:
            record["signal"] = stop.signal_number
        records.append(record)
    distributed.only_on_main(torch.save)(loss_and_gradient(), "contrast.pt")
    Path(sys.argv[1]).with_name(f"rank{distributed.rank()}.json").write_text(json.dumps(records))
