import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from strategies.pruning.masks import Masks
from strategies.pruning.selection import by_partition, by_sorting


@pytest.mark.parametrize("select", [by_partition, by_sorting])
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.data())
def test_selection_equals_a_stable_sort_despite_ties(select, scores, data):
    count = data.draw(st.integers(1, len(scores)))
    dropped = sorted(range(len(scores)), key=scores.__getitem__)[:count]
    keep = select(torch.tensor(scores, dtype=torch.float32), count)
    assert keep.tolist() == [index not in dropped for index in range(len(scores))]


def tied_model():
    model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(5, 2))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    return model


@pytest.mark.parametrize(
    ("sparsity", "n_zero"), [(0, 0), (0.125, 12), (0.375, 38), (0.9, 90), (0.999, 100)]
)
def test_the_count_is_exact_when_all_weights_tie(sparsity, n_zero):
    model = tied_model()
    masks = Masks(model)
    masks.select(sparsity)
    masks.zero_weights()
    assert sum(int((p == 0).sum()) for p in model.parameters()) == n_zero == masks.n_masked


def test_ties_break_alike_in_any_memory_layout():
    plain, channels_last = (
        Masks(tied_model()),
        Masks(tied_model().to(memory_format=torch.channels_last)),
    )
    plain.select(0.33)
    channels_last.select(0.33)
    torch.testing.assert_close(plain.state_dict(), channels_last.state_dict())


def test_growing_keeps_masked_weights_masked_however_large_they_are():
    layer = nn.Linear(4, 1)
    layer.weight.data = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    masks = Masks(layer)
    masks.grow(0.25)
    layer.weight.data[0, 0] = 9.0
    masks.grow(0.5)
    assert masks.tensors[0].tolist() == [[0, 0, 1, 1]]
    masks.grow(0.25)
    assert masks.n_masked == 2
    masks.select(0.5)
    assert masks.tensors[0].tolist() == [[1, 0, 0, 1]]
