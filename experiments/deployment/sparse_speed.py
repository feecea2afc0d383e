"""`accelerate` against the dense runtimes, which take turns with it. Use an idle machine.

The models are timm's, with their initial weights, as a time does not depend on the values. Every
layer but the first loses the same share, by magnitude, which on such weights is at random.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

import prunelab
from experiments.common import run_program
from models.export.registry import ONNXRUNTIME, ONNXRUNTIME_INT8, OPENVINO, PYTORCH
from models.export.runtimes import Deployment
from utilities.calls import Arguments
from utilities.latency import take_turns
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

MODELS = ("resnet18", "resnet50", "vit_small_patch16_224")
FLOAT_RUNTIMES = (PYTORCH, ONNXRUNTIME, OPENVINO)
HEADER = (
    *("Model", "Threads", "Batch", "Zeros", "Dense rival"),
    *("Its ms", "Our ms", "Speed-up", "Quartiles"),
)
IN_INTEGERS = "90% in blocks, 8 bits"


def trained_looking(name: str) -> nn.Module:
    """timm starts each residual branch at a scale of 0, which an exporter would fold into zeros."""
    model: nn.Module = timm.create_model(name).eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1)
    return model


def pruned(model: nn.Module, images: Tensor, sparsity: float, **settings: Any) -> nn.Module:
    first = next(name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    settings |= {"goal_sparsity": sparsity, "allocation": "uniform", "exclude": first}
    settings |= {"recipe": "paper", "n_epochs_per_phase": 0, "verbose": False}
    return prunelab.prune(model, [images], **settings).model.eval()


def variants(model: nn.Module, images: Tensor, options: Any) -> dict[str, nn.Module]:
    found = {f"{s:.0%}": pruned(model, images, s) if s else model for s in options.sparsities}
    if options.int8:
        in_blocks = pruned(model, images, 0.9, pattern="block4")
        settings: dict[str, Any] = {"activation_observer": "minmax", "pipeline": "calibrate"}
        found[IN_INTEGERS] = prunelab.quantize(in_blocks, [images], **settings, verbose=False).model
    return found


def rows(options: Any) -> Iterator[list[str]]:
    for name in options.models:
        torch.manual_seed(0)
        model, example = trained_looking(name), torch.randn(2, 3, 224, 224)
        dense, ours = Deployment(model, example), variants(model, example, options)
        for n_threads, batch_size in itertools.product(options.threads, options.batch_sizes):
            torch.set_num_threads(n_threads)
            images = torch.randn(batch_size, *example.shape[1:])
            runtimes = (*FLOAT_RUNTIMES, *[ONNXRUNTIME_INT8] * options.int8)
            field = dict(dense.running_in_each(runtimes, batch_size))
            field |= {z: prunelab.accelerate(m, images, verbose=False) for z, m in ours.items()}
            timings = take_turns(field, Arguments((images,)))
            fastest = timings.fastest(runtime for runtime in FLOAT_RUNTIMES if runtime in field)
            for zeros in ours:
                rival = {IN_INTEGERS: ONNXRUNTIME_INT8, "0%": PYTORCH}.get(zeros, fastest)
                speedup = timings.speedup(zeros, over=rival)
                yield [
                    *(name, str(n_threads), str(batch_size), zeros, rival),
                    *(f"{timings.ms(key):.1f}" for key in (rival, zeros)),
                    *(f"{speedup.median:.2f}", "{:.2f} to {:.2f}".format(*speedup.quartiles)),
                ]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/deployment/sparse_speed.sh", __doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm's, for 224 px.")
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.9, 0.95])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 16])
    parser.add_switch("int8", f"Add {IN_INTEGERS}, against ONNX Runtime's dense int8.")
    Table(HEADER, rows(parser.parse_args(arguments))).print_markdown()


if __name__ == "__main__":
    run_program(main)
