import pytest
import torch
from torch import nn

import prunelab


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 4, 3, padding=1)
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)

    def forward(self, images):
        return self.decoder(self.unpool(*self.pool(self.encoder(images).relu())))


@pytest.mark.filterwarnings("error:max_unpooling2d")
@pytest.mark.parametrize(
    "settings", [{}, {"pattern": "channel"}, {"strategy": "GMP", "n_epochs": 2}]
)
def test_a_model_that_unpools_is_pruned_and_the_result_repeats(settings):
    model, data = SegNet(), (torch.randn(32, 3, 8, 8), torch.randint(4, (32, 8, 8)))
    first, second = (prunelab.prune(model, data, verbose=False, **settings) for _ in range(2))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert first.model.decoder.weight.count_nonzero() <= model.decoder.weight.numel() / 2
    assert first.model(data[0]).shape == (32, 4, 8, 8)
