"""What every strategy in the table must do. A new one is tested by being listed there."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from models.description import ModelDescription, build_model
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from strategies.registry import STRATEGIES
from tests.support.cli import interrupted, snapshots, without_timings
from tests.support.drills import drill, drills_except
from tests.support.each_strategy import PRETRAINING, PRUNING, TRAINING, short
from tests.support.residual import RESIDUAL

# Six steps an epoch.
TINY = "--dataset digits --limit_train 90 --batch_size 16 --limit_test 40 --n_epochs 4"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_seed_alone_sets_the_weights(cli, strategy):
    command = f"{TINY} {short(strategy)}"
    first, again = cli.json(command), cli.json(f"{command} --out_dir other")
    assert not again["reused"]
    assert first["weights_sha256"] == again["weights_sha256"]
    assert first["weights_sha256"] != cli.json(f"{command} --seed 1")["weights_sha256"]


@pytest.mark.parametrize(
    ("strategy", "arch"),
    [
        *((name, "Simple") for name in STRATEGIES),
        ("IMP", "Residual"),
        drill("IMP", "ResNet20"),
        # With BatchNorm. OFB takes only transformers.
        *(drill(name, "Residual") for name in STRATEGIES if name not in ("IMP", "OFB")),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one_and_its_file_tells_the_truth(cli, strategy, arch):
    command = f"{TINY} --arch {arch.replace('Residual', RESIDUAL)} {short(strategy)}"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    n_breaks = 0
    # Without training, the parts are the few layers.
    step, least_breaks = (9, 2) if strategy in TRAINING else (2, 1)
    while interrupted(cli, command, step):
        n_breaks += 1
    resumed = cli.json(command)
    assert n_breaks >= least_breaks
    for key in unbroken.keys() - {"run_dir", "config", "reused"}:
        assert without_timings(resumed[key]) == without_timings(unbroken[key]), key
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))
    if strategy in PRETRAINING:
        measured = cli.json(f"evaluate --checkpoint {resumed['run_dir']}")
        assert without_timings(measured["final"]) == without_timings(resumed["final"])
    else:
        assert_the_files_give_the_result(resumed)


def assert_the_files_give_the_result(result):
    directory = Path(result["run_dir"])
    model = build_model(
        ModelDescription(**json.loads((directory / "description.json").read_text()))
    )
    model.load_state_dict(load_file(directory / "model.safetensors"), strict=True)

    test = prepare(resolve_job(result["config"]).settings).data.test
    with torch.no_grad():
        hits = [model.eval()(b.images).argmax(1) == b.targets for b in test.evaluation_batches(16)]
    assert int(torch.cat(hits).sum()) / len(test) == result["final"]["test"]["accuracy"]
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    zeros = torch.cat([layer.weight.flatten() == 0 for layer in layers])
    assert int(zeros.sum()) / len(zeros) == result["final"]["modular_sparsity"]
    masks = load_file(directory / "masks.safetensors")
    if "quantization" not in result:  # rounding makes zeros too
        assert sum(int((~mask).sum()) for mask in masks.values()) == int(zeros.sum())
    assert not any(model.get_parameter(key)[~mask].any() for key, mask in masks.items())


@pytest.mark.parametrize("strategy", drills_except(["IMP"], STRATEGIES))
def test_the_defaults_work(cli, strategy):
    result = cli.json(f"--dataset digits --strategy {strategy}")
    final, goal = result["final"], result["config"]["goal_sparsity"]
    assert final["test"]["accuracy"] > (0.5 if strategy in PRETRAINING else 0.93)  # theirs is kNN's
    if goal is not None:
        assert final["n_zero_weights"] == round(goal * final["n_prunable_weights"])
    elif strategy in PRUNING:
        assert final["modular_sparsity"] > 0.25
