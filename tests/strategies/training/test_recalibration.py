import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from strategies.training.recalibration import recalibrate
from tests.support.residual import RESIDUAL
from utilities.seeding import generator_for
from utilities.store import Run

BATCHES = list(3 + 2 * torch.randn(4, 50, 2, generator=generator_for(0)))
SMALL = f"--dataset digits --arch {RESIDUAL} --limit_train 96 --limit_test 20 --n_epochs 2"


def test_statistics_are_averaged_or_moved_with_dropout_off_and_modes_restored():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(2))
    model[1].eval().running_mean.fill_(100)
    moved = copy.deepcopy(model)
    recalibrate(model, BATCHES)
    torch.testing.assert_close(model[1].running_mean, torch.cat(BATCHES).mean(0))
    torch.testing.assert_close(model[1].running_var, torch.stack(BATCHES).var(1).mean(0))
    assert [layer.training for layer in model] == [True, False]
    assert model[1].momentum == 0.1

    recalibrate(moved, BATCHES[:1], momentum=0.25)
    torch.testing.assert_close(moved[1].running_mean, 75 + 0.25 * BATCHES[0].mean(0))


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy IMP --n_epochs_per_phase 0",
        "--strategy IMP --n_epochs_per_phase 0 --rewind_epoch 1",
        "--strategy GSM",
        "--strategy DNW",
    ],
)
def test_the_step_changes_the_statistics_and_nothing_else(cli, flags):
    plain, tuned = (
        Run(
            Path(
                cli.json(f"{SMALL} {flags} --goal_sparsity 0.3 --recalibrate_batches {n}")[
                    "run_dir"
                ]
            )
        ).weights()
        for n in (0, 5)
    )
    changed = {key for key in plain if not torch.equal(plain[key], tuned[key])}
    assert changed == {key for key in plain if "running" in key or "num_batches" in key}
    assert tuned["norm.num_batches_tracked"] == 5
