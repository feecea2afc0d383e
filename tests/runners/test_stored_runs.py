"""Stores that have moved, data that has changed, and runs of other versions."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import ROOT, datasets
from tests.support.cli import run_until_signal
from tests.support.drills import drill
from utilities.store import Store

DENSE = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 2"
STEP = "runners.loop.trainer:Trainer._step"


@pytest.mark.parametrize("transfer", [shutil.move, drill(shutil.copytree)])
@pytest.mark.usefixtures("no_figures")
def test_a_store_in_another_place_resumes_chains_and_reports(cli, transfer):
    source = Path(cli.json(DENSE)["run_dir"]).name
    command = f"--strategy IMP --checkpoint {source} --n_epochs_per_phase 2"
    shutil.copytree("runs", "unbroken")
    expected = cli.json(f"{command} --out_dir unbroken")
    run_until_signal(command, STEP, 3, signal.SIGTERM)
    transfer("runs", "a new place")
    left_behind = sorted(path.name for path in Path("runs").rglob("*"))
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")

    store, name = "'../a new place'", Path(expected["run_dir"]).name
    resumed = cli.json(f"--config {store}/{name}/config.yaml")
    assert "after 3 steps" in cli.last.err
    assert resumed["weights_sha256"] == expected["weights_sha256"]
    assert Path(resumed["run_dir"]).samefile(f"../a new place/{name}")
    assert cli.json(f"{command} --out_dir {store}")["reused"]
    chained = cli.json(f"--strategy PTQ --pipeline calibrate --checkpoint {name} --out_dir {store}")
    assert cli.json(f"verify '{chained['run_dir']}'")["identical"]
    table = cli(f"report {store} --output report").out
    assert all(method in table for method in ("Dense", "IMP (ALLR)", "PTQ (calibrate"))
    assert sorted(path.name for path in Path("../runs").rglob("*")) == left_behind


@pytest.mark.parametrize("dataset", ["mnist", "folder"])
@pytest.mark.usefixtures("no_figures")
def test_changed_data_is_never_taken_for_the_old(cli, dataset):
    files = datasets.folder_files(datasets.random_splits((28, 28, 1), 10), "0123456789", "BMP")
    datasets.write_files(Path("data"), files)
    command = f"--dataset {dataset} --arch Simple --n_epochs 1 --num_workers 0"
    old = cli.json(command)
    cli.json(f"evaluate --checkpoint {old['run_dir']}")
    assert "is not what" not in cli.last.err

    path = Path("data", next(iter(files)))  # one pixel changes; the size and the time stay
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 255]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not cli.json(command)["reused"]
    cli.json(f"--strategy IMP --checkpoint {old['run_dir']} --num_workers 0")
    assert f"is not what {Path(old['run_dir']).name} was trained on" in cli.last.err
    assert "the content of the data set" in cli(f"verify {old['run_dir']}").out
    assert cli("report --output report").code == 0
    assert Path("report/results.md").read_text().count(", data ") == 2


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.usefixtures("no_figures")
def test_a_newer_format_is_refused_by_name_and_left_alone(cli, is_finished):
    cli.json(f"{DENSE} --seed 1")
    run = Path(cli.json(DENSE)["run_dir"])
    for name, change in (("provenance", {"format_version": 2}), ("description", {"new": 1})):
        path = run / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    if not is_finished:
        (run / "result.json").unlink()
    before = {path: path.read_bytes() for path in run.iterdir()}
    for command in (
        DENSE,
        f"{DENSE} --strategy IMP",
        f"{DENSE} --distill --teacher {run}",
        f"--config {run}/config.yaml",
        f"evaluate --checkpoint {run}",
        f"export {run} --format compact",
        f"verify {run}",
    ):
        assert "has run format 2, and this prunelab reads format 1" in cli.refusal(command)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    assert [entry["state"] for entry in cli.json("runs")["runs"]] == ["unreadable", "finished"]
    assert cli("report --output report").code == 0
    assert "Left out" in cli.last.err


def test_a_description_that_is_not_understood_is_named(cli):
    run = Path(cli.json(DENSE)["run_dir"])
    (run / "description.json").write_text('{"arch": "Simple"}')
    for command in (f"evaluate --checkpoint {run}", f"export {run} --format compact"):
        assert "description.json is damaged" in cli.refusal(command)


class TestFormat1:
    """The fixture is never made again: every later version has to open it as it is."""

    COMMAND = (
        "--dataset digits --limit_train 256 --limit_test 100 --strategy BIMP --n_epochs 5 "
        "--n_epochs_dense 3 --n_phases 2 --pattern channel --target_flops 0.1"
    )

    @pytest.fixture
    def store(self):
        shutil.copytree(ROOT / "tests" / "stored" / "format-1", "runs")
        return Store("runs")

    def test_a_finished_run_is_found_measured_exported_chained_and_reported(self, cli, store):
        (run,) = (run for run in store.runs() if run.finished)
        stored = json.loads((run.path / "result.json").read_text())
        found = cli.json(self.COMMAND)
        assert (found["reused"], found["final"]) == (True, stored["final"])
        assert cli.json(f"export {run.name} --output a.safetensors --no_latency")
        for source in (run.name, "a.safetensors --limit_test 100"):
            measured = cli.json(f"evaluate --checkpoint {source}")
            assert measured["weights_sha256"] == stored["weights_sha256"]
            for key in ("accuracy", "loss"):
                expected = pytest.approx(stored["final"]["test"][key], rel=1e-4)
                assert measured["final"]["test"][key] == expected
        chained = cli.json(f"--strategy IMP --checkpoint {run.name} --retrain_schedule LLR")
        assert chained["phases"][0]["peak_learning_rate"] == 0.1
        assert (len(run.snapshots()), len(run.masks()), len(run.stage_rates())) == (8, 2, 3)
        assert "BIMP (channel, 10% FLOPs)" in cli("report --output report").out

    def test_an_unfinished_run_resumes(self, cli, store):
        (run,) = (run for run in store.runs() if not run.finished)
        resumed = cli.json(f"--config {run.path}/config.yaml")
        assert "Going on with phase 1 after 11 steps" in cli.last.err
        # What the unbroken run ended with, when the fixture was made.
        assert resumed["final"]["test"]["loss"] == pytest.approx(1.12936, rel=5e-3)
