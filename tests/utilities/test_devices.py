"""Choosing a GPU, and how it rounds and repeats, with stand-ins for the driver and its tools."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from models.kernels.stand_ins import repeatable_pooling
from tests.support.each_strategy import short
from tests.support.fake_gpu import GPU, fake_driver, fake_gpu
from utilities.devices import select_device, set_determinism

SMALL = "--dataset digits --limit_train 40 --limit_test 10 --n_epochs 1"
POOLING_NET = """
from torch import nn

def averaging():
    pool = nn.AdaptiveAvgPool2d(3)
    return nn.Sequential(nn.Conv2d(1, 2, 1), pool, nn.Flatten(), nn.Linear(18, 10))

def volumetric():
    pool = nn.Sequential(nn.Unflatten(1, (1, 2)), nn.AvgPool3d(2))
    return nn.Sequential(nn.Conv2d(1, 2, 1), pool, nn.Flatten(), nn.Linear(16, 10))
"""


@pytest.fixture
def nvidia_smi(monkeypatch):
    """Puts a script of that name on the path, for a machine where CUDA does not start."""

    def install(answer, build="13.0"):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.version, "cuda", build)

    return install


@pytest.mark.parametrize(
    ("driver", "build", "parts"),
    [
        ("535.104.05", "13.0", ["needs driver 580", "this is 535", "cu126"]),
        ("580.65.06", None, ["built without CUDA"]),
        ("580.65.06", "13.0", ["CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_a_gpu_that_cuda_cannot_start_on_is_named(cli, nvidia_smi, driver, build, parts):
    nvidia_smi(f"Tesla T4, {driver}", build)
    refusal = cli.refusal(f"{SMALL} --device cuda")
    cli.json(SMALL)
    for message in (refusal, cli.last.err):
        assert all(part in message for part in ["Tesla T4", *parts])
    assert "Warning: This runs on the CPU." in cli.last.err


def test_no_warning_where_no_gpu_was_to_be_had(cli, nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 535.104.05")
    assert "T4" not in cli(f"{SMALL} --device cpu").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "T4" not in cli(SMALL).err
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    Path("nvidia-smi").write_text("#!/bin/sh\necho No devices were found\n")
    assert "on the CPU" not in cli(SMALL).err


def test_a_gpu_below_the_builds_capability_is_refused_before_any_work(cli):
    with fake_driver(capability=(7, 0)):
        refusal = cli.refusal(f"{SMALL} --device cuda")
        assert all(part in refusal for part in ("capability 7.0", "needs 7.5", "cu126"))
        assert select_device("auto").type == "cpu"
    assert "This runs on the CPU. The Fake GPU has" in cli.capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "architectures", "kind"),
    [
        ((7, 5), ["sm_75", "sm_120"], "cuda"),
        ((8, 9), ["sm_75", "sm_86"], "cuda"),
        ((6, 1), ["sm_50", "sm_60", "sm_90a"], "cuda"),
        ((12, 0), ["sm_50", "sm_90"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((9, 4), ["gfx942"], "cuda"),
    ],
)
def test_which_builds_run_on_which_gpus(capability, architectures, kind):
    with fake_driver(capability, architectures):
        assert select_device("auto").type == kind


def test_only_float_training_steps_round_to_tf32(cli):
    flags = f"{SMALL} --arch SimpleCNN"
    with fake_gpu() as gpu:
        torch.backends.cudnn.allow_tf32 = True  # PyTorch's default
        run = cli.json(flags)["run_dir"]
        assert gpu.with_tf32["convolution_backward"] == gpu.counts["convolution_backward"] > 0
        assert gpu.with_tf32["convolution"] < gpu.counts["convolution"]
    for command in ("evaluate", f"{short('PTQ')} --tune weights"):
        with fake_gpu() as gpu:
            torch.backends.cudnn.allow_tf32 = True
            cli.json(f"{command} --checkpoint {run}")
        assert gpu.counts["convolution"] > 0
        assert gpu.with_tf32["convolution"] == gpu.with_tf32["convolution_backward"] == 0


def test_adaptive_pooling_trains_deterministically_and_other_kernels_are_named(cli):
    Path("net.py").write_text(POOLING_NET)
    on_cpu = cli.json(f"{SMALL} --arch net.py:averaging --out_dir cpu")["final"]["test"]["loss"]
    with fake_gpu():
        result = cli.json(f"{SMALL} --arch net.py:averaging --deterministic")
        outcome = cli(f"{SMALL} --arch net.py:volumetric --deterministic")
    assert result["final"]["test"]["loss"] == pytest.approx(on_cpu, rel=1e-5)
    assert outcome.code == 2
    assert "avg_pool3d_backward_cuda" in outcome.err
    assert "--deterministic False" in outcome.err


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.AdaptiveAvgPool2d((7, 7)), (2, 3, 7, 7)),
        (nn.AdaptiveAvgPool2d((7, 7)), (2, 3, 1, 1)),
        (nn.AdaptiveAvgPool2d(6), (2, 3, 13, 4)),
        (nn.AdaptiveAvgPool2d((None, 2)), (3, 5, 5)),
        (nn.AdaptiveAvgPool1d(3), (2, 3, 8)),
        (nn.AdaptiveAvgPool3d(2), (1, 2, 3, 4, 5)),
        (nn.AdaptiveMaxPool2d(1), (2, 3, 5, 4)),
        (lambda x: functional.adaptive_max_pool2d(x, output_size=(2, 3)), (2, 3, 5, 7)),
    ],
)
def test_the_stand_ins_give_the_stock_values_and_gradients(pool, shape):
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = pool(images)
    with fake_gpu() as gpu:
        set_determinism(True, GPU)
        with repeatable_pooling(GPU):
            pooled = pool(images.cuda())
        pooled.square().sum().backward()
    assert not any("adaptive" in name for name in gpu.counts)
    torch.testing.assert_close(pooled, expected)
    torch.testing.assert_close(images.grad, torch.autograd.grad(expected.square().sum(), images)[0])


@pytest.mark.drill
def test_turning_determinism_on_does_not_load_the_compiler():
    script = (
        "import sys, torch; from utilities.devices import set_determinism;"
        "set_determinism(None, torch.device('cpu'));"
        "print(torch.are_deterministic_algorithms_enabled(), 'torch._inductor' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
