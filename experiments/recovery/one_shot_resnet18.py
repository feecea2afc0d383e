"""OneShot on `timm:resnet18.a1_in1k`. The images of the even classes calibrate it, without their
labels, and those of the odd ones score it. Further views of a calibration image are random crops.
"""

import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

import prunelab
from experiments.common import data_folder, run_program
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

BATCH_SIZE = 20
GOALS: dict[str, dict[str, Any]] = {"2:4": {"pattern": "2:4"}, "70%": {"goal_sparsity": 0.7}}
HEADER = ("Model", "Accuracy", "Seconds of the call", "Peak memory so far, GB")


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader[Any]) -> str:
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return f"{100 * hits.float().mean():.1f}"


def calibration(folder: Path, preprocessing: transforms.Compose, n_views: int) -> DataLoader[Any]:
    cropping = transforms.Compose(
        [
            transforms.RandomResizedCrop(256, (0.3, 1)),
            transforms.RandomHorizontalFlip(),
            preprocessing,
        ]
    )
    views = (ImageFolder(folder, view) for view in [preprocessing, *[cropping] * (n_views - 1)])
    even: ConcatDataset[Any] = ConcatDataset(Subset(view, range(0, len(view), 2)) for view in views)
    return DataLoader(even, BATCH_SIZE, collate_fn=lambda pairs: default_collate(pairs)[0])


def rows(
    folder: Path, goals: Sequence[str], allocation: str | None, n_views: int
) -> Iterator[list[str]]:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocessing = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = ImageFolder(folder, preprocessing)
    unlabelled = calibration(folder, preprocessing, n_views)
    held_out = DataLoader(Subset(images, range(1, len(images), 2)), BATCH_SIZE)
    yield ["dense", accuracy(model, held_out), "", ""]
    for goal in goals:
        settings: dict[str, Any] = GOALS[goal] | ({} if ":" in goal else {"allocation": allocation})
        settings["calibration_size"] = n_views * len(images) // 2
        started = time.perf_counter()
        pruned = prunelab.prune(model, unlabelled, strategy="OneShot", **settings).model
        seconds = time.perf_counter() - started
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        yield [goal, accuracy(pruned.eval(), held_out), f"{seconds:.0f}", f"{gigabytes:.1f}"]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/recovery/one_shot_resnet18.sh", __doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=list(GOALS), metavar="GOAL")
    parser.add_argument("--allocation", help="For 70%%. Unset: OneShot's default.")
    parser.add_argument("--views", type=int, default=1, help="Of each calibration image.")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(arguments)
    folder = data_folder(options.data_dir, "imagenet-sample")
    torch.set_num_threads(options.threads)
    Table(HEADER, rows(folder, options.goals, options.allocation, options.views)).print_markdown()


if __name__ == "__main__":
    run_program(main)
