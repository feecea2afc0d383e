"""A training step on prunelab's kernels, against the same step on PyTorch's.

Each of `CASES` is a real command or call in a new process, which is stopped after a few steps.
"""

import contextlib
import io
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import timm
import torch
from torch import nn

import main as command_line
import prunelab
from experiments.common import ratio_cells
from models.kernels.choice import FusedPasses, kernels_for
from models.kernels.stand_ins import PYTORCH, using_kernels
from runners.loop.update import Updater
from utilities.calls import Arguments
from utilities.latency import take_turns

HEADER = (
    "Model",
    "Threads",
    "Against",
    "Its step (ms)",
    "prunelab (ms)",
    "Ratio",
    "Range",
    "Memory",
)
RIVALS: dict[str, dict[str, Any]] = {
    "PyTorch": {"kernels": "pytorch"},
    "torch.compile": {"compile": True},
    "bfloat16": {"precision": "bfloat16"},
}
N_WARM_UP_STEPS = 2  # which take their memory from the system, and may compile


class Case(NamedTuple):
    flags: Mapping[str, Any]
    n_steps: int = 10
    rivals: tuple[str, ...] = ("PyTorch",)
    timm_model: str | None = None  # which then goes through `prunelab.prune`


def _of_timm(name: str, settings: dict[str, Any]) -> Case:
    return Case({"goal_sparsity": 0.8, "n_epochs_per_phase": 100, **settings}, 3, timm_model=name)


# The default's steps, with its teacher and Muon, but without the long fits that precede them.
_WITH_MUON = {"method": "magnitude", "allocation": "global", "retrain_schedule_init": 0.01}
_WITH_SGD = {"n_epochs": 90, "learning_rate": "(Linear, 0.01)", "retrain_schedule": "LLR"}
_CIFAR = {"dataset": "cifar10", "limit_train": 1280, "limit_test": 16}
_NARROWED = {
    "strategy": "IMP",
    "pattern": "channel",
    "target_flops": 0.5,
    "checkpoint": "{data_dir}/checkpoints/resnet56-4bfd9763.th",
    "n_epochs": 200,
    "learning_rate": "(MultiStepLR, 0.1, [100|150], 0.1)",
}
CASES = {
    "resnet56_cifar": Case(_CIFAR | {"arch": "ResNet56"}, rivals=tuple(RIVALS)),
    "resnet20_cifar": Case(_CIFAR | {"arch": "ResNet20"}),
    "resnet56_half_flops": Case(_CIFAR | {"arch": "ResNet56"} | _NARROWED),
    "wide_resnet": Case(_CIFAR | {"arch": "WideResNet", "limit_train": 128}, n_steps=1),
    "resnet20_digits": Case({"dataset": "digits", "arch": "ResNet20"}, n_steps=100),
    "simple_cnn": Case({"dataset": "fashion_mnist", "arch": "SimpleCNN"}, n_steps=30),
    "timm:resnet18": _of_timm("resnet18", _WITH_MUON),
    "timm:resnet18_sgd": _of_timm("resnet18", _WITH_SGD),
    "timm:resnet50_sgd": _of_timm("resnet50", _WITH_SGD),
}
# The kernels serve few layers of these models, or have little work in each.
UNSUITED = [
    (name, n_images, size)
    for name in ("resnet18", "resnet50_gn", "densenet121", "efficientnetv2_rw_t", "regnetx_002")
    for n_images, size in ((2, 64), (8, 128))
]
UNSUITED_HEADER = ("Model", "Batch", "Threads", "On the kernels", "PyTorch (ms)", "Ratio")


class Trial(NamedTuple):
    seconds: float  # of a step
    peak_memory: int


class _Enough(BaseException):
    """Stops a trial, whatever handlers lie between the step and its caller."""


def rows(cases: Mapping[str, Case], common: dict[str, Any], n_repeats: int) -> Iterator[list[str]]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, case in cases.items():
            for threads in (1, 2):
                sides = [
                    common | {"threads": threads} | RIVALS.get(n, {}) for n in ("", *case.rivals)
                ]
                turns = [
                    [pool.submit(trial, case, s).result() for s in sides] for _ in range(n_repeats)
                ]
                own, *rivals = zip(*turns, strict=True)
                for rival, theirs in zip(case.rivals, rivals, strict=True):
                    pairs = list(zip(theirs, own, strict=True))
                    seconds = [[turn.seconds for turn in side] for side in (theirs, own)]
                    memory = median(ours.peak_memory / other.peak_memory for other, ours in pairs)
                    yield [
                        *(name, str(threads), rival),
                        *(f"{1000 * median(side):,.0f}" for side in seconds),
                        *ratio_cells(*seconds),
                        f"{memory:.0%}",
                    ]


def trial(case: Case, settings: Mapping[str, Any]) -> Trial:
    seconds: list[float] = []
    update = Updater.update

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        outcome = update(*arguments)
        seconds.append(time.perf_counter() - started)
        if len(seconds) == N_WARM_UP_STEPS + case.n_steps:
            raise _Enough
        return outcome

    with mock.patch.object(Updater, "update", timed), contextlib.suppress(_Enough):
        _train(case, {**case.flags, **settings})
        raise RuntimeError("The training ended before its steps were timed.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Trial(median(seconds[N_WARM_UP_STEPS:]), peak)


class _Passes(nn.Module):
    """A call is the forward and the backward pass of a training step."""

    def __init__(self, model: nn.Module, kernels: str) -> None:
        super().__init__()
        self.kernels, self.passes = kernels, FusedPasses(model)

    @torch.enable_grad()
    def forward(self, images: torch.Tensor) -> None:
        self.passes.model.zero_grad()
        with using_kernels(self.kernels):
            self.passes(images).sum().backward()


def unsuited_rows(n_repeats: int) -> Iterator[list[str]]:
    """Two processes differ by more than these ratios do, so the steps take turns in one."""
    for (name, n_images, size), threads in itertools.product(UNSUITED, (1, 2)):
        torch.set_num_threads(threads)
        model, images = timm.create_model(name), torch.randn(n_images, 3, size, size)
        own = _Passes(model, kernels_for(model))
        sides = {"own": own, "plain": _Passes(model, PYTORCH)}
        timings = take_turns(sides, Arguments((images,)), seconds=n_repeats)
        yield [
            *(
                name,
                f"{n_images} at {size} px",
                str(threads),
                "yes" if own.passes.is_fused else "no",
            ),
            *(f"{timings.ms('plain'):,.0f}", f"{timings.speedup('own', 'plain').median:.2f}"),
        ]


def _train(case: Case, settings: dict[str, Any]) -> None:
    data_dir = settings["data_dir"]
    if case.timm_model:
        del settings["data_dir"]
        torch.manual_seed(0)
        model = timm.create_model(case.timm_model)
        batches = [(torch.randn(32, 3, 224, 224), torch.randint(1000, (32,)))]
        prunelab.prune(model, batches, verbose=False, **settings)
        return
    flags = [f"--{key}={value}".replace("{data_dir}", data_dir) for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as store, contextlib.redirect_stderr(io.StringIO()):
        command_line.main([*flags, f"--out_dir={store}"])
