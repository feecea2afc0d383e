"""Normalised layers where a run copies the model, reads a file's zeros, or sets a new head."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from strategies.pruning.rivals.learned import Thresholded
from strategies.representation.probe import Head
from tests.support.weight_layers import NORMS, Conv1D

TINY = "--dataset digits --limit_train 40 --limit_test 10 --batch_size 20 --arch net.py:Net"
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.utils.weight_norm(nn.Linear(64, 8)), nn.Linear(8, 10)
        self.side = nn.utils.weight_norm(nn.Linear(8, 10))

    def forward(self, x):
        x = self.body(x.flatten(1)).tanh()
        return self.head(x) + self.side(x) if self.training else self.head(x)
"""
pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


def test_a_normalised_side_head_is_copied_and_a_files_empty_row_stays_empty(cli):
    Path("net.py").write_text(NET)
    source = cli.json(f"{TINY} --strategy BIMP --n_epochs 2 --distill --goal_sparsity 0.1")
    weights = load_file(Path(source["run_dir"], "model.safetensors"))
    weights["body.weight_g"][0], weights["body.weight_v"][0] = 0, 100
    torch.save(weights, "a.pt")
    flags = (
        "--goal_sparsity 0.01 --n_epochs_per_phase 1 --n_epochs 1 --learning_rate '(Linear, 0.1)'"
    )
    result = cli.json(f"{TINY} --strategy IMP --checkpoint a.pt {flags}")
    lengths = load_file(Path(result["run_dir"], "model.safetensors"))["body.weight_g"]
    assert (lengths == 0).flatten().tolist() == [True] + [False] * 7


@pytest.mark.parametrize("norm", NORMS)
def test_a_probe_is_folded_into_a_normalised_head(norm):
    features, layer = torch.randn(6, 4), NORMS[norm](nn.Linear(4, 3))
    head = Head(features, 3, True)
    head.fold_into(layer)
    torch.testing.assert_close(layer.eval()(features), head(features))


def test_dst_has_a_threshold_for_each_output_of_a_conv1d():
    assert Thresholded(Conv1D(3, 5), ["weight"]).thresholds[0].shape == (1, 3)
