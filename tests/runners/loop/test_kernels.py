"""Which kernels a run trains on, and that it keeps to them."""

import json
import logging
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import prunelab
from models.kernels import layer
from tests.support.cli import interrupted, run_until_signal, snapshots, without_timings

RUN = "--dataset digits --arch ResNet20 --image_size 16 --n_epochs 2 --limit_train 192"
FORWARD, BACKWARD = ("forward", True), ("backward", True)  # of a convolution


@pytest.fixture
def _for_small_steps_too(monkeypatch):
    monkeypatch.setattr("models.kernels.choice.LEAST_MULTIPLY_ADDS_A_CALL", 0)


def provenance_of(result):
    return json.loads(Path(result["run_dir"], "provenance.json").read_text())


def test_the_kernels_are_the_default_and_name_no_run(cli, kernel_calls):
    plain = cli.json(f"{RUN} --kernels pytorch --out_dir plain")
    assert provenance_of(plain)["kernels"] == "pytorch" and not kernel_calls
    own = cli.json(RUN)
    assert provenance_of(own)["kernels"] == "prunelab" and BACKWARD in kernel_calls
    assert Path(own["run_dir"]).name == Path(plain["run_dir"]).name
    assert own["weights_sha256"] != plain["weights_sha256"]
    assert [result["training"]["n_steps_on_kernels"] for result in (own, plain)] == [12, 0]
    first_losses = [snapshots(result)[1]["train.loss"] for result in (own, plain)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=0.02)


def test_accuracies_come_from_pytorchs_kernels(cli, kernel_calls):
    result = cli.json(RUN)
    kernel_calls.clear()
    measured = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert measured["final"]["test"]["loss"] == result["final"]["test"]["loss"] and not kernel_calls


@pytest.mark.parametrize(("began", "then"), [("auto", "pytorch"), ("pytorch", "auto")])
def test_a_resume_and_verify_keep_the_recorded_kernels(cli, began, then):
    unbroken = cli.json(f"{RUN} --kernels {began} --out_dir unbroken")
    assert interrupted(cli, f"{RUN} --kernels {began}", step=5)
    resumed = cli.json(f"{RUN} --kernels {then}")
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))
    assert cli.json(f"verify {resumed['run_dir']}")["identical"]


def test_a_run_that_records_no_kernels_repeats_on_pytorchs(cli):
    result = cli.json(f"{RUN} --kernels pytorch")
    folder, provenance = Path(result["run_dir"]), provenance_of(result)
    del provenance["kernels"]
    (folder / "provenance.json").write_text(json.dumps(provenance))
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("kernels: pytorch\n", ""))
    assert cli.json(f"verify {folder}")["identical"]


@pytest.mark.parametrize("flags", ["--arch Simple", "--precision bfloat16"])
def test_a_run_that_has_no_use_for_them_records_pytorch(cli, kernel_calls, flags):
    result = cli.json(f"--dataset digits --n_epochs 1 --limit_train 64 --arch ResNet20 {flags}")
    assert provenance_of(result)["kernels"] == "pytorch" and not kernel_calls


def test_steps_too_small_to_gain_leave_them_after_the_first(cli, kernel_calls):
    small = "--dataset digits --arch ResNet20 --n_epochs 2 --limit_train 192 --batch_size 16"
    unbroken = cli.json(f"{small} --out_dir unbroken")
    assert 0 < kernel_calls.count(BACKWARD) <= 19
    assert unbroken["training"]["n_steps_on_kernels"] == 0
    assert interrupted(cli, small, step=3)
    assert cli.json(small)["weights_sha256"] == unbroken["weights_sha256"]


def test_a_recorded_teacher_gives_the_same_targets_after_a_resume(cli):
    small = "--dataset digits --arch ResNet20 --limit_train 64 --batch_size 16 --n_epochs 1"
    teacher = cli.json(small)["run_dir"]
    command = f"{small} --distill True --teacher {teacher} --teacher_outputs recorded"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    assert interrupted(cli, command, step=2)
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


def test_without_a_compiler_a_run_says_so_and_goes_on(cli, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr("models.kernels.choice.library", layer.library.__wrapped__)
    result = cli.json(RUN)
    (line,) = (line for line in cli.last.err.splitlines() if "no-such-cc" in line)
    assert "PyTorch's slower kernels" in line and "apt install gcc" in line
    assert provenance_of(result)["kernels"] == "pytorch"


def test_verify_names_a_resume_that_had_no_compiler(cli, monkeypatch):
    assert interrupted(cli, RUN, step=8)
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-cc")
        patch.setattr("models.kernels.choice.library", layer.library.__wrapped__)
        result = cli.json(RUN)
    assert result["training"]["n_steps_on_kernels"] == 6
    outcome = cli(f"verify {result['run_dir']}")
    assert outcome.code == 1
    assert "after a resume, kernels was pytorch, and is prunelab" in outcome.out


def test_a_loss_that_is_not_finite_stops_the_run(cli, kernel_calls):
    outcome = cli(f"{RUN} --learning_rate '(Constant, 1e30)'")
    assert outcome.code == 1 and "not finite" in outcome.err and BACKWARD in kernel_calls


def own_call(**options):
    torch.manual_seed(0)
    blocks = ((nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(2))
    model = nn.Sequential(
        *(m for block in blocks for m in block), nn.Flatten(), nn.Linear(2**14, 3)
    )
    batches = [(torch.randn(16, 16, 32, 32), torch.randint(3, (16,))) for _ in range(4)]
    settings = {"goal_sparsity": 0.5, "recipe": "paper", "retrain_schedule": "FT", **options}
    result = prunelab.prune(
        model, batches, n_epochs=10, learning_rate="(Constant, 0.001)", **settings
    )
    return torch.cat([tensor.flatten() for tensor in result.model.state_dict().values()])


def test_a_users_model_trains_on_them_to_the_same_weights(kernel_calls):
    plain = own_call(kernels="pytorch")
    assert not kernel_calls
    torch.testing.assert_close(own_call(), plain, rtol=0, atol=1e-5)
    assert BACKWARD in kernel_calls


def test_a_loss_that_takes_gradients_itself_trains_on_pytorchs(caplog):
    def penalised(model, batch):
        images = batch[0].detach().requires_grad_()
        with torch.enable_grad():
            loss = nn.functional.cross_entropy(model(images), batch[1])
            return loss + torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()

    with caplog.at_level(logging.INFO, "prunelab"):
        found = own_call(loss=penalised, verbose=False)
    assert "takes or hooks gradients" in caplog.text
    assert torch.equal(found, own_call(loss=penalised, kernels="pytorch"))


def test_the_teacher_and_recalibration_run_on_them(cli, kernel_calls):
    def n_forward_passes(flags):
        kernel_calls.clear()
        cli.json(f"{RUN} --strategy IMP --n_epochs_per_phase 1 {flags}")
        return kernel_calls.count(FORWARD) - kernel_calls.count(BACKWARD)

    cli.json(RUN)
    assert n_forward_passes("") == 0
    assert n_forward_passes("--distill True") > 0
    assert n_forward_passes("--recalibrate_batches 2") > 0


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy OneShot --calibration_size 64",
        "--strategy PTQ --calibration_size 64 --adaquant_steps 2 --tuning_steps 0 --weight_bits 6",
    ],
)
@pytest.mark.usefixtures("_for_small_steps_too")
def test_fits_of_single_layers_run_on_them_to_the_same_end(cli, kernel_calls, flags):
    source = cli.json(f"{RUN} --kernels pytorch")["run_dir"]
    plain = cli.json(f"--checkpoint {source} {flags} --kernels pytorch --out_dir plain")
    assert not kernel_calls
    own = cli.json(f"--checkpoint {source} {flags}")
    assert kernel_calls.count(FORWARD) > 19
    assert own["final"]["test"]["loss"] == pytest.approx(plain["final"]["test"]["loss"], rel=0.02)


@pytest.mark.drill
@pytest.mark.parametrize("name", ["BIMP", "GMP", "DPF", "DNW", "GSM", "LC", "STR", "CS", "DST"])
@pytest.mark.usefixtures("_for_small_steps_too")
def test_every_sparsifying_strategy_resumes_on_them_to_the_same_bits(cli, kernel_calls, name):
    command = f"{RUN} --strategy {name} --n_epochs 4 --limit_train 96"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    assert kernel_calls.count(BACKWARD) > 10 * 12
    assert interrupted(cli, command, step=5)
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.drill
def test_a_killed_run_resumes_on_them_to_the_same_bits(cli):
    command = f"{RUN} --checkpoint_minutes 0 --threads 2"
    step = "runners.loop.trainer:Trainer._step"
    assert run_until_signal(command, step, 8, signal.SIGKILL) == -signal.SIGKILL
    resumed = cli.json(command)
    assert "after 7 steps" in cli.last.err and provenance_of(resumed)["kernels"] == "prunelab"
    assert resumed["weights_sha256"] == cli.json(f"{command} --force")["weights_sha256"]
