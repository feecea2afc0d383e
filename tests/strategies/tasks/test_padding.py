"""Padding that no conventional name gives away."""

import pytest
import torch
from torch import nn

import prunelab

LENGTHS = torch.tensor([2, 7, 4, 3, 6, 2, 5, 3] * 2)
REAL = torch.arange(7) < LENGTHS[:, None]
ONE_SHOT = {"strategy": "OneShot", "goal_sparsity": 0.6, "allocation": "uniform"}
# Each form has its argument, and the way in which a model reads the real tokens from it.
FORMS = {
    "valid": (REAL.float(), lambda given: given > 0),
    "padding_mask": (~REAL, lambda given: ~given),
    "attention_mask": (~REAL, lambda given: ~given),
    "bias": (-1e9 * (~REAL)[:, None, None].float(), lambda given: given[:, 0, 0] == 0),
    "sizes": (LENGTHS, lambda given: torch.arange(7) < given[:, None]),
}


class Tagger(nn.Module):
    def __init__(self, read, pools=False):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.pools = read, pools
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, tokens, marker=None, **named):
        real = self.read(next(iter(named.values()), marker))
        states = self.block(self.table(tokens), src_key_padding_mask=~real)
        return self.head((states * real[..., None]).sum(1) if self.pools else states)


def tokens(filler):
    drawn = torch.randint(20, REAL.shape, generator=torch.Generator().manual_seed(0))
    return drawn.masked_fill(~REAL, filler)


def are_alike(model, batch, options=ONE_SHOT):
    first, second = (prunelab.prune(model, [batch(tokens(n))], **options).model for n in (0, 9))
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.allclose(a, b, atol=1e-5) for a, b in pairs)


@pytest.mark.parametrize("name", FORMS)
def test_the_tokens_under_any_mask_change_nothing(name):
    marker, read = FORMS[name]
    assert are_alike(Tagger(read), lambda text: {"tokens": text, name: marker})


def test_a_positional_mask_of_a_model_that_pools_is_found():
    assert are_alike(Tagger(torch.logical_not, True), lambda text: ((text, ~REAL), LENGTHS % 3))


def test_retraining_ignores_the_padding_and_its_labels():
    assert are_alike(
        Tagger(torch.logical_not),
        lambda text: {"tokens": text, "pad": ~REAL, "labels": text % 2},
        {"goal_sparsity": 0.5, "retrain_schedule_init": 0.01},
    )


def test_the_text_after_a_prefix_is_no_padding():
    class Prefixed(Tagger):
        def forward(self, tokens, prefix):
            seen = prefix[:, None] | torch.ones(7, 7, dtype=torch.bool).tril()
            return self.head(self.block(self.table(tokens), ~seen.repeat_interleave(2, 0)))

    assert not are_alike(Prefixed(None), lambda text: {"tokens": text, "prefix": REAL})
