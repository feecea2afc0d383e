"""Weights that were made elsewhere."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune

from models.families import Simple, SimpleCNN
from utilities.store import Run

EVALUATE = "evaluate --dataset digits --checkpoint w.pt"
IMP = "--dataset digits --strategy IMP --checkpoint w.pt --n_epochs_per_phase 1"


@pytest.fixture
def trained(trained_once):
    result = trained_once("--dataset digits --n_epochs 2")
    weights = load_file(f"{result['run_dir']}/model.safetensors")
    torch.save(weights, "w.pt")
    return result, weights


def with_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False),
        lambda w, path: torch.save({"state_dict": with_prefix("module.", w), "epoch": 3}, path),
        lambda w, path: torch.save(
            {"net": with_prefix("_orig_mod.module.", w), "acc": np.float64(9)}, path
        ),
        lambda w, path: torch.save(
            {"model": with_prefix("model.", w), "args": argparse.Namespace(a=1)}, path
        ),
    ],
)
def test_the_usual_wrappers_and_prefixes(cli, trained, save):
    result, weights = trained
    save(weights, "w.pt")
    measured = cli.json(EVALUATE)
    assert measured["weights_sha256"] == result["weights_sha256"]
    assert measured["final"]["test"]["loss"] == result["final"]["test"]["loss"]


def test_masks_of_torchs_pruning_are_applied_and_stay(cli):
    model = Simple((1, 8, 8), 10)
    prune.random_unstructured(model.fc1, "weight", 0.5)
    weights = model.state_dict()
    weights["fc2.weight_orig"] = weights.pop("fc2.weight")
    torch.save(weights, "w.pt")
    assert cli.json(EVALUATE)["final"]["layer_sparsity"] == {"fc1": 0.5, "fc2": 0}
    result = cli.json(f"{IMP} --goal_sparsity 0.6 --n_epochs 2 --learning_rate '(Linear, 0.1)'")
    assert (
        not Run(Path(result["run_dir"])).weights()["fc1.weight"][model.fc1.weight_mask == 0].any()
    )


def test_a_history_is_asked_for_and_never_invented(cli, trained):
    for partial in ("", "--n_epochs 2", "--learning_rate '(Linear, 0.1)'"):
        message = cli.refusal(f"{IMP} {partial} --retrain_schedule ALLR")
        assert all(
            part in message
            for part in ("--n_epochs", "--learning_rate", "constant, cosine, linear")
        )
    searched = cli.json(IMP)
    assert searched["config"]["retrain_schedule"] == "linear"
    assert Run(Path(searched["run_dir"])).history() is None
    tuned = cli.json(
        f"{IMP} --retrain_schedule linear --retrain_schedule_init 0.1 --retrain_schedule_warmup 0"
    )
    assert Run(Path(tuned["run_dir"])).history() is None
    assert cli.json(f"{IMP} --n_epochs_per_phase 0")["final"]["modular_sparsity"] > 0.89


def test_a_described_file_retrains_like_the_run_it_came_from(cli, trained):
    result, _ = trained
    described = cli.json(
        f"{IMP} --n_epochs 2 --learning_rate '{result['config']['learning_rate']}' --out_dir other"
    )
    chained = cli.json(f"--strategy IMP --checkpoint {result['run_dir']} --n_epochs_per_phase 1")
    assert described["weights_sha256"] == chained["weights_sha256"]


@pytest.mark.usefixtures("trained")
def test_the_authors_history_is_read_with_its_warm_up(cli):
    rates = [0.3 * step / 41 for step in range(41)] + [0.3] * 41 + [0.007] * 41
    history = Path("iteration-lr-dict.json")
    history.write_text(json.dumps({str(step): rate for step, rate in enumerate(rates, 1)}))
    run = Run(Path(cli.json(f"{IMP} --retrain_schedule FT")["run_dir"]))
    assert run.stage_rates() == {"phase 1": [0.007] * 41}
    assert (run.history().n_epochs, run.history().n_epochs_warmup) == (3, 1)

    assert "Give the --n_epochs" in cli.refusal(f"{IMP} --batch_size 100")
    history.write_text('{"1": 0.1, "3": 0.1}')
    assert history.name in cli.refusal(IMP)


def test_keys_that_do_not_fit_are_named(cli):
    torch.save(SimpleCNN((1, 8, 8), 10).state_dict(), "w.pt")
    message = cli.refusal(EVALUATE)
    assert all(
        part in message
        for part in ("Missing: fc1.weight", "Unexpected: conv_layer.0.weight", "--arch SimpleCNN")
    )
    torch.save(Simple((1, 8, 8), 3).state_dict(), "w.pt")
    assert "fc2.weight is [3, 512] instead of [10, 512]" in cli.refusal(EVALUATE)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("size", [0, 5, 5000])
def test_a_truncated_file_is_refused(cli, save, size):
    save(Simple((1, 8, 8), 10).state_dict(), "w.pt")
    os.truncate("w.pt", size)
    assert "w.pt is not a readable weights file" in cli.refusal(IMP)


@pytest.mark.parametrize(
    ("content", "part"),
    [
        ([1, 2], "holds a list"),
        ({"epoch": 3}, "keys are: epoch"),
        ({"a": torch.tensor(torch.nan)}, "not finite"),
    ],
)
def test_a_file_without_usable_weights_is_refused(cli, content, part):
    torch.save(content, "w.pt")
    assert part in cli.refusal(EVALUATE)


def test_a_pickle_is_never_executed(cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    for content in ({"state_dict": Payload()}, Simple((1, 8, 8), 10)):
        torch.save(content, "w.pt")
        assert "running code" in cli.refusal(EVALUATE)
    assert not Path("ran").exists()


@pytest.mark.usefixtures("trained")
def test_the_default_budget_is_a_tenth_of_the_epochs_in_the_authors_history(cli):
    Path("iteration-lr-dict.json").write_text(
        json.dumps({step + 1: 0.1 for step in range(41 * 30)})
    )
    result = cli.json("--dataset digits --strategy IMP --checkpoint w.pt")
    assert result["config"]["n_epochs_to_split"] == result["training"]["n_epochs"] == 3
