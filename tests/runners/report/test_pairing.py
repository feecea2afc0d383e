"""Paired differences against a chosen row."""

import csv
from pathlib import Path

import pytest
from scipy import stats

from tests.support import own_task
from tests.support.latex import assert_compiles
from utilities.files import write_json

BASE = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 2"
pytestmark = pytest.mark.usefixtures("no_figures")


def stored(cli, flags, by_seed, val=0.5):
    """Make a run for each seed, with that test accuracy, and return the last one's folder."""
    for seed, accuracy in by_seed.items():
        result = cli.json(f"{BASE} {flags} --seed {seed}")
        result["final"]["test"]["accuracy"], result["final"]["val"]["accuracy"] = accuracy, val
        write_json(Path(result["run_dir"], "result.json"), result)
    return result["run_dir"]


def paired(cli, against):
    assert cli(f"report --output out --against {against}").code == 0, cli.last.err
    with Path("out/paired.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_interval_is_scipys_over_the_seeds_that_both_rows_have(cli):
    stored(cli, "--strategy GMP", {0: 0.99, 1: 0.80, 2: 0.70, 3: 0.90})
    stored(cli, "--strategy DPF", {1: 0.81, 2: 0.73, 3: 0.92, 4: 0.10})
    stored(cli, "--strategy DNW", {2: 0.65})
    stored(cli, "--strategy Dense", {7: 0.95})
    dense, one_seed, row = paired(cli, "gmp")
    low, high = stats.ttest_rel([0.81, 0.73, 0.92], [0.80, 0.70, 0.90]).confidence_interval()
    assert [float(row[key]) for key in ("n", "difference", "low", "high")] == pytest.approx(
        [3, 0.02, low, high]
    )
    assert (float(one_seed["difference"]), one_seed["low"]) == (pytest.approx(-0.05), "")
    assert (dense["n"], dense["difference"]) == ("0", "")
    interval = f"{100 * low:+.2f} to {100 * high:+.2f}"
    assert interval in cli.last.out
    for name in ("results.md", "results.tex", "index.html"):
        assert interval in Path("out", name).read_text()

    assert "Did you mean GMP" in cli.refusal("report --output out --against GPM")
    assert_compiles("out/results.tex")
    assert cli("report --output out").code == 0 and not Path("out/paired.csv").exists()


def test_a_method_stands_for_its_best_row_at_the_same_goal_and_a_run_for_its_own(cli):
    stored(cli, "--strategy GMP --goal_sparsity 0.8", {0: 0.8})
    stored(cli, "--strategy GMP", {0: 0.6})
    loser = stored(cli, "--strategy GMP --weight_decay 0.01", {0: 0.9}, val=0.4)
    for goal in (0.7, 0.8, 0.9):
        stored(cli, f"--strategy DPF --goal_sparsity {goal}", {0: 0.5})

    def of_dpf(against):
        rows = (row for row in paired(cli, against) if row["method"] == "DPF")
        return {row["goal_sparsity"]: round(float(row["difference"]), 6) for row in rows}

    assert of_dpf("GMP") == {"0.8": -0.3, "0.9": -0.1}
    assert "No difference is given for 1 row" in cli.last.err
    for name in (loser, loser.rpartition("-")[2][:8]):
        assert of_dpf(name) == dict.fromkeys(("0.7", "0.8", "0.9"), -0.4)


def test_a_loss_is_paired_too_and_no_seed_is_dropped_for_being_not_finite(cli):
    own_task.write()
    flags = own_task.flags("validated")
    dense, sparse = (
        [cli.json(f"{flags} --strategy {name} --seed {seed}") for seed in (0, 1)]
        for name in ("Dense", "GMP")
    )
    losses = ([result["final"]["val"]["loss"] for result in own] for own in (sparse, dense))
    (row,) = paired(cli, "Dense")
    assert (float(row["low"]), float(row["high"])) == pytest.approx(
        tuple(stats.ttest_rel(*losses).confidence_interval())
    )
    sparse[0]["final"]["val"]["loss"] = None
    write_json(Path(sparse[0]["run_dir"], "result.json"), sparse[0])
    assert paired(cli, "Dense")[0]["difference"] == ""
