"""The commands and calls whose runs and files commit 716544f has stored in `STORE`."""

from pathlib import Path

import torch
from torch import nn

import prunelab

STORE = Path(__file__).parents[1] / "stored" / "716544f"
DIGITS = "--dataset digits --limit_train 256 --limit_test 100 --threads 1"
# Its source is a narrowed ResNet-20, whose own source has been deleted.
QUANTIZE = f"{DIGITS} --strategy PTQ --pipeline calibrate --checkpoint"


class Branching(nn.Module):
    """A sum, a concatenation and BatchNorm, which narrowing and quantization have to follow."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.residual = nn.Conv2d(8, 8, 3, padding=1)
        self.side = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([torch.relu(x + self.residual(x)), self.side(x).relu()], 1)
        return self.head(x.mean((2, 3)))


def numbers(*shape, seed=0):
    """Whole draws are the same on every processor."""
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed)) / 128


def call(kind):
    model = Branching()
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = numbers(*parameter.shape, seed=seed) / 2
    data = list(zip(numbers(64, 2, 6, 6).split(16), (torch.arange(64) % 3).split(16), strict=True))
    common = {"validation": data[3:], "out_dir": "runs", "threads": 1, "verbose": False}
    if kind == "quantized":
        return prunelab.quantize(model, data[:3], **common)
    aim = {
        "pruned": {"goal_sparsity": 0.5},
        "narrowed": {"pattern": "channel", "target_flops": 0.5, "channel_multiple": 2},
    }
    return prunelab.prune(model, data[:3], n_epochs_per_phase=2, **aim[kind], **common)
