"""The training kernels against PyTorch in float64, on drawn networks."""

import copy
import ctypes
import platform
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from models.kernels import build, fusing, layer
from models.kernels.fusing import Fusing

REPLAY = Path(__file__).parents[2] / "support" / "replay.c"
HAS = torch.cpu.get_capabilities().get
SANITIZED = ("-O1", "-fsanitize=address")
BUILDS = {  # the compiler, its flags, what runs the program, and whether this processor can
    "AVX2": ("gcc", ("-O3", *build.AVX2, "-fopenmp"), (), HAS("avx2")),
    "AVX-512": ("gcc", ("-O3", *build.AVX512, "-fopenmp"), (), HAS("avx512_bw")),
    "NEON": ("aarch64-linux-gnu-gcc", ("-O3", "-static"), ("qemu-aarch64",), True),
    "sanitized": ("gcc", (*SANITIZED, *build.processor_flags()), (), True),
    # The sanitizer does not see masked instructions, of which plain C has none.
    "sanitized plain C": ("gcc", (*SANITIZED, "-DLANES=16"), (), platform.machine() == "x86_64"),
}


@pytest.fixture(autouse=True)
def _every_size(monkeypatch):
    monkeypatch.setattr(fusing, "LEAST_VALUES", 1)
    monkeypatch.setattr(fusing, "_suits_winograd", lambda *_: True)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class Block(nn.Module):
    """Two convolutions with BatchNorm, of which the first's may get a sum and a ReLU."""

    def __init__(self, draw, widths, is_rectified=None):
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(
                *widths[n : n + 2],
                kernel_size=draw.choice([3, 3, 3, 1]),
                stride=draw.choice([1, 1, 2]) if n else 1,
                padding=draw.choice([1, 1, 0]) if n else "same",
                bias=draw.random() < 0.5,
            )
            for n in range(2)
        )
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(width, momentum=draw.choice([0.1, None]), affine=draw.random() < 0.8)
            for width in widths[1:]
        )
        for norm in self.norms:
            for tensor in (*norm.parameters(), norm.running_mean):
                nn.init.normal_(tensor)
            norm.running_var.uniform_(0.5, 2)
            norm.train(draw.random() < 0.8)
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() < 0.8)
        self.has_skip, self.is_reused = draw.random() < 0.6, draw.random() < 0.5
        self.is_rectified = draw.random() < 0.7 if is_rectified is None else is_rectified

    def forward(self, x, skip):
        hidden = self.norms[0](self.first(x))
        hidden = hidden + skip if self.has_skip else hidden
        if hidden.dtype == torch.float64:
            self.nearest_to_kink = float(hidden.detach().abs().min())
        hidden = hidden.relu() if self.is_rectified else hidden
        output = self.norms[1](self.second(hidden))
        return (output, hidden) if self.is_reused else (output,)


def results(block, inputs, is_fused):
    torch.manual_seed(0)
    with Fusing() if is_fused else torch.enable_grad():
        outputs = block(*inputs)
    loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    if loss.requires_grad:
        loss.backward()
    leaves = {**dict(block.named_parameters()), "x": inputs[0], "skip": inputs[1]}
    gradients = {f"gradient of {name}": leaf.grad for name, leaf in leaves.items()}
    return {**dict(enumerate(outputs)), **dict(block.named_buffers()), **gradients}


def check(seed, sizes=None, widths=None, is_rectified=None):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(draw.choice([1, 2, 3]))
    n, *sides = sizes or (draw.randint(3, 6), draw.randint(5, 14), draw.randint(3, 19))
    widths = widths or [draw.choice([1, 3, 8, 16, 17, 32, 45, 64, 70, 100]) for _ in range(3)]
    layout = draw.choice([torch.channels_last, torch.channels_last, torch.contiguous_format])
    block = Block(draw, widths, is_rectified).to(memory_format=layout)
    inputs = [torch.randn(n, w, *sides).contiguous(memory_format=layout) for w in widths[:2]]
    for tensor in inputs:
        tensor.requires_grad_(draw.random() < 0.8)
    exact_block = copy.deepcopy(block).double()
    exact_inputs = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    expected = results(exact_block, exact_inputs, is_fused=False)
    if block.is_rectified and exact_block.nearest_to_kink < 2e-5:
        return check(seed + 10_000, sizes, widths, is_rectified)  # rounding might flip a ReLU
    plain = results(*copy.deepcopy((block, inputs)), is_fused=False)
    found = results(block, inputs, is_fused=True)
    for name, wanted in expected.items():
        assert (found[name] is None) == (wanted is None), (seed, name)
        if wanted is not None:
            # BatchNorm cancels some gradients, of which float32 then leaves only its roundings.
            rounding = (plain[name] - wanted).abs().max()
            tolerance = 1e-4 * wanted.abs().max() + 30 * rounding
            if str(name).startswith("gradient of norms"):
                # This sums a term of size 1 for each pixel, and may be near 0 by chance.
                tolerance += 1e-5 * (n * sides[0] * sides[1]) ** 0.5
            assert (found[name] - wanted).abs().max() <= tolerance, (seed, name)
    return None


def test_drawn_layers_give_what_float64_gives():
    for seed in range(150):
        check(seed)


LARGE = {
    "streamed maps": ((16, 64, 64), [16, 16, 16]),
    "larger blocks": ((5, 13, 15), [96, 112, 90]),
    "blocks that the threads share": ((9, 11, 12), [200, 190, 210]),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_layers_give_what_float64_gives(name):
    for seed in range(4):
        check(seed, *LARGE[name], is_rectified=False)


@pytest.mark.drill
@pytest.mark.parametrize("name", BUILDS)
def test_other_builds_give_the_same_and_stay_in_bounds(name, monkeypatch):
    compiler, flags, emulator, can_run = BUILDS[name]
    if not can_run or not all(map(shutil.which, (compiler, *emulator))):
        pytest.skip(f"this machine cannot build and run {name}")
    subprocess.run(
        [compiler, *flags, "-fno-strict-aliasing", "-w", REPLAY, "-o", "replay", "-lm"], check=True
    )
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    kernels_used = set()

    def replayed(kernel, description, **tensors):
        number = ["measure", "forward", "backward"].index(kernel.__name__)
        arrays = {name: t for name, t in tensors.items() if t is not None and t.numel()}
        for field, kind in description._fields_:
            if kind is ctypes.c_void_p:
                setattr(description, field, None)
        request = struct.pack("q", number) + bytes(description)
        for field, tensor in arrays.items():
            request += struct.pack("qq", getattr(type(description), field).offset, tensor.nbytes)
            request += ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        answer = subprocess.run([*emulator, "./replay"], input=request, capture_output=True)
        assert answer.returncode == 0, answer.stderr.decode()[-3000:]
        start = 0
        for tensor in arrays.values():
            ctypes.memmove(tensor.data_ptr(), answer.stdout[start:], tensor.nbytes)
            start += tensor.nbytes
        kernels_used.add(number)

    monkeypatch.setattr(layer, "_call", replayed)
    for seed in range(200, 230):
        check(seed)
    check(1, (3, 9, 23), [180, 170, 5], is_rectified=False)
    assert kernels_used == {0, 1, 2}


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_a_small_variance_survives_a_large_mean(kernel_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, kernel_size), nn.BatchNorm2d(16, momentum=1.0))
    nn.init.constant_(model[0].bias, 1000.0)
    images = torch.randn(8, 16, 30, 30).contiguous(memory_format=torch.channels_last)
    expected = copy.deepcopy(model[0]).double()(images.double()).var((0, 2, 3))
    with Fusing():
        model(images)
    assert torch.allclose(model[1].running_var.double(), expected, rtol=1e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_the_output_through_a_relu(value):
    model = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3, padding=1)).eval()
    images = torch.randn(2, 16, 9, 9).contiguous(memory_format=torch.channels_last)
    images[1, 5, 8, 8] = value
    with Fusing():
        output = model(images)
    assert output[0].isfinite().all() and not output[1, :, 8, 8].isfinite().any()


def test_the_same_threads_give_the_same_bits():
    def once():
        torch.manual_seed(0)
        block = Block(random.Random(4), [16, 32, 32]).requires_grad_()
        inputs = [torch.randn(9, width, 20, 20, requires_grad=True) for width in (16, 32)]
        return [t for t in results(block, inputs, is_fused=True).values() if t is not None]

    torch.set_num_threads(3)
    first = once()
    assert all(all(map(torch.equal, first, once())) for _ in range(5))
