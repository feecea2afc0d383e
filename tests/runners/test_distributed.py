"""Two gloo processes under torchrun, against one process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, datasets
from tests.support.cli import snapshots, without_timings
from tests.support.contrast import loss_and_gradient
from tests.support.each_strategy import PRETRAINING, TRAINING, short
from tests.support.steps import flat
from utilities.store import Run

pytestmark = pytest.mark.drill

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
TORCHRUN += ["--local_addr=127.0.0.1"]
# Batches of 7 split unevenly, and the last batch of one leaves a process without a sample.
SIZE = "--limit_train 22 --batch_size 7 --limit_test 15 --n_epochs 3"
COMMANDS = {
    name: f"--dataset cifar10 --image_size 8 {SIZE} --arch Simple {short(name)}"
    for name in TRAINING
    if name not in ("PTQ", *PRETRAINING)
}
COMMANDS["OFB"] += " --search_masking 0"  # each process draws its own patches
COMMANDS["recipe"] = (
    f"{COMMANDS['IMP']} --chunk_size 3 --duplicates 2 --adapt_grad_norm 2 --clip_norm 1 --distill "
    "--frozen fc2.bias --ema_decay 0.9 --keep_best --test_duplicates 2"
)
# ALPS would turn a difference in rounding into other masks, so it is only compared between ranks.
COMMANDS["fitted"] = f"{COMMANDS['IMP']} --method wanda --n_phases 2 --distill"
RESNET = (
    "--dataset digits --limit_train 24 --batch_size 8 --limit_test 15 --n_epochs 2 --arch ResNet20"
)
RESUMED = f"{RESNET} --strategy IMP --mixup 1 --ema_decay 0.9"
WITH_AN_UNUSED_LAYER = """
from torch import nn

def build():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    model[2].unused = nn.Linear(2, 2)
    return model
"""


def write_data(directory):
    splits = datasets.random_splits((32, 32, 3), 10, sizes=(200, 20))
    datasets.write_files(directory / "data", datasets.cifar_files(splits, 10, binary=True))


def test_two_processes_train_as_one_and_resume(cli, monkeypatch):
    """One launch serves all these cases, since each launch takes many seconds."""
    write_data(Path())
    plan = [(f"{command} --out_dir two", None) for command in COMMANDS.values()]
    Path("own.py").write_text(WITH_AN_UNUSED_LAYER)
    plan.append((f"{RESNET} --arch own.py:build --strategy IMP --pattern channel --soup 2", None))
    plan.append((f"{RESNET} --strategy IMP --pattern channel --recipe fast --n_phases 2", None))
    plan.append((f"{COMMANDS['IMP']} --method alps --distill --distill_blocks 1", None))
    plan += [(f"{RESNET} {short(name)} --batch_size 7", None) for name in PRETRAINING]
    plan += [
        (f"{RESUMED} --out_dir {store}", stop)
        for store, stop in (("a", None), ("b", 5), ("b", 3), ("b", None))
    ]
    Path("plan.json").write_text(json.dumps(plan))
    launch = [*TORCHRUN, ROOT / "tests/support/on_each_rank.py", "plan.json"]
    process = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    main, other = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))

    # SimCLR's loss on two processes is that of their joint batch.
    torch.testing.assert_close(torch.load("contrast.pt"), loss_and_gradient())

    for ours, theirs in zip(main, other, strict=True):
        assert ours["n_writes"] > 0 == theirs.pop("n_writes")
        assert theirs.items() <= ours.items()  # the masks after each step, weights and results

    # Each process draws its own dropout, so both sides of this comparison go without.
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x)
    for (name, command), record in zip(COMMANDS.items(), main, strict=False):
        one, two = cli.json(command), record["result"]
        alone, together = (
            flat(
                w
                for k, w in sorted(Run(Path(r["run_dir"])).weights().items())
                if k.endswith(("fc1.weight", "fc2.weight"))
            )
            for r in (one, two)
        )
        assert (together - alone).norm() < 1e-3 * alone.norm(), name
        for alone, together in zip(snapshots(one), snapshots(two), strict=True):
            for key in (key for key in alone if key.endswith(("n_samples", "n_correct", ".loss"))):
                assert together[key] == pytest.approx(alone[key], rel=1e-3), (name, key)

    unbroken, first, second, resumed = main[-4:]
    assert [(r["signal"], r["n_steps"]) for r in (first, second)] == [
        (signal.SIGTERM, 5),
        (signal.SIGTERM, 3),
    ]
    for key in ("weights_sha256", "ema", "phases"):
        assert without_timings(resumed["result"][key]) == without_timings(unbroken["result"][key])


def test_main_py_under_torchrun_prints_one_result_that_one_process_can_use(cli):
    command = [*TORCHRUN, ROOT / "main.py", *RESNET.split(), "--strategy=IMP", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert process.stderr.count("Plan:") == 1
    assert Run(Path(result["run_dir"])).provenance()["processes"] == 2
    measured = cli.json(f"evaluate --checkpoint {result['run_dir']}")["final"]["test"]
    assert measured["loss"] == pytest.approx(result["final"]["test"]["loss"], rel=1e-4)
    assert "processes was 2, and is 1" in cli(f"verify {result['run_dir']}").out


@pytest.mark.drill
def test_no_thread_of_the_group_outlives_the_command():
    Path("threads.py").write_text(
        "import pathlib, main\n"
        "assert main.main('--dataset digits --n_epochs 1 --limit_train 48'.split()) == 0\n"
        "names = [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "assert names and not any('gloo' in name for name in names), names\n"
    )
    launch = "-m torch.distributed.run --standalone --nproc_per_node=2 --local_addr=127.0.0.1"
    command = [sys.executable, *launch.split(), "threads.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
