"""A 16-bit `.sparse.onnx` file against the fastest dense int8, in turns. Use an idle machine.

The models have their initial weights, as a time does not depend on the values. Each layer but a
ResNet's first loses the same share, at random. The files are kept, so a second call only times.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

import prunelab
from experiments.common import run_program
from experiments.dense_int8 import IN_OPENVINO, dense_int8
from models.cifar10 import ARCHITECTURES
from models.export.onnx_model import OnnxModel
from models.runtime.accelerated import Accelerated
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.latency import take_turns
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

# Each model, with the shapes of the inputs that it is timed on.
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "resnet18": [(1, 3, 224, 224)],
    "resnet50": [(1, 3, 224, 224)],
    "ResNet56": [(16, 3, 32, 32)],
    "distilbert": [(1, 128), (1, 32)],
}


def built(name: str) -> nn.Module:
    if name == "distilbert":
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        return DistilBertForSequenceClassification(DistilBertConfig()).eval()
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
    is_own = name in ARCHITECTURES
    model: nn.Module = ARCHITECTURES[name]((3, 32, 32), 10) if is_own else timm.create_model(name)
    # timm starts each residual branch at a scale of 0, which an exporter would fold into zeros.
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1)
    return model.eval()


def drawn(shape: Sequence[int]) -> Arguments:
    if len(shape) > 2:
        return Arguments((torch.randn(*shape),))
    tokens = torch.randint(1000, 30_000, tuple(shape))
    return Arguments((), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})


@torch.no_grad()
def randomly_pruned(model: nn.Module, sparsity: float) -> nn.Module:
    model = copy_of(model)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in layers[isinstance(layers[0], nn.Conv2d) :]:
        layer.weight *= torch.rand_like(layer.weight) >= sparsity
    return model


def in_16_bits(model: nn.Module, batches: list[Arguments]) -> Accelerated:
    inputs = [batch.positional or batch.keywords for batch in batches]
    return prunelab.accelerate(model, inputs[0], calibration=inputs, tune=False, verbose=False)


def sparse_file(model: nn.Module, sparsity: float, batches: list[Arguments], path: Path) -> bytes:
    if not path.exists():
        in_16_bits(randomly_pruned(model, sparsity), batches).export(path)
    return path.read_bytes()


def rows(options: Any) -> Iterator[list[str]]:
    for name in options.models:
        torch.manual_seed(0)
        model, folder = built(name), options.files / name
        batches = [drawn((2, *shape[1:])) for shape in SHAPES[name] * 4]
        files = {
            share: sparse_file(model, share, batches, folder / f"{share}.sparse.onnx")
            for share in options.sparsities
        }
        for shape, n_threads in itertools.product(SHAPES[name], options.threads):
            torch.set_num_threads(n_threads)
            rivals = dense_int8(model, batches, folder)
            if options.no_openvino:
                del rivals[IN_OPENVINO]
            field: dict[Any, nn.Module] = {share: OnnxModel(file) for share, file in files.items()}
            timings = take_turns(field | rivals, drawn(shape), options.seconds)
            rival = timings.fastest(rivals)
            yield [
                *(name, " x ".join(map(str, shape)), str(n_threads)),
                *(rival, f"{timings.ms(rival):.1f}"),
                *(f"{timings.speedup(share, over=rival).median:.2f}" for share in files),
            ]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/deployment/sparse_speed.sh", __doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.7, 0.8, 0.9])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="For each row.")
    parser.add_argument("--no_openvino", action="store_true", help="Time ONNX Runtime alone.")
    parser.add_argument("--files", type=Path, default=Path("reports/sparse_speed"))
    options = parser.parse_args(arguments)
    zeros = (f"At {share:.0%}" for share in options.sparsities)
    header = ("Model", "Input", "Threads", "Fastest int8", "Its ms", *zeros)
    Table(header, rows(options)).print_markdown()


if __name__ == "__main__":
    run_program(main)
