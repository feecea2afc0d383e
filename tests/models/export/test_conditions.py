"""At any size, a quantized model or an ONNX file answers as its source does, or refuses."""

import contextlib
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from tests.support.drills import drill
from tests.support.own_models import UNTRAINED
from utilities.seeding import generator_for, seeded

SIZES = [(2, 1), (2, 8), (3, 16), (7, 8), (2, 33), (1, 100)]  # of the batch, and of the steps


def steps(n_samples, length):
    return torch.randn(n_samples, length, 4, generator=generator_for(n_samples, length))


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        with seeded(0):
            self.code, self.first, self.last = code, nn.Linear(4, 8), nn.Linear(8, 3, bias=False)

    def forward(self, x):
        return self.last(self.code(self.first(x)))


def answered_sizes(model, source):
    """Whatever it does not refuse must be right."""
    answered = []
    for size in SIZES:
        with contextlib.suppress(prunelab.InputError), torch.no_grad():
            found, wanted = model(steps(*size)), source(steps(*size))
            assert found.shape == wanted.shape and (found - wanted).norm() < 0.1 * wanted.norm()
            answered.append(size)
    return answered


def window(x):
    return x[:, -32:] if x.shape[1] > 32 else x


def swallows_errors(x):
    with contextlib.suppress(Exception):
        return window(x)
    return x


def resizes(x):
    assert x.dim() == 3
    return functional.interpolate(x[:, ::2].mT, x.shape[1:2]).mT


SHORT, ONLY_8 = SIZES[:4], [(2, 8), (7, 8)]


@pytest.mark.parametrize(
    ("code", "answered"),
    [
        (window, SHORT),
        (swallows_errors, SHORT),
        (resizes, SIZES),
        (lambda x: x * {100: 3.0}.get(x.shape[1], 1.0), ONLY_8),
        (lambda x: x * int(x.shape[1]), ONLY_8),
        (lambda x: x * (x.shape[1] if isinstance(x.shape[1], int) else 8), ONLY_8),
        (lambda x: x.view(x.size(0), n if isinstance(n := x.size(1), int) else 8, 8), ONLY_8),
        (lambda x: torch.stack([x[:, n] for n in range(x.size(1))], 1), ONLY_8),
        (lambda x: torch.cat([part.flip(1) for part in x.split(32, 1)], 1), SHORT),
        (lambda x: -x if len(x) == 7 else x, [size for size in SIZES if size[0] != 7]),
    ],
)
def test_a_quantized_model_keeps_its_conditions_in_a_file(code, answered):
    source = Around(code)
    result = prunelab.quantize(source, steps(32, 8), pipeline="calibrate")
    result.export("a.safetensors")
    for model in (result.model, prunelab.load("a.safetensors", source)):
        assert answered_sizes(model, source) == answered


def test_the_refusal_quotes_the_code_also_on_the_kernels():
    model = prunelab.quantize(Around(window), steps(32, 8), pipeline="calibrate").model
    for runnable in (model, prunelab.accelerate(model, steps(2, 8), tune=False)):
        with pytest.raises(prunelab.InputError, match=r"\[8, 4\].*x\.shape\[1\] > 32"):
            runnable(steps(2, 33))


@pytest.mark.parametrize(
    ("code", "answered"),
    [
        (window, SHORT),
        drill(lambda x: x[:, : min(x.shape[1], 32)], SIZES),
        drill(lambda x: -x if x.shape[1] == 1 else x, ONLY_8),
        drill(lambda x: -x if x.shape[1] % 50 == 0 else x, SIZES[:-1]),
        drill(lambda x: -x if len(x) == 7 else x, [size for size in SIZES if size[0] != 7]),
        drill(lambda x: torch.cat([part.flip(1) for part in x.split(32, 1)], 1), SHORT),
        drill(lambda x: torch.cat([part.flip(1) for part in x.chunk(4, 1)], 1), ONLY_8),
    ],
)
def test_an_onnx_file_keeps_its_conditions(code, answered):
    result = prunelab.prune(Around(code), steps(8, 8), goal_sparsity=0.2, **UNTRAINED)
    result.export("a.onnx")
    assert answered_sizes(prunelab.load("a.onnx"), result.model) == answered


@pytest.mark.drill
def test_a_quantized_onnx_file_refuses_without_prunelab():
    source = Around(window)
    report = prunelab.quantize(source, steps(32, 8), pipeline="calibrate").export("a.onnx")
    assert report["conditions"] == ["x.shape[1] <= 32"]
    assert answered_sizes(prunelab.load("a.onnx"), source) == SHORT
    with pytest.raises(Exception, match=r"holds only if x\.shape\[1\] <= 32"):
        onnxruntime.InferenceSession("a.onnx").run(None, {"x": steps(1, 100).numpy()})


@pytest.mark.drill
def test_two_inputs_that_the_code_compared_must_stay_equally_long():
    class Pairing(nn.Linear):
        def forward(self, first, second):
            sign = 1 if first.shape[1] == second.shape[1] else -1
            return super().forward(first.mean(1) + sign * second.mean(1))

    batch = {"first": steps(4, 8), "second": steps(4, 8)}
    result = prunelab.prune(Pairing(4, 3), [batch], goal_sparsity=0.2, **UNTRAINED)
    result.export("a.onnx")
    loaded, equal = prunelab.load("a.onnx"), (steps(2, 5), steps(2, 5))
    torch.testing.assert_close(loaded(*equal), result.model(*equal))
    with pytest.raises(prunelab.InputError, match=r"first\.shape\[1\] == second\.shape\[1\]"):
        loaded(steps(2, 5), steps(2, 6))


def test_an_argument_that_is_no_tensor_must_keep_its_value():
    class Scaling(nn.Linear):
        def forward(self, x, gain, mode="plain"):
            return gain * super().forward(x if mode == "plain" else -x)

    def loss(model, batch):
        return model(batch, 2).square().mean()

    result = prunelab.prune(Scaling(4, 3), x := steps(4, 8), loss=loss, **UNTRAINED)
    result.export("a.onnx")
    loaded = prunelab.load("a.onnx")
    torch.testing.assert_close(loaded(x, 2.0, mode="plain"), result.model(x, 2))
    for arguments, name in [((3,), "gain"), ((2, "negated"), "mode")]:
        with pytest.raises(prunelab.InputError, match=f"traced with another {name}"):
            loaded(x, *arguments)


def test_an_omitted_argument_counts_as_its_default():
    class Normalising(nn.Linear):
        def forward(self, x, normalise=False, gain=1):
            return gain * super().forward(functional.normalize(x) if normalise else x)

    batch = {"x": (x := steps(4, 8)), "normalise": True, "gain": 1}
    result = prunelab.prune(Normalising(4, 3), [batch], goal_sparsity=0.2, **UNTRAINED)
    result.export("a.onnx")
    loaded = prunelab.load("a.onnx")
    torch.testing.assert_close(loaded(x, True), result.model(**batch))
    with pytest.raises(prunelab.InputError, match="value for normalise, and does not hold"):
        loaded(x)


class Caching(Around):
    """It keeps a table for the last length, or one that only ever grows."""

    def __init__(self, grows):
        super().__init__(None)
        self.grows, self.table = grows, torch.zeros(0, 1)

    def forward(self, x):
        length, kept = x.shape[1], len(self.table)
        if length > kept if self.grows else length != kept:
            self.table = torch.arange(length)[:, None].cos()
        rows = functional.embedding(torch.arange(length), self.table) if self.grows else self.table
        return self.last(self.first(x) + rows)


@pytest.mark.parametrize(("grows", "answered"), [(False, ONLY_8), (True, [(2, 1), *ONLY_8])])
@pytest.mark.parametrize("earlier_length", [None, 20])
def test_a_model_with_a_cache_is_quantized_whatever_it_ran_before(grows, answered, earlier_length):
    source = Caching(grows)
    if earlier_length:
        source(steps(1, earlier_length))
    result = prunelab.quantize(source, steps(32, 8), pipeline="calibrate")
    result.export("a.compact.safetensors")
    loaded = prunelab.load("a.compact.safetensors", Caching(grows))
    assert answered_sizes(loaded, source) == answered


def with_ramp(x):
    return x + torch.arange(x.shape[1])[:, None] / 8 if x.dim() == 3 else x


@pytest.mark.parametrize(("code", "answered"), [(resizes, SIZES), (with_ramp, ONLY_8)])
def test_a_file_from_before_conditions_opens_and_has_them(code, answered):
    path = Path(__file__).with_name("released") / f"{code.__name__}.compact.safetensors"
    assert answered_sizes(prunelab.load(path, Around(code)), Around(code)) == answered
