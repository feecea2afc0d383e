"""PTQ through the command line."""

import csv
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from runners.loop.trainer import Trainer
from strategies.quantization import ptq
from tests.support import ROOT, datasets
from tests.support.cli import interrupted, run_until_signal, snapshots, without_timings
from tests.support.drills import drill
from tests.support.quantized import NARROW, SMALL, SOURCE, changed
from utilities import distributed
from utilities.errors import RunError

SHORT = "--adaquant_steps 20 --tuning_steps 10"
EVERYTHING = f"{SHORT} --bias_correction ordered --powell_evaluations 5"

pytestmark = pytest.mark.usefixtures("own_file")


def weights(result):
    return load_file(Path(result["run_dir"], "model.safetensors"))


def names(result):
    return [stage["name"] for stage in result["stages"]]


@pytest.mark.usefixtures("with_source")
def test_the_pipelines_stages_and_what_they_gain(cli):
    calibrate, light, advanced, fixed = (
        cli.json(f"{NARROW} {flags}")
        for flags in (
            "--pipeline calibrate",
            "--pipeline light",
            f"--pipeline advanced {SHORT}",
            SHORT,
        )
    )
    assert names(calibrate) == ["calibration"]
    assert names(light) == ["calibration", "BatchNorm tuning"]
    assert (
        names(advanced) == names(fixed) == ["calibration", "AdaQuant", "BatchNorm tuning", "tuning"]
    )
    assert (advanced["config"]["adaquant"], fixed["config"]["adaquant"]) == (
        "parallel",
        "sequential",
    )
    assert "Calibration loss" in cli.last.err and "stem.0, head" in cli.last.err
    losses = [r["quantization"]["calibration_loss"] for r in (calibrate, advanced, fixed)]
    assert max(losses[1:]) < 0.9 * losses[0]
    layers = fixed["quantization"]["layers"].values()
    assert [layer["weight_bits"] for layer in layers] == [8, 3, 3, 3, 8]
    assert [layer["activation_bits"] for layer in layers] == [8, 8, 3, 3, 8]
    assert all(
        layer["adaquant"]["error_after"] <= layer["adaquant"]["error_before"] for layer in layers
    )
    for name, layer in fixed["quantization"]["layers"].items():
        rows = weights(fixed)[f"{name}.weight"].flatten(1)
        assert max(len(row.unique()) for row in rows) < 2 ** layer["weight_bits"]


@pytest.mark.drill
def test_a_fresh_process_measures_the_saved_run_alike(cli):
    result = cli.json(f"{NARROW} {SHORT} --placement inputs --per_channel False --pin_ends False")
    assert {layer["weight_bits"] for layer in result["quantization"]["layers"].values()} == {3}
    command = [
        sys.executable,
        ROOT / "main.py",
        "evaluate",
        "--checkpoint",
        result["run_dir"],
        "--json",
    ]
    measured = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert without_timings(measured["final"]) == without_timings(result["final"])
    assert measured["weights_sha256"] == result["weights_sha256"]
    assert cli(f"verify {result['run_dir']}").code == 0


@pytest.mark.usefixtures("with_source")
def test_a_stage_that_raises_the_calibration_loss_is_undone(cli):
    plain = cli.json(f"{NARROW} --pipeline calibrate")

    def harm(model, *_):
        model.head.bias.detach()[0] += 5

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ptq, "tune_norms", harm)
        harmed = cli.json(f"{NARROW} --pipeline light")
    assert [stage["undone"] for stage in harmed["stages"]] == [False, True]
    assert "BatchNorm tuning (undone)" in cli.last.err
    assert harmed["stages"][1]["test"]["loss"] > plain["final"]["test"]["loss"]
    assert harmed["weights_sha256"] == plain["weights_sha256"]


@pytest.mark.drill
def test_other_validation_and_test_images_change_nothing(cli):
    splits, hashes = datasets.random_splits((8, 8, 1), 10, sizes=(60, 20)), set()
    for number in range(2):
        held_out = (splits["test"][0] // (1 + 9 * number), splits["test"][1])
        parts = {"train": splits["train"], "val": held_out, "test": held_out}
        datasets.write_files(Path(f"data{number}"), datasets.folder_files(parts, "abcdefghij"))
        flags = f"--dataset folder --data_dir data{number} --arch own.py:Residual --channels 1"
        result = cli.json(
            f"{flags} --n_epochs 1 --num_workers 0 --strategy PTQ --weight_bits 3 {EVERYTHING}"
        )
        hashes.add((result["weights_sha256"], result["final"]["test"]["loss"]))
    assert len(hashes) == 2 and len({digest for digest, _ in hashes}) == 1


@pytest.mark.parametrize("placement", ["deploy", drill("inputs")])
@pytest.mark.usefixtures("with_source")
def test_pruned_weights_are_zero_after_every_part_and_step(cli, monkeypatch, placement):
    source = cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.8")
    masks, n_checks = load_file(Path(source["run_dir"], "masks.safetensors")), []

    def checking(original):
        def checked(trainer, *arguments):
            outcome = original(trainer, *arguments)
            for model in (trainer.strategy.model, trainer.strategy.current_model()):
                assert not any(model.get_parameter(key)[~mask].any() for key, mask in masks.items())
            n_checks.append(1)
            return outcome

        return checked

    for method in ("_part", "_step"):
        monkeypatch.setattr(Trainer, method, checking(getattr(Trainer, method)))
    result = cli.json(
        f"--strategy PTQ --checkpoint {source['run_dir']} --weight_bits 3 --placement {placement} "
        f"{EVERYTHING} --powell_weights --tune weights,biases,thresholds --calibration_size 60"
    )
    assert len(n_checks) == 28
    summary = result["quantization"]
    assert summary["mask_sparsity"] == source["final"]["modular_sparsity"]
    assert result["final"]["modular_sparsity"] >= summary["mask_sparsity"]
    assert not changed(masks, load_file(Path(result["run_dir"], "masks.safetensors")))


@pytest.mark.usefixtures("with_source")
def test_a_failure_leaves_the_source_and_the_flags_as_they_were(cli, monkeypatch):
    seen, original = [], ptq.PTQ.after_step

    def failing(strategy, step):
        original(strategy, step)
        seen.append(strategy)
        raise RunError("on purpose")

    monkeypatch.setattr(ptq.PTQ, "after_step", failing)
    assert cli(f"{NARROW} {EVERYTHING} --recalibrate_batches 2").code == 1
    (source,), (strategy,) = Path("runs").glob("dense-*/model.safetensors"), seen
    assert not changed(load_file(source), strategy.context.model.state_dict())
    for model in (strategy.context.model, strategy.model, strategy.calibration.reference):
        assert all(parameter.requires_grad for parameter in model.parameters())
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(module.training for module in strategy.model.modules())


@pytest.mark.usefixtures("with_source")
@pytest.mark.drill
def test_budgets_hold_and_plans_are_measured(cli):
    command = f"{SMALL} --pipeline calibrate --candidate_bits [2,4,8]"
    result = cli.json(f"{command} --size_budget 0.13 --plan_tries 3")
    assert names(result) == [*(f"calibration, {n} bits" for n in (8, 4, 2)), "allocation"]
    plan, layers = result["quantization"]["allocation"], result["quantization"]["layers"]
    size = sum(layer["n_weights"] * layer["weight_bits"] for layer in layers.values())
    share = size / (32 * result["final"]["n_prunable_weights"])
    assert plan["cost_share"] == pytest.approx(share) and share <= 0.13
    assert plan["measured_loss"] == pytest.approx(result["quantization"]["calibration_loss"])
    added = sum(plan["sensitivities"][name][str(width)] for name, width in plan["widths"].items())
    assert plan["predicted_loss"] == pytest.approx(plan["base_loss"] + added)
    tries = [line["measured_loss"] for line in snapshots(result) if "measured_loss" in line]
    assert len(tries) == 4 and plan["measured_loss"] == min(tries)

    widest = cli.json(f"{command} --loss_budget 0")
    assert widest["weights_sha256"] == cli.json(f"{SMALL} --pipeline calibrate")["weights_sha256"]
    cheapest = cli.json(
        f"{command} --loss_budget 1e3 --budget_cost bit_operations --pin_ends False"
    )
    assert cheapest["quantization"]["allocation"]["cost_share"] == pytest.approx(2 * 2 / 32**2)
    narrowest = f"{SMALL} --pipeline calibrate --weight_bits 2 --activation_bits 2 --pin_ends False"
    assert cheapest["weights_sha256"] == cli.json(narrowest)["weights_sha256"]


@pytest.mark.drill
def test_a_killed_run_goes_on_from_its_last_layer(cli):
    command = f"{SMALL} --pipeline advanced --size_budget 0.2 {EVERYTHING}"
    command += " --tune weights --constrained_rounding"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    run_until_signal(command, "runners.loop.trainer:Trainer._part", 6, signal.SIGKILL)
    assert interrupted(cli, command, step=9)
    assert "Going on with AdaQuant, 8 bits after 3 parts." in cli.last.err
    while interrupted(cli, command, step=9):
        pass
    resumed = cli.json(command)
    for key in unbroken.keys() - {"run_dir", "config", "reused"}:
        assert without_timings(resumed[key]) == without_timings(unbroken[key]), key
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))


@pytest.mark.usefixtures("with_source")
def test_batch_norm_can_be_recalibrated_before_folding(cli):
    pruned = cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.8 --n_epochs_per_phase 0")
    command = f"--strategy PTQ --pipeline calibrate --checkpoint {pruned['run_dir']}"
    stale, fresh = cli.json(command), cli.json(f"{command} --recalibrate_batches 8")
    assert fresh["final"]["test"]["loss"] < stale["final"]["test"]["loss"]
    assert fresh["trained"]["test"]["loss"] == pruned["final"]["test"]["loss"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size_budget 0.1", "the smallest reachable size is 0.136"),
        ("--size_budget 0.2 --loss_budget 1", "Give one"),
        ("--size_budget 0.2 --weight_bits 4", "Drop --weight_bits"),
        ("--size_budget 0.2 --candidate_bits [8,9]", "each from 2 to 8"),
        ("--candidate_bits [8,2]", "no effect without --size_budget"),
        ("--weight_bits 1", "greater than or equal to 2"),
        ("--pipeline light --adaquant_steps 5", "no effect without --adaquant"),
        ("--pipeline light --frozen head", "no effect without --tuning_steps"),
        ("--constrained_rounding", "unless --tune has weights"),
        ("--tune bias", "Did you mean biases?"),
        ("--frozen biases", "leave nothing"),
        ("--distill", "learns from the float model alone"),
    ],
)
def test_refusals_come_before_the_source_is_trained(cli, flags, message):
    assert message in cli.refusal(f"{SMALL} {flags}")


@pytest.mark.drill
def test_scipy_is_not_imported_until_a_search_needs_it():
    script = "import sys, strategies.quantization.ptq; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_several_processes_are_refused(cli, monkeypatch):
    monkeypatch.setattr(distributed, "size", lambda: 2)
    assert "without torchrun" in cli.refusal(SMALL)


def test_a_quantized_run_is_no_source_and_the_optimizer_is_the_sources(cli):
    result = cli.json(f"{SMALL} --pipeline calibrate")
    for strategy in ("IMP", "PTQ"):
        assert "is quantized" in cli.refusal(
            f"--strategy {strategy} --checkpoint {result['run_dir']}"
        )
    (source,) = Path("runs").glob("dense-*")
    assert cli.json(
        f"--strategy PTQ --checkpoint {source} --calibration_size 100 --pipeline calibrate"
    )["reused"]
    assert "describes the source" in cli.refusal(
        f"--strategy PTQ --checkpoint {source} --optimizer adam"
    )


@pytest.mark.usefixtures("with_source")
@pytest.mark.drill
def test_the_report(cli):
    results = [
        cli.json(f"{NARROW} --pipeline light --seed {seed} --tensorboard") for seed in (0, 1)
    ]
    assert "failed" not in cli.last.err
    assert "light, W3A3" in cli("runs").out
    assert cli("report --output out").code == 0
    assert all(Path(f"out/{name}.png").exists() for name in ("accuracy_by_bytes", "layer_bits"))
    with Path("out/results.csv").open() as file:
        row = {row["method"]: row for row in csv.DictReader(file)}["PTQ (light, W3A3)"]
    assert (
        float(row["stored_bytes_mean"])
        == sum(r["quantization"]["stored_bytes"] for r in results) / 2
    )
    mean = sum(100 * result["stages"][0]["test"]["accuracy"] for result in results) / 2
    stage_line = re.search(r"\| calibration \|.*", Path("out/results.md").read_text())[0]
    assert f"| {mean:.2f} ± " in stage_line
    with Path("out/quantized_layers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["weight_bits"] for row in rows] == list("83338" * 2)
    assert float(rows[2]["snr"]) == results[0]["quantization"]["layers"]["outer"]["snr"]
