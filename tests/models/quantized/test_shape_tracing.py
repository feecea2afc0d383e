"""Forward code that asks about shapes is quantized, and code that asks about values is not."""

import math

import pytest
import torch
from torch import nn

from tests.support.quantized import float_model, images, quantized
from utilities.errors import InputError


class Wrapped(nn.Module):
    """`code` works on a tensor of batch x 4 x 6 x 6, and keeps 144 values an image."""

    def __init__(self, code):
        super().__init__()
        self.code, self.stem, self.head = code, nn.Conv2d(1, 4, 3), nn.Linear(144, 10)

    def forward(self, x):
        return self.head(self.code(self.stem(x)).flatten(1))


def asserts(x):
    assert x.shape[1] == 4 and x.size(-1) % 2 == 0, f"got {x.shape}"
    assert x.shape[1:] == torch.Size([4, 6, 6]) and x.dtype == torch.float32
    assert len(x.shape) == x.ndim == 4 and x.shape == x.relu().shape
    return x


def checks_the_batch(x):
    assert 0 < len(x) <= 512
    if x.size(0) != x.relu().size(0) or x.numel() == 0:
        raise ValueError("no images")
    return x


def branches(x):
    if x.dim() == 3:
        x = x.unsqueeze(1)
    return -x if x.shape[-1] > 5 and min(x.shape[2:]) in (6, 7) else x


def takes_len(x):
    return (
        x.reshape(len(x), -1) + torch.zeros(len(x), 1) + x.new_ones((len(x), len(x[0, 0])))[:, :1]
    )


def unpacks(x):
    batch, *rest = x.shape
    x = x.reshape(batch, *rest[::-1]).reshape(*x.shape[:2], -1)
    return x.reshape(x.shape[:-1] + (6, 6)).reshape(-1, x.shape[1:].numel())  # noqa: RUF005


def loops(x):
    rows = [x[:, :, row] * row for row in range(x.size(2))]
    steps = [step.tanh() for step in torch.stack(rows)]
    return torch.cat([part.flip(1) for part in torch.stack(steps, 1).chunk(3, 1)], 1)


def converts(x):
    side = int(math.sqrt(x[0, 0].numel()))
    scale = {6: 2.0}[side] / float(x.shape[1])
    return x * scale + torch.arange(side, device=x.device)


@pytest.mark.parametrize(
    "code", [asserts, checks_the_batch, branches, takes_len, unpacks, loops, converts]
)
def test_questions_about_shapes_are_answered_for_any_batch_size(code):
    source = float_model(lambda: Wrapped(code))
    model = quantized(source)
    assert model.layer_names == ["stem", "head"]
    for size in (1, 3, 7):
        torch.testing.assert_close(model.in_float()(images(size)), source(images(size)))
    assert "len" not in globals()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (lambda x: x if x.mean() > 0 else -x, "branches on the values"),
        (lambda x: x if x.sum().item() else -x, "branches on the values"),
        (lambda x: x if len(x[x > 0]) else -x, "on the values"),
        (lambda x: x if len(x) > 1 else -x, "branches on the batch size"),
        (lambda x: x if x.shape[0] < 100 else -x, "branches on the batch size"),
        (lambda x: torch.stack([image.relu() for image in x]), "loops over the batch"),
        (lambda x: torch.cat([part.relu() for part in x.split(2000)]), "loops over the batch"),
        (lambda x: torch.stack([x[n] for n in range(len(x))]), r"int\(\) or range\(\)"),
    ],
)
def test_questions_about_values_or_the_batch_size_are_refused(code, cause):
    with pytest.raises(InputError, match=f"Wrapped cannot be traced.*{cause}"):
        quantized(Wrapped(code))
    assert "len" not in globals()


def test_a_buffer_is_expanded_to_the_batch():
    class Shifted(Wrapped):
        def forward(self, x):
            return super().forward(x + self.shift.expand(len(x), 1, 8, 8))

    source = Shifted(asserts)
    source.shift = nn.Buffer(torch.arange(8.0))
    torch.testing.assert_close(quantized(source).in_float()(images(3)), source(images(3)))


def test_a_branch_on_a_parameter_is_refused_since_the_graph_is_rebuilt_before_loading():
    class Gated(Wrapped):
        def forward(self, x):
            return super().forward(x if self.stem.bias[0] > 0 else -x)

    with pytest.raises(InputError, match="branches on the values"):
        quantized(Gated(asserts))


def test_a_broken_condition_on_a_length_quotes_the_models_own_line():
    class Rows(nn.Sequential):
        def forward(self, x):
            return super().forward(sum(x[:, 0, row] for row in range(len(x[0, 0]))))

    with pytest.raises(InputError, match=r"another way at `return super.*range\(len"):
        quantized(Rows(nn.Linear(8, 3)))(images(2)[:, :, :5])
