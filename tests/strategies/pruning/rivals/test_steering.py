from pathlib import Path

import pytest

from utilities.store import Run

STR = "--dataset digits --preset quick --strategy STR"


@pytest.mark.parametrize(
    ("flags", "goal"),
    [("", 0.9), ("--goal_sparsity 0.7", 0.7), ("--arch SimpleCNN --steer_to 80%", 0.8)],
)
def test_str_ends_at_the_goal_unless_its_own_knobs_are_set(cli, flags, goal):
    final = cli.json(f"{STR} {flags}")["final"]
    assert final["modular_sparsity"] == pytest.approx(goal, abs=1e-3)
    assert final["test"]["accuracy"] > 0.85


def test_a_given_decay_is_the_papers_method(cli):
    result = cli.json(f"{STR} --weight_decay 0.023")
    assert result["config"]["steer_to"] is None
    assert 0.4 < result["final"]["modular_sparsity"] < 0.6


def test_the_bare_command_still_finds_the_run_that_it_made_unsteered(cli):
    earlier = cli.json(f"{STR} --steer_to None")
    assert (
        Path(earlier["run_dir"]).name == "str-digits-simple-seed0-065d788cea59"
    )  # as format 1 named it
    run = Run(Path(earlier["run_dir"]))
    run.write_provenance(run.provenance() | {"layer_table": 1})
    assert cli.json(STR)["run_dir"] == earlier["run_dir"]
    assert "before a default of STR changed" in cli.last.err
    steered = cli.json(f"{STR} --force")
    assert steered["config"]["steer_to"] == 0.9
    assert cli.json(STR)["run_dir"] == steered["run_dir"]
    assert Path(earlier["run_dir"], "result.json").exists()
