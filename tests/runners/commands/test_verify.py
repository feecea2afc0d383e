import json
import shutil
from pathlib import Path

import torch

from strategies.pruning.imp import IMP
from utilities.store import Run

COMMAND = (
    "--dataset digits --limit_train 96 --limit_test 40 --n_epochs 2 --strategy IMP --n_phases 2"
)


def test_a_run_repeats_and_its_store_is_left_alone(cli):
    name = Path(cli.json(COMMAND)["run_dir"]).name
    before = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    outcome = cli(f"verify {name[-12:]}")
    assert (outcome.code, outcome.out) == (0, f"Identical: {name}\nThe environment is the same.\n")
    assert "phase 2, epoch 1/1" in outcome.err
    assert before == {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def test_a_source_that_is_gone_is_trained_again(cli):
    run = Run(Path(cli.json(COMMAND)["run_dir"]))
    shutil.rmtree(run.source_run().path)
    assert cli.json(f"verify {run.path}")["identical"]


def test_the_first_difference_and_the_environment_are_named(cli, monkeypatch):
    run = Run(Path(cli.json(COMMAND)["run_dir"]))
    provenance = run.provenance()
    provenance["packages"]["numpy"] = "1.0"
    run.write_provenance(provenance)

    def drift(self, step):
        if len(self.records) == 2:
            self.model.fc2.bias.data[0] += 1e-3

    monkeypatch.setattr(IMP, "after_step", drift)
    outcome = cli(f"verify {run.path} --json")
    verdict = json.loads(outcome.out)
    assert (outcome.code, verdict["identical"]) == (1, False)
    assert verdict["first_difference"].startswith("phase 2, epoch 1: finetune.train.loss was")
    assert [change.split(",")[0] for change in verdict["environment"]] == ["packages.numpy was 1.0"]


def test_an_edited_result_is_found(cli):
    result = cli.json(COMMAND)
    result["final"]["test"]["accuracy"] = 1.0
    Path(result["run_dir"], "result.json").write_text(json.dumps(result))
    assert "final.test.accuracy was 1.0" in cli(f"verify {result['run_dir']}").out


def test_determinism_is_the_default_on_a_cpu_and_is_recorded(cli):
    for flags, expected in (("--deterministic False", False), ("--seed 1", True)):
        run = Run(Path(cli.json(f"{COMMAND} {flags}")["run_dir"]))
        assert (
            run.provenance()["deterministic"]
            is torch.are_deterministic_algorithms_enabled()
            is expected
        )
