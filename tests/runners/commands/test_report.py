import csv
import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.support.latex import assert_compiles
from utilities.files import write_json
from utilities.store import Run

BASE = "--dataset digits --limit_train 64 --limit_test 50 --n_epochs 2"
FIGURES = (
    "accuracy_by_sparsity",
    "accuracy_by_budget",
    "rate_schedules",
    "layer_sparsity",
    "training_curves",
)


def report(cli, flags=""):
    outcome = cli(f"report --output out {flags}")
    assert outcome.code == 0, outcome.err
    with Path("out/results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_means_spreads_and_every_file(cli):
    results = [
        cli.json(f"{BASE} --strategy IMP --n_epochs_per_phase 1 --seed {s}") for s in range(3)
    ]
    cli.json(f"{BASE} --strategy IMP --n_epochs_per_phase 2")
    cli.json(f"{BASE} --strategy DST")
    Path("out").mkdir()
    Path("out/1-old-layer_sparsity.png").touch()

    rows = {(row["method"], row["epochs"]): row for row in report(cli)}
    row, values = rows["IMP (ALLR)", "1"], [r["final"]["test"]["accuracy"] for r in results]
    mean, std = np.mean(values), np.std(values, ddof=1)
    assert (float(row["test_accuracy_mean"]), float(row["test_accuracy_std"])) == pytest.approx(
        (mean, std)
    )
    assert (row["n"], rows["DST", "2"]["n"], rows["DST", "2"]["test_accuracy_std"]) == (
        "3",
        "1",
        "",
    )

    figures = {f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")}
    tables = {
        "results.csv",
        "runs.csv",
        "results.md",
        "results.tex",
        "index.html",
        "by_sparsity.md",
        "by_sparsity.tex",
    }
    assert {path.name for path in Path("out").iterdir()} == figures | tables
    page = Path("out/index.html").read_text()
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * len(FIGURES)
    cell = f"{100 * mean:.2f} ± {100 * std:.2f}"
    assert cell in page
    assert cell in Path("out/results.md").read_text()
    assert cell.replace("±", r"$\pm$") in Path("out/results.tex").read_text()


@pytest.mark.usefixtures("no_figures")
def test_runs_whose_sources_differ_are_not_averaged(cli):
    for seed, strategy in enumerate(("Dense", "Dense", "DNW")):
        source = cli.json(f"{BASE} --strategy {strategy} --seed {seed}")["run_dir"]
        cli.json(f"--strategy IMP --checkpoint {source}")
        shutil.rmtree(source)
    rows = report(cli)
    assert sorted(row["n"] for row in rows) == ["1", "2"]
    assert {re.search(r"source.strategy=(\w+)", row["settings"])[1] for row in rows} == {
        "Dense",
        "DNW",
    }


@pytest.mark.usefixtures("no_figures")
def test_the_same_training_counts_once_and_broken_runs_are_named(cli):
    cli.json(BASE)
    cli.json(f"{BASE} --goal_sparsity 0.5")
    Path(cli.json(f"{BASE} --seed 1")["run_dir"], "result.json").write_text("[]")
    assert [row["n"] for row in report(cli)] == ["1"]
    assert "Left out, as it cannot be read" in cli.last.err


@pytest.mark.usefixtures("no_figures")
def test_selection_reads_validation_not_test_and_only_near_the_goal(cli):
    for penalty, sparsity, val, test in (
        (1, 0.9, 0.8, 0.9),
        (2, 0.905, 0.85, 0.7),
        (3, 0.5, 0.99, 0.99),
    ):
        result = cli.json(f"{BASE} --strategy DST --goal_sparsity 0.9 --penalty {penalty}e-3")
        final = result["final"]
        final["modular_sparsity"], final["val"]["accuracy"], final["test"]["accuracy"] = (
            sparsity,
            val,
            test,
        )
        write_json(Path(result["run_dir"], "result.json"), result)
    assert len(report(cli)) == 3
    assert [row["settings"] for row in report(cli, "--select val")] == [
        "goal_sparsity=0.9, penalty=0.002"
    ]


@pytest.mark.filterwarnings("error:constrained_layout not applied")
@pytest.mark.drill
def test_names_stay_text(cli):
    name = r"=1+<b>x</b> a|b *c* _d_ [e](f) $\input{g}$ 5% & #h ~^"
    run = Run(Path(cli.json(f"{BASE} --strategy GMP")["run_dir"]))
    provenance = run.provenance()
    provenance["recipe"]["settings"] |= {"arch": name, "strategy": name}
    run.write_provenance(provenance)

    (row,) = report(cli)
    assert row["method"] == f"'{name}"
    escaped = html.escape(name)
    assert f'<td class="text">{escaped}</td>' in Path("out/index.html").read_text()
    assert "<b>" not in Path("out/index.html").read_text()
    rendered = MarkdownIt().enable("table").render(Path("out/results.md").read_text())
    assert f"<td>{escaped}</td>" in rendered
    latex = Path("out/results.tex").read_text()
    assert r"\$\textbackslash{}input\{g\}\$ 5\% \& \#h \textasciitilde{}\textasciicircum{}" in latex
    assert_compiles("out/results.tex")


def test_an_empty_store_is_refused(cli):
    assert "no runs in absent" in cli.refusal("report absent --output out")


@pytest.mark.usefixtures("no_figures")
def test_a_seed_counts_once_however_many_sources_it_ran_from(cli):
    own = [cli.json(f"{BASE} --strategy IMP --seed {seed}") for seed in (0, 1)]
    cli.json(
        f"--strategy IMP --seed 1 --checkpoint {Run(Path(own[0]['run_dir'])).source_run().path}"
    )
    assert report(cli)[1]["runs"].split() == [Path(result["run_dir"]).name for result in own]
    assert "stands for seed 1" in cli.last.err


@pytest.mark.usefixtures("no_figures")
def test_other_phases_sources_and_goals_do_not_compete(cli):
    for flags in ("", "--n_phases 2", "--n_epochs 3"):
        cli.json(f"{BASE} --strategy IMP --n_epochs_to_split 2 {flags}")
    for goal in (0.5, 0.7):
        cli.json(f"{BASE} --strategy DST --goal_sparsity {goal}")
    rows = report(cli, "--select val")
    assert {row["method"] for row in rows if "IMP" in row["method"]} == {
        "IMP (ALLR, 1 phase, after 2 epochs)",
        "IMP (ALLR, 2 phases, after 2 epochs)",
        "IMP (ALLR, 1 phase, after 3 epochs)",
    }
    assert [row["goal_sparsity"] for row in rows if row["method"] == "DST"] == ["0.5", "0.7"]


@pytest.mark.usefixtures("no_figures")
def test_what_makes_a_comparison_unequal_is_shown(cli):
    cli.json(f"{BASE} --strategy GMP --mixup 0.8")
    cli.json(f"{BASE} --strategy IMP --label_smoothing 0.1")
    cli.json(f"--strategy IMP --label_smoothing 0.1 --checkpoint {cli.json(BASE)['run_dir']}")
    assert sorted(row["settings"] for row in report(cli) if row["method"] != "Dense") == [
        "label_smoothing=0.1",
        "label_smoothing=0.1, source.label_smoothing=0.1",
        "mixup=0.8",
    ]
