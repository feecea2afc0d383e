from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from tests.support.cli import without_timings
from utilities.store import Run

IMP = "--dataset digits --n_epochs 2 --strategy IMP"


def test_evaluate_repeats_a_runs_figures_and_agrees_with_plain_pytorch(cli):
    result = cli.json(IMP)
    measured = cli.json(f"evaluate --checkpoint {result['run_dir']} --goal_sparsity 0.9")
    assert without_timings(measured["final"]) == without_timings(result["final"])

    w, digits = Run(Path(result["run_dir"])).weights(), load_digits()
    test = torch.randperm(1797, generator=torch.Generator().manual_seed(0))[1437:]
    x = (torch.tensor(digits.data[test]) * 255 / 16).round().float() / 255
    y = torch.tensor(digits.target[test])
    logits = (x @ w["fc1.weight"].T + w["fc1.bias"]).relu() @ w["fc2.weight"].T + w["fc2.bias"]
    assert measured["final"]["test"]["n_correct"] == (logits.argmax(1) == y).sum()
    loss = float(functional.cross_entropy(logits, y))
    assert measured["final"]["test"]["loss"] == pytest.approx(loss, rel=1e-5)


def test_runs_lists_state_settings_accuracy_and_source(cli):
    assert "no runs" in cli("runs").err
    result = cli.json(IMP)
    dense, imp = cli.json("runs")["runs"]
    assert (imp["source"], imp["accuracy"]) == (dense["name"], result["final"]["test"]["accuracy"])
    row = cli("runs").out.splitlines()[-1]
    assert all(
        part in row for part in (imp["id"][:8], "finished", "ALLR for 1", dense["id"][:8], "90.00%")
    )

    Path(dense["run_dir"], "result.json").write_text("{")
    assert [entry["state"] for entry in cli.json("runs")["runs"]] == ["unreadable", "finished"]


def test_the_closing_table(cli):
    rows = [line.split() for line in cli(IMP).out.splitlines()]
    result = cli.json(IMP)
    for row, key in zip(rows[2:5], ("trained", "pruned", "final"), strict=True):
        assert (row[0], row[2]) == (key, f"{result[key]['test']['accuracy']:.2%}")
