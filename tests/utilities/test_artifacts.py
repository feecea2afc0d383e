"""Artifacts and sweep agents: the real client offline, with a dictionary for the server."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb

from tests.support import ROOT
from utilities import tracking
from utilities.signals import within
from utilities.store import Store

IMP = "--dataset digits --limit_train 64 --n_epochs 2 --strategy IMP --wandb_mode online"

pytestmark = pytest.mark.usefixtures("private_wandb")


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(artifacts={}, runs=[])
    init = wandb.init

    def offline_init(**options):
        state.runs.append(options["name"])
        client = init(**options | {"mode": "offline", "resume": None})
        monkeypatch.setattr(type(client), "log_artifact", lambda _, a: keep(options["project"], a))
        return client

    def keep(project, artifact):
        place = Path("server", artifact.name)
        place.mkdir(parents=True, exist_ok=True)
        for name, entry in artifact.manifest.entries.items():
            shutil.copyfile(entry.local_path, place / name)
        state.artifacts[f"{project}/{artifact.name}:latest"] = SimpleNamespace(
            metadata=artifact.metadata, download=lambda root: shutil.copytree(place, root)
        )

    monkeypatch.setattr(wandb, "init", offline_init)
    monkeypatch.setattr(wandb, "login", lambda timeout: True)
    monkeypatch.setattr(
        wandb, "Api", lambda **_: SimpleNamespace(artifact=lambda name, type: state.artifacts[name])
    )
    return state


def test_a_missing_source_comes_from_the_project_unless_it_is_damaged(cli, server):
    first = cli.json(IMP)
    assert len(server.artifacts) == 2
    assert cli.json(f"{IMP} --out_dir second")["weights_sha256"] == first["weights_sha256"]
    assert "came from prunelab/prunelab-" in cli.last.err
    assert "training, epoch" not in cli.last.err
    assert [run.name for run in Store("second").runs()] == [
        run.name for run in Store("runs").runs()
    ]

    for path in Path("server").glob("*/model.safetensors"):
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert cli.json(f"{IMP} --out_dir third")["weights_sha256"] == first["weights_sha256"]
    assert "training, epoch" in cli.last.err


def test_a_source_is_trained_if_the_project_does_not_answer(cli, server, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(wandb, "Api", lambda **_: released.wait())
    monkeypatch.setattr(tracking, "within", lambda _seconds, action: within(0.1, action))
    assert cli.json(IMP)
    released.set()
    assert ":latest: no answer in 0.1 s" in cli.last.err


def test_under_an_agent_each_trial_is_one_run_and_its_source_is_uploaded(cli, server, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    name = Path(cli.json(IMP)["run_dir"]).name
    assert cli.json(IMP)["reused"]
    assert (server.runs, len(server.artifacts)) == ([name, name], 2)


def test_the_example_sweeps_trials_are_valid_as_an_agent_writes_them(cli):
    runs = cli.json(f"sweep {ROOT}/examples/wandb_sweep.yaml --dry_run")["runs"]
    assert len(runs) == 3 + 18
    flags = "--dataset=digits --strategy=IMP --goal_sparsity=0.98 --retrain_schedule=FT --run_id=1"
    assert cli.json(f"{flags} --n_epochs=1")["config"]["seed"] == 1
