import csv
from pathlib import Path

import pytest

from runners.report import document, figures
from runners.report.replicates import make_sections, read_groups
from tests.support import own_task
from tests.support.latex import assert_compiles
from utilities import latency
from utilities.files import write_json
from utilities.store import Store

BASE = "--dataset digits --limit_train 64 --limit_test 20"
IMP = f"{BASE} --strategy IMP --n_epochs 2 --n_epochs_per_phase 1"
# Each with the validation and the test accuracy that it is given.
RUNS = {
    f"{IMP} --goal_sparsity 0.8": (0.5, 0.81),
    f"{IMP} --goal_sparsity 0.9": (0.5, 0.71),
    f"{BASE} --strategy GMP --n_epochs 3 --goal_sparsity 0.8": (0.5, 0.80),
    f"{BASE} --strategy GMP --n_epochs 3": (0.6, 0.72),
    f"{BASE} --strategy GMP --n_epochs 3 --weight_decay 0.01": (0.4, 0.99),
}


@pytest.fixture
def _store(cli):
    for command, (val, test) in RUNS.items():
        result = cli.json(command)
        result["final"]["val"]["accuracy"], result["final"]["test"]["accuracy"] = val, test
        write_json(Path(result["run_dir"], "result.json"), result)


def section():
    return make_sections(read_groups(Store("runs").runs()), False, ())[0]


@pytest.mark.usefixtures("_store", "no_figures")
def test_methods_of_equal_total_cost_share_columns_and_a_panel(cli):
    assert cli("report --output out").code == 0
    assert Path("out/by_sparsity.md").read_text().splitlines()[:4] == [
        "| Method | 80% | 90% |",
        "| --- | --: | --: |",
        "| IMP (ALLR) | **81.00** | 71.00 |",
        "| GMP | 80.00 | **72.00** |",
    ]
    assert "<strong>72.00</strong>" in Path("out/index.html").read_text()
    figure = figures.accuracy_by_sparsity(section())
    assert [axes.get_title() for axes in figure.axes] == ["3 epochs in total"]

    rows = "--rows gmp 'IMP (ALLR)=Ours & 5%'"
    assert cli(f"report --output out {rows} --columns 90% --caption 'a_b #1' --label t:x").code == 0
    latex = Path("out/by_sparsity.tex").read_text()
    assert "GMP & \\textbf{\\boldmath 72.00} \\\\\nOurs \\& 5\\% & 71.00 \\\\\n" in latex
    assert "\\caption{a\\_b \\#1}\n\\label{t:x}" in latex

    assert "Did you mean GMP" in cli.refusal("report --output out --rows GPM")
    assert "Choose from: 80%, 90%" in cli.refusal("report --output out --columns 0.7")
    assert "LaTeX takes" in cli.refusal("report --output out --label 'a}b'")
    assert_compiles("out/by_sparsity.tex")


def with_final(result, **values):
    result["final"] |= values
    write_json(Path(result["run_dir"], "result.json"), result)


@pytest.mark.usefixtures("_store", "no_figures")
def test_a_method_that_missed_its_sparsity_says_so_and_is_never_the_best(cli):
    result = cli.json(f"{BASE} --strategy DST --goal_sparsity 0.9 --n_epochs 3")
    with_final(result, modular_sparsity=0.5, test=result["final"]["test"] | {"accuracy": 0.95})
    assert cli("report --output out --columns 90%").code == 0
    *rows, _, caption = Path("out/by_sparsity.md").read_text().splitlines()[2:]
    assert rows == ["| IMP (ALLR) | 71.00 |", "| DST | 95.00 (at 50.0%) |", "| GMP | **72.00** |"]
    assert "Simple on digits (64 training images, 20 test images) by sparsity" in caption
    assert "does not compete" in caption
    assert cli("report --output out --caption Mine.").code == 0
    assert "\nMine. A method that missed the sparsity" in Path("out/by_sparsity.md").read_text()


@pytest.mark.usefixtures("no_figures")
def test_settings_that_no_validation_can_choose_between_each_get_a_row(cli):
    own_task.write('\ndef unvalidated():\n    return classes() | {"validation": None}\n')
    for decay, accuracy in ((0.01, 0.6), (0.02, 0.7)):
        result = cli.json(f"{own_task.flags('unvalidated')} --strategy GMP --weight_decay {decay}")
        with_final(result, test=result["final"]["test"] | {"accuracy": accuracy})
    assert cli("report --output out").code == 0
    assert Path("out/by_sparsity.md").read_text().replace("\\", "").splitlines()[2:4] == [
        "| GMP (weight_decay=0.01) | 60.00 |",
        "| GMP (weight_decay=0.02) | **70.00** |",
    ]


@pytest.mark.parametrize(
    ("reached", "label"),
    [(0.895, "Test accuracy (%)"), (0.5, "Achieved sparsity (%)")],
    ids=["near", "far"],
)
def test_methods_near_one_goal_get_a_row_each(cli, reached, label):
    cli.json(f"{BASE} --strategy GMP --n_epochs 2")
    with_final(
        cli.json(f"{BASE} --strategy DST --goal_sparsity 0.9 --n_epochs 2"),
        modular_sparsity=reached,
    )
    (axes,) = figures.accuracy_by_sparsity(section()).axes
    assert axes.get_xlabel() == label


def test_a_figure_names_only_the_methods_that_it_draws(cli):
    cli.json(IMP)
    cli.json(f"{IMP} --pattern channel --target_flops 0.5")
    figure = figures.accuracy_by_sparsity(section())
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Dense"]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["IMP (ALLR)"]


@pytest.mark.usefixtures("no_figures")
def test_each_seed_has_a_row_of_its_own(cli):
    results = [cli.json(f"{BASE} --n_epochs 1 --seed {seed}") for seed in (3, 5)]
    assert cli("report --output out").code == 0
    with Path("out/runs.csv").open() as file:
        rows = [(r["seed"], r["run"], float(r["val_accuracy"])) for r in csv.DictReader(file)]
    assert rows == [
        (seed, Path(result["run_dir"]).name, result["final"]["val"]["accuracy"])
        for seed, result in zip("35", results, strict=True)
    ]


def test_each_source_of_channel_runs_is_drawn_at_its_mean_over_the_seeds(cli):
    channels = f"{IMP} --pattern channel --target_flops 0.5"
    sources = {"--seed 0": 0.5, "--seed 1": 0.7, "--n_epochs 1": 0.2}
    for flags, accuracy in sources.items():
        result = cli.json(f"{channels} {flags}")
        result["trained"]["test"]["accuracy"] = accuracy
        with_final(result)
    (axes,) = figures.accuracy_by_flops(section()).axes
    squares = [x for x in axes.lines if (x.get_marker(), x.get_color()) == ("s", "#444444")]
    assert sorted(square.get_ydata()[0] for square in squares) == pytest.approx([20, 60])


def test_channel_runs_are_drawn_against_their_costs(cli, monkeypatch):
    monkeypatch.setattr(latency, "SECONDS", 0)
    results = [cli.json(f"{IMP} --pattern channel --target_flops {share}") for share in (0.25, 0.5)]
    assert len(figures.accuracy_by_flops(section()).axes) == 1
    exported = cli.json(f"export {results[0]['run_dir']} --output small.safetensors")
    flops, size, time = figures.accuracy_by_flops(section()).axes
    expected = [result["final"]["baseline_inference_flops"] / 1e6 for result in results]
    assert list(flops.lines[0].get_xdata()) == expected
    assert list(size.lines[0].get_xdata()) == [Path("small.safetensors").stat().st_size / 1000]
    assert list(time.lines[0].get_xdata()) == [exported["latency"][-1]["export_ms"]]
    assert figures.accuracy_by_sparsity(section()) is None


@pytest.mark.usefixtures("no_figures")
def test_each_epoch_that_a_grid_rewinds_to_has_its_own_row(cli):
    for epoch in (0, 1):
        cli.json(f"{IMP} --rewind_epoch {epoch}")
    assert cli("report --output out --select val").code == 0
    for table in ("by_sparsity.md", "results.md"):
        text = Path("out", table).read_text()
        assert all(f"IMP (ALLR, rewound, to epoch {epoch})" in text for epoch in (0, 1))


def test_a_report_that_fails_removes_nothing_of_the_earlier_one(cli, monkeypatch):
    def run_out(_section):
        raise MemoryError

    cli.json(f"{BASE} --n_epochs 1")
    earlier = [Path("out", name) for name in ("by_sparsity.tex", "quantized_layers.csv")]
    Path("out").mkdir()
    for path in earlier:
        path.write_text("earlier")
    monkeypatch.setattr(document, "render_figures", run_out)
    assert cli("report --output out").code == 1 and all(map(Path.exists, earlier))
    monkeypatch.setattr(document, "render_figures", lambda _section: ())
    assert cli("report --output out").code == 0 and not any(map(Path.exists, earlier))
