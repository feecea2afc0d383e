"""Runs and files that commit 716544f stored. They are never made again."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch

import prunelab
from tests.support import stored_calls
from tests.support.stored_calls import STORE, Branching, numbers

RUNS = {
    "narrowed": "imp-digits-resnet20-seed0-e22048544970",
    "quantized": "ptq-digits-resnet20-seed0-7097351c7582",
    "own_pruned": "imp-own-python_branching-seed0-1b79f56a5e49",
    "own_narrowed": "imp-own-python_branching-seed0-78c8ebdab386",
    "own_quantized": "ptq-own-python_branching-seed0-4debccc6ea95",
}
OUTPUTS = json.loads((STORE / "outputs.json").read_text())


@pytest.fixture(autouse=True)
def _store():
    shutil.copytree(STORE, ".", dirs_exist_ok=True)


def assert_gives_the_stored_outputs(model, kind):
    expected = torch.tensor(OUTPUTS[kind]["outputs"])
    with torch.no_grad():
        outputs = model(numbers(2, 2, 6, 6) if "own" in kind else numbers(2, 1, 8, 8))
    # Another processor may round a quantized value the other way.
    tolerance = 0.02 if "quantized" in kind else 1e-5
    assert (outputs - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("place", ["runs/{run}", "files/{kind}.safetensors", "files/{kind}.onnx"])
@pytest.mark.parametrize("kind", RUNS)
def test_it_loads_and_computes_what_it_did(kind, place):
    own_class = {"model": Branching()} if "own" in kind and "onnx" not in place else {}
    model = prunelab.load(place.format(run=RUNS[kind], kind=kind), **own_class)
    assert_gives_the_stored_outputs(model, kind)


@pytest.mark.parametrize("kind", ["pruned", "narrowed", "quantized"])
def test_the_same_call_finds_its_run(kind):
    result = stored_calls.call(kind)
    assert result.metrics["reused"]
    assert Path(result.metrics["run_dir"]).name == RUNS[f"own_{kind}"]
    assert_gives_the_stored_outputs(result.model, f"own_{kind}")


def test_the_same_command_finds_its_run(cli):
    found = cli.json(f"{stored_calls.QUANTIZE} {RUNS['narrowed']}")
    assert (found["reused"], Path(found["run_dir"]).name) == (True, RUNS["quantized"])


@pytest.mark.parametrize("kind", ["narrowed", "quantized"])
def test_a_run_and_its_files_score_as_they_did_and_it_exports_again(cli, kind):
    stored = json.loads(Path("runs", RUNS[kind], "result.json").read_text())
    for source in (RUNS[kind], f"files/{kind}.safetensors", f"files/{kind}.onnx"):
        measured = cli.json(f"evaluate --checkpoint {source} --dataset digits --limit_test 100")
        expected = pytest.approx(stored["final"]["test"]["loss"], rel=0.02)
        assert measured["final"]["test"]["loss"] == expected
    cli.json(f"export {RUNS[kind]} --output again.compact.safetensors --no_latency")
    assert_gives_the_stored_outputs(prunelab.load("again.compact.safetensors"), kind)


def interface_of(path):
    proto = onnx.load(path)
    values = [(value.name, value.type) for value in (*proto.graph.input, *proto.graph.output)]
    return values, {entry.key: json.loads(entry.value) for entry in proto.metadata_props}


@pytest.mark.drill
@pytest.mark.usefixtures("export_without_source")
@pytest.mark.parametrize("kind", RUNS)
def test_a_new_onnx_file_has_the_names_axes_and_metadata_of_the_stored_one(cli, kind):
    if "own" in kind:
        stored_calls.call(kind.removeprefix("own_")).export("new.onnx")
    else:
        cli.json(f"export {RUNS[kind]} --output new.onnx --no_latency --no_accuracy")
    values, metadata = interface_of("new.onnx")
    stored_values, stored_metadata = interface_of(f"files/{kind}.onnx")
    assert values == stored_values
    # The stored files predate the checksum, and the record of a call's other arguments.
    del metadata["prunelab"]["checksum"]
    assert {key: metadata[key] for key in stored_metadata} == stored_metadata
    assert_gives_the_stored_outputs(prunelab.load("new.onnx"), kind)


@pytest.mark.usefixtures("no_figures")
def test_the_store_is_listed_and_reported(cli):
    listed = cli.json("runs")["runs"]
    assert [entry["state"] for entry in listed] == ["finished"] * len(RUNS)
    assert cli("report --output report").code == 0
    assert "Left out" not in cli.last.err
