import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.description import build_model
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from tests.support.cli import interrupted
from utilities import snapshots
from utilities.snapshots import has_seen_validation

TINY = "--dataset digits --limit_train 40 --limit_test 10 --batch_size 20 --n_epochs 1"
LEAK = "cannot guide choices"


@pytest.mark.parametrize(
    ("val", "test", "expected"),
    [
        ((4998, 5000), (9173, 10000), True),
        ((4660, 5000), (9173, 10000), False),  # three standard errors, but hardly fewer errors
        ((144, 144), (350, 360), False),  # within the noise of so few images
        ((144, 144), (360, 360), False),
        ((4586, 5000), (9996, 10000), False),
    ],
)
def test_only_a_lead_that_is_large_and_beyond_noise_counts_as_a_leak(val, test, expected):
    splits = {"val": val, "test": test}
    scores = {name: {"accuracy": k / n, "n_samples": n} for name, (k, n) in splits.items()}
    assert has_seen_validation(scores) == expected


def test_a_source_that_has_learnt_the_validation_images_by_heart_is_noticed(cli):
    task = prepare(resolve_job({"dataset": "digits", "arch": "Simple"}).settings)
    model, batch = build_model(task.description), next(task.data.val.evaluation_batches(1000))
    optimizer = torch.optim.Adam(model.eval().parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch.images), batch.targets).backward()
        optimizer.step()
    torch.save(model.state_dict(), "seen.pt")
    source = "--dataset digits --arch Simple --checkpoint seen.pt"
    for command in (f"evaluate {source}", f"{source} --strategy IMP --n_epochs_per_phase 0"):
        cli.json(command)
        assert cli.last.err.count(LEAK) == 1
    cli.json(f"{TINY} --strategy IMP")
    assert LEAK not in cli.last.err


def test_a_run_that_held_the_same_validation_images_out_is_not_suspected(cli, monkeypatch):
    monkeypatch.setattr(snapshots, "has_seen_validation", lambda scores: True)  # a lead by chance
    run = cli.json(TINY)["run_dir"]
    shutil.copy(f"{run}/model.safetensors", "unknown.safetensors")
    for source, n_warnings in ((run, 0), ("unknown.safetensors --dataset digits", 1)):
        for command in ("evaluate", "--strategy IMP --n_epochs_per_phase 0"):
            cli.json(f"{command} --checkpoint {source}")
            assert cli.last.err.count(LEAK) == n_warnings, (command, source)


@pytest.mark.parametrize(
    ("hardware", "began_on"),
    [
        ({"device": "cuda", "device_name": "NVIDIA T4"}, "cuda (NVIDIA T4)"),
        ({"device_name": "Other CPU"}, "Other CPU"),
        ({"cpu_capability": "VSX"}, "VSX"),
        ({"host": "another node", "cpu_count": 96}, None),
    ],
)
def test_resuming_on_another_kind_of_processor_warns(cli, hardware, began_on):
    assert interrupted(cli, TINY, 1)
    (path,) = Path("runs").glob("*/provenance.json")
    provenance = json.loads(path.read_text())
    provenance["hardware"] |= hardware
    path.write_text(json.dumps(provenance))
    warnings = [line for line in cli(TINY).err.splitlines() if "bits will differ" in line]
    assert [began_on in line for line in warnings] == ([True] if began_on else [])


@pytest.mark.parametrize(
    ("flags", "has_floor"), [("IMP --goal_sparsity 0.99999", True), ("STR --s_initial 5", False)]
)
def test_the_warning_of_an_emptied_layer_names_the_floor_where_there_is_one(cli, flags, has_floor):
    lines = cli(f"{TINY} --strategy {flags}").err.splitlines()
    assert {"--layer_floor" in line for line in lines if "has emptied" in line} == {has_floor}


@pytest.mark.parametrize(
    ("faint_rows", "named"), [([2, 7], "2, 7"), ([4], None), ([], None), (list(range(10)), None)]
)
def test_classes_that_lose_all_their_weights_are_named(cli, faint_rows, named):
    weights = load_file(Path(cli.json(TINY)["run_dir"]) / "model.safetensors")
    weights["fc2.weight"][faint_rows] *= 1e-6
    save_file(weights, "faint.safetensors")
    command = f"{TINY} --strategy IMP --checkpoint faint.safetensors --goal_sparsity 0.3"
    command += " --n_epochs_per_phase 0"
    warnings = [line for line in cli(command).err.splitlines() if "tell them apart" in line]
    assert len(warnings) == bool(named)
    if named:
        assert f"left fc2 no weight for the classes {named}," in warnings[0]
        assert "tell them apart" not in cli(f"{command} --exclude fc2").err
