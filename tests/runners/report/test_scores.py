"""Each place shows what a task of the user's own has measured, under its true name."""

import csv
import re
import statistics
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import prunelab
from runners.report import document
from runners.report.figures import accuracy_by_sparsity, render_figures
from runners.report.replicates import make_sections, read_groups
from tests.support import own_task
from tests.support.own_task import flags
from utilities.store import Store


@pytest.fixture(autouse=True)
def task(_isolated, monkeypatch):
    monkeypatch.setattr(document, "render_figures", lambda section: ())
    return own_task.write()


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def report(cli, flags=""):
    assert cli(f"report --output out {flags}").code == 0, cli.last.err
    return list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))


def section():
    (only,) = make_sections(read_groups(Store(Path("runs")).runs()), False, ())
    return only


@pytest.mark.parametrize(
    ("factory", "heading", "label", "points"),
    [
        ("bare", "Train loss", "train loss", (48, 0)),
        ("validated", "Val. loss", "val loss", (20, 1)),
        ("tested", "Test loss", "test loss", (24, 2)),
        ("judged", "Metric", "metric", None),
    ],
)
def test_every_command_shows_the_score_that_there_is(cli, task, factory, heading, label, points):
    settings = {"dataset": f"task.py:{factory}", "arch": "task.py:build", "n_epochs": 2}
    result = prunelab.run(**settings, strategy="IMP", out_dir="runs")
    epochs = cli.capsys.readouterr().err
    model = result.model
    value = (
        task["squares"](model, task["points"](*points)) if points else task["Closeness"]()(model)
    )
    text = f"{value.item():#.4g}"
    assert factory == "bare" or f", {label} {text}, sparsity" in epochs
    Path("grid.yaml").write_text(f"settings: {settings | {'strategy': 'IMP'}}")
    assert f"{label} {text} at 90.00% sparsity" in cli("sweep grid.yaml").err
    assert f"{label} {text}" in cli("runs").out and str(Path.cwd()) not in cli.last.out
    evaluation = cli(f"evaluate --checkpoint {result.run.path}").out
    report(cli)
    for table, row in ((repr(result), 4), (evaluation, 2), (cli.last.out, 3)):
        rows = cells(table)
        assert dict(zip(rows[0], rows[row], strict=True))[heading] == text
        assert "acc" not in table and "Test (%)" not in table


def test_aim_and_quantization_show_a_loss(cli):
    aimed = f"aim {flags('tested')} --strategy DST --goal_sparsity 0.5 --max_trials 1"
    assert cells(cli(aimed).out)[0] == ["penalty", "Sparsity", "Val. loss"]
    result = cli.json(f"{flags('tested')} --strategy PTQ --pipeline calibrate")
    loss = f"{result['final']['test']['loss']:#.4g}"
    assert f"test loss {loss}, calibration loss" in cli.last.err
    report(cli)
    assert ["Method", "Stage", "Val. loss", "Test loss"] in [r[:4] for r in cells(cli.last.out)]


@pytest.mark.parametrize(
    ("factory", "column", "best"), [("tested", "val_loss", min), ("judged", "metric", max)]
)
def test_seeds_are_averaged_and_settings_selected_in_the_right_direction(
    cli, factory, column, best
):
    means = []
    for size in (8, 48):
        finals = [cli.json(f"{flags(factory)[:-2]}{size} --seed {s}")["final"] for s in (0, 1)]
        means.append(statistics.fmean(f.get("metric") or f["val"]["loss"] for f in finals))
    assert [row["n"] for row in report(cli)] == ["2", "2"]
    (row,) = report(cli, "--select val")
    assert float(row[f"{column}_mean"]) == pytest.approx(best(means))
    assert "validation accuracy" not in Path("out/results.md").read_text()


def test_nothing_is_selected_without_validation(cli):
    for decay in (0, 0.1):
        cli.json(f"{flags('bare')} --weight_decay {decay}")
    assert len(report(cli, "--select val")) == 2
    assert "cannot be selected" in cli.last.err


def test_figures_plot_the_loss_as_it_is_and_say_so(cli, monkeypatch):
    result = cli.json(f"{flags('tested')} --strategy IMP")
    cli.json(f"{flags('tested')} --strategy PTQ --pipeline calibrate")
    (axes,) = accuracy_by_sparsity(section()).axes
    assert axes.get_xlabel() == "Test loss"
    assert axes.containers[0][0].get_xdata()[0] == result["final"]["test"]["loss"]
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    captions = {figure.name: figure.caption for figure in render_figures(section())}
    assert captions["loss_by_sparsity"].endswith("lost on validation loss.")
    assert captions["training_curves"] == "Validation loss after each epoch."
    assert "loss_by_bytes" in captions and "ccuracy" not in str(captions)


def test_calls_from_python_are_listed_and_reported_with_the_share_of_all_parameters(cli):
    model = nn.Sequential(nn.Embedding(225, 4), nn.Linear(4, 25, bias=False))
    data = [(torch.arange(50), torch.arange(50) % 25)]
    options = {"retrain_schedule": "linear", "retrain_schedule_init": 0.1, "out_dir": "runs"}
    for seed in (0, 1):
        prunelab.prune(model, data, validation=data, seed=seed, goal_sparsity=0.8, **options)
    header, _, row, _ = cells(cli("runs").out)
    listed = dict(zip(header, row, strict=True))
    shown = [listed[key] for key in ("Source", "Sparsity", "Of all parameters")]
    assert shown == ["live", "80.00%", "8.00%"] and re.fullmatch(r"val \S+%", listed["Score"])
    (row,) = report(cli)
    assert (row["section"], row["n"]) == ("python:Sequential on your data", "2")
    assert float(row["global_sparsity_mean"]) == pytest.approx(80 / 1000)


def test_other_live_models_share_a_table_but_no_row(cli, task):
    data = task["validated"]()
    train = data.pop("train")
    for seed in (0, 1):
        prunelab.prune(
            task["build"](), train, **data, strategy="GMP", n_epochs=2, seed=seed, out_dir="runs"
        )
    first, second = report(cli)
    assert first["section"] == second["section"] and first["settings"].startswith("start=")


def test_inputs_without_targets_have_no_score(cli, task):
    inputs = task["points"](16, 0)[0]
    result = prunelab.prune(task["build"](), inputs, n_epochs_per_phase=0, out_dir="runs")
    assert cells(repr(result))[0][:2] == ["Model", "Sparsity"]
    assert "no score" in cli("runs").out
    assert len(report(cli)) == 1 and accuracy_by_sparsity(section()) is None
