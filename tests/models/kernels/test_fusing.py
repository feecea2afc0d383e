"""Models as people write them give the same on the training kernels, or go back to PyTorch."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from models.kernels.fusing import Fusing
from models.kernels.promise import NeedsPlainTensors
from models.registry import ARCHITECTURES


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return 2 * gradient


class Redirecting(torch.autograd.Function):
    """It sends the gradient to a tensor that it never reads."""

    @staticmethod
    def forward(_context, value, _receiver):
        return value.clone()

    @staticmethod
    def backward(_context, gradient):
        return None, gradient


def changed_after_the_sum(net, x):
    skip = x * 1
    total = net.norm(net.first(x)) + skip
    skip.mul_(3)
    return net.second(total) + skip


def changed_through_a_view(net, x):
    hidden = net.norm(net.first(x))
    hidden[:, :4].zero_()
    hidden.permute(0, 2, 3, 1)[0] += 1
    return net.second(hidden)


def changed_before_the_norm(net, x):
    y = net.first(x)
    y.data.mul_(2).add_(1)
    return net.second(net.norm(y))


def changed_in_shape(net, x):
    hidden = net.norm(net.first(x))
    hidden.unsqueeze_(0)
    return hidden * hidden.dim() + hidden.shape[0]


def aliased(net, x):
    hidden = alias = net.norm(net.first(x))
    before = hidden + x
    hidden += 2 * x
    return before + net.second(alias)


def read_twice(net, x):
    y = net.first(x)
    hidden = net.norm(y)
    return net.second(hidden) + net.second(hidden + hidden) + net.norm(y) + y


def frozen_part(net, x):
    with torch.no_grad():
        hidden = net.norm(net.first(x))
    return net.second(hidden + x)


def penalised(net, x):
    output = net.second(net.norm(net.first(x)).tanh())
    return torch.autograd.grad(output.square().sum(), x, create_graph=True)[0]


def hooked_late(net, x):
    hidden = net.norm(net.first(x))
    output = net.second(hidden)
    hidden.register_hook(torch.neg)
    return output


def swallowing(net, x):
    try:
        return Doubling.apply(net.norm(net.first(x)))
    except Exception:
        return x


def in_bfloat16(net, x):
    hidden = net.norm(net.first(x))
    with torch.autocast("cpu", torch.bfloat16):
        return net.second(hidden).dtype == torch.bfloat16 and hidden + 1


def beside_a_teacher(net, x):
    hidden = normalised(net, x).relu()
    with torch.inference_mode():
        net.second(x.tanh())
    return functional.avg_pool2d(hidden, 1) + hidden.mean(1, keepdim=True)


def with_a_statistic(net, x):
    hidden = normalised(net, x)
    with torch.no_grad():
        largest = net.second(hidden).abs().max() + hidden.relu().max()
    return net.second(hidden) / largest


def at_two_scales(net, x):
    return normalised(net, x[:, :, :2, :2]).mean() + normalised(net, x)


def counting_pixels(net, x):
    counts = functional.conv2d((x > 2).float(), torch.ones(16, 16, 3, 3), padding=1)
    return normalised(net, x) * ((counts == 0) + (counts == 3))


def gaining_a_gradient(net, x):
    with torch.no_grad():
        hidden = normalised(net, x)
    hidden[:, :4] = x[:, :4]
    return Doubling.apply(hidden) + x


def normalised(net, x):
    return net.norm(net.first(x))


SERVED = {
    **{f.__name__: f for f in (changed_after_the_sum, changed_through_a_view, aliased)},
    **{f.__name__: f for f in (changed_before_the_norm, changed_in_shape, read_twice)},
    **{f.__name__: f for f in (frozen_part, in_bfloat16, normalised)},
    **{f.__name__: f for f in (beside_a_teacher, with_a_statistic)},
    **{f.__name__: f for f in (at_two_scales, counting_pixels)},
    "transposed": lambda net, x: normalised(net, x.transpose(2, 3)).relu(),
    "joined": lambda net, x: torch.cat([normalised(net, x), x], 1),
    "joined promises": lambda net, x: torch.cat([normalised(net, x), net.second(x)], dim=1),
    "gated": lambda net, x: (y := normalised(net, x)) * y.mean((2, 3), keepdim=True).sigmoid(),
    "averaged": lambda net, x: normalised(net, x).mean(2),
    "broadcast": lambda net, x: net.second(normalised(net, x) + x[:1] + 2),
    "scaled sum": lambda net, x: net.second(torch.add(normalised(net, x), x, alpha=3)),
    "keywords": lambda net, x: torch.add(input=normalised(net, x), other=x),
    "in place": lambda net, x: net.second(functional.silu(net.first(x), inplace=True)),
    "pooled": lambda net, x: functional.avg_pool2d(normalised(net, x), 2) * x[:, :, :6, :6],
    "as numbers": lambda net, x: x * normalised(net, x).detach().numpy().std().item(),
    "dilated": lambda net, x: functional.conv2d(normalised(net, x), net.second.weight, dilation=2),
    "uneven": lambda net, x: functional.conv2d(normalised(net, x), net.second.weight, None, (1, 2)),
    "sliced kernel": lambda net, x: functional.conv2d(x, net.second.weight[::2].transpose(2, 3)),
}
REFUSED = {
    "TorchScript": lambda net, x: torch.jit.trace(torch.tanh, x.detach())(normalised(net, x)),
    **{f.__name__: f for f in (penalised, hooked_late, swallowing, gaining_a_gradient)},
    "custom function": lambda net, x: net.second(Doubling.apply(normalised(net, x))),
    "unread input": lambda net, x: Redirecting.apply(x, normalised(net, x)),
    "checkpoint": lambda net, x: checkpoint(net.second, normalised(net, x), use_reentrant=False),
    "reentrant": lambda net, x: net.second(checkpoint(normalised, net, x, use_reentrant=True)),
    "vmap": lambda net, x: torch.vmap(torch.tanh)(normalised(net, x)),
}
LAYOUTS = [torch.channels_last, torch.contiguous_format]


def outcome(forward, layout, mode):
    torch.manual_seed(0)
    net = nn.Module()
    net.first, net.second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
    net.norm = nn.BatchNorm2d(16)
    x = torch.randn(6, 16, 12, 12).contiguous(memory_format=layout).requires_grad_()
    with mode:
        output = forward(net.to(memory_format=layout), x)
    (output * torch.randn(output.shape)).sum().backward()
    gradients = [tensor.grad for tensor in (x, *net.parameters())]
    return [output.detach(), output.stride(), *gradients, *net.buffers()]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", SERVED)
def test_a_forward_pass_means_the_same(name, layout, kernel_calls):
    expected = outcome(SERVED[name], layout, torch.enable_grad())
    found = outcome(SERVED[name], layout, Fusing())
    assert ("forward", True) in kernel_calls
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=5e-3)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", REFUSED)
def test_what_would_get_a_wrong_gradient_asks_for_plain_tensors(name, layout):
    with pytest.raises(NeedsPlainTensors):
        outcome(REFUSED[name], layout, Fusing())


def test_a_map_that_the_model_keeps_is_an_ordinary_tensor_afterwards():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).eval()
    images = torch.randn(6, 16, 14, 14)
    with torch.no_grad():
        expected = model(images)
        with Fusing():
            kept = model(images)
        model[1].bias.add_(5)
    torch.save(kept, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for found in (kept.view(6, -1), copy.deepcopy(kept), torch.tensor(kept.numpy()), loaded):
        torch.testing.assert_close(found.flatten(), expected.flatten(), rtol=0, atol=1e-4)


def test_a_resnets_norms_and_sums_ride_on_its_convolutions(kernel_calls):
    model = ARCHITECTURES["ResNet20"]((3, 32, 32), 10)
    with Fusing():
        model(torch.randn(16, 3, 32, 32))
    assert kernel_calls.count(("forward", True)) == 19
    # Only the first shortcut and the last block need a map that no convolution stores.
    assert kernel_calls.count(("forward", False)) == 2 and len(kernel_calls) == 21


@pytest.mark.parametrize(
    ("shape", "convolution"),
    [
        ((2, 512, 7, 7), {"out_channels": 512}),
        ((64, 64, 2, 2), {"out_channels": 64}),
        ((4, 3, 64, 64), {"out_channels": 32, "stride": 2}),
        ((4, 32, 16, 16), {"out_channels": 32, "groups": 32}),
    ],
    ids=["few tiles", "empty tiles", "a first layer", "depthwise"],
)
def test_what_the_kernels_would_slow_down_stays_with_pytorch(shape, convolution, kernel_calls):
    model = nn.Conv2d(shape[1], kernel_size=3, padding=1, **convolution)
    images = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    with Fusing():
        found = model(images)
    assert torch.equal(found, model(images)) and not kernel_calls
