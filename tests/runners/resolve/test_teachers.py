from pathlib import Path

import pytest
import torch

from utilities.store import Run

DENSE = "--dataset digits --limit_train 200 --n_epochs 2"
IMP = f"{DENSE} --strategy IMP --n_phases 2"


def test_distill_alone_takes_the_source_and_does_not_reach_its_training(cli):
    source = cli.json(DENSE)["run_dir"]
    alone, named = cli.json(f"{IMP} --distill"), cli.json(f"{IMP} --distill --teacher {source}")
    assert alone["weights_sha256"] == named["weights_sha256"] != cli.json(IMP)["weights_sha256"]
    assert len(list(Path("runs").glob("dense-*"))) == 1
    assert cli.json(f"verify {named['run_dir']}")["identical"]


def test_bimp_learns_from_its_own_dense_model_like_imp(cli):
    options = "--dataset digits --limit_train 200 --distill --label_smoothing 0.1"
    options += " --trainable head --n_phases 2"
    bimp = cli.json(f"{options} --strategy BIMP --n_epochs 4 --n_epochs_dense 2")
    imp = cli.json(f"{options} --strategy IMP --n_epochs 2 --learning_rate '(Linear, 0.1)'")
    assert bimp["weights_sha256"] == imp["weights_sha256"]
    assert bimp["pruned"]["train_loss_increase"] == imp["pruned"]["train_loss_increase"]


def test_the_teachers_weights_name_the_run_and_its_path_does_not(cli):
    teachers = [
        Run(Path(cli.json(f"{DENSE} --arch SimpleCNN --seed {s}")["run_dir"])) for s in (0, 1)
    ]
    first, second = (cli.json(f"{DENSE} --distill --teacher {t.name}") for t in teachers)
    assert first["weights_sha256"] != second["weights_sha256"]
    torch.save(teachers[0].weights(), "teacher.pt")
    assert "--teacher_arch SimpleCNN" in cli.refusal(f"{DENSE} --distill --teacher teacher.pt")
    from_file = cli.json(f"{DENSE} --distill --teacher teacher.pt --teacher_arch simplecnn")
    assert from_file == first | {"reused": True}


def test_recorded_logits_train_like_the_live_teacher_and_serve_only_their_data(cli):
    command = f"{DENSE} --distill --teacher {cli.json(f'{DENSE} --seed 9')['run_dir']}"
    live, recorded = cli.json(command), cli.json(f"{command} --teacher_outputs recorded")
    assert recorded["final"]["test"]["loss"] == pytest.approx(
        live["final"]["test"]["loss"], rel=1e-4
    )

    command = f"{DENSE} --distill --teacher {recorded['run_dir']}/teacher_logits.safetensors"
    again = cli.json(f"{command} --teacher_outputs recorded --out_dir other")
    assert again["weights_sha256"] == recorded["weights_sha256"]
    assert "--teacher_outputs recorded" in cli.refusal(command)
    for change in ("--limit_train 300", "--std 0.5"):
        assert "recorded on other images" in cli.refusal(
            f"{command} --teacher_outputs recorded {change}"
        )
