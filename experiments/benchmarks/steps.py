"""A training step on prunelab's kernels, against the same step on PyTorch's.

Each trial is a real command or call in a new process, which is stopped after a few steps.
"""

import contextlib
import io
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

import main as command_line
import prunelab
from experiments.common import ratio_cells
from runners.loop.update import Updater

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
    batch: tuple[int, ...] = (32, 3, 224, 224)  # of that model


def _of_timm(name: str, settings: dict[str, Any], n_steps: int = 3, **more: Any) -> Case:
    flags = {"goal_sparsity": 0.8, "n_epochs_per_phase": 100, **settings}
    return Case(flags, n_steps, timm_model=name, **more)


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
# The kernels serve few layers of these, or have little work in each.
UNSUITED = {
    f"timm:{name}_{size}px": _of_timm(name, _WITH_SGD, 20, batch=(n_images, 3, size, size))
    for name, n_images, size in (
        ("resnet18", 2, 64),
        ("resnet50_gn", 4, 96),
        ("densenet121", 4, 96),
        ("efficientnetv2_rw_t", 4, 96),
        ("regnetx_002", 8, 128),
        ("mobilenetv3_small_100", 8, 128),
    )
}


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


def _train(case: Case, settings: dict[str, Any]) -> None:
    data_dir = settings["data_dir"]
    if case.timm_model:
        del settings["data_dir"]
        torch.manual_seed(0)
        model = timm.create_model(case.timm_model)
        batches = [(torch.randn(case.batch), torch.randint(1000, case.batch[:1]))]
        prunelab.prune(model, batches, verbose=False, **settings)
        return
    flags = [f"--{key}={value}".replace("{data_dir}", data_dir) for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as store, contextlib.redirect_stderr(io.StringIO()):
        command_line.main([*flags, f"--out_dir={store}"])
