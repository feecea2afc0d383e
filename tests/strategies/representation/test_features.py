import pytest
import torch
from torch import nn

from runners.resolve.jobs import resolve_job
from strategies.representation import features
from tests.support.fake_gpu import GPU, fake_gpu
from utilities.data.loading import load_data


def scored(device):
    settings = resolve_job({"dataset": "digits", "limit_train": 300, "limit_test": 50}).settings
    data = features.feature_data(nn.Flatten(), load_data(settings, device), batch_size=100)
    return data, features.neighbour_scores(data, "test")


def test_large_features_stay_off_the_gpu_and_score_the_same(monkeypatch):
    _, expected = scored(torch.device("cpu"))
    monkeypatch.setattr(features, "MOST_BYTES_ON_DEVICE", 100 * 64 * 4)
    monkeypatch.setattr(features, "MOST_SIMILARITIES", 32**2)
    with fake_gpu():
        data, scores = scored(GPU)
        assert (data.train.pixels.is_cuda, data.test.pixels.is_cuda) == (False, True)
        assert next(data.train.training_batches(8, seed=0)).images.is_cuda
    for key in ("test.accuracy", "test.loss", "effective_rank"):
        assert scores[key] == pytest.approx(expected[key], rel=1e-5)
