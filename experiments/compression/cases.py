"""The models on which `compress` meets its rivals, each with its data in three parts."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import prunelab
from experiments.common import data_folder
from runners.compress.score import validation_and_test
from runners.deploy.evaluation import named_or_hub, task_for
from runners.resolve.precedence import resolve_settings
from strategies.settings import EvaluateSettings
from utilities.data.batch import Batch
from utilities.data.splits import Split

Batches = Iterable[tuple[Tensor, Tensor]]

HOLDOUT = 0.5


@dataclass(frozen=True)
class Case:
    model: nn.Module
    max_drop: float
    train: Batches
    validation: Batches
    test: Batches
    # Runs `compress` with these further settings.
    compress: Callable[..., object]
    # Layers whose outputs Torch-Pruning has to leave whole.
    whole: tuple[str, ...]


@dataclass(frozen=True)
class _Passes:
    """Each pass calls the function anew."""

    batches: Callable[[], Iterable[Batch]]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((batch.images, batch.targets) for batch in self.batches())


def resnet56(data_dir: Path) -> Case:
    """This model was trained on the validation split, so half of the test set takes its place."""
    flags: dict[str, Any] = {
        "dataset": "cifar10",
        "data_dir": str(data_dir),
        "arch": "ResNet56",
        "checkpoint": str(data_dir / "checkpoints/resnet56-4bfd9763.th"),
        "mean": "[0.485,0.456,0.406]",
        "std": "[0.229,0.224,0.225]",
    }
    source = named_or_hub(flags)
    task = task_for(resolve_settings(EvaluateSettings, flags, source), source, False)
    model, seeds = source.model(task).eval(), itertools.count()
    validation, test = validation_and_test(task, HOLDOUT)
    assert isinstance(validation, Split) and isinstance(test, Split)

    def compress(**settings: Any) -> None:
        given = flags | settings | {"holdout": HOLDOUT, "weight_decay": 1e-4}
        if prunelab.launch(["compress", *(f"--{key}={value}" for key, value in given.items())]):
            raise SystemExit(1)

    # Torch-Pruning cannot follow the shortcuts that pad with channels.
    inner = (name for name, _ in model.named_modules() if name.endswith("conv2"))
    return Case(
        model,
        1.0,
        _Passes(lambda: task.data.train.training_batches(128, next(seeds))),
        _Passes(lambda: validation.evaluation_batches(100)),
        _Passes(lambda: test.evaluation_batches(100)),
        compress,
        whole=("conv1", *inner, "linear"),
    )


def resnet18(data_dir: Path) -> Case:
    """The even classes' images are for the search, a fifth to fit on and the rest to choose on."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocessing = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = ImageFolder(data_folder(data_dir, "imagenet-sample"), preprocessing)
    even, odd = (range(first, len(images), 2) for first in (0, 1))
    parts = even[::5], [number for number in even if number not in even[::5]], odd
    train, validation, test = (list(DataLoader(Subset(images, part), 20)) for part in parts)

    def compress(**settings: Any) -> None:
        prunelab.compress(model, train, validation=validation, test=test, **settings)

    return Case(model, 3.0, train, validation, test, compress, whole=("fc",))
