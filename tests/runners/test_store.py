"""Identity, reuse, sources and the files of a run."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from runners.identity import Identity
from runners.resolve.jobs import resolve_job
from tests.support import ROOT
from tests.support.cli import snapshots, without_timings
from utilities.store import Run, Store

DENSE = "--dataset digits --limit_train 96 --n_epochs 2"
IMP = f"{DENSE} --strategy IMP"


def name(result):
    return Path(result["run_dir"]).name


@pytest.mark.drill
def test_two_stores_and_two_processes_give_the_same_run(cli):
    command = [sys.executable, ROOT / "main.py", *IMP.split(), "--out_dir", "other", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    there, here = json.loads(process.stdout), cli.json(IMP)
    assert there["weights_sha256"] == here["weights_sha256"]
    assert name(there) == name(here)
    assert without_timings(snapshots(there)) == without_timings(snapshots(here))
    assert all(part in process.stderr for part in ("Plan: IMP", "ETA", "Test acc."))
    assert "\x1b" not in process.stderr


def test_the_files_of_a_run(cli):
    result = cli.json(f"{DENSE} --learning_rate '(Linear, 0.1)' --goal_sparsity 0.5")
    run = Run(Path(result["run_dir"]))
    assert sorted(path.name for path in run.path.iterdir()) == [
        *("config.yaml", "description.json", "initial.safetensors", "masks.safetensors"),
        *(
            "metrics.jsonl",
            "model.safetensors",
            "provenance.json",
            "rates.safetensors",
            "result.json",
        ),
    ]
    assert json.loads((run.path / "result.json").read_text()) | {"reused": False} == result
    content = (run.path / "model.safetensors").read_bytes()
    assert hashlib.sha256(content).hexdigest() == result["weights_sha256"]
    assert run.history().rates == pytest.approx([0.1 * (1 - t / 6) for t in range(6)])
    assert run.provenance()["packages"]["torch"].startswith("2.14")

    lines = snapshots(result)
    assert [line["epoch"] for line in lines] == [0, 1, 2]
    assert ["train.loss" in line for line in lines] == [False, True, True]
    assert ["test.accuracy" in line for line in lines] == [False, False, True]
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.1, 0.05, 0])
    assert lines[-1]["rel_distance_to_pruned"] == result["trained"]["rel_distance_to_pruned"] > 0
    assert {"train", "epoch_run_time"} <= result["trained"].keys() - result["final"].keys()


def test_a_finished_run_is_returned_and_force_keeps_the_old_one(cli):
    first = cli.json(IMP)
    assert cli.json(f"{IMP} --checkpoint_minutes 9 --threads 2 --computer x") == first | {
        "reused": True
    }
    assert "other code" not in cli.last.err
    forced = cli.json(f"{IMP} --force")
    assert (forced["reused"], forced["weights_sha256"]) == (False, first["weights_sha256"])
    assert [path.parent.name for path in Path("runs/.replaced").rglob("result.json")] == [
        name(first)
    ]


def test_a_run_made_by_other_code_says_so(cli):
    run = Run(Path(cli.json(DENSE)["run_dir"]))
    run.write_provenance(
        run.provenance() | {"code": {"sha256": "0", "commit": "abc", "dirty": False}}
    )
    assert cli.json(DENSE)["reused"]
    assert "made by other code (commit abc)" in cli.last.err


@pytest.mark.parametrize(
    "flags", ["--seed 1", "--weight_decay 0", "--limit_train 500", "--std 2", "--nesterov False"]
)
def test_what_changes_the_weights_changes_the_name(cli, flags):
    plain, changed = cli.json(DENSE), cli.json(f"{DENSE} {flags}")
    assert name(plain) != name(changed)
    assert plain["weights_sha256"] != changed["weights_sha256"]


def test_names_of_stored_runs_never_change():
    """If this fails, a new setting lacks a neutral value, and users' stores would train anew."""
    names = [
        Identity.of(resolve_job({"dataset": "cifar10", "strategy": s}).settings, "data", None).name
        for s in ("Dense", "IMP")
    ]
    assert names == [
        "dense-cifar10-resnet56-seed0-52586acc7ba5",
        "imp-cifar10-resnet56-seed0-c26fae1efe75",
    ]


def test_imp_finds_its_source_however_it_is_named(cli):
    dense = cli.json(f"{DENSE} --goal_sparsity 0.5")
    found = cli.json(IMP)
    assert len(Store("runs").runs()) == 2
    assert Run(Path(found["run_dir"])).provenance()["source"]["run"] == name(dense)
    assert found["trained"]["train"] == dense["trained"]["train"]
    directory = dense["run_dir"]
    for reference in (
        directory,
        name(dense),
        name(dense)[-12:-6],
        f"{directory}/model.safetensors",
    ):
        assert cli.json(f"--strategy IMP --checkpoint {reference}") == found | {"reused": True}
    assert "has 2, not 5" in cli.refusal(f"--strategy IMP --checkpoint {directory} --n_epochs 5")
    assert "--dataset" in cli.refusal(f"--strategy IMP --checkpoint {directory} --dataset mnist")


def test_the_saved_config_repeats_the_run_in_another_store(cli):
    first = cli.json(f"{IMP} --seed 4 --n_phases 2")
    again = cli.json(f"--config {first['run_dir']}/config.yaml --out_dir other")
    assert (again["reused"], again["weights_sha256"]) == (False, first["weights_sha256"])


def test_equal_seeds_give_equal_initial_weights(cli):
    results = (cli.json(f"--dataset digits --n_epochs {n}") for n in (1, 2))
    first, second = (load_file(f"{result['run_dir']}/initial.safetensors") for result in results)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_damaged_source_is_refused(cli):
    path = Path(cli.json(DENSE)["run_dir"]) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\0\0\0\0")
    assert "model.safetensors (its hash" in cli.refusal(IMP)


def test_an_unfinished_run_is_no_source(cli):
    run = Run(Path(cli.json(DENSE)["run_dir"]))
    (run.path / "result.json").unlink()
    assert "has not finished" in cli.refusal(f"evaluate --checkpoint {run.path}")


def test_use_amp_on_a_cpu_is_recorded_as_what_ran(cli):
    result = cli.json(f"{IMP} --use_amp True")
    assert "CUDA only" in cli.last.err
    assert cli.json(IMP) == result | {"reused": True}
