"""The moving average, the best epoch, and when a run evaluates and saves."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from strategies.tasks.evaluation import Evaluator
from tests.support import datasets
from tests.support.cli import run_until_signal, snapshots
from tests.support.each_strategy import PRUNING, TRAINING
from utilities.store import Store

SMALL = "--dataset digits --limit_train 100"


def weights(result, name):
    return load_file(f"{result['run_dir']}/{name}.safetensors")


def test_the_average_follows_its_recurrence_once_per_update_and_changes_no_training(cli):
    command = (
        f"{SMALL} --arch ResNet20 --limit_test 20 --batch_size 100 --chunk_size 50 --n_epochs 2"
    )
    result = cli.json(f"{command} --ema_decay 0.75 --keep_epochs [1]")
    assert result["weights_sha256"] == cli.json(command)["weights_sha256"]
    first, second, third, average = (
        weights(result, name) for name in ("initial", "epoch-1", "model", "ema")
    )
    for key in ("conv1.weight", "linear.bias", "bn1.running_var"):
        expected = 0.75 * (0.75 * first[key] + 0.25 * second[key]) + 0.25 * third[key]
        torch.testing.assert_close(average[key], expected)
    measured = cli.json(f"evaluate --checkpoint {result['run_dir']}/ema.safetensors")
    assert measured["weights_sha256"] == result["ema"]["weights_sha256"]
    assert measured["final"]["val"]["loss"] == snapshots(result)[-1]["ema.val.loss"]


@pytest.mark.parametrize("strategy", ["Dense", *(name for name in PRUNING if name in TRAINING)])
def test_the_average_revives_no_pruned_weight(cli, strategy):
    result = cli.json(f"{SMALL} --n_epochs 4 --strategy {strategy} --ema_decay 0.9")
    final, average = weights(result, "model"), weights(result, "ema")
    assert not any(average[key][final[key] == 0].any() for key in final)
    assert not torch.equal(average["fc1.weight"], final["fc1.weight"])


def test_the_best_epoch_is_kept_when_evaluating_and_saving_are_out_of_step(cli):
    command = f"{SMALL} --n_epochs 9 --learning_rate '(Constant, 0.6)' --keep_best"
    command += " --test_interval 2 --save_every 3"
    run_until_signal(command, "runners.loop.trainer:Trainer._step", 8 * 4 + 1, signal.SIGKILL)
    (run,) = Store("runs").runs()
    saved = [torch.load(path)["training"]["position"]["epoch"] for path in run.checkpoints]
    assert saved == [6, 3, 0]

    result = cli.json(command)
    accuracy = {
        line["epoch"]: line["val.accuracy"] for line in snapshots(result) if "val.accuracy" in line
    }
    assert list(accuracy) == [0, 2, 4, 6, 8, 9]
    assert result["best"]["epoch"] == max(accuracy, key=accuracy.get) < 9
    measured = cli.json(f"evaluate --checkpoint {run.name}/best.safetensors")
    assert measured["final"]["val"]["accuracy"] == max(accuracy.values())
    assert cli("report --output out").code == 0


def test_without_epoch_checkpoints_a_killed_run_starts_its_stage_again(cli):
    command = f"{SMALL} --n_epochs 3 --save_every 0"
    run_until_signal(command, "runners.loop.trainer:Trainer._step", 11, signal.SIGKILL)
    assert [line["epoch"] for line in snapshots(cli.json(command))] == [0, 1, 2, 3]
    assert "after 0 steps" in cli.last.err


def test_the_best_epoch_is_at_the_final_sparsity_and_can_be_a_source(cli):
    result = cli.json(
        "--dataset digits --n_epochs 6 --strategy GMP --goal_sparsity 0.99 --keep_best"
    )
    assert result["best"]["n_zero_weights"] == result["final"]["n_zero_weights"]
    assert result["best"]["val"]["accuracy"] < max(
        line["val.accuracy"] for line in snapshots(result)
    )
    chained = cli.json(
        f"--strategy IMP --goal_sparsity 0.995 --checkpoint {result['run_dir']}/best.safetensors"
    )
    assert chained["trained"]["val"]["loss"] == result["best"]["val"]["loss"]
    assert cli.json(f"verify {chained['run_dir']}")["identical"]
    assert "has no ema.safetensors" in cli.refusal(
        f"evaluate --checkpoint {result['run_dir']}/ema.safetensors"
    )


def test_duplicates_in_evaluation_change_the_figures_and_not_the_weights(cli):
    splits = datasets.random_splits((32, 32, 3), 10)
    datasets.write_files(Path("data"), datasets.cifar_files(splits, 10, binary=True))
    command = "--dataset cifar10 --arch Simple --n_epochs 1"
    plain, averaged = cli.json(command), cli.json(f"{command} --test_duplicates 3")
    assert plain["weights_sha256"] == averaged["weights_sha256"]
    assert averaged["final"]["test"]["n_samples"] == 10
    assert averaged["final"]["test"]["loss"] != plain["final"]["test"]["loss"]
    measured = cli.json(f"evaluate --checkpoint {averaged['run_dir']} --batch_size 3")
    assert measured["final"]["test"]["loss"] == pytest.approx(averaged["final"]["test"]["loss"])


@pytest.mark.parametrize(
    ("flags", "n_tests"), [("", 1), ("--recalibrate_batches 1", 2), ("--strategy Warm", 2)]
)
def test_the_finished_model_is_tested_again_only_if_it_may_have_changed(
    cli, monkeypatch, flags, n_tests
):
    Path("warm.py").write_text(
        "import prunelab\n"
        "from prunelab.strategies.dense import Dense\n"
        "@prunelab.register_strategy\n"
        "class Warm(Dense):\n"
        "    def finish(self):\n"
        "        self.model.linear.register_forward_hook(lambda *call: 0 * call[2])\n"
    )
    passes, one_pass = [], Evaluator._pass
    monkeypatch.setattr(Evaluator, "_pass", lambda *call: passes.append(call[2]) or one_pass(*call))
    result = cli.json(f"{SMALL} --arch ResNet20 --n_epochs 1 --plugin warm.py {flags}")
    assert passes.count("test") == n_tests
    assert (result["final"]["test"]["loss"] == result["trained"]["test"]["loss"]) == (n_tests == 1)
