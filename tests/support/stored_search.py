"""The call whose search commit 716544f has stored in `STORE`, on a processor of this name."""

from pathlib import Path

import torch
from torch import nn

import prunelab

STORE = Path(__file__).parents[1] / "stored" / "search"
PROCESSOR = "any"


def call(**settings):
    draws = torch.Generator().manual_seed(0)

    def numbers(*shape):
        """Whole draws are the same on every processor."""
        return torch.randint(-128, 128, shape, generator=draws) / 128

    model = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 3))
    for parameter in model.parameters():
        parameter.data = numbers(*parameter.shape)
    model[0].bias.data.zero_()  # or one class would win nearly always
    settings |= {"goal": "size", "max_drop": 40, "out_dir": "runs", "threads": 1, "verbose": False}
    return prunelab.compress(model, numbers(200, 8), validation=numbers(400, 8), **settings)
