import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity

from runners.resolve.jobs import resolve_job
from strategies.representation import pretraining
from strategies.representation.pretraining import SimSiam, contrastive_loss, simsiam_loss
from tests.support import datasets
from tests.support.cli import snapshots

SMALL = "--dataset digits --limit_train 200 --limit_test 40 --batch_size 32 --projector_width 64"


def normal(seed):
    return torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def test_simsiams_loss():
    z, p = normal(0), normal(1)
    (loss := simsiam_loss(z, p)).backward()
    by_hand = -(cosine_similarity(p[0], z[1]) + cosine_similarity(p[1], z[0])).mean() / 2
    for other in (by_hand, simsiam_loss(z.flip(0), p.flip(0)), simsiam_loss(3 * z, p / 7)):
        assert other.item() == pytest.approx(loss.item(), abs=1e-6)
    assert z.grad is None and p.grad.any()
    assert [simsiam_loss(z, sign * z.flip(0)).item() for sign in (1, -1)] == pytest.approx([-1, 1])


def test_simclrs_loss_equals_a_double_loop():
    views, total = normal(0).detach().flatten(0, 1), 0.0
    for i in range(10):
        terms = [math.exp(cosine_similarity(views[i], views[k], 0) / 0.3) for k in range(10)]
        total -= math.log(terms[(i + 5) % 10] / (sum(terms) - terms[i]))
    assert contrastive_loss(normal(0), 0.3, 5).item() == pytest.approx(total / 10, rel=1e-5)
    assert contrastive_loss(torch.ones(2, 5, 6), 0.3, 5).item() == pytest.approx(math.log(9))


@pytest.mark.parametrize("strategy", ["SimSiam", "SimCLR"])
def test_the_loss_falls_without_collapse_and_only_the_backbone_is_kept(cli, strategy):
    result = cli.json(f"{SMALL} --strategy {strategy} --n_epochs 8")
    first, *_, last = snapshots(result)[1:]
    assert last["train.loss"] < first["train.loss"] - 0.1
    assert last["collapse_indicator"] > 0.5 and "collapsing" not in cli.last.err
    assert (last["train.n_samples"], result["training"]["n_steps"]) == (192, 48)
    assert 1 < result["final"]["effective_rank"] <= 128
    layers = {
        key.rpartition(".")[0] for key in load_file(Path(result["run_dir"], "model.safetensors"))
    }
    assert layers == {"conv_layer.0", "conv_layer.2", "fc_layer.0"}
    run = result["run_dir"]
    for command in (f"--strategy IMP --checkpoint {run}", f"export {run} --format compact"):
        assert "is a backbone without a head" in cli.refusal(command)
    assert "Unknown --use_pretrained" in cli.refusal(
        f"--dataset digits --strategy PTQ --use_pretrained {strategy}"
    )


def test_a_collapse_is_announced(cli, monkeypatch):
    def pull_to_one_point(projections, predictions):
        return (projections - 5).square().mean() + 0 * predictions.sum()

    monkeypatch.setattr(pretraining, "simsiam_loss", pull_to_one_point)
    result = cli.json(f"{SMALL} --strategy SimSiam --n_epochs 4 --learning_rate '(Constant, 2)'")
    assert snapshots(result)[-1]["collapse_indicator"] < 0.1
    assert "collapsing to one point" in cli.last.err


def test_the_predictors_rate_can_stay_and_blocks_start_as_the_identity(cli, monkeypatch):
    rates = []
    monkeypatch.setattr(
        SimSiam,
        "after_step",
        lambda s, _: rates.append([g["lr"] for g in s.optimizer.param_groups]),
    )
    result = cli.json(
        f"{SMALL} --strategy SimSiam --arch ResNet20 --n_epochs 1 --predictor_constant_rate "
        "--learning_rate '(Linear, 0.6)'"
    )
    assert rates[-1] == pytest.approx([0.1, 0.6])
    initial = load_file(Path(result["run_dir"], "initial.safetensors"))
    assert not initial["layer2.1.bn2.weight"].any() and initial["layer2.1.bn1.weight"].all()


def test_the_defaults_are_the_cifar_recipe_and_the_rate_follows_the_batch():
    def settings(**given):
        return resolve_job({"dataset": "cifar10", "strategy": "SimCLR"} | given).settings

    usual = settings()
    assert (usual.arch, usual.n_epochs, usual.batch_size) == ("ResNet18", 800, 512)
    assert (usual.learning_rate, usual.weight_decay) == ("(Cosine, 0.06)", 5e-4)
    assert settings(batch_size=128).learning_rate == "(Cosine, 0.015)"
    assert settings(arch="ViTCIFAR").optimizer == "adamw"


def test_large_images_from_a_folder(cli):
    splits = datasets.random_splits((44, 44, 3), 2, sizes=(20, 4))
    datasets.write_files(Path("data"), datasets.folder_files(splits, "ab"))
    result = cli.json(
        "--dataset folder --arch Simple --image_size 40 --batch_size 8 --n_epochs 1 "
        "--num_workers 0 --strategy LinearProbe --use_pretrained SimSiam --projector_width 8 "
        "--probe_epochs 2 --probe_augmentation simsiam"
    )
    assert (result["probe"]["protocol"], result["probe"]["n_features"]) == ("simsiam", 512)
    assert snapshots(result)[-1]["train.n_samples"] == 18


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chunk_size 8", "span the whole batch"),
        ("--mixup 1", "own augmentation"),
        ("--batch_size 1", "two images"),
    ],
)
def test_refusals(cli, flags, message):
    assert message in cli.refusal(f"{SMALL} --strategy SimCLR {flags}")
