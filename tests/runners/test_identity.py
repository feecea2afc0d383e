"""Equivalent settings name one run, and a run that format 1 stored under another name is found."""

from pathlib import Path

import pytest

from runners.identity import Identity, usual_spelling
from runners.report.replicates import read_groups
from runners.resolve.jobs import resolve_job
from utilities.store import Store

DENSE = "--dataset digits --n_epochs 2 --limit_train 64 --limit_test 20"
IMP = f"{DENSE} --strategy IMP"
LINEAR = f"{IMP} --retrain_schedule linear --retrain_schedule_init 0.05"
EQUIVALENT = [
    (DENSE, "", "--nesterov True"),
    (DENSE, "--weight_decay 0", "--weight_decay 0 --nesterov False"),
    (DENSE, "--weight_decay 0", "--weight_decay -0.0"),
    (DENSE, "", "--image_size 8 --channels 1 --flips False --interpolation bilinear"),
    (DENSE, "", "--rate_multipliers head=1"),
    (DENSE, "--keep_epochs [1,2]", "--keep_epochs [2,1,2]"),
    (DENSE, "--learning_rate '(Constant, 0.1)'", "--learning_rate '(StepLR, 0.1, 1, 1)'"),
    (IMP, "--goal_sparsity 0.999", "--goal_sparsity 99.9%"),
    (LINEAR, "", "--retrain_schedule_warmup 0.1"),
]


@pytest.mark.parametrize(("command", "one", "other"), EQUIVALENT)
def test_equivalent_spellings_give_one_name_and_one_model(cli, command, one, other):
    first, second = cli.json(f"{command} {one}"), cli.json(f"{command} {other} --out_dir other")
    assert Path(first["run_dir"]).name == Path(second["run_dir"]).name
    assert first["weights_sha256"] == second["weights_sha256"]


@pytest.mark.parametrize(
    ("given", "change"),
    [
        ({}, {"nesterov": "False"}),
        ({"weight_decay": 0}, {"nesterov": "True"}),
        ({}, {"flips": True}),
        ({}, {"image_size": 16}),
        ({"strategy": "SimCLR"}, {"flips": False}),
        ({"strategy": "IMP", "n_phases": 2}, {"n_epochs_per_phase": 2}),
    ],
)
def test_settings_that_change_the_training_keep_their_own_name(given, change):
    jobs = (resolve_job({"dataset": "digits", **given, **extra}) for extra in ({}, change))
    assert len({Identity.of(job.settings, "data", None, usual_spelling).name for job in jobs}) == 2


def test_a_run_that_format_1_named_by_its_spelling_is_found_and_serves_as_a_source(cli):
    command = f"{DENSE} --nesterov True"
    stored = Path(cli.json(command)["run_dir"]).rename(
        "runs/dense-digits-simple-seed0-947ef9f6ad25"
    )
    assert cli.json(command)["reused"]
    cli.json(f"{command} --strategy IMP")
    assert list(Path("runs").glob("dense-*")) == [stored]


def test_a_report_averages_seeds_that_were_spelt_differently(cli):
    cli.json(f"{IMP} --n_epochs_to_split 1")
    cli.json(f"{IMP} --n_epochs_per_phase 1 --nesterov True --seed 1")
    assert [len(group.records) for group in read_groups(Store("runs").runs())] == [2, 2]


@pytest.mark.parametrize("order", [1, -1])
def test_either_form_of_the_budget_finds_the_run_of_the_other(cli, order):
    budgets = ["--n_epochs_to_split 2", "--n_epochs_per_phase 1"][::order]
    first, second = (cli.json(f"{IMP} --n_phases 2 {budget}") for budget in budgets)
    assert (second["run_dir"], second["reused"]) == (first["run_dir"], True)
    alone = cli.json(f"{IMP} --n_phases 2 {budgets[1]} --out_dir other")
    assert alone["weights_sha256"] == first["weights_sha256"]
