"""`benchmark`, and `evaluate --runtime`."""

import sys

import pytest

from utilities import latency

PRUNED = "--dataset digits --arch SimpleCNN --strategy IMP --n_epochs 2 --n_epochs_per_phase 1"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(latency, "SECONDS", 0)
    monkeypatch.setitem(sys.modules, "openvino", None)


@pytest.mark.drill
def test_each_runtime_is_timed_beside_the_first_dense_model(cli, trained_once):
    pruned = trained_once(PRUNED)
    twice = cli.json(f"--strategy OneShot --checkpoint {pruned['run_dir']} --goal_sparsity 0.95")
    report = cli.json(f"benchmark {twice['run_dir']} --batch_size 3 --threads 1")
    assert report["source"].startswith("dense-")
    (batch,) = report["batches"]
    runtimes = {"pytorch", "onnxruntime", "onnxruntime_int8", "prunelab"}
    assert set(batch["model"]) == set(batch["source"]) == runtimes
    assert all(entry["agrees"] for entry in batch["model"].values())
    assert batch["baseline"]["side"] == "source"
    assert batch["source"][batch["baseline"]["runtime"]]["speedup"] == 1
    assert "pip install openvino" in report["left_out"]["openvino"]


@pytest.mark.drill
def test_the_table_and_the_layers(cli, trained_once):
    run = trained_once(PRUNED)["run_dir"]
    out = cli(f"benchmark {run} --batch_size 1,2 --runtime pytorch,prunelab --layers").out
    assert out.count("against the dense source in") == out.count("Runs on") == 2
    assert "Speed-up" in out and "onnxruntime" not in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Name a run"),
        ("a --checkpoint b", "both name a model"),
        ("a --batch_size 0", "at least 1"),
        ("a --runtime onxruntime", "onnxruntime"),
        ("a --runtime pytorch --layers", "Add it to --runtime"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"benchmark {flags}")


@pytest.mark.parametrize(
    ("runtime", "most_changed"),
    [
        ("prunelab", 0),
        pytest.param("onnxruntime", 0, marks=pytest.mark.drill),
        pytest.param("onnxruntime_int8", 10, marks=pytest.mark.drill),
    ],
)
def test_evaluate_scores_in_a_runtime(cli, trained_once, runtime, most_changed):
    result = trained_once(PRUNED)
    scored = cli.json(f"evaluate --checkpoint {result['run_dir']} --runtime {runtime}")
    own, found = (r["final"]["test"] for r in (result, scored))
    assert scored["runtime"] == runtime
    assert abs(found["n_correct"] - own["n_correct"]) <= most_changed
    assert (found["loss"] == pytest.approx(own["loss"], rel=1e-4)) == (most_changed == 0)


def test_a_missing_runtime_is_named(cli, trained_once):
    run = trained_once(PRUNED)["run_dir"]
    assert "pip install openvino" in cli.refusal(f"evaluate --checkpoint {run} --runtime openvino")
