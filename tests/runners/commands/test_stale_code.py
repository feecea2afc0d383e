"""Runs of a grid that were made before and after an edit of the code."""

import csv
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

from strategies.registry import STRATEGIES
from tests.support.cli import interrupted
from tests.support.each_strategy import short
from utilities.provenance import code_version
from utilities.store import Store

SETTINGS = {"dataset": "digits", "n_epochs": 2, "limit_train": 64, "limit_test": 20, "threads": 1}
FLAGS = " ".join(f"--{key} {value}" for key, value in SETTINGS.items())
OLD = "0" * 64


@contextmanager
def old_code(*edited):
    """Another hash of the source, and in the `edited` strategies another algorithm."""

    @torch.no_grad()
    def after_step(strategy, step):
        strategy.model.fc2.bias.add_(0.01 * torch.arange(10))

    with mock.patch.dict(code_version(), sha256=OLD), pytest.MonkeyPatch.context() as patch:
        for name in edited:
            patch.setattr(STRATEGIES[name], "after_step", after_step)
        yield


@pytest.fixture
def figure_texts(monkeypatch):
    """Each figure's texts; saving the figures is what takes time."""
    texts = {}

    def savefig(figure, *_, **__):
        texts[figure] = [text.get_text() for text in figure.findobj(Text)]

    monkeypatch.setattr(Figure, "savefig", savefig)
    return texts.values()


def write_grid(seeds, cases="[{strategy: IMP}]"):
    Path("grid.yaml").write_text(f"settings: {SETTINGS}\ncases: {cases}\nseeds: {seeds}")


def rows(name="results.csv"):
    with Path("out", name).open(newline="") as file:
        return list(csv.DictReader(file))


def marks():
    return {row["method"]: row["mixed_code"] == "True" for row in rows()}


def hashes(store):
    return {run.name: run.result()["weights_sha256"] for run in Store(store).runs()}


def set_aside():
    return sorted(path.name for path in Path("runs").glob(".replaced/*/*"))


def test_a_row_of_old_and_new_runs_is_marked_in_every_output(cli, figure_texts):
    write_grid([0], "[{strategy: GMP}]")
    with old_code():
        cli.json("sweep grid.yaml")
    write_grid([0, 1], "[{strategy: GMP}, {strategy: DNW}]")
    outcome = cli("sweep grid.yaml --report out")

    assert marks() == {"GMP": True, "DNW": False}
    new = f"sha256:{code_version()['sha256'][:8]}"
    assert [row["code"] for row in rows()] == [new, f"sha256:00000000 {new}"]
    files = [Path("out", name).read_text() for name in ("results.md", "index.html")]
    files.append(Path("out/results.tex").read_text().replace(r"\dag{}", "†"))
    assert "†" not in Path("out/results.tex").read_text()
    for text in (outcome.out + outcome.err, *files, *map("\n".join, figure_texts)):
        assert "GMP †" in text
        assert "DNW †" not in text
        assert "† More than one version of the code" in text
    assert len(figure_texts) == 4
    assert "Other code made 1 run of this grid" in outcome.err


def test_runs_of_one_version_are_not_marked_however_old(cli, figure_texts):
    write_grid([0, 1])
    with old_code():
        cli.json("sweep grid.yaml")
    outcome = cli("report --output out")
    assert marks() == {"Dense": False, "IMP (ALLR)": False}
    assert "†" not in "".join([outcome.out, outcome.err, *map("".join, figure_texts)])
    assert "†" not in Path("out/index.html").read_text()


@pytest.mark.usefixtures("no_figures")
def test_an_old_source_or_an_old_beginning_counts_too(cli):
    with old_code():
        cli.json(FLAGS)
        assert interrupted(cli, f"{FLAGS} --strategy GMP", step=1)
    write_grid([0], "[{strategy: IMP}, {strategy: GMP}]")
    cli.json("sweep grid.yaml --report out")
    assert marks() == {"Dense": False, "IMP (ALLR)": True, "GMP": True}
    cli.json("sweep grid.yaml --retrain_stale --report out")
    assert not any(marks().values())
    assert [name.partition("-")[0] for name in set_aside()] == ["dense", "gmp", "imp"]


@pytest.mark.usefixtures("no_figures")
def test_named_models_have_to_agree_among_the_seeds_and_are_never_retrained(cli):
    with old_code():
        old = cli.json(FLAGS)["run_dir"]
    write_grid([0], f"[{{strategy: IMP, checkpoint: {old}}}]")
    cli.json("sweep grid.yaml")
    cli.json(f"{FLAGS} --strategy GMP --distill --teacher {old}")
    cli.json("sweep grid.yaml --retrain_stale")
    cli("report --output out")
    assert (set_aside(), any(marks().values())) == ([], False)

    new = cli.json(f"{FLAGS} --seed 1")["run_dir"]
    cli.json(f"--strategy IMP --checkpoint {new}")
    cli.json(f"{FLAGS} --seed 1 --strategy GMP --distill --teacher {new}")
    cli("report --output out")
    assert list(marks().values()) == [True] * 3


@pytest.mark.usefixtures("no_figures")
def test_a_run_stays_marked_when_only_its_source_is_trained_anew(cli):
    with old_code("Dense"):
        cli.json(FLAGS)
    cli.json(f"{FLAGS} --strategy IMP")
    cli.json(f"{FLAGS} --force")
    cli("report --output out")
    assert marks() == {"Dense": False, "IMP (ALLR)": True}


@pytest.mark.parametrize(
    "flags",
    [
        "",
        pytest.param("--jobs 2", marks=pytest.mark.drill),
        pytest.param("--executor local", marks=pytest.mark.drill),
    ],
)
def test_only_the_grids_stale_runs_are_trained_anew_and_none_is_lost(cli, flags):
    cases = "[{strategy: IMP, grid: {retrain_schedule: [FT, LLR]}}]"
    write_grid([0], cases)
    with old_code("Dense"):
        cli.json("sweep grid.yaml")
        stale = hashes("runs")
        outsider = Path(cli.json(f"{FLAGS} --strategy GMP")["run_dir"]).name
    write_grid([0, 1], cases)
    cli.json("sweep grid.yaml")
    cli.json("sweep grid.yaml --out_dir fresh")

    runs = cli.json(f"sweep grid.yaml --retrain_stale {flags}")["runs"]
    assert sorted(("-seed1-" in run["run_dir"], run["reused"]) for run in runs) == [
        *[(False, False)] * 2,
        *[(True, True)] * 2,
    ]
    assert "Other code made" not in cli.last.err
    now = hashes("runs")
    assert now.pop(outsider)
    assert now == hashes("fresh")
    assert not set(stale.values()) & set(now.values())
    kept = [hashes(folder) for folder in Path("runs/.replaced").iterdir()]
    assert {name: value for part in kept for name, value in part.items()} == stale

    assert all(run["reused"] for run in cli.json("sweep grid.yaml --retrain_stale")["runs"])
    assert set_aside() == sorted(stale)


def test_unfinished_runs_trials_and_runs_without_their_amp_are_found(cli):
    aimed = "{strategy: DST, aim: True, goal_sparsity: 0.5}"
    write_grid([0], f"[{{strategy: GMP}}, {{use_amp: True}}, {aimed}]")
    with old_code():
        cli("sweep grid.yaml")
        (finished,) = Store("runs").runs("gmp")
        shutil.rmtree(finished.path)
        assert interrupted(cli, f"{FLAGS} --strategy GMP", step=1)
    names = [run.name for run in Store("runs").runs()]
    assert sum(name.startswith("dst") for name in names) > 1
    cli("sweep grid.yaml --retrain_stale")
    assert set_aside() == names
    assert [run.name for run in Store("runs").runs() if run.finished] == names


def test_a_dry_run_or_a_busy_run_moves_nothing(cli):
    write_grid([0])
    with old_code():
        cli.json("sweep grid.yaml")
    with mock.patch("runners.resolve.tasks.load_data", side_effect=AssertionError):
        assert "Other code made 2 runs" in cli("sweep grid.yaml --retrain_stale --dry_run").err
    store = Store("runs")
    with store.locked(store.runs("imp")[0]):
        assert "Another process" in cli.refusal("sweep grid.yaml --retrain_stale")
    assert set_aside() == []


@pytest.mark.parametrize(
    "name", ["PTQ", "LinearProbe", pytest.param("OFB", marks=pytest.mark.drill)]
)
def test_the_other_kinds_of_figure_and_table_are_marked(cli, figure_texts, name):
    command = f"{FLAGS} {short(name)} --n_epochs 3"
    with old_code():
        cli.json(command)
    cli.json(f"{command} --seed 1")
    assert cli("report --output out").code == 0
    assert len(figure_texts) > 2
    assert all("† More than one version" in "".join(texts) for texts in figure_texts)
    if name == "PTQ":
        assert {row["mixed_code"] for row in rows("quantized_layers.csv")} == {"True"}
        assert "†" in Path("out/results.md").read_text().split("the stages of")[1].split("Mean")[0]


def test_a_stale_source_is_found_under_the_name_that_its_typed_settings_gave_it(cli):
    with old_code(), mock.patch("runners.base.SPELLINGS", [dict]):
        source = Path(cli.json(f"{FLAGS} --nesterov True --test_interval 2")["run_dir"]).name
    write_grid([0], "[{strategy: IMP, nesterov: True}]")
    cli.json("sweep grid.yaml --retrain_stale")
    assert set_aside() == [source]
