import pytest
import torch
from torch import nn

import prunelab
from models.families import ResNet
from strategies.training.objectives import Outcome, block_names, with_blocks
from strategies.training.teachers import LiveTeacher
from utilities.calls import Arguments
from utilities.settings.common import LossSettings


def test_blocks_are_the_outermost_members_of_lists_or_else_the_layers():
    resnet = ResNet((1, 8, 8), 2, depth=2, widths=(2, 4))
    assert block_names(resnet) == ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]
    assert block_names(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))) == ["0", "2"]


def test_the_term_by_hand_and_without_a_block_that_is_narrower():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(2)))
    teacher, inputs = LiveTeacher(model), torch.randn(5, 2)

    def objective(module, batch):
        teacher.logits(batch)
        return Outcome(torch.tensor(7.0), module(batch), batch)

    def loss(**more):
        settings = LossSettings(distill=True, distill_blocks=10, **more)
        whole = with_blocks(objective, model, teacher, settings, lambda _, x: Arguments((x,)))
        return whole(model, inputs).loss.item()

    model[0].weight.data *= 1.5
    model[1].weight.data *= 2
    assert loss() == pytest.approx(7 + 10 * (0.5**2 + 2**2) / 2)
    assert loss(distill_last_blocks=True) == pytest.approx(7 + 10 * 2**2)
    model[1].weight.data *= 2
    assert loss(distill_last_blocks=True) == 7  # as for a teacher's block that is nearly dead
    model[0], model[1] = nn.Linear(2, 1), nn.Linear(1, 2, bias=False)
    model[1].weight.data.zero_()
    assert loss() == pytest.approx(7 + 10)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        is_padding = (torch.arange(5) > 3).expand(len(tokens), 5)
        return self.encoder(tokens, src_key_padding_mask=is_padding)[:, 0]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_transformer_with_padding_is_fitted_and_taught():
    model, tokens = Padded().eval(), torch.randn(64, 5, 8)
    pruned = prunelab.prune(model, tokens, goal_sparsity=0.5).model.eval()
    assert (pruned(tokens) - model(tokens)).norm() < 0.2 * model(tokens).norm()
