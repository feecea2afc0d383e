"""Lottery tickets: IMP with rewinding, and the control that has new random weights."""

from pathlib import Path

import pytest
import torch

from runners.loop.trainer import Trainer
from tests.support import own_task
from tests.support.cli import interrupted, without_timings
from utilities.store import Run

TICKETS = (
    "--dataset digits --limit_train 64 --limit_test 40 --strategy IMP --n_epochs 2 --n_phases 2 "
    "--goal_sparsity 0.36 --retrain_schedule LRW --n_epochs_per_phase 2"
)
CONTROLLED = f"{TICKETS} --rewind_epoch 0 --reinit_control"


def test_a_control_has_the_tickets_masks_and_rates_but_new_weights(cli, monkeypatch):
    starts, train = {}, Trainer._train_epoch

    def noting(trainer, stage):
        starts.setdefault(stage.name, stage.module.fc1.weight.detach().clone())
        train(trainer, stage)

    monkeypatch.setattr(Trainer, "_train_epoch", noting)
    result = cli.json(CONTROLLED)
    run, initial = Run(Path(result["run_dir"])), starts["training"]
    assert list(run.stage_rates().values()) == [run.source_run().stage_rates()["training"]] * 4
    for phase, sparsity in zip(result["phases"], (0.2, 0.36), strict=True):
        ticket, control = (starts[f"phase {phase['phase']}{end}"] for end in ("", ", control"))
        kept = ticket != 0
        assert ticket.equal(initial * kept) and kept.equal(control != 0)
        assert abs(torch.corrcoef(torch.stack([ticket[kept], control[kept]]))[0, 1]) < 0.03
        assert float(control[kept].std()) == pytest.approx(float(initial.std()), rel=0.03)
        for key in ("finetune", "control"):
            assert phase[key]["modular_sparsity"] == pytest.approx(sparsity, abs=1e-4)
            assert phase[key]["test"]["n_samples"] == 40
        assert phase["finetune"]["test"]["loss"] != phase["control"]["test"]["loss"]
    assert result["weights_sha256"] == cli.json(f"{TICKETS} --rewind_epoch 0")["weights_sha256"]


def test_a_controlled_run_resumes_in_every_stage(cli):
    unbroken = cli.json(f"{CONTROLLED} --out_dir unbroken")
    while interrupted(cli, CONTROLLED, 3):
        pass
    resumed = cli.json(CONTROLLED)
    for key in ("weights_sha256", "phases", "training"):
        assert without_timings(resumed[key]) == without_timings(unbroken[key])


def test_a_model_that_is_built_the_same_every_time_has_no_control(cli):
    own_task.write("\ndef fixed():\n    torch.manual_seed(0)\n    return build()\n")
    flags = f"{own_task.flags('validated')} --strategy IMP --rewind_epoch 0 --reinit_control"
    assert "control" in cli.json(flags)["phases"][0]
    assert "same ones with every seed" in cli.refusal(f"{flags} --arch task.py:fixed")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rewind_epoch None", "Add --rewind_epoch"),
        ("--soup 2", "--soup would count"),
        ("--keep_best", "--keep_best would count"),
        ("--retrain_schedule linear", "no search decides"),
        ("--n_epochs_per_phase 0", "epochs in each phase"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{CONTROLLED} {flags}")
