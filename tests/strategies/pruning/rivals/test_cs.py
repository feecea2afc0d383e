import math

import pytest
import torch
from torch import nn

from strategies.pruning.rivals.learned import Gated


@pytest.mark.parametrize("s_initial", [-20.0, 0.0, 5.0])
def test_closing_gates_follow_the_formula_and_make_no_subnormal_numbers(s_initial):
    beta, logits = 3000, torch.linspace(-0.05, 0.002, 2000)[None]
    model = nn.Linear(2000, 1, bias=False)
    nn.init.constant_(model.weight, 0.01)
    gated = Gated(model, ["weight"], s_initial)
    gated.beta.fill_(beta)
    gated.logits[0].data.copy_(logits)

    (weights,) = gated.effective_weights()
    weights.sum().backward()

    gates = 1 / (1 + (-beta * logits.double()).exp())
    scale = 1 + math.exp(-s_initial)
    torch.testing.assert_close(weights.double(), 0.01 * scale * gates, rtol=1e-5, atol=1e-15)
    slopes = 0.01 * scale * beta * gates * (1 - gates)
    torch.testing.assert_close(gated.logits[0].grad.double(), slopes, rtol=1e-3, atol=1e-11)
    for values in (weights, model.weight.grad, gated.logits[0].grad):
        assert values[values != 0].abs().min() >= torch.finfo().tiny
