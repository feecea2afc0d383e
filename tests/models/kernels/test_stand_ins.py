import pytest
import torch
from torch import nn
from torch.nn import functional

from models.kernels import stand_ins
from utilities.seeding import CPU, seeded


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    ones = torch.ones(999, 1001, requires_grad=True)
    with seeded(0), stand_ins.fast_kernels(CPU):
        output = nn.Dropout(p)(ones)
    with seeded(0):
        assert not torch.equal(output, nn.Dropout(p)(ones))  # so the stand-in did run
    dropped = (output == 0).flatten().float()
    assert float(dropped.mean()) == pytest.approx(p, abs=0.002)
    assert float(output.detach().max()) == pytest.approx(1 / (1 - p), rel=1e-3)
    for lag in (1, 2, 3, 4):  # four neighbours share one random number
        assert float((dropped[lag:] * dropped[:-lag]).mean()) == pytest.approx(p * p, abs=0.002)
    output.sum().backward()
    assert torch.equal(ones.grad, output)


def test_dropout_is_off_in_evaluation():
    with stand_ins.fast_kernels(CPU):
        assert nn.Dropout(0.5).eval()(torch.ones(300, 300)).all()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch lacks oneDNN")
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("rows", [(), (6,), (3, 5)])
def test_linear_and_its_gradients_equal_pytorchs(monkeypatch, rows, has_bias):
    monkeypatch.setattr(stand_ins, "prefers_onednn", lambda: True)
    monkeypatch.setattr(stand_ins, "LEAST_MULTIPLY_ADDS", 0)
    with seeded(0):
        # Slices, as attention takes them.
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((*rows, 14), (8, 9), (4,))]
        factors = torch.randn(*rows, 4)
    outcomes = []
    for linear in (stand_ins.linear, functional.linear):
        output = linear(leaves[0][..., ::2], leaves[1][4:, :7], leaves[2] if has_bias else None)
        gradients = torch.autograd.grad((output * factors).sum(), leaves[: 2 + has_bias])
        outcomes.append((output, *gradients))
    assert "OneDnn" in outcomes[0][0].grad_fn.name()
    torch.testing.assert_close(*outcomes)


def test_dropout_keeps_its_rate_and_scale_with_the_channels_last():
    maps = torch.ones(8, 24, 16, 16).contiguous(memory_format=torch.channels_last)
    with stand_ins.using_kernels(stand_ins.OWN):
        dropped = stand_ins.dropout(maps, 0.25)
    assert dropped.stride() == maps.stride()
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean((0, 2, 3)).tolist() == pytest.approx([1] * 24, abs=0.06)
