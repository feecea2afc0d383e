import numpy as np
import pytest
import torch

from strategies.pruning.one_shot import solvers
from strategies.pruning.one_shot.refitting import _WeightedSums
from strategies.pruning.one_shot.solvers import SOLVERS, Budget, Problem
from utilities.seeding import seeded

N_INPUTS = 24


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(solvers, "COLUMNS_PER_BLOCK", 8)


def example():
    """Two groups of correlated inputs, which earlier pruning has disturbed."""
    with seeded(0):
        dense_rows = (torch.randn(2, 250, N_INPUTS) @ torch.randn(N_INPUTS, N_INPUTS)).double()
        rows, dense = (
            dense_rows + torch.randn_like(dense_rows),
            torch.randn(2, 5, N_INPUTS).double(),
        )
    problem = Problem(dense)
    for part in zip(rows.split(70, 1), dense_rows.split(70, 1), strict=True):
        problem.add(*part)
    return problem, rows, dense_rows @ dense.mT


def everything(n_kept, ratio=None):
    return Budget(torch.ones(2, 5, N_INPUTS, dtype=torch.bool), n_kept, ratio)


def test_the_refit_is_the_least_squares_solution_on_its_support():
    problem, rows, targets = example()
    weights, support = solvers.alps(problem, everything(90))
    for group, output in np.ndindex(2, 5):
        kept, inputs = support[group, output].numpy(), rows[group].numpy()
        root = np.sqrt(0.01 * (inputs**2).sum(0).mean())
        system = np.vstack([inputs[:, kept], root * np.eye(kept.sum())])
        aim = np.append(
            targets[group, :, output], root * problem.dense[group, output, kept].numpy()
        )
        expected = np.linalg.lstsq(system, aim)[0]
        np.testing.assert_allclose(weights[group, output, kept], expected, atol=2e-3)


def test_with_few_samples_more_damping_does_better_on_new_ones(monkeypatch):
    def error_on_new_rows():
        with seeded(0):
            dense_rows, dense = torch.randn(1, 2000, 64), torch.randn(1, 50, 64)
            rows = dense_rows + 0.3 * torch.randn_like(dense_rows)
        problem = Problem(dense)
        problem.add(rows[:, :60], dense_rows[:, :60])
        weights, _ = solvers.alps(problem, Budget(dense != 0, 0, (2, 4)))
        return (rows @ weights.mT - dense_rows @ dense.mT)[:, 60:].square().mean()

    adapted = error_on_new_rows()
    monkeypatch.setattr(solvers, "MOST_DAMPING", solvers.LEAST_DAMPING)
    assert adapted < 0.7 * error_on_new_rows()


@pytest.mark.parametrize("ratio", [None, (2, 4)])
def test_each_method_is_better_than_the_simpler_one_and_knows_its_error(ratio):
    problem, rows, targets = example()
    errors = {}
    for name, solver in SOLVERS.items():
        weights, support = solver(problem, everything(91, ratio))
        errors[name] = float((rows @ weights.mT - targets).square().sum() / targets.square().sum())
        assert problem.relative_error(weights) == pytest.approx(errors[name])
        assert support.equal(weights != 0)
        assert (support.view(-1, 4).sum(1) == 2).all() if ratio else support.sum() == 91
    assert errors["alps"] < errors["sparsegpt"] < min(errors["wanda"], errors["magnitude"])


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("n_kept", [0, 17, 70])
def test_a_weight_that_was_pruned_before_stays_zero(name, n_kept):
    allowed = torch.zeros(2, 5, N_INPUTS, dtype=torch.bool)
    allowed[..., 3:10] = True
    weights, support = SOLVERS[name](example()[0], Budget(allowed, n_kept))
    assert support.sum() == n_kept and not weights[~allowed].any() and weights.isfinite().all()


def test_wanda_by_hand():
    problem, rows = (
        Problem(torch.tensor([[[1.0, 2, 3], [30, 20, 10]]])),
        torch.tensor([[[4.0, 1, 1]]]),
    )
    problem.add(rows, rows)
    weights, _ = solvers.wanda(problem, Budget(torch.ones(1, 2, 3, dtype=torch.bool), 3))
    assert weights.tolist() == [[[1, 0, 0], [30, 20, 0]]]


def test_sparsegpt_makes_up_for_a_pruned_weight_as_the_optimal_brain_surgeon_does():
    problem, rows = Problem(torch.tensor([[[0.1, 1.0]]])), torch.tensor([[[1.0, 1], [1, 0]]])
    for _ in range(10):  # enough for the least damping
        problem.add(rows, rows)
    weights, _ = solvers.sparsegpt(problem, Budget(torch.ones(1, 1, 2, dtype=torch.bool), 1))
    assert weights.flatten().tolist() == pytest.approx([0, 1 + 0.1 / 1.015])  # H₁₂ / H₂₂, damped


def test_a_few_heavy_rows_are_damped_like_a_few_rows():
    """Twenty rows have nearly all the weight, so the 2,000 light ones do not prevent an overfit."""
    rows = torch.randn(1, 2020, 10, generator=torch.Generator().manual_seed(0))
    sums = _WeightedSums(torch.zeros(1, 1, 10))
    sums.add_weighted(rows, rows[..., :1], torch.tensor([1.0] * 20 + [1e-5] * 2000))
    added = (sums.damped()[0] - sums.products)[0].diagonal() / sums.products[0].diagonal().mean()
    assert added.tolist() == pytest.approx([(10 / 20) ** 2] * 10, rel=0.01)
