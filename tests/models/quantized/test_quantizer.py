import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.quantized.layers import Form, Quantizer


def quantizer(bits, span, offset=0.0, form=Form.AFFINE):
    made = Quantizer(bits, form)
    made.load_state_dict(
        {"range": torch.tensor(span), "offset": torch.tensor(offset)}, strict=False
    )
    return made


@given(st.integers(2, 8), st.floats(1e-3, 1e3), st.floats(0, 1.5), st.sampled_from(Form))
def test_the_grid(bits, span, share, form):
    snap = quantizer(bits, span, -share * span, form).requires_grad_(False)
    values = torch.linspace(-2 * span, 2 * span, 2001)
    snapped, step = snap(values), float(snap.step())
    assert snap(torch.zeros(1)).item() == 0
    assert torch.equal(snap(snapped), snapped)
    assert torch.equal(snap.decoded(snap.codes(values)), snapped)
    assert len(snapped.unique()) == 2**bits - (form is Form.SYMMETRIC)
    inside = (snapped.min() <= values) & (values <= snapped.max())
    assert (snapped - values)[inside].abs().max() <= 0.5001 * step


def test_halves_go_to_the_even_level_before_the_zero_point_is_added():
    snap = quantizer(4, 15.0, -3.0)
    assert snap(torch.tensor([-1.5, -0.5, 0.5, 1.5, 2.5])).tolist() == [-2, 0, 0, 2, 2]


@pytest.mark.parametrize(
    ("form", "x", "expected"),  # the value, and its derivatives by x, the range and the offset
    [
        (Form.AFFINE, 5.0, (2, 0, 0.97667, 1)),
        (Form.AFFINE, -4.0, (-1, 0, (-5 + 4.65) / 15, 1)),
        (Form.AFFINE, 0.47, (0.4, 1, (2 - 2.35) / 15, 0)),
        (Form.SYMMETRIC, 5.0, (1.5, 0, 7 / 14, None)),
        (Form.UNSIGNED, 5.0, (3, 0, 1, None)),
    ],
)
def test_gradients_go_straight_through(form, x, expected):
    snap, x = quantizer(4, 3.0, -0.93, form), torch.tensor(x, requires_grad=True)
    (value := snap(x)).backward()
    of_offset = None if snap.offset is None else snap.offset.grad.item()
    found = (value.item(), x.grad.item(), snap.range.grad.item(), of_offset)
    assert found == pytest.approx(expected, abs=1e-5)


def test_gradients_by_channel_equal_autograds():
    torch.manual_seed(0)
    snap, values = Quantizer(3, Form.AFFINE, 4), torch.randn(4, 3, 5, requires_grad=True)
    snap.cover(-torch.rand(4), torch.rand(4))
    leaves, weights = [values, snap.range, snap.offset], torch.randn(4, 3, 5)

    def rounded(x):
        return x + (x.round() - x).detach()

    step = snap.range.view(4, 1, 1) / 7
    zero = rounded(-snap.offset.view(4, 1, 1) / step)
    plain = step * ((rounded(values / step) + zero).clamp(-1e-3, 7.001) - zero)
    expected = torch.autograd.grad((plain * weights).sum(), leaves)
    found = torch.autograd.grad((snap(values) * weights).sum(), leaves)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_bounds_are_widened_to_zero_and_kept_sane():
    snap = Quantizer(8, Form.AFFINE, 4)
    snap.cover(torch.tensor([1.0, -3, 0, 0]), torch.tensor([2.0, -1, 0, 1e9]))
    assert (snap.range.tolist(), snap.offset.tolist()) == ([2, 3, 1, 1e5], [0, -3, 0, 0])
    symmetric = Quantizer(8, Form.SYMMETRIC)
    symmetric.cover(torch.tensor(-3.0), torch.tensor(1.0))
    assert symmetric.range.item() == 6
