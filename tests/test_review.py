"""The reviewer's command, and the statistics behind its verdicts."""

import csv
import shutil
from pathlib import Path

import pytest
from scipy import stats
from torch.nn import functional

from experiments.paper import committed, review
from experiments.paper.committed import CommittedRun
from experiments.paper.verdicts import Difference, conclusion
from runners.sweeps import assignments
from utilities.errors import InputError

TINY = "dataset: digits, limit_train: 64, limit_test: 20, n_epochs: 2"
SCHEDULES = f"""
settings: {{{TINY}, strategy: IMP, n_epochs_to_split: 2}}
grid: {{retrain_schedule: [FT, ALLR], n_phases: [1, 2]}}
seeds: [0, 1]
"""


def lead(*points):
    return Difference("rival", 0.9, "1", list(points))


AHEAD, BEHIND = lead(1, 1.1, 1.2), lead(-1, -1.1, -1.2)
LEVEL, UNDECIDED = lead(0.1, -0.1, 0), lead(3, -1)


def test_a_verdict_needs_its_interval_and_not_only_its_mean():
    own, rival = [90.6, 88.5, 91.7], [89.9, 87.7, 91.0]
    steady = lead(*(a - b for a, b in zip(own, rival, strict=True)))
    assert steady.interval == pytest.approx(
        tuple(stats.ttest_rel(own, rival).confidence_interval())
    )
    assert steady.verdict == "ahead" and BEHIND.verdict == "behind"
    assert lead(3, -1, 4).verdict == lead(5).verdict == "undecided"
    assert LEVEL.verdict == lead(-0.1, -0.11, -0.12).verdict == lead(0.01, 0.01).verdict == "level"


@pytest.mark.parametrize(
    ("found", "of_a_lead", "of_a_match"),
    [
        ([AHEAD, AHEAD], "holds", "holds"),
        ([LEVEL], "is not shown", "holds"),
        ([lead(0.1, 0.4, 0.7)], "is not shown", "holds"),
        ([AHEAD, UNDECIDED], "holds only in part", "holds only in part"),
        ([LEVEL, BEHIND], "fails", "fails in part"),
        ([AHEAD, BEHIND, BEHIND], "fails in part", "fails in part"),
        ([lead(-0.38, -0.44, -0.5)], "fails", "is not shown"),  # behind, perhaps within the margin
        ([UNDECIDED, BEHIND], "fails", "fails"),
        ([UNDECIDED, lead(5)], "is not shown", "is not shown"),
    ],
)
def test_a_claim_holds_only_if_it_does_in_every_comparison(found, of_a_lead, of_a_match):
    assert conclusion(found, must_lead=True).startswith(f"{of_a_lead} (")
    assert conclusion(found, must_lead=False).startswith(f"{of_a_match} (")


@pytest.mark.parametrize(
    ("std", "n_seeds", "points"), [(0.4, 2, 1.2), (0.2, 8, 0.5), (9.0, 3, 2.0), (None, 1, 2.0)]
)
def test_the_tolerance_follows_the_committed_seeds_within_limits(std, n_seeds, points):
    assert committed.tolerance([CommittedRun(90, std)] * n_seeds) == pytest.approx(points)


@pytest.fixture
def reviewed(monkeypatch, capsys, no_figures):
    """Runs the command on grids and committed tables in the test's directory."""
    monkeypatch.setattr(review, "HERE", Path())
    monkeypatch.setattr(committed, "RESULTS", Path("results"))

    def run(command):
        with pytest.raises(SystemExit) as stop:
            review.main(f"{command} --size digits".split())
        return stop.value.code, capsys.readouterr().out

    return run


def test_only_the_same_runs_are_compared_and_phases_are_paired(reviewed):
    Path("schedules_digits.yaml").write_text(SCHEDULES)
    code, shown = reviewed("1")
    assert code == 1 and "none was checked" in shown
    with Path("reports/schedules_digits/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    for phases in ("1 phase", "2 phases"):
        own, rival = (
            sum(float(r["test_accuracy"]) for r in rows if r["method"] == f"IMP ({name}, {phases})")
            for name in ("ALLR", "FT")
        )
        assert f"| FT | 90% | 2, {phases} | 2 | {50 * (own - rival):+.2f} |" in shown
    assert "For ALLR against FT" in Path("reports/schedules_digits/verdicts.md").read_text()

    shutil.copytree("reports", "results")
    code, shown = reviewed("1")
    assert code == 0 and shown.count("| agrees |") == 5
    code, shown = reviewed("1 --seed 1")
    assert code == 0 and "Not run now: 5 of the 10" in shown
    code, shown = reviewed("1 --seed 1 --n_phases 1 --weight_decay 0.00011")
    assert code == 1 and "agrees |" not in shown
    code, shown = reviewed("1 --seed 1 --goal_sparsity 0.8")  # only the source is committed
    assert code == 1 and "their settings: 4 of 5 figures" in shown

    rows[-1]["test_accuracy"] = float(rows[-1]["test_accuracy"]) + 0.05
    with Path("results/schedules_digits/runs.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    code, shown = reviewed("1")
    assert code == 1 and shown.count("| DIFFERS |") == 1


def test_runs_of_other_code_do_not_pass_for_this_code(reviewed, monkeypatch):
    Path("schedules_digits.yaml").write_text(f"settings: {{{TINY}, strategy: IMP}}")
    reviewed("1")
    shutil.copytree("reports", "results")
    assert reviewed("1")[0] == 0
    monkeypatch.setattr(assignments, "code_version", lambda: {"sha256": "edited"})
    code, shown = reviewed("1")
    assert code == 1 and "add --retrain_stale" in shown


def test_the_counts_of_a_conclusion_are_of_what_the_claim_needs():
    found = [lead(0.1, 0.4, 0.7), UNDECIDED, BEHIND]
    assert conclusion(found, must_lead=False) == "fails in part (1 met, 1 refuted, 1 open)"
    assert conclusion(found, must_lead=True) == "fails (1 refuted, 2 open)"


def test_a_source_with_other_weights_is_still_compared(reviewed, monkeypatch):
    """As on another processor, which gives the pruned runs other names."""
    Path("schedules_digits.yaml").write_text(f"settings: {{{TINY}, strategy: IMP}}")
    reviewed("1")
    shutil.copytree("reports", "results")
    plain = functional.cross_entropy
    monkeypatch.setattr(functional, "cross_entropy", lambda *a, **k: plain(*a, **k) * 1.0001)
    _, shown = reviewed("1 --out_dir elsewhere")
    (here,), (there,) = (list(Path(store).glob("imp-*")) for store in ("runs", "elsewhere"))
    assert here.name != there.name and shown.count("| agrees |") == 2


def test_a_failed_run_fails_the_check_and_a_missed_sparsity_gets_no_verdict(reviewed):
    grid = f"settings: {{{TINY}, goal_sparsity: 0.9}}\n"
    grid += "cases: [{strategy: BIMP}, {strategy: GMP}, {strategy: DST}"
    Path("methods_digits.yaml").write_text(grid + "]")
    _, shown = reviewed("2")
    assert "against GMP" in shown and "against DST" not in shown
    assert "DST has no verdict at 90%" in shown
    shutil.copytree("reports", "results")
    assert reviewed("2")[0] == 0
    diverging = ', {strategy: DPF, learning_rate: "(Constant, 1e30)"}]'
    Path("methods_digits.yaml").write_text(grid + diverging)
    code, shown = reviewed("2")
    assert code == 1 and "1 run failed" in shown


def test_a_dry_run_trains_nothing_and_a_missing_size_names_the_others(reviewed):
    Path("schedules_digits.yaml").write_text(SCHEDULES)
    code, shown = reviewed("1 --dry_run=True")
    assert code == 0 and "10 runs, 20 epochs" in shown and not Path("runs").exists()
    Path("methods_resnet20.yaml").touch()
    with pytest.raises(InputError, match=r"Choose from: resnet20\."):
        reviewed("2")
    with pytest.raises(InputError, match="a size goes after --size"):
        reviewed("1 digits")


@pytest.mark.drill
def test_the_smallest_size_agrees_with_its_committed_figures(capsys):
    with pytest.raises(SystemExit) as stop:
        review.main(["1", "--size", "digits"])
    shown = capsys.readouterr().out
    assert not stop.value.code and shown.count("| agrees |") == 7
    assert "For ALLR against FT, claim 1 holds" in shown
