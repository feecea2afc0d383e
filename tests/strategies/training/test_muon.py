import pytest
import torch
from torch import nn

from models.kernels.stand_ins import OWN, using_kernels
from strategies.training.optimizers import build_optimizer, orthogonalised, set_rate
from tests.support.cli import interrupted
from tests.support.steps import settings_of


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_the_singular_vectors_stay_and_the_values_go_to_about_one(shape):
    matrix = 1e-4 * torch.randn(shape) * torch.logspace(0, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    rotated = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(rotated, rotated.diag().diag(), atol=1e-3, rtol=0)
    assert rotated.diag().min() > 0.65 and rotated.diag().max() < 1.25


def test_a_step_moves_each_tensor_by_its_share_along_the_polar_factor():
    layer = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    optimizer = build_optimizer(layer, settings_of(optimizer="muon", weight_decay=0))
    weight, bias = (p.detach().clone() for p in layer.parameters())
    layer.weight.grad = torch.randn(8, 3, 3, 3) * torch.logspace(0, 1.5, 8).view(8, 1, 1, 1)
    layer.bias.grad = torch.randn(8)
    set_rate(optimizer, 0.1)
    optimizer.step()
    left, _, right = torch.linalg.svd(layer.weight.grad.flatten(1), full_matrices=False)
    move = (weight - layer.weight.detach()).flatten()
    assert torch.cosine_similarity(move, (left @ right).flatten(), 0) > 0.97
    assert float(move.norm() / weight.norm()) == pytest.approx(0.1)
    expected = bias - 0.1 * bias.square().mean().sqrt() * layer.bias.grad.sign()
    torch.testing.assert_close(layer.bias.detach(), expected)


def test_zeros_stay_over_two_phases_and_a_resumed_run_is_the_same(cli):
    command = (
        "--dataset digits --arch SimpleCNN --n_epochs 1 --limit_train 96 --limit_test 20 "
        "--batch_size 32 --strategy IMP --n_phases 2 --retrain_optimizer muon "
        "--retrain_schedule_init 0.02 --distill --distill_blocks 1"
    )
    unbroken = cli.json(command)
    assert unbroken["final"]["modular_sparsity"] == pytest.approx(0.9, abs=1e-4)
    command += " --out_dir broken"
    assert interrupted(cli, command, step=5)
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


def test_half_precision_takes_finite_steps_and_a_tied_table_is_not_orthogonalised():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)).half()
    model[2].weight = model[0].weight
    optimizer = build_optimizer(model, settings_of(optimizer="muon"))
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1e-5)
    set_rate(optimizer, 0.1)
    optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    (matrices,) = (group["params"] for group in optimizer.param_groups if group["orthogonal"])
    assert len(matrices) == 1 and matrices[0] is model[1].weight


@pytest.mark.parametrize("rank", [1, 5, 48])
def test_the_iteration_on_the_gram_matrix_maps_the_singular_values_alike(rank):
    matrix = torch.randn(48, rank) @ torch.randn(rank, 200)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    with using_kernels(OWN):
        found = orthogonalised(matrix.T).T
    assert torch.allclose(found.double(), left * values @ right, atol=2e-4)
