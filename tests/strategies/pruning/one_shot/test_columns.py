import numpy as np
import pytest
import torch

from strategies.pruning.one_shot import solvers
from strategies.pruning.one_shot.sensitivity import ChannelReader, rank_channels
from strategies.pruning.one_shot.solvers import Problem

WIDTH = 6
# Each channel has two columns, as under a kernel of two, and the last column is another group's.
CHANNELS = torch.tensor([*range(WIDTH), *range(WIDTH), -1])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(solvers, "MOST_DAMPING", 1e-12)
    rows = (torch.randn(80, len(CHANNELS)) @ torch.randn(len(CHANNELS), len(CHANNELS))).double()
    problem = Problem(torch.randn(1, 4, len(CHANNELS)).double())
    problem.add(rows[None], rows[None])
    return problem, rows.numpy(), (rows @ problem.dense[0].T).numpy()


def test_alps_removes_what_least_squares_misses_least(example):
    problem, rows, targets = example

    def error(gone):
        kept = rows[:, ~np.isin(CHANNELS, gone)]
        residual = kept @ np.linalg.lstsq(kept, targets)[0] - targets
        return (residual**2).sum() / (targets**2).sum()

    reader, order = ChannelReader("", problem, 0, CHANNELS, True), []
    np.testing.assert_allclose(reader.errors(WIDTH), [error([c]) for c in range(WIDTH)], rtol=1e-5)
    for _ in range(WIDTH):
        order.append(min(set(range(WIDTH)) - set(order), key=lambda c: error([*order, c])))
    assert rank_channels([reader], torch.ones(WIDTH), "alps", None).order.tolist() == order


def test_wanda_ranks_by_weights_times_input_norms_and_magnitude_by_its_own_scores(example):
    problem, rows, _ = example
    columns = (problem.dense[0].numpy() ** 2 * (rows**2).sum(0)).sum(0)
    expected = {
        "wanda": np.argsort(columns[:WIDTH] + columns[WIDTH:-1]).tolist(),
        "magnitude": list(range(WIDTH))[::-1],
    }
    for method, order in expected.items():
        readers = [ChannelReader("", problem, 0, CHANNELS, method in ("alps", "sparsegpt"))]
        scores = -torch.arange(float(WIDTH))
        assert rank_channels(readers, scores, method, None).order.tolist() == order
