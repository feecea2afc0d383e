import math

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from strategies.representation.features import NearestNeighbours, effective_rank
from strategies.representation.pretraining import collapse_indicator


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


def test_neighbours_vote_as_in_scikit_learn_in_chunks_of_any_size(monkeypatch):
    bank, queries = normal(300, 6), normal(50, 6)
    labels = bank[:, :4].argmax(1)
    classifier = NearestNeighbours(bank, labels, 4)
    reference = KNeighborsClassifier(
        200, metric="cosine", weights=lambda d: math.e ** ((1 - d) / 0.1)
    )
    expected = torch.from_numpy(reference.fit(bank, labels).predict_proba(queries)).float()
    for size in (7, 50):
        found = torch.cat([classifier(part) for part in queries.split(size)])
        torch.testing.assert_close(found.softmax(1), expected)
    in_parts = NearestNeighbours(bank, labels, 4, part_size=64)
    torch.testing.assert_close(in_parts(queries).softmax(1), expected)
    labels = torch.arange(300) % 4
    monkeypatch.setattr("strategies.representation.features.N_NEIGHBOURS", 1)
    assert torch.equal(NearestNeighbours(bank, labels, 4)(bank).argmax(1), labels)


def test_the_collapse_indicator():
    assert collapse_indicator(normal(1, 8) * normal(50, 1).abs()) == pytest.approx(0, abs=1e-6)
    assert 0.99 < collapse_indicator(normal(2000, 64)) <= 1
    assert collapse_indicator(torch.tensor([[1.0, 1], [-1, -1]])) == pytest.approx(1)


def test_the_effective_rank():
    assert effective_rank(torch.ones(9, 4)) == 0
    assert effective_rank(normal(40, 1) * normal(1, 8) + 3) == pytest.approx(1, abs=1e-3)
    features = normal(40, 5) * torch.arange(5)
    shares = (values := torch.linalg.svdvals(features - features.mean(0))[:4]) / values.sum()
    assert effective_rank(features) == pytest.approx(
        math.exp(-(shares * shares.log()).sum()), rel=1e-4
    )
